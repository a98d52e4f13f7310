"""Finds the regions of a tensor whose values are far smaller than the rest, so that each is judged at its own scale.

The relative error of a whole tensor is that of its largest values. Beside a mask of -1e9, or boxes in pixels, scores
can be anything. Regions are chosen from the expected tensor alone, so an error cannot move its own bound.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from inspector.numerics.blocks import numeric
from inspector.numerics.magnitudes import is_inexact
from inspector.numerics.metrics import relative_error

# Slices that are smaller than their tensor by less than this are not hidden from its error, even in bfloat16, whose
# tolerance times 8 is 0.4, where zeros are off by 1.
_SMALLER = 8
# A slice of fewer elements is often small by chance, and its error is then still the size of its neighbours'.
_FEWEST_ELEMENTS = 8
# A slice that is mostly zeros is a ReLU's channel that hardly fires. It is small by cancellation, and not in scale.
_LEAST_NONZERO = 0.25
# Of values of one scale, k fall below a gap of a factor g about once in g**k tensors.
_LEAST_GAP, _CHANCE_OF_A_GAP = 4, 1e-4
# The smallest mask in use is BERT's -10,000, which is -9,984 in bfloat16. Masks are set, so they round nothing else.
_MASK = 9e3
# The tails of a softmax or a sigmoid turn the absolute error of their inputs into a relative one. So a region may be
# off by more than a whole tensor. In bfloat16 that makes 0.2, which is still a fifth of what zeros give.
_SLACK = 4
# A region counts as no smaller than this share of 1, or of the tensor's peak if that is less. With the tolerance of a
# quantized tensor, that allows 1/160: a probability that is rounded to 8 bits is off by 1/512 at most.
_LEAST_SCALE = 1 / 32
_MOST_REGIONS = 16  # each costs a few passes over the tensor

_Found = tuple[str, torch.Tensor, bool]  # a region's name, its elements, and whether a gap parts it from the rest


@dataclass(frozen=True)
class Region:
    name: str
    elements: torch.Tensor  # true for those that it has
    scale: float  # the root mean square of the expected values, or the least that counts
    noise: float  # what float32 leaves where the tensor's largest values cancel
    slack: float
    # Where slices come in all sizes, the small ones may be so by cancellation, and keep the rounding of this scale.
    inherited_scale: float = 0

    def error(self, actual: torch.Tensor, expected: torch.Tensor) -> float:
        """The relative L2 error. NaN and Inf are left out."""
        difference = (_real(actual) - _real(expected)).nan_to_num_(0, 0, 0)
        return _root_mean_square(difference, self.elements) / self.scale

    def allowed(self, tolerance: float) -> float:
        """`tolerance` is that of a whole tensor."""
        return max(self._leeway * tolerance, self.noise / self.scale)

    def least_tolerance(self, error: float) -> float:
        """That of a whole tensor, by which this error of the region is allowed."""
        return error / self._leeway if error > self.allowed(0) else 0.0

    @property
    def _leeway(self) -> float:
        return max(self.slack, self.inherited_scale / self.scale)


def scaled_error(actual: Any, expected: Any) -> float:
    """As `relative_error`, but the least tolerance that each region of the tensor passes, and not only the whole."""
    whole = relative_error(actual, expected)
    if not (0 < whole < math.inf and is_inexact(expected)):
        return whole
    errors = ((region, region.error(actual, expected)) for region in list(regions(expected))[1:])
    return max([whole, *(region.least_tolerance(error) for region, error in errors)])


def regions(expected: torch.Tensor) -> Iterator[Region]:
    """The whole tensor, and then its small regions. There are none if it is all zeros."""
    sizes = _real(expected).abs()
    finite = sizes.isfinite()
    sizes.nan_to_num_(0, 0, 0)
    if not sizes.any():
        return
    peak = float(sizes.where(sizes < _MASK, 0).max())
    least_scale, noise = _LEAST_SCALE * min(peak or 1, 1), torch.finfo(torch.float32).eps * peak
    found = [Region("all its values", finite, _root_mean_square(sizes, finite), noise, slack=1)]
    for parent in found:  # it grows
        yield parent
        if parent.scale <= least_scale:
            continue
        own = sizes.where(parent.elements, 0)
        for name, elements, stands_apart in (*_below_a_gap(own, parent), *_small_slices(own, parent)):
            if len(found) == _MOST_REGIONS or any(torch.equal(elements, other.elements) for other in found):
                continue
            lacks_only_masks = bool((own[parent.elements & ~elements] >= _MASK).all())
            slack = parent.slack if lacks_only_masks else _SLACK
            scale = max(_root_mean_square(sizes, elements), least_scale)
            inherited = 0 if stands_apart else max(parent.inherited_scale, parent.scale / _SMALLER)
            found.append(Region(name, elements, scale, noise, slack, inherited))


def _below_a_gap(sizes: torch.Tensor, parent: Region) -> Iterator[_Found]:
    """The elements below the highest gap in size that is no chance. They may lie anywhere, as under a causal mask."""
    nonzero = sizes[sizes > 0]
    exponents = torch.frexp(nonzero).exponent
    lowest = int(exponents.min())
    counts = torch.bincount(exponents - lowest).tolist()
    octaves = [octave for octave, count in enumerate(counts) if count]
    for lower, upper in reversed(list(pairwise(octaves))):
        gap = upper - lower - 1  # in octaves, at the least
        is_chance = gap * sum(counts[: lower + 1]) < -math.log2(_CHANCE_OF_A_GAP)
        if gap >= math.log2(_LEAST_GAP) and not is_chance:
            bound = 2.0 ** (lowest + lower)
            yield f"the values under {bound:.3g}", parent.elements & (sizes < bound), True
            return
    zeros = parent.elements & (sizes == 0)
    if float(nonzero.min()) >= _MASK and zeros.any():
        yield "the zeros beside its mask", zeros, True


def _small_slices(sizes: torch.Tensor, parent: Region) -> Iterator[_Found]:
    """Along each dimension, the slices that are far smaller than the rest, taken together."""
    for dim in range(sizes.ndim):
        others = [other for other in range(sizes.ndim) if other != dim]
        if not 1 < sizes.shape[dim] <= sizes.numel() // _FEWEST_ELEMENTS:
            continue
        counts = parent.elements.sum(others, keepdim=True)
        scales = torch.linalg.vector_norm(sizes, dim=others, keepdim=True, dtype=torch.float64) / counts.sqrt()
        is_small = (scales < parent.scale / _SMALLER) & (counts >= _FEWEST_ELEMENTS)
        if not is_small.any():
            continue
        stands_apart = bool(scales[is_small].max() * _SMALLER < scales[scales >= parent.scale / _SMALLER].min())
        is_small &= (sizes > 0).sum(others, keepdim=True) >= _LEAST_NONZERO * counts
        if indices := is_small.flatten().nonzero().flatten().tolist():
            yield f"{_index_words(indices)} of dimension {dim}", parent.elements & is_small, stands_apart


def _index_words(indices: list[int]) -> str:
    first, last = indices[0], indices[-1]
    if first == last:
        return f"index {first}"
    if last - first + 1 == len(indices):
        return f"indices {first} to {last}"
    return f"{len(indices):,} small slices"


def _real(tensor: torch.Tensor) -> torch.Tensor:
    real = numeric(tensor)
    return real if real.dtype == torch.float64 else real.float()


def _root_mean_square(values: torch.Tensor, elements: torch.Tensor) -> float:
    chosen = values[elements]
    peak = float(chosen.abs().max())
    if not peak:
        return 0.0
    # The square of float64's own mask overflows.
    return peak * (float(torch.linalg.vector_norm(chosen / peak, dtype=torch.float64)) / math.sqrt(len(chosen)))
