"""Decides what an error map shows. A tensor of any rank is seen as batch items of channels of planes."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn import functional

from inspector.numerics.blocks import numeric
from inspector.render.text import counted

_MOST_ITEMS, _MOST_CHANNELS = 4, 4


@dataclass(frozen=True)
class Plane:
    title: str
    kind: Literal["counts", "differences", "flips"]
    values: torch.Tensor  # 0 where nothing is wrong
    peak: float  # the largest finite value in its batch item

    def pooled(self, rows: int, columns: int) -> tuple[torch.Tensor, tuple[int, int]]:
        """At most so many cells, each with the worst value that it covers, and how many it covers."""
        block = math.ceil(self.values.shape[0] / rows), math.ceil(self.values.shape[1] / columns)
        sizes = self.values.abs().nan_to_num(math.inf, math.inf)[None]
        _, places = functional.max_pool2d(sizes, block, ceil_mode=True, return_indices=True)
        return self.values.flatten()[places[0]], block


@dataclass(frozen=True)
class Layout:
    items_hit: list[bool]
    planes: list[Plane]
    left_out: list[str]
    foot: str


def lay_out(actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor) -> Layout:
    if not actual.numel():
        return Layout([], [], [], "The tensor has no elements.")
    a, e = numeric(actual).double(), numeric(expected).double()
    difference = (a - e).masked_fill((a == e) | (a.isnan() & e.isnan()), 0)
    is_bool = actual.dtype == torch.bool
    items, flags = _as_items(difference.masked_fill(~wrong, 0)), _as_items(wrong)
    hit = flags.flatten(1).any(1)
    indices, planes, left_out = hit.nonzero().flatten().tolist(), [], []
    for index in indices[:_MOST_ITEMS]:
        item = [f"item {index}"] if len(items) > 1 else []
        channels, total = flags[index].flatten(1).any(1).nonzero().flatten().tolist(), flags.shape[1]
        if len(channels) == total > 1:
            planes.append(
                Plane(", ".join([*item, f"all {total} channels"]), "counts", flags[index].sum(0).double(), total)
            )
            continue
        peak = float(items[index].nan_to_num(0, 0, 0).abs().max())
        for channel in channels[:_MOST_CHANNELS]:
            title = ", ".join([*item, f"channel {channel} of {total}"] if total > 1 else item)
            planes.append(Plane(title, "flips" if is_bool else "differences", items[index, channel], peak))
        if rest := channels[_MOST_CHANNELS:]:
            numbers = ", ".join(map(str, rest[:12])) + (", …" if len(rest) > 12 else "")
            left_out.append(", ".join([*item, f"channels {numbers}"]))
    if len(indices) > _MOST_ITEMS:
        left_out.append(counted(len(indices) - _MOST_ITEMS, "more item"))
    flips = f"{counted(int(wrong.sum()), 'flip')}: + is True in actual only, - in expected only"
    return Layout(hit.tolist(), planes, left_out, flips if is_bool else _foot(difference, e))


def _as_items(tensor: torch.Tensor) -> torch.Tensor:
    """N, C, H, W. Depth and any further dimensions are stacked in H."""
    if tensor.ndim >= 4:
        return tensor.flatten(2, -2)
    if tensor.ndim == 3:
        return tensor.unsqueeze(1)
    return tensor.reshape(1, 1, -1, tensor.shape[-1] if tensor.ndim else 1)


def _foot(difference: torch.Tensor, expected: torch.Tensor) -> str:
    errors, finite = difference[difference.isfinite()].abs(), expected[expected.isfinite()]
    if not len(errors) or not len(finite):
        return "No pair of elements is finite."
    span = float(finite.max() - finite.min())
    figures = {"mean": errors.mean(), "median": errors.median(), "largest": errors.max(), "smallest": errors.min()}
    if not span:
        return "Error: " + ", ".join(f"{name} {float(value):.2g}" for name, value in figures.items())
    shares = ", ".join(f"{name} {float(value) / span * 100:.2g}%" for name, value in figures.items())
    return f"Error over the reference's range: {shares}"
