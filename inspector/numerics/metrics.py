"""Every metric of one pair of tensors, from one pass over blocks widened to float64.

Metrics cover the pairs of elements in which both are finite. docs/reference.md defines the edges.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Elements a block. Its few float64 working arrays fit a core's second-level cache.
BLOCK = 1 << 14

# (rtol, atol) by element type: the defaults of torch.testing.assert_close. Other types must match exactly.
_CLOSE = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


@dataclass(frozen=True)
class Metrics:
    max_abs: float
    mean_abs: float
    max_rel: float
    mse: float
    rel_l2: float
    snr_db: float
    cosine: float
    pcc: float
    mismatches: int
    nonfinite: int


METRICS = tuple(column.name for column in fields(Metrics))


def measure(actual: torch.Tensor, expected: torch.Tensor) -> Metrics:
    if actual.shape != expected.shape:
        raise ValueError(f"shapes differ: {tuple(actual.shape)} and {tuple(expected.shape)}")
    rtol, atol = _CLOSE.get(actual.dtype, (0.0, 0.0))
    actual, expected = numeric(actual), numeric(expected)
    sums = _Sums(rtol, atol, _unit(actual, expected))
    exact = not actual.is_floating_point() and not expected.is_floating_point()
    with np.errstate(all="ignore"):
        for a, e in zip(_blocks(actual), _blocks(expected), strict=True):
            if exact and max(a.itemsize, e.itemsize) == 8:
                sums.add_wide_integers(a, e)
            else:
                sums.add(a.astype(np.float64), e.astype(np.float64))
    return sums.metrics()


def mismatched(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The elements that `mismatches` counts."""
    if not actual.is_floating_point():
        return actual != expected
    return ~torch.isclose(actual.double(), expected.double(), *_CLOSE.get(actual.dtype, (0.0, 0.0)), equal_nan=True)


def identical(first: Any, second: Any) -> bool:
    """Whether two tensors or numbers are the same in every element, NaN being the same as NaN."""
    first, second = torch.as_tensor(first), torch.as_tensor(second)
    if first.shape != second.shape:
        return False
    metrics = measure(first, second)
    return not metrics.mismatches and not metrics.max_abs > 0


def numeric(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as real numbers."""
    tensor = tensor.detach()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.view(torch.uint16) if tensor.dtype == torch.bits16 else tensor


def _blocks(tensor: torch.Tensor) -> Iterator[NDArray[Any]]:
    flat = tensor.reshape(-1)
    beyond_numpy = flat.is_floating_point() and flat.dtype not in (torch.float32, torch.float64)
    for start in range(0, len(flat), 64 * BLOCK):
        part = flat[start : start + 64 * BLOCK].cpu()
        array = (part.float() if beyond_numpy else part).numpy()
        for first in range(0, len(array), BLOCK):
            yield array[first : first + BLOCK]


def _unit(*tensors: torch.Tensor) -> float:
    """A power of two to count in, so that squares of float64 values neither overflow nor vanish."""
    if all(tensor.dtype != torch.float64 for tensor in tensors):
        return 1.0
    blocks = (block.astype(np.float64) for tensor in tensors for block in _blocks(tensor))
    largest = max((np.abs(block).max(where=np.isfinite(block), initial=0.0) for block in blocks), default=0.0)
    return math.ldexp(1.0, math.frexp(largest)[1] - 1) if largest else 1.0


def _distance(a: NDArray[Any], b: NDArray[Any]) -> Floats:
    """a - b for 64-bit integers, subtracted before it is rounded: float64 cannot tell 2^53 from 2^53 + 1."""
    a, b = (side if side.itemsize == 8 else side.astype(np.int64) for side in (a, b))
    high = (a >> 32).astype(np.float64) - (b >> 32).astype(np.float64)
    low = (a & 0xFFFFFFFF).astype(np.float64) - (b & 0xFFFFFFFF).astype(np.float64)
    difference: Floats = high * 2.0**32 + low
    return difference


class _Sums:
    def __init__(self, rtol: float, atol: float, unit: float) -> None:
        self.rtol, self.atol, self.unit = rtol, atol / unit, unit
        self.count = self.mismatches = self.nonfinite = 0
        self.max_abs = self.max_rel = 0.0
        # Sums of |d|, d², a², e², ae; then of x, y, x², y², xy, where x and y are a and e less a pivot.
        self.totals = np.zeros(10)
        self.pivots: tuple[Any, Any] | None = None

    def add(self, a: Floats, e: Floats) -> None:
        if self.unit != 1:
            a, e = a / self.unit, e / self.unit
        difference = a - e
        if not math.isfinite(difference.sum()):
            finite = np.isfinite(a) & np.isfinite(e)
            alike = (a == e) | (np.isnan(a) & np.isnan(e))
            self.nonfinite += int(np.count_nonzero(~finite))
            self.mismatches += int(np.count_nonzero(~finite & ~alike))
            a, e, difference = a[finite], e[finite], difference[finite]
        if len(a):
            pivot_a, pivot_e = self._pivots(a, e)
            self._accumulate(a, e, difference, a - pivot_a, e - pivot_e)

    def add_wide_integers(self, a: NDArray[Any], e: NDArray[Any]) -> None:
        pivot_a, pivot_e = self._pivots(a, e)
        centred = _distance(a, pivot_a), _distance(e, pivot_e)
        self._accumulate(a.astype(np.float64), e.astype(np.float64), _distance(a, e), *centred)

    def _pivots(self, a: NDArray[Any], e: NDArray[Any]) -> tuple[Any, Any]:
        # A typical element of each. Less that, a large mean cannot swamp the variance, and a constant is exactly 0.
        if self.pivots is None:
            middle = min(len(a), 31) // 2
            self.pivots = np.sort(a[:31])[middle : middle + 1], np.sort(e[:31])[middle : middle + 1]
        return self.pivots

    def _accumulate(self, a: Floats, e: Floats, difference: Floats, x: Floats, y: Floats) -> None:
        error, size = np.abs(difference), np.abs(e)
        self.count += len(a)
        self.totals += (error.sum(), error @ error, a @ a, e @ e, a @ e, x.sum(), y.sum(), x @ x, y @ y, x @ y)
        largest = float(error.max())
        self.max_abs = max(self.max_abs, largest)
        if largest > 0:
            self.max_rel = max(self.max_rel, float(np.fmax.reduce(error / size)))  # fmax passes over 0 / 0
        if largest > self.atol:
            self.mismatches += int(np.count_nonzero(error > self.atol + self.rtol * size))

    def metrics(self) -> Metrics:
        if not self.count:
            nan = math.nan
            return Metrics(nan, nan, nan, nan, nan, nan, nan, nan, self.mismatches, self.nonfinite)
        total_abs, dd, aa, ee, ae, x, y, xx, yy, xy = self.totals.tolist()
        n, equal = self.count, self.max_abs == 0
        rel_l2 = 0.0 if equal else math.sqrt(dd) / math.sqrt(ee) if ee else math.inf
        return Metrics(
            max_abs=self.max_abs * self.unit,
            mean_abs=total_abs / n * self.unit,
            max_rel=self.max_rel,
            mse=dd / n * self.unit * self.unit,
            rel_l2=rel_l2,
            snr_db=-20 * math.log10(rel_l2) if rel_l2 else math.inf,
            cosine=1.0 if equal else _correlation(ae, aa, ee),
            pcc=1.0 if equal else _correlation(xy - x * y / n, xx - x * x / n, yy - y * y / n),
            mismatches=self.mismatches,
            nonfinite=self.nonfinite,
        )


def _correlation(cross: float, first: float, second: float) -> float:
    if first <= 0 or second <= 0:
        return math.nan
    return max(-1.0, min(1.0, cross / (math.sqrt(first) * math.sqrt(second))))
