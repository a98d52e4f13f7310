import collections
import dataclasses
import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import inspector
from inspector import InspectorError, Tolerance, assert_close, compare
from inspector.numerics.blocks import BLOCK
from inspector.testing import make_tensor

NAN, INF = math.nan, math.inf
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
t = torch.tensor
Output = dataclasses.make_dataclass("Output", ["logits"])

properties = settings(max_examples=150, deadline=None, derandomize=True)
numbers = st.one_of(st.floats(-1e4, 1e4, width=32), st.sampled_from([0.0, NAN, INF, -INF, 2.0**-17, 1.0]))
pairs = st.integers(1, 12).flatmap(lambda size: arrays.arrays(np.float32, (2, size), elements=numbers))


@properties
@given(pairs, st.sampled_from(FLOATS), st.sampled_from([0, 1e-7, 1e-5, 1e-3, 1e-2, 1]), st.booleans())
def test_the_default_verdict_is_that_of_torch_isclose(pair, dtype, closeness, equal_nan):
    expected = t(pair[0]).to(dtype)
    actual = torch.where(t(pair[1]).isfinite(), t(pair[0]) + closeness * t(pair[1]) / 1e3, t(pair[1])).to(dtype)
    rtol, atol = torch.testing._comparison.default_tolerances(dtype)
    close = torch.isclose(actual.double(), expected.double(), rtol, atol, equal_nan=True)
    close &= equal_nan | (actual.isfinite() & expected.isfinite())
    comparison = compare(actual, expected, equal_nan=equal_nan)
    assert (comparison.passed, comparison.mismatches) == (bool(close.all()), int((~close).sum()))


@properties
@given(pairs)
def test_each_metric_is_its_plain_statement_over_the_finite_pairs(pair):
    comparison, finite = compare(*pair), np.isfinite(pair).all(0)
    a, e = pair[:, finite].astype(np.float64)
    assert comparison.nonfinite == (~finite).sum()
    if not finite.any() or (a == e).all():
        assert comparison.rel_l2 == 0 if finite.any() else math.isnan(comparison.rel_l2)
        return
    error = np.abs(a - e)
    with np.errstate(all="ignore"):
        plain = {
            "max_abs": error.max(),
            "mean_abs": error.mean(),
            "max_rel": np.nanmax(error / np.abs(e)),
            "mse": (error**2).mean(),
            "rel_l2": np.linalg.norm(error) / np.linalg.norm(e),
            "snr_db": 10 * np.log10((e**2).sum() / (error**2).sum()),
            "cosine": a @ e / np.linalg.norm(a) / np.linalg.norm(e),
            "pcc": np.corrcoef(a, e)[0, 1] if np.ptp(a) and np.ptp(e) else NAN,
        }
    assert {name: comparison.metrics[name] for name in plain} == pytest.approx(plain, rel=1e-9, abs=1e-12, nan_ok=True)


@properties
@given(
    pairs,
    st.sampled_from(
        [
            {},
            {"atol": 0.1, "rtol": 0.1, "combine": "both"},
            {"qtol": 1, "scale": 0.5},
            {"pcc": 0.99},
            {"rel_l2": 0.01, "atol": 1},
        ]
    ),
)
def test_the_tolerance_that_a_failure_names_passes_and_little_less_does_not(pair, stated):
    change = compare(*pair, **stated).would_pass
    if change is not None:
        assert compare(*pair, **(stated | change)).passed
        knob = next(iter(change))
        tighter = change[knob] + 1e-5 if knob == "pcc" else change[knob] * 0.98
        assert not compare(*pair, **(stated | change | {knob: tighter})).passed


@pytest.mark.parametrize("by", ["abs", "rel"])
def test_the_worst_elements_over_many_blocks(by):
    expected = make_tensor((3, BLOCK + 7, 5), seed=1)
    actual = expected + make_tensor(expected.shape, seed=2)
    errors = (actual.double() - expected.double()).abs() / (expected.abs() if by == "rel" else 1)
    actual[2, 9, 1] = NAN
    worst = compare(actual, expected, inputs={"x": expected * 2, "other": torch.ones(7)}).worst(by)
    assert worst["index"][0] == (2, 9, 1)
    assert worst[f"{by}_error"][1:].tolist() == pytest.approx(errors.flatten().topk(9).values.tolist())
    assert worst["actual"][1] == actual[worst["index"][1]]
    assert worst["input x"].tolist() == (worst["expected"] * 2).tolist()
    assert "input other" not in worst


@pytest.mark.parametrize(
    ("actual", "expected", "stated", "passed"),
    [
        (1.0, 1.0 + 1e-9, {}, True),
        (t([1, 2]), [1, 2], {}, True),
        (t([2**53 + 1]), t([2**53]), {}, False),
        (np.array([1.0], ">f4")[::-1], t([1.0]), {}, True),
        (t([True]), t([False]), {}, False),
        (t([1 + 1j]), t([1 + 2j]), {}, False),
        (t([1.001]).half(), t([1.0005]), {}, True),
        (torch.ones(2, 1), torch.ones(2), {}, False),
        (t([NAN, INF]), t([NAN, INF]), {}, True),
        (t([INF]), t([INF]), {"equal_nan": False}, False),
        (t([NAN, 1, 2]), t([0.0, 1, 2]), {"pcc": 0.5}, False),
        (t([1.15]), t([1.0]), {"atol": 0.1, "rtol": 0.1}, True),
        (t([1.15]), t([1.0]), {"atol": 0.1, "rtol": 0.1, "combine": "both"}, False),
        (t([10.5, 0.05]), t([10.0, 0]), {"atol": 0.1, "rtol": 0.1, "combine": "both"}, True),
        (t([5, 7]), t([4, 8]), {"qtol": 1}, True),
        (torch.arange(1, 128) * 0.1, torch.arange(127) * 0.1, {"qtol": 1, "scale": 0.1}, True),
        (t([0.2]), t([0.0]), {"qtol": 1, "scale": 0.1}, False),
        (t([1.0, 2, 3.1]), t([1.0, 2, 3]), {"pcc": 0.99, "rel_l2": 0.05, "cosine": 0.95}, True),
        (t([1.0, 2, 3.1]), t([1.0, 2, 3]), {"pcc": 0.99, "atol": 0.01}, False),
        (t([1.0, 2, 3.1]), t([1.0, 2, 3]), {"mismatches": 1}, True),
        (t([1.0, 1, 1]), t([1.0, 2, 3]), {"pcc": 0.1}, False),
        (t([127], dtype=torch.int8), t([300]), {"saturate": True}, True),
        (t([127], dtype=torch.int8), t([300]), {}, False),
        (t([65504.0]).half(), t([1e6]), {"saturate": True}, True),
        (t([12.7]), t([50.0]), {"saturate": torch.int8, "scale": 0.1}, True),
        (t([0.0, 0, 0, 1]), t([NAN, INF, 0.04, 1]), {"clean": True, "scale": 0.1}, True),
        (t([127, 0], dtype=torch.int8), t([INF, NAN]), {"clean": True}, True),
        ([], [], {}, False),
        ([1.0, 2, 3], [1.0, 2, 3.01], {"pcc": 0.99}, True),
        (t(1.0), t(1.0000001), {"pcc": 0.99}, True),
        (t(1.0), t(1.1), {"pcc": 0.99}, False),
        (t([100.0]).bfloat16(), t([100.7]), {"qtol": 1, "scale": 0.01}, False),
        (t([1.0]), t([2.0]), {"at_most": {(lambda a, e: 1): 0.1, (lambda a, e: 0): 0.1}}, False),
        (Output(t([1.0])), Output(t([2.0])), {}, False),
        ({"a": None, "b": "x"}, {"a": None, "b": "x"}, {}, True),
        ((t(1.0),), t(1.0), {}, False),
    ],
)
def test_verdicts(actual, expected, stated, passed):
    comparison = compare(actual, expected, **stated)
    assert bool(comparison) is comparison.passed is passed
    assert str(comparison).startswith("PASSED" if passed else "FAILED")


def test_a_custom_metric_is_bounded_in_its_own_direction():
    def top1(actual, expected):
        return (actual.argmax(-1) == expected.argmax(-1)).float().mean()

    actual, expected = t([[1.0, 0], [0, 1]]), t([[1.0, 0], [1, 0]])
    assert compare(actual, expected, at_least={top1: 0.5}).top1 == 0.5
    assert compare(actual, expected, at_least={top1: 0.9}).would_pass == {"top1": 0.5}
    assert not compare(actual, expected, tolerance=Tolerance(at_most={top1: 0.4}))


def test_nests_pair_by_name_and_keep_what_one_side_lacks():
    pair = collections.namedtuple("Pair", "first second")
    actual = {"a": pair(t([1.0, 2]), np.zeros(2)), "extra": 1}
    comparison = compare(actual, {"a": [t([1.0, 4]), t([0.0, 0])], "absent": 2})
    assert comparison.to_frame()[["name", "passed", "status"]].values.tolist() == [
        ["a.0", False, "compared"],
        ["a.1", True, "compared"],
        ["extra", False, "only in actual"],
        ["absent", False, "only in expected"],
    ]
    assert (comparison.max_abs, comparison.mismatch_share, comparison["a.1"].passed) == (2, 0.25, True)
    assert max(map(len, str(comparison).splitlines())) <= 100


def test_the_report():
    with pytest.raises(AssertionError) as failure:
        assert_close(t([1.0, 2.5]), t([1.0, 2.0]), inputs=t([7.0, 8.0]))
    lines = str(failure.value).splitlines()
    assert lines[:3] == [
        "FAILED: float32 2",
        "   - 1 of 2 elements (50%) are off by more than 1e-05 + 1.3e-06 * |expected|",
        "It would pass with atol=0.5, rtol=1.3e-06; or with atol=1e-05, rtol=0.25.",
    ]
    assert lines[-1].split() == ["[1]", "2.5", "2", "0.5", "0.25", "8"]


def test_other_tensor_types_come_in_through_one_hook():
    class Tile:
        def __init__(self, rows):
            self.rows = rows

    with pytest.raises(InspectorError, match="register_tensor"):
        compare(Tile([1.0]), t([1.0]))
    inspector.extend.register_tensor(Tile, lambda tile: t(tile.rows))
    assert compare([Tile([1.0])], [t([1.0])])


@pytest.mark.parametrize(
    "stated", [{"atol": -1}, {"rtol": NAN}, {"combine": "max"}, {"qtol": 1}, {"at_least": {"pcc": 1}}]
)
def test_a_tolerance_that_cannot_be_meant_is_refused(stated):
    with pytest.raises(InspectorError):
        compare(t([1.0]), t([1.0]), **stated)


def test_the_heat_map_shows_the_planes_of_the_text_map():
    expected = torch.zeros(2, 6, 300, 9)
    actual = expected.clone()
    actual[1, [2, 4], 299, 8] = t([3.0, NAN])
    comparison = compare(actual, expected)
    figure = inspector.plot.error_map(comparison)
    figure.savefig(io.BytesIO())
    first, second = figure.axes[0].child_axes
    assert first.get_title("left") == "item 1, channel 2 of 6: actual - expected"
    assert (first.images[0].get_array()[-1, -1], second.images[0].get_array().mask.sum()) == (3, 1)
    assert "Item 1, channel 4 of 6" in comparison.error_map()


INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.uint64]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2, *INTEGERS])
def test_test_tensors_are_seeded_and_stay_in_range(dtype):
    high = 1 if dtype == torch.bool else 77.7
    tensor = make_tensor((40, 5), dtype, low=0, high=high, seed=3, edges=True)
    assert (tensor.dtype, tensor.shape) == (dtype, (40, 5))
    assert 0 == tensor.double().min() < 0.8 * high <= tensor.double().max() <= high
    assert compare(tensor, make_tensor((40, 5), dtype, low=0, high=high, seed=3, edges=True), atol=0)
    assert not compare(tensor, make_tensor((40, 5), dtype, low=0, high=high, seed=4), atol=0)


def test_edge_values():
    limits, values = torch.finfo(torch.float16), make_tensor(20, torch.float16, edges=True, nonfinite=True)
    assert {limits.max, limits.min, limits.tiny, 2.0**-24, 0, -1, INF, -INF} <= set(values.tolist())
    assert values.isnan().sum() == 1
    assert {2**63 - 1, -(2**63)} <= set(make_tensor(9, torch.int64, edges=True).tolist())
    assert make_tensor((2, 3), torch.complex64).shape == (2, 3)


def test_a_comparison_keeps_its_answer_when_the_buffer_is_used_again():
    actual, expected = torch.zeros(4, 4), torch.ones(4, 4)
    comparison = inspector.compare(actual, expected)
    actual.copy_(expected)
    assert "No element is wrong" not in comparison.error_map()
    assert comparison.worst()["actual"].tolist() == [0] * 10


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unusual_tensors_are_compared_or_named():
    rows = [torch.ones(3, 4), torch.ones(2, 4)]
    for layout in (torch.strided, torch.jagged):
        actual, expected = (torch.nested.nested_tensor([rows[0], rows[1] * k], layout=layout) for k in (1, 2))
        assert inspector.compare(actual, expected).mismatches == 8
    assert inspector.compare(torch.eye(3).to_sparse(), torch.eye(3))
    labelled = [{"labels": np.array(["a", "b"]), "x": np.full(2, value)} for value in (1.0, 2.0)]
    assert inspector.compare(*labelled).mismatches == 2
    huge = torch.sparse_coo_tensor([[0], [0]], [1.0], (100_000, 100_000))
    for tensor, word in ((huge, "sparse"), (torch.ones(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), "float4")):
        with pytest.raises(inspector.InspectorError, match=word):
            inspector.compare(tensor, tensor)
