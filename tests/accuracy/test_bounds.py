"""Each bound can fail, and no sound device fails it. `make constants` checks that these pin the judge's numbers."""

import math
from dataclasses import replace

import pytest
import torch
from graphs import check, checks, node, normal, trace
from test_judge import INT8, PRODUCT, QUANTIZE, changed, quantized, summed_in_order

from inspector.accuracy.judging import verdict
from inspector.ir.arithmetic import Arithmetic, Basis
from inspector.ir.graph import TorchName
from inspector.ir.unknown import Need

DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"
HALVES = [torch.float16, torch.bfloat16]
TORCH, NARROW = "torch on cpu", "OpenvinoBackend"


def roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def nearest(tensor):
    return tensor.bfloat16().float()


def truncated(tensor):
    return (tensor.view(torch.int32) & -(2**16)).view(torch.float32)


def operands(dtype=torch.float32, rows=32, length=64, columns=64):
    return {"a": normal(rows, length).to(dtype), "b": normal(length, columns, seed=1).to(dtype)}


def in_bfloat16(inputs, rounded=nearest):
    return rounded(rounded(inputs["a"]) @ rounded(inputs["b"]))


def judged_in(arithmetic, inputs, output):
    run = trace(PRODUCT, inputs, {"y": output}, backend="some")
    return checks(replace(run, arithmetic={"some": arithmetic}))["y", 0]


# Precision is never read from the error


def test_a_backend_gets_the_narrow_type_that_it_is_known_for_and_no_other():
    inputs = operands()
    found = {
        name: check(PRODUCT, inputs, in_bfloat16(inputs), backend=name) for name in (NARROW, "torch on cuda", TORCH)
    }
    assert [one.faulty for one in found.values()] == [False, True, True]
    assert found[NARROW].narrow_type == torch.bfloat16


def test_a_pass_that_needs_a_guess_at_the_precision_is_no_verdict():
    inputs = operands()
    exact = inputs["a"] @ inputs["b"]
    found = [check(PRODUCT, inputs, output, backend="target") for output in (exact, in_bfloat16(inputs), exact * 1.2)]
    assert [one.faulty for one in found] == [False, None, True]
    assert found[1].unknown.need is Need.PRECISION
    assert found[2].allowed < 1e-5


def test_a_scale_that_is_smaller_than_the_rounding_is_still_no_rounding():
    inputs = operands(rows=128)
    for output in (inputs["a"] @ inputs["b"], in_bfloat16(inputs)):
        found = check(PRODUCT, inputs, output * 1.003, backend=NARROW)
        assert (found.faulty, found.introduced < found.allowed) == (True, True)


def test_truncation_shrinks_every_result_and_is_sound_only_where_it_is_known():
    inputs, narrow = operands(), Arithmetic(Basis.STATED, "bfloat16")
    output = in_bfloat16(inputs, truncated)
    assert judged_in(narrow, inputs, output).faulty
    assert judged_in(replace(narrow, truncates=True), inputs, output).faulty is False
    assert judged_in(replace(narrow, truncates=True), inputs, output * 0.96).faulty


def test_equal_operands_round_alike_and_are_no_pattern():
    inputs = {"a": torch.full((32, 64), 0.3), "b": torch.full((64, 64), 1 / 9)}
    assert check(PRODUCT, inputs, in_bfloat16(inputs), backend=NARROW).faulty is False


@pytest.mark.parametrize("length", [4, 1024])
def test_summing_in_float16_is_allowed_only_where_a_backend_may_do_it(length):
    inputs = operands(torch.float16, length=length)
    summed, exact = summed_in_order(*inputs.values()), inputs["a"].float() @ inputs["b"].float()
    assert check(PRODUCT, inputs, summed, backend="XnnpackBackend").faulty is False
    thrice_as_far = (exact + 6 * (summed - exact) * normal(32, 64, seed=3) * 2).half()
    assert check(PRODUCT, inputs, thrice_as_far, backend="XnnpackBackend").faulty
    assert check(PRODUCT, inputs, summed, backend=TORCH).faulty == (length > 4)


# Small faults in a narrow type


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("seed", range(3))
def test_one_channel_that_is_five_roundings_too_large_is_found(dtype, seed):
    inputs = {"a": normal(32, 64, seed=seed).relu().to(dtype), "b": normal(64, 64, seed=9).to(dtype)}
    exact = inputs["a"].float() @ inputs["b"].float()
    scaled = changed(exact, (..., seed), exact[:, seed] * (1 + 5 * roundoff(dtype)))
    assert [check(PRODUCT, inputs, y.to(dtype), backend=TORCH).faulty for y in (exact, scaled)] == [False, True]


@pytest.mark.parametrize("dtype", HALVES)
def test_noise_of_ten_times_the_rounding_is_found(dtype):
    inputs = operands(dtype)
    exact = inputs["a"].float() @ inputs["b"].float()
    rounding = (exact.to(dtype) - exact).norm() / exact.norm()
    noisy = exact * (1 + 10 * rounding * normal(32, 64, seed=2).sign())
    found = check(PRODUCT, inputs, noisy.to(dtype), backend=TORCH)
    assert found.introduced > found.allowed


def test_one_element_may_be_off_by_a_few_roundings_and_not_by_fifty():
    inputs = operands()
    sound = in_bfloat16(inputs)
    step = sound.std() * roundoff(torch.bfloat16)
    faulty = [
        check(PRODUCT, inputs, changed(sound, (3, 5), sound[3, 5] + n * step), backend=NARROW).faulty for n in (2, 50)
    ]
    assert faulty == [False, True]


def test_a_million_elements_behind_a_relu_raise_no_alarm():
    inputs = {
        "a": normal(1024, 16) * normal(1024, 1, seed=2).exp(),
        "b": normal(16, 1024, seed=1) * normal(1024, seed=3).exp(),
    }
    nodes = [*PRODUCT, node("r", "relu.default", self="y")]
    assert check(nodes, inputs, in_bfloat16(inputs).relu(), backend=NARROW).faulty is False


@pytest.mark.parametrize("seed", range(40))
def test_one_number_that_cancels_raises_no_alarm(seed):
    a = normal(1, 64, seed=seed)
    b = normal(64, 1, seed=100 + seed)
    b -= a.T * (a @ b - 1e-3) / a.square().sum()
    inputs = {"a": a, "b": b}
    assert check(PRODUCT, inputs, in_bfloat16(inputs), backend=NARROW).faulty is False


def test_small_float16_values_are_judged_unless_the_backend_may_flush_them():
    x, nodes = (normal(64).abs() * 5e-6).half(), [node("y", "mul.Tensor", self="x", other=2.0)]
    faulty = [check(nodes, {"x": x}, torch.zeros_like(x), backend=name).faulty for name in (TORCH, "XnnpackBackend")]
    assert faulty == [True, False]


def test_a_compiler_may_read_more_digits_of_a_value_than_its_tap_shows():
    inputs = {name: normal(32, 384, seed=seed).half() for seed, name in enumerate("abc")}
    nodes = [node("s", "add.Tensor", self="a", other="b"), node("y", "add.Tensor", self="s", other="c")]
    exact = inputs["a"].float() + inputs["b"].float()

    def faulty(backend, factor=1):
        device = {"s": exact.half(), "y": ((exact + inputs["c"]) * factor).half()}
        return checks(trace(nodes, inputs, device, backend=backend))["y", 0].faulty

    assert [faulty("torch.compile"), faulty("torch.compile", 1.004), faulty(TORCH)] == [False, True, True]


def test_a_kernel_that_works_in_float16_may_round_a_few_times():
    x, nodes = normal(32, 64).half(), [node("y", "mul.Tensor", self="x", other=0.7)]
    y = (x.float() * 0.7 * (1 + 2 * roundoff(torch.float16) * normal(32, 64, seed=1).sign())).half()
    assert [check(nodes, {"x": x}, y, backend=name).faulty for name in ("XnnpackBackend", TORCH)] == [False, True]


def test_small_float16_values_keep_their_allowance_when_they_are_cast_to_float32():
    inputs = {"x": (normal(64) * 1e-3).half(), "w": (normal(64, seed=1) * 1e-3).half()}
    nodes = [
        node("y", "mul.Tensor", self="x", other="w"),
        node("z", "_to_copy.default", self="y", dtype=TorchName("float32")),
    ]
    unrounded = inputs["x"].float() * inputs["w"].float()
    found = [check(nodes, inputs, one, backend="torch.compile").faulty for one in (unrounded, -unrounded)]
    assert found == [False, True]


# Each part at its own scale


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("rows", [1, 4, 64])
@pytest.mark.parametrize("ratio", [100, 5000])
def test_a_small_head_is_judged_beside_a_large_one(dtype, rows, ratio):
    inputs = operands(dtype, rows, 16, 8) | {"c": (normal(16, 32, seed=2) * ratio / 4).to(dtype)}
    nodes = [
        *PRODUCT,
        node("large", "mm.default", self="a", mat2="c"),
        node("both", "cat.default", tensors=["y", "large"], dim=1),
    ]
    small, large = (inputs["a"].double() @ inputs[name].double() for name in "bc")
    factor = 1 + 100 * max(roundoff(dtype), 1e-6)
    found = [
        check(nodes, inputs, torch.cat([one, large], 1).to(dtype), backend=TORCH) for one in (small, small * factor)
    ]
    assert [one.faulty for one in found] == [False, True]


@pytest.mark.parametrize("share", [0.2, 0.97])
@pytest.mark.parametrize("allowed", [None, 1e-3])
def test_a_mask_that_is_added_to_an_output_hides_nothing(share, allowed):
    mask = (torch.rand(32, 64, generator=torch.Generator().manual_seed(0)) < share) * -1e9
    inputs, nodes = operands() | {"mask": mask}, [*PRODUCT, node("s", "add.Tensor", self="y", other="mask")]
    exact = (inputs["a"].double() @ inputs["b"].double()).float()
    found = [check(nodes, inputs, y + mask, allowed, backend=TORCH).faulty for y in (exact, exact * 1.002)]
    assert found == [False, True]


def test_a_function_is_accurate_beside_one_and_not_beside_its_tail():
    x, nodes = torch.linspace(-20, 5, 256), [node("y", "sigmoid.default", self="x")]
    by_tanh = (x / 2).tanh() / 2 + 0.5
    assert [check(nodes, {"x": x}, y).faulty for y in (by_tanh, by_tanh + (x < -10) * 1e-4)] == [False, True]


# No bound that nothing can exceed


def chaotic(layers):
    """Each layer multiplies the error of the one before by about 20."""
    nodes, value = [], "x"
    for layer in range(layers):
        nodes += [
            node(f"m{layer}", "mul.Tensor", self=value, other=30.0),
            node(f"s{layer}", "sin.default", self=f"m{layer}"),
        ]
        value = f"s{layer}"
    y = x = normal(256)
    for _ in range(layers):
        y = (y * 30).sin()
    return nodes, {"x": x}, y


def test_what_only_a_bound_of_over_a_tenth_would_pass_has_no_verdict():
    nodes, inputs, y = chaotic(16)
    found = [check(nodes, inputs, y * factor, backend=TORCH) for factor in (1, 0.95, 0.8, 0, 9)]
    assert [one.faulty for one in found] == [False, False, None, None, True]
    assert found[1].allowed == 0.1
    assert found[3].unknown.need is Need.TAPS


def test_a_chaotic_delegate_is_not_blamed_for_one_element_that_no_run_moved():
    nodes, inputs, y = chaotic(16)
    last = nodes[-1].name
    nodes += [node("shifted", "add.Tensor", self=last, other="bias"), node("r", "relu.default", self="shifted")]
    inputs["bias"] = changed(torch.zeros(256), 0, -2)
    found = check(nodes, inputs, changed((y + inputs["bias"]).relu(), 0, 0.1), backend=TORCH)
    assert (found.faulty, found.unknown.need) == (None, Need.TAPS)


def test_one_operator_whose_result_is_all_rounding_is_sound():
    x = normal(16, 64)
    x -= x.mean(1, keepdim=True)
    found = check(
        [node("y", "sum.dim_IntList", self="x", dim=[1])], {"x": x}, summed_in_order(x, torch.ones(64, 1))[:, 0]
    )
    assert (found.faulty, found.introduced > 0.1) == (False, True)


# Steps


def test_a_tiny_integer_delegate_may_flip_one_step_and_no_more():
    inputs = operands(rows=2, length=16, columns=8)
    inputs["b"] /= 4
    inputs["c"] = normal(8, 4, seed=2)
    nodes = [*PRODUCT, node("q", QUANTIZE, input="y", **INT8), node("d", DEQUANTIZE, input="q", **INT8)]
    nodes.append(node("z", "mm.default", self="d", mat2="c"))
    steps = quantized(inputs["a"] @ inputs["b"]).float()
    outputs = [
        one * INT8["scale"] @ inputs["c"] for one in (changed(steps, (0, 0), steps[0, 0] + 1), steps + 4 * normal(2, 8))
    ]
    assert [check(nodes, inputs, output, backend="XnnpackBackend").faulty for output in outputs] == [False, True]


def test_the_share_of_flipped_steps_follows_the_backend():
    inputs, nodes = operands(rows=64, length=16), [*PRODUCT, node("q", QUANTIZE, input="y", **INT8)]
    inputs["b"] /= 4

    def faulty(noise, backend):
        output = quantized(inputs["a"] @ inputs["b"] + noise * INT8["scale"] * normal(64, 64, seed=2))
        return check(nodes, inputs, output, backend=backend).faulty

    assert [faulty(noise, "XnnpackBackend") for noise in (0.02, 0.08)] == [False, True]
    assert [faulty(noise, "EthosUBackend") for noise in (0.2, 0.8)] == [False, True]


@pytest.mark.parametrize(("count", "flips", "faulty"), [(16, 3, False), (256, 60, True)])
def test_a_small_tensor_may_flip_a_few_steps_and_not_many(count, flips, faulty):
    nodes = [node("y", "mul.Tensor", self="x", other=INT8["scale"]), node("q", QUANTIZE, input="y", **INT8)]
    x = torch.linspace(-20, 20, count)
    output = quantized(x * INT8["scale"])
    output[:flips] += 1
    assert check(nodes, {"x": x}, output, backend="XnnpackBackend").faulty == faulty


def test_a_tie_reaches_a_few_roundings_from_the_step():
    nodes = [node("a", "mul.Tensor", self="x", other=1.0), node("y", "gt.Scalar", self="a", other=1.0)]
    flipped = torch.tensor([False])
    faulty = [check(nodes, {"x": torch.tensor([1 + gap])}, flipped, backend=TORCH).faulty for gap in (2e-6, 1e-5)]
    assert faulty == [False, True]


# What it costs


def test_the_simulator_does_not_give_up_after_a_few_lucky_runs(monkeypatch):
    def lucky_at_first(subgraph, value, seed, strength):
        return subgraph.expected + (1e-3 if seed > 3 else 2e-4 if strength > 1 else 0)

    monkeypatch.setattr(verdict, "simulate", lucky_at_first)
    inputs = operands(rows=1, columns=1)
    assert check(PRODUCT, inputs, inputs["a"] @ inputs["b"] + 1e-3, backend=TORCH).faulty is False


@pytest.mark.parametrize(("error", "most_runs"), [(0, 0), (1, 4), (2e-2, 12), (None, 32)])
def test_the_simulator_runs_only_as_often_as_the_verdict_needs(monkeypatch, error, most_runs):
    runs, simulate = [], verdict.simulate
    monkeypatch.setattr(verdict, "simulate", lambda *arguments: runs.append(1) or simulate(*arguments))
    inputs = operands(torch.float16)
    y = inputs["a"] @ inputs["b"]
    output = changed(y, (0, 0), math.nan) if error is None else y * (1 + error)
    assert check(PRODUCT, inputs, output, backend=TORCH).faulty == (error != 0)
    assert len(runs) <= most_runs
