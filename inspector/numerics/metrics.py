"""Every metric of one pair of tensors, from one pass over blocks widened to float64.

Metrics cover the pairs of elements in which both are finite. docs/reference.md defines the edges.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import torch

from inspector.numerics.blocks import Chunk, Chunks, as_tensor, difference
from inspector.numerics.closeness import Closeness
from inspector.numerics.layouts import to_bytes
from inspector.numerics.magnitudes import errors_of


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


_NO_ERROR = Metrics(0.0, 0.0, 0.0, 0.0, 0.0, snr_db=math.inf, cosine=1.0, pcc=1.0, mismatches=0, nonfinite=0)


def measure(actual: torch.Tensor, expected: torch.Tensor) -> Metrics:
    if _are_equal_and_finite(actual, expected):  # as most results of exact and elementwise operators are
        return _NO_ERROR
    return Scan(actual, expected, Closeness.default(actual.dtype)).metrics()


def _are_equal_and_finite(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """A quick test for the commonest type. It may miss a pair, which then takes the whole pass."""
    if not (actual.dtype == expected.dtype == torch.float32 and actual.device == expected.device and actual.numel()):
        return False
    return torch.equal(actual, expected) and bool(actual.sum().isfinite())


def identical(first: Any, second: Any) -> bool:
    """Whether two tensors or numbers are the same in every element, NaN being the same as NaN."""
    first, second = as_tensor(first), as_tensor(second)
    return first.shape == second.shape and not Scan(first, second, Closeness(0, 0)).mismatches


def digest(value: Any) -> bytes:
    """Equal for tensors of one shape and the same bits, and for equal numbers and lists."""
    if isinstance(value, list):
        return b"".join(map(digest, value))
    if not torch.is_tensor(value):
        return repr(value).encode()
    raw = to_bytes(value).numpy()
    return hashlib.sha1(raw.data, usedforsecurity=False).digest() + repr(tuple(value.shape)).encode()


class Scan:
    """The pass itself. It notes each block's peaks, so that the worst elements can be found in a few blocks."""

    def __init__(self, actual: torch.Tensor, expected: torch.Tensor, closeness: Closeness) -> None:
        if actual.shape != expected.shape:
            raise ValueError(f"shapes differ: {tuple(actual.shape)} and {tuple(expected.shape)}")
        self.blocks, self.closeness = Chunks(actual, expected), closeness
        self.mismatches = self.nonfinite = self.nonfinite_mismatches = 0
        self.needed_atol = 0.0
        self.abs_peaks: list[float] = []
        self.rel_peaks: list[float] = []
        self.broken_blocks: set[int] = set()  # those with a mismatch of NaN or Inf
        # Sums of |d|, d², a², e², ae; then of x, y, x², y², xy, where x and y are a and e less a pivot.
        self._totals = [0.0] * 10
        self._unit = self._find_unit()
        self._pivots: list[torch.Tensor] | None = None
        for index in range(len(self.blocks)):
            self._add(index)

    def metrics(self) -> Metrics:
        n, nan = len(self.blocks.sides[0]) - self.nonfinite, math.nan
        if not n:
            return Metrics(nan, nan, nan, nan, nan, nan, nan, nan, self.mismatches, self.nonfinite)
        total_abs, dd, aa, ee, ae, x, y, xx, yy, xy = self._totals
        equal = max(self.abs_peaks) == 0
        rel_l2 = 0.0 if equal else math.sqrt(dd) / math.sqrt(ee) if ee else math.inf
        return Metrics(
            max_abs=max(self.abs_peaks),
            mean_abs=total_abs / n * self._unit,
            max_rel=max(self.rel_peaks),
            mse=dd / n * self._unit * self._unit,
            rel_l2=rel_l2,
            snr_db=-20 * math.log10(rel_l2) if rel_l2 else math.inf,
            cosine=1.0 if equal else _correlation(ae, aa, ee),
            pcc=1.0 if equal else _correlation(xy - x * y / n, xx - x * x / n, yy - y * y / n),
            mismatches=self.mismatches,
            nonfinite=self.nonfinite,
        )

    def _add(self, index: int) -> None:
        block = self.blocks.widened(index)
        if not math.isfinite(largest := float(block.error.amax())):
            block = self._finite_part(block, index)
            largest = float(block.error.amax()) if len(block.error) else 0.0
        self.abs_peaks.append(largest)
        self.rel_peaks.append(_largest_ratio(block) if largest else 0.0)
        if largest > self.closeness.atol:
            needed = self.closeness.needed_atol(block.error, block.size, out=block.spare)
            if (most := float(needed.amax())) > self.closeness.atol:
                self.needed_atol = max(self.needed_atol, most)
                self.mismatches += int(needed.gt_(self.closeness.atol).sum())
        if len(block.error):
            self._totals = [
                total + float(part) for total, part in zip(self._totals, self._sums(block, index), strict=True)
            ]

    def _finite_part(self, block: Chunk, index: int) -> Chunk:
        finite = block.actual.isfinite() & block.expected.isfinite()
        broken = int(self.closeness.nonfinite_mismatches(block.actual, block.expected).sum())
        self.nonfinite += int((~finite).sum())
        self.nonfinite_mismatches += broken
        self.mismatches += broken
        self.broken_blocks |= {index} if broken else set()
        return Chunk(*(array[finite] for array in vars(block).values()))

    def _sums(self, block: Chunk, index: int) -> list[torch.Tensor]:
        a, e, error = block.actual, block.expected, block.error
        if self._unit != 1:
            a, e, error = a / self._unit, e / self._unit, error / self._unit
        products = [a.dot(a), e.dot(e), a.dot(e)]
        sides = self.blocks.raw(index) if self.blocks.wide_integers else [a, e]
        if self._pivots is None:
            self._pivots = _pivots(sides, [a, e])
        if not self._pivots:
            return [error.sum(), error.dot(error), *products, a.sum(), e.sum(), *products]
        subtract = difference if self.blocks.wide_integers else torch.Tensor.sub_
        x, y = (subtract(side, pivot) for side, pivot in zip(sides, self._pivots, strict=True))
        return [error.sum(), error.dot(error), *products, x.sum(), y.sum(), x.dot(x), y.dot(y), x.dot(y)]

    def _find_unit(self) -> float:
        """A power of two to count in, so that squares of float64 values neither overflow nor vanish."""
        if all(side.dtype != torch.float64 for side in self.blocks.sides):
            return 1.0
        parts = (part for index in range(len(self.blocks)) for part in self.blocks.raw(index))
        largest = max((float(part.double().nan_to_num(0, 0, 0).abs().amax()) for part in parts), default=0.0)
        return 1.0 if 1e-100 < largest < 1e100 or not largest else math.ldexp(1.0, math.frexp(largest)[1] - 1)


def _pivots(sides: list[torch.Tensor], widened: list[torch.Tensor]) -> list[torch.Tensor]:
    """A typical element of each side. Less that, a large mean cannot swamp the variance, and a constant is exactly 0.

    None are needed where the first elements already vary by a fair share of their size.
    """
    samples = [side[:31].tolist() for side in widened]
    if all(max(sample) - min(sample) > 0.5 * max(map(abs, sample)) for sample in samples):
        return []
    middles = [sample.index(sorted(sample)[len(sample) // 2]) for sample in samples]
    return [side[middle : middle + 1].clone() for side, middle in zip(sides, middles, strict=True)]


def _largest_ratio(block: Chunk) -> float:
    ratio = torch.div(block.error, block.size, out=block.spare)
    largest = float(ratio.amax())
    return float(ratio.nan_to_num_(0, math.inf).amax()) if math.isnan(largest) else largest  # 0 / 0 is no error


def _correlation(cross: float, first: float, second: float) -> float:
    if first <= 0 or second <= 0:
        return math.nan
    return max(-1.0, min(1.0, cross / (math.sqrt(first) * math.sqrt(second))))


def relative_error(actual: Any, expected: Any) -> float:
    """Relative, and infinite for another shape or a NaN or Inf on one side. A value that is not known has none."""
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        return 0.0
    if actual.shape != expected.shape:
        return 0.0 if actual.numel() == expected.numel() == 1 and actual.item() == expected.item() else math.inf
    metrics = measure(actual, expected)
    if metrics.nonfinite and errors_of(actual, expected).isinf().any():
        return math.inf
    return 0.0 if math.isnan(metrics.rel_l2) else metrics.rel_l2
