"""The judge on hand-built graphs. A sound device is played by the same arithmetic in another order or a wider type."""

import math

import pytest
import torch
from graphs import check, checks, node, normal, trace

from inspector.accuracy.accumulated import shares_nonfinite

PRODUCT = [node("y", "mm.default", self="a", mat2="b")]


def changed(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def summed_in_order(a, b):
    """Each partial sum is rounded, as the simplest kernel does it."""
    total = torch.zeros(len(a), b.shape[1], dtype=a.dtype)
    for column, row in zip(a.T, b, strict=True):
        total += column[:, None] * row
    return total


# Rounding


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("length", [4, 256, 4096])
def test_a_sum_in_another_order_is_sound(dtype, length):
    a, b = normal(8, length).to(dtype), normal(length, 8, seed=1).to(dtype)
    assert check(PRODUCT, {"a": a, "b": b}, summed_in_order(a, b)).faulty is False


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.0001), (torch.float16, 1.03), (torch.bfloat16, 1.05)])
def test_a_small_wrong_scale_is_a_fault(dtype, factor):
    a, b = normal(32, 64).to(dtype), normal(64, 32, seed=1).to(dtype)
    found = check(PRODUCT, {"a": a, "b": b}, a @ b * factor)
    assert found.faulty
    assert found.introduced == pytest.approx(factor - 1, rel=0.1)


def test_the_bound_is_the_documented_one():
    a, b = normal(100, 64), normal(64, 100, seed=1)
    expected_error = (16 + 2 * math.sqrt(64)) * 2**-24
    assert check(PRODUCT, {"a": a, "b": b}, a @ b).allowed == pytest.approx((2 + 6 / 100) * expected_error)


def test_an_operator_that_only_moves_values_may_not_be_off_by_one_bit():
    x, copy = normal(64), [node("y", "clone.default", self="x")]
    assert check(copy, {"x": x}, x).allowed == 0
    assert check(copy, {"x": x}, changed(x, 7, x[7].nextafter(x[7] + 1))).faulty


def test_an_error_does_not_travel_to_the_next_operator():
    x = normal(64)
    nodes = [node("a", "exp.default", self="x"), node("b", "tanh.default", self="a")]
    run = trace(nodes, {"x": x}, {"a": x.exp() * 2, "b": (x.exp() * 2).tanh()})
    assert [found.faulty for found in checks(run).values()] == [True, False]


# Cancellation


def test_a_sum_that_cancels_gets_a_wider_bound_and_no_more():
    half = normal(16, 128) * 1000
    x = torch.cat([half, -half], 1) + normal(16, 256, seed=1)
    nodes = [node("y", "sum.dim_IntList", self="x", dim=[1])]
    sound = check(nodes, {"x": x}, summed_in_order(x, torch.ones(256, 1))[:, 0])
    assert (sound.faulty, sound.introduced > 5e-5) == (False, True)
    assert check(nodes, {"x": x}, x.sum(1) * 1.1).faulty


def test_a_function_that_amplifies_rounding_inside_a_delegate_is_sound():
    x = normal(256) * 1000
    nodes = [node("a", "div.Tensor", self="x", other=0.3), node("y", "sin.default", self="a")]
    found = check(nodes, {"x": x}, (x.double() / 0.3).sin().float(), backend="XnnpackBackend")
    assert (found.faulty, found.introduced > 1e-5) == (False, True)


# Quantization steps

INT8 = {"scale": 0.05, "zero_point": 0, "quant_min": -128, "quant_max": 127, "dtype": torch.int8}
QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"


def quantized(x):
    return (x / INT8["scale"]).round().clamp(-128, 127).to(torch.int8)


def test_an_integer_delegate_may_be_a_step_off_in_a_few_elements():
    inputs = {"a": normal(64, 16), "b": normal(16, 64, seed=1) / 4}
    nodes, product = [*PRODUCT, node("q", QUANTIZE, input="y", **INT8)], inputs["a"] @ inputs["b"]

    def is_faulty(output):
        return check(nodes, inputs, output, backend="XnnpackBackend").faulty

    nearly = quantized(product + 0.005 * INT8["scale"] * normal(64, 64, seed=2))
    assert (nearly != quantized(product)).any()
    assert not is_faulty(nearly)
    assert is_faulty(quantized(product) + 1)
    assert is_faulty(changed(nearly, (3, 3), nearly[3, 3] + 4))


# Ties


def test_a_quantizer_alone_may_differ_only_at_a_tie():
    x, nodes = changed(normal(64), slice(2), torch.tensor([2.5, 2.25]) * 0.05), [node("q", QUANTIZE, input="x", **INT8)]
    for index, level, faulty in [(0, 2, False), (0, 3, False), (0, 4, True), (1, 3, True)]:
        assert check(nodes, {"x": x}, changed(quantized(x), index, level)).faulty == faulty


def test_a_comparison_may_differ_at_a_tie_only_behind_arithmetic():
    x = torch.tensor([0.1, 0.5, -0.5])
    nodes = [node("a", "mul.Tensor", self="x", other=3.0), node("y", "gt.Scalar", self="a", other=0.3)]
    for tie in (True, False):
        assert not check(nodes, {"x": x}, torch.tensor([tie, True, False]), backend="XnnpackBackend").faulty
    assert check(nodes, {"x": x}, torch.tensor([True, False, False]), backend="XnnpackBackend").faulty
    assert check([node("y", "gt.Scalar", self="x", other=0.5)], {"x": x}, torch.tensor([False, True, False])).faulty


@pytest.mark.parametrize(("index", "faulty"), [(1, False), (3, False), (2, True), (9, True)])
def test_an_index_is_as_good_as_the_value_that_it_chooses(index, faulty):
    nodes = [node("y", "argmax.default", self="x", dim=0)]
    assert check(nodes, {"x": torch.tensor([1.0, 7.0, 6.9, 7.0])}, torch.tensor(index)).faulty == faulty


# Masks


def sum_with_one_wrong_element(x, other, reader):
    nodes, total = [node("s", "add.Tensor", self="x", other="other"), reader], x + other
    device = {"s": changed(total, (5, 0), total[5, 0] + 1e-3), "y": total}
    return checks(trace(nodes, {"x": x, "other": other}, device))["s", 0]


@pytest.mark.parametrize("fill", [-1e3, -1e4, -1e9, torch.finfo(torch.float32).min, -math.inf])
def test_a_mask_of_any_size_hides_no_error_beside_it(fill):
    softmax = node("y", "_softmax.default", self="s", dim=-1, half_to_float=False)
    assert sum_with_one_wrong_element(normal(16, 16), torch.full((16, 16), fill).triu(1), softmax).faulty


def test_large_values_that_are_no_mask_hide_no_error_either():
    large = torch.full((16, 16), -1e6).triu(1)
    assert sum_with_one_wrong_element(normal(16, 16), large, node("y", "neg.default", self="s")).faulty


# NaN and Inf


def test_a_nan_excuses_no_element_that_it_never_reached():
    x = changed(normal(4, 8), (0, 0), math.nan)
    nodes = [node("i", "argmax.default", self="x", dim=1), node("y", "slice_copy.Tensor", self="i", start=1)]

    def is_faulty(row):
        indices = changed(x.argmax(1), row, (x.argmax(1)[row] + 1) % 8)
        run = trace(nodes, {"x": x}, {"i": indices, "y": indices[1:]})
        return checks(run)["i", 0].faulty

    assert (is_faulty(0), is_faulty(2)) == (False, True)


@pytest.mark.parametrize(("start", "faulty"), [(0, True), (1, False)])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_swallowed_nan_or_inf_is_a_fault_if_an_output_changes(value, start, faulty):
    x = changed(normal(8), 0, value)
    nodes = [node("r", "relu.default", self="x"), node("y", "slice_copy.Tensor", self="r", start=start)]
    swallowed = changed(x.relu(), 0, 0)
    run = trace(nodes, {"x": x}, {"r": swallowed, "y": swallowed[start:]})
    assert checks(run)["r", 0].faulty == faulty


def test_the_reference_has_a_nan_too_only_if_it_is_in_the_same_element():
    first, second = (changed(normal(4), index, math.nan) for index in (0, 1))
    assert (shares_nonfinite(first, first), shares_nonfinite(first, second)) == (True, False)


# Deep delegates in a narrow type


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float16, 1.04), (torch.bfloat16, 1.06)])
def test_twenty_layers_hide_no_fault_of_a_few_percent(dtype, factor):
    weights = {f"w{layer}": (normal(256, 256, seed=layer) / 48).to(dtype) for layer in range(20)}
    nodes, x = [], normal(8, 256, seed=99).to(dtype)
    y = x
    for layer, (name, weight) in enumerate(weights.items()):
        last = nodes[-1].name if nodes else "x"
        nodes += [node(f"p{layer}", "mm.default", self=last, mat2=name)]
        nodes += [node(f"s{layer}", "add.Tensor", self=last, other=f"p{layer}")]
        y = y + (summed_in_order(y, weight) if dtype == torch.float16 else y @ weight)
    options = {"weights": weights, "backend": "XnnpackBackend"}
    assert [check(nodes, {"x": x}, y * scale, **options).faulty for scale in (1, factor)] == [False, True]


# What the user states


def test_a_stated_bound_replaces_ours():
    x, nodes = normal(64), [node("y", "exp.default", self="x")]
    assert [check(nodes, {"x": x}, x.exp() * 1.01, allowed=bound).faulty for bound in (0.02, 0.005)] == [False, True]
