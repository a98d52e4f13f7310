import math
from dataclasses import asdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inspector.numerics.blocks import BLOCK
from inspector.numerics.closeness import Closeness
from inspector.numerics.metrics import Scan, measure

INF, NAN = math.inf, math.nan


def metrics(actual, expected, dtype=torch.float32):
    return asdict(measure(torch.tensor(actual, dtype=dtype), torch.tensor(expected, dtype=dtype)))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    size=st.sampled_from([3, 50, BLOCK, 2 * BLOCK + 5]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    mean=st.sampled_from([0, 1, 20]),
    seed=st.integers(0, 1000),
)
def test_metrics_agree_with_their_plain_statements(size, dtype, mean, seed):
    noise = torch.randn(2, size, generator=torch.Generator().manual_seed(seed))
    expected, actual = (3 * noise[0] + mean).to(dtype), (3 * noise[0] + mean + noise[1]).to(dtype)
    a, e = actual.double().numpy(), expected.double().numpy()
    error = np.abs(a - e)
    assert asdict(measure(actual, expected)) == pytest.approx(
        {
            "max_abs": error.max(),
            "mean_abs": error.mean(),
            "max_rel": float((torch.tensor(error) / torch.tensor(e).abs()).max()),
            "mse": (error**2).mean(),
            "rel_l2": np.linalg.norm(error) / np.linalg.norm(e),
            "snr_db": 10 * np.log10((e**2).sum() / (error**2).sum()),
            "cosine": a @ e / np.linalg.norm(a) / np.linalg.norm(e),
            "pcc": np.corrcoef(a, e)[0, 1],
            "mismatches": int((~np.isclose(a, e, *torch.testing._comparison.default_tolerances(dtype))).sum()),
            "nonfinite": 0,
        },
        rel=1e-9,
    )


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "wanted"),
    [
        ([], [], torch.float32, {"mse": NAN, "cosine": NAN, "snr_db": NAN, "mismatches": 0, "nonfinite": 0}),
        ([0, 0], [0, 0], torch.float32, {"rel_l2": 0, "max_rel": 0, "snr_db": INF, "cosine": 1, "pcc": 1}),
        ([1, 0], [0, 0], torch.float32, {"rel_l2": INF, "max_rel": INF, "snr_db": -INF, "cosine": NAN}),
        ([0, 0], [1, 2], torch.float32, {"rel_l2": 1, "snr_db": 0, "cosine": NAN, "pcc": NAN}),
        ([0.1] * 3, [1, 2, 3], torch.float32, {"pcc": NAN}),
        ([1, 2, 3], [0.1] * 3, torch.float64, {"pcc": NAN}),
        ([2, 2], [3, 3], torch.float32, {"pcc": NAN, "cosine": 1, "mismatches": 2}),
        ([True, False], [True, True], torch.bool, {"mse": 0.5, "mismatches": 1}),
        ([0], [255], torch.uint8, {"mse": 65025, "max_abs": 255}),
        ([-128], [127], torch.int8, {"max_abs": 255}),
        ([2**53 + 1, 5], [2**53, 5], torch.int64, {"max_abs": 1, "mse": 0.5, "mismatches": 1}),
        ([2**62 + 1, 2**62 + 2], [2**62 + 2, 2**62 + 1], torch.int64, {"pcc": -1, "mismatches": 2}),
        ([2**63 - 1], [-(2**63)], torch.int64, {"max_abs": 2.0**64}),
        ([2**64 - 1], [2**64 - 2], torch.uint64, {"max_abs": 1}),
        ([NAN, 1, 4], [NAN, 1, 2], torch.float32, {"mse": 2, "nonfinite": 1, "mismatches": 1}),
        ([NAN, 1], [0, 1], torch.float32, {"max_abs": 0, "nonfinite": 1, "mismatches": 1}),
        ([INF, -INF], [INF, INF], torch.float32, {"max_abs": NAN, "nonfinite": 2, "mismatches": 1}),
        ([60000], [-60000], torch.float16, {"max_abs": 120000}),
        ([2e200, 0], [1e200, 0], torch.float64, {"rel_l2": 1, "cosine": 1, "max_abs": 1e200}),
        ([2e-200, 0], [1e-200, 0], torch.float64, {"rel_l2": 1, "pcc": 1}),
        ([1e9 + 1, 1e9 + 2, 1e9 + 3], [1e9 + 3, 1e9 + 2, 1e9 + 1], torch.float64, {"pcc": -1}),
        ([1, 2], [1, 4], torch.float8_e5m2, {"max_abs": 2}),
    ],
)
def test_edges(actual, expected, dtype, wanted):
    found = metrics(actual, expected, dtype)
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, nan_ok=True, rel=1e-12, abs=0)


def test_elements_pair_by_index_not_by_memory_order():
    tensor = torch.arange(24.0).reshape(1, 2, 3, 4)
    assert measure(tensor.to(memory_format=torch.channels_last), tensor).max_abs == 0


def test_shapes_never_broadcast():
    with pytest.raises(ValueError, match="shapes differ"):
        measure(torch.ones(2, 1), torch.ones(2))


@pytest.mark.parametrize("values", [[1.5, -2.0], [0.0, 0.0], [1.0, math.inf], [3e38, 3e38], []])
def test_the_quick_way_for_equal_tensors_gives_what_the_whole_pass_does(values):
    tensor = torch.tensor(values)
    whole = Scan(tensor, tensor.clone(), Closeness.default(tensor.dtype)).metrics()
    assert repr(measure(tensor, tensor.clone())) == repr(whole)
