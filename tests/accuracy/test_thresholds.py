"""Cases on either side of each threshold around the judge's bounds. `make constants` checks that they pin them."""

import math

import pytest
import torch
from graphs import checks, node, normal, trace
from test_judge import PRODUCT, changed
from torch import nn

import inspector
from inspector.accuracy.judging.hypotheses import OtherStages
from inspector.accuracy.judging.judge import judge_run
from inspector.accuracy.judging.masks import unmasked_error
from inspector.accuracy.judging.policy import Policy
from inspector.ir.finding import MEMORY, Finding, Hypothesis, Place
from inspector.numerics.regions import regions, scaled_error
from inspector.targets import eager


@pytest.mark.parametrize(("left", "is_adopted"), [(0.05, True), (0.3, False)])
def test_a_guess_must_explain_nine_tenths_of_an_error(left, is_adopted):
    inputs = {"a": normal(8, 16), "b": normal(16, 8, seed=1)}
    run = trace(PRODUCT, inputs, {"y": 1.5 * inputs["a"] @ inputs["b"]})
    finding = Finding(MEMORY, Place(), "scaled", "", "")
    guess = Hypothesis(finding, {"a": inputs["a"] * (1.5 - left / 2)}, is_guess=True)
    stages = OtherStages(memory=lambda subgraph: [guess])
    (check,) = judge_run(run, Policy.stated(0.2, None), stages=stages).checks.values()
    assert (check.finding is finding, check.faulty) == (is_adopted, not is_adopted)


def test_a_guess_that_only_brings_a_nan_explains_nothing():
    inputs, nodes = (
        {"a": normal(8, 16), "b": normal(16, 8, seed=1)},
        [*PRODUCT, node("z", "zeros_like.default", self="y")],
    )
    run = trace(nodes, inputs, {"y": 1.5 * inputs["a"] @ inputs["b"], "z": torch.zeros(8, 8)})
    guess = Hypothesis(Finding(MEMORY, Place(), "overwritten", "", ""), {"a": inputs["a"] * math.nan}, is_guess=True)
    assert judge_run(run, Policy(), stages=OtherStages(memory=lambda subgraph: [guess])).checks["y", 0].faulty


@pytest.mark.parametrize(
    ("actual", "expected", "is_mask"), [(-65504, -2e8, True), (-65504, -5e7, False), (-1e4, -1e9, False)]
)
def test_a_mask_may_differ_by_type_and_a_large_number_may_not(actual, expected, is_mask):
    assert (unmasked_error(torch.tensor([1.0, actual]), torch.tensor([1.0, expected])) == 0) == is_mask


@pytest.mark.parametrize(("error", "faulty"), [(0.003, False), (0.03, True)])
def test_a_lost_infinity_is_a_fault_once_an_output_moves_by_a_percent(error, faulty):
    x = changed(torch.ones(4), 0, math.inf)
    nodes = [node("r", "relu.default", self="x"), node("y", "reciprocal.default", self="r")]
    finite = changed(x, 0, 1 / (error * math.sqrt(3)))
    assert checks(trace(nodes, {"x": x}, {"r": finite, "y": 1 / finite}))["r", 0].faulty == faulty


@pytest.mark.parametrize(
    ("dtype", "offset", "verdict"),
    [
        (torch.float16, 24, "healthy"),
        (torch.float16, 200, "faulty"),
        (torch.bfloat16, 12, "healthy"),
        (torch.bfloat16, 100, "faulty"),
    ],
)
def test_a_narrow_type_may_cost_an_output_a_few_percent(dtype, offset, verdict):
    class Shifted(nn.Module):
        def forward(self, x):
            return (x + offset) - offset

    assert inspector.locate(Shifted(), normal(16, 16), on=eager(dtype=dtype)).verdict == verdict


# Regions


def with_small_rows(factor, count=1, width=16):
    tensor = normal(16, width).sign() * (0.05 + normal(16, width, seed=1).abs()) * 20
    tensor[:count] *= factor
    return tensor


def names(tensor):
    return [region.name for region in regions(tensor)][1:]


def test_a_slice_is_a_region_if_it_is_small_long_and_mostly_not_zero():
    row = "index 0 of dimension 0"
    assert row in names(with_small_rows(1 / 20))
    assert row not in names(with_small_rows(1 / 3))
    assert row not in names(with_small_rows(1 / 20, width=4))
    assert row not in names(changed(with_small_rows(1 / 20), (0, slice(1, None)), 0))


@pytest.mark.parametrize(
    ("small", "count", "is_region"), [(1 / 16, 16, True), (1 / 4, 64, False), (1 / 128, 2, False), (1 / 256, 2, True)]
)
def test_values_are_a_region_below_a_gap_that_is_no_chance(small, count, is_region):
    assert bool(names(torch.cat([torch.ones(64), torch.full([count], small)]) * 1024)) == is_region


@pytest.mark.parametrize(("large", "error"), [(1e4, 0.1), (2e3, 0.025)])
def test_a_region_gets_four_times_the_tolerance_unless_it_lies_beside_a_mask(large, error):
    expected = torch.cat([torch.full([16], -large), torch.ones(16)])
    assert scaled_error(changed(expected, slice(16, None), 1.1), expected) == pytest.approx(error, rel=0.01)


def test_a_tail_is_judged_as_no_smaller_than_a_32nd():
    expected = torch.cat([torch.ones(16), torch.full([16], 1e-6)])
    assert scaled_error(changed(expected, slice(16, None), 1e-3), expected) == pytest.approx(32e-3 / 4, rel=0.01)


def test_a_tensor_has_at_most_16_regions():
    scales = 1e5 ** torch.arange(30.0, dtype=torch.float64)
    assert len(list(regions(scales.repeat_interleave(2)))) == 16


@pytest.mark.parametrize(("size", "share", "verdict"), [(1e-2, 0.04, "healthy"), (1e-3, 0.3, "faulty")])
def test_an_erf_has_the_rounding_of_one_unless_that_swamps_it(size, share, verdict):
    class Erf(torch.nn.Module):
        def forward(self, x):
            return x.erf()

    generator = torch.Generator().manual_seed(0)
    x, noise = (size * torch.randn(16, 16, generator=generator) for _ in range(2))

    def target(program):
        return lambda x: (x.erf() + share * noise).half()

    assert inspector.locate(Erf(), x.half(), on=target, precision=torch.float16).verdict == verdict
