"""Two tensors side by side, and what a page keeps of them: pooled maps, histograms and the worst elements.

A page is shared, so no part of a summary may amount to a whole tensor, however small that is.
"""

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from inspector.accuracy.judging.output import JudgedOutput
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.numerics.blocks import numeric
from inspector.numerics.magnitudes import errors_of, widened

_ROWS, _COLUMNS, _BINS, _WORST = 32, 40, 41, 6
_MOST_INPUTS = 3
_ONE_IN = 8  # of a tensor's elements, at most one in so many is listed
_LEAST_MAPPED = 16  # elements
_LEAST_DISTINCT = 2 * _BINS  # values for a histogram. With fewer, its bars would stand for single values
_SAMPLE = 4096


@dataclass(frozen=True)
class Contrast:
    actual: torch.Tensor
    expected: torch.Tensor
    wrong: torch.Tensor
    inputs: dict[str, torch.Tensor]  # those that line up with the output, element for element

    @classmethod
    def judged(cls, output: JudgedOutput) -> "Contrast":
        subgraph = output.subgraph
        return cls(subgraph.actual, subgraph.expected, output.wrong_elements(), _lined_up(subgraph))

    @cached_property
    def errors(self) -> torch.Tensor:
        return errors_of(self.actual, self.expected)

    def worst(self, count: int) -> pd.DataFrame:
        """The elements with the largest errors; 0 asks for all that differ."""
        errors = self.errors.flatten()
        differing = int(errors.count_nonzero())
        return self._elements(errors.topk(min(count or differing, differing)).indices)

    def nonfinite(self, count: int) -> pd.DataFrame:
        """The device's first NaNs or, if it has none, its first infinities."""
        values = numeric(self.actual).flatten().double()
        places = (values.isnan() if values.isnan().any() else values.isinf()).nonzero().flatten()
        return self._elements(places[: count or None])

    def _elements(self, chosen: torch.Tensor) -> pd.DataFrame:
        sides = {"device": self.actual, "reference": self.expected, "error": self.errors, "wrong": self.wrong}
        sides |= self.inputs
        shape = numeric(self.actual).shape or (1,)
        indices = np.stack(np.unravel_index(chosen.cpu().numpy(), shape), -1).tolist()
        columns = {name: numeric(side).flatten()[chosen].tolist() for name, side in sides.items()}
        return pd.DataFrame({"index": indices, **columns})


@dataclass(frozen=True)
class TensorSummary:
    count: int
    differing: int
    wrong: int
    nonfinite: int  # on the device
    maps: list[dict[str, Any]]
    errors: dict[str, Any] | None  # a histogram
    values: dict[str, Any] | None  # another
    worst: pd.DataFrame  # with fewer rows than `_WORST`, or none, if the tensor is small
    first_nonfinite: pd.DataFrame | None


def summarise(contrast: Contrast) -> TensorSummary:
    actual, expected, errors = widened(contrast.actual), widened(contrast.expected), contrast.errors
    nonfinite, differing = actual.numel() - len(_finite(actual)), int(errors.count_nonzero())
    most_rows = errors.numel() // _ONE_IN
    broken_rows = min(_WORST, nonfinite, most_rows)
    worst_rows = min(_WORST, differing, most_rows - broken_rows)
    # An operand that is broadcast may be far smaller than the output.
    least_size = _ONE_IN * (broken_rows + worst_rows)
    small = [name for name, operand in contrast.inputs.items() if _stored_count(operand) < least_size]
    is_varied = _is_varied(expected) or _is_varied(actual)
    return TensorSummary(
        count=errors.numel(),
        differing=differing,
        wrong=int(contrast.wrong.count_nonzero()),
        nonfinite=nonfinite,
        maps=_maps(errors) if differing and errors.numel() >= _LEAST_MAPPED else [],
        errors=_histogram({"device - reference": actual - expected}) if differing and is_varied else None,
        values=_histogram({"device": actual, "reference": expected}) if is_varied else None,
        worst=contrast.worst(_WORST).head(worst_rows).drop(columns=small),
        first_nonfinite=contrast.nonfinite(broken_rows).drop(columns=small) if broken_rows else None,
    )


def _stored_count(tensor: torch.Tensor) -> int:
    """How many elements it had before it was broadcast."""
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _is_varied(tensor: torch.Tensor) -> bool:
    """Counting distinct values takes a sort, and the first few nearly always settle it."""
    flat = tensor.flatten()
    return any(len(np.unique(_finite(part).cpu().numpy())) >= _LEAST_DISTINCT for part in (flat[:_SAMPLE], flat))


def _lined_up(subgraph: Subgraph) -> dict[str, torch.Tensor]:
    """The inputs of an element-wise operator, broadcast as it broadcasts them. Inside a delegate they are replayed."""
    if not subgraph.node.info.is_elementwise:
        return {}
    inputs = {name: subgraph.recompute(value=name) for name in subgraph.node.inputs[:_MOST_INPUTS]}
    # Copies, since a weight is mapped from a file that may be saved again.
    copies = {name: value.clone() for name, value in inputs.items() if torch.is_tensor(value)}
    return {name: value.broadcast_to(subgraph.actual.shape) for name, value in copies.items()}


def _maps(errors: torch.Tensor) -> list[dict[str, Any]]:
    last = errors.ndim - 1
    if not last:
        return [_map(errors[None], "", "index")]
    plane = _map(errors.reshape(-1, *errors.shape[-2:]).amax(0), f"dimension {last - 1}", f"dimension {last}")
    if errors.ndim < 4:
        return [plane]
    return [plane, _map(errors.amax(0).flatten(1), "dimension 1 (channel)", "position in the rest")]


def _map(errors: torch.Tensor, down: str, across: str) -> dict[str, Any]:
    """Each cell has the worst error that it covers, in hundredths of the peak; None for a one-sided NaN or Inf.

    A cell covers at least two rows and two columns. Errors can be the very values of an image that was negated, or
    of a bias that was left out.
    """
    rows, columns = errors.shape
    block = min(rows, max(2, math.ceil(rows / _ROWS))), min(columns, max(2, math.ceil(columns / _COLUMNS)))
    pooled = functional.max_pool2d(errors[None], block, ceil_mode=True)[0].double()
    peak = float(pooled.nan_to_num(0, 0).max())
    shares = (pooled / (peak or 1) * 100).ceil().tolist()  # up, so that no error reads as none
    cells = [[int(share) if math.isfinite(share) else None for share in row] for row in shares]
    return {"cells": cells, "peak": float(f"{peak:.3g}"), "block": block, "down": down, "across": across}


def _finite(values: torch.Tensor) -> torch.Tensor:
    """Flat. Picking elements is slow, and a finite sum shows that there is no need."""
    return values.flatten() if values.sum().isfinite() else values[values.isfinite()]


def _histogram(sides: dict[str, torch.Tensor]) -> dict[str, Any] | None:
    """Of the finite values, on bins that the sides share."""
    finite = {name: _finite(values) for name, values in sides.items()}
    ends = [float(end) for values in finite.values() if len(values) for end in values.aminmax()]
    if not ends:
        return None
    low, width = _bins(min(ends), max(ends))
    counts = {}
    for name, values in finite.items():
        wide = values.to(torch.float64, copy=True)
        bins = wide.div_(width).sub_(low / width) if width else wide.zero_()
        counts[name] = bins.clamp_(0, _BINS - 1).to(torch.uint8).bincount().tolist()
    return {"low": low, "width": width, "counts": counts}


def _bins(least: float, greatest: float) -> tuple[float, float]:
    """Where the first starts, and their width. Both are round numbers, so that neither end is an element's value."""
    width = greatest / _BINS - least / _BINS
    if width < sys.float_info.min:
        return float(f"{least:.3g}"), 0.0
    step = 10.0 ** (math.floor(math.log10(width)) - 1)
    return least - least % step, (math.floor(width / step) + 2) * step
