"""A text map of where in a tensor the errors lie.

A tensor of any rank is seen as batch items of channels of planes. Planes too large to print are pooled.
"""

import math

import torch
from torch.nn import functional

from inspector.numerics.metrics import numeric
from inspector.views.text import WIDTH, counted

_CELL = 4
_MOST_COLUMNS, _MOST_ROWS = (WIDTH - 8) // _CELL, 16
_MOST_ITEMS, _MOST_CHANNELS = 4, 4
_CLEAN = "·"


def error_map(actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor) -> str:
    if not actual.numel():
        return "The tensor has no elements."
    a, e = numeric(actual).double(), numeric(expected).double()
    difference = (a - e).masked_fill((a == e) | (a.isnan() & e.isnan()), 0)
    if not wrong.any():
        return "\n".join(["No element is wrong.", _foot(difference, e)])
    is_bool = actual.dtype == torch.bool
    items, flags = _as_items(difference.masked_fill(~wrong, 0)), _as_items(wrong)
    hit = flags.flatten(1).any(1)
    lines = []
    if len(items) > 1:
        marks = "".join("x" if flag else _CLEAN for flag in hit.tolist())
        more = "…" * (len(marks) > 64)
        lines += [f"{int(hit.sum())} of {len(items)} batch items have errors: {marks[:64]}{more}"]
    indices = hit.nonzero().flatten().tolist()
    for index in indices[:_MOST_ITEMS]:
        lines += _item(items[index], flags[index], f"item {index}, " if len(items) > 1 else "", is_bool)
    if len(indices) > _MOST_ITEMS:
        lines.append(f"… and {counted(len(indices) - _MOST_ITEMS, 'more item')}")
    flips = f"{counted(int(wrong.sum()), 'flip')}: + is True on the device only, - in the reference only"
    return "\n".join([*lines, flips if is_bool else _foot(difference, e)])


def _as_items(tensor: torch.Tensor) -> torch.Tensor:
    """N, C, H, W. Depth and any further dimensions are stacked in H."""
    if tensor.ndim >= 4:
        return tensor.flatten(2, -2)
    if tensor.ndim == 3:
        return tensor.unsqueeze(1)
    return tensor.reshape(1, 1, -1, tensor.shape[-1] if tensor.ndim else 1)


def _item(differences: torch.Tensor, wrong: torch.Tensor, title: str, is_bool: bool) -> list[str]:
    channels = wrong.flatten(1).any(1).nonzero().flatten().tolist()
    if len(channels) == len(wrong) > 1:
        return _plane(wrong.sum(0).double(), f"{title}all {len(wrong)} channels have errors; how many, by position", 1)
    finite = differences.nan_to_num(0, 0, 0).abs().max().item()
    exponent = math.floor(math.log10(finite)) - 1 if finite else 0
    lines = []
    for channel in channels[:_MOST_CHANNELS]:
        name = f"{title}channel {channel} of {len(wrong)}, " if len(wrong) > 1 else title
        what = "flips" if is_bool else f"device - reference, in units of 1e{exponent}"
        lines += _plane(differences[channel], f"{name}{what}", None if is_bool else 10.0**exponent)
    if rest := channels[_MOST_CHANNELS:]:
        lines.append(f"… and channels {', '.join(map(str, rest[:12]))}{', …' * (len(rest) > 12)}")
    return lines


def _plane(values: torch.Tensor, title: str, unit: float | None) -> list[str]:
    """Each cell shows the largest value that it covers. Without a `unit`, only its sign."""
    block = math.ceil(values.shape[0] / _MOST_ROWS), math.ceil(values.shape[1] / _MOST_COLUMNS)
    sizes = values.abs().nan_to_num(math.inf, math.inf)[None]
    _, places = functional.max_pool2d(sizes, block, ceil_mode=True, return_indices=True)
    cells = values.flatten()[places[0]].tolist()
    pooled = f" (the worst of each {block[0]}x{block[1]})" if block != (1, 1) else ""
    starts = [column * block[1] for column in range(len(cells[0]))]
    every = math.ceil((len(str(starts[-1])) + 1) / _CELL)  # long numbers label every other column
    header = "".join(f"{start:>{_CELL * (every if index else 1)}}" for index, start in enumerate(starts[::every]))
    rows = [
        f"{index * block[0]:>6} |" + "".join(f"{_cell(value, unit):>{_CELL}}" for value in row)
        for index, row in enumerate(cells)
    ]
    return ["", f"{title[0].upper()}{title[1:]}{pooled}:", " " * 8 + header, *rows]


def _cell(value: float, unit: float | None) -> str:
    if value == 0:
        return _CLEAN
    if unit is None:
        return "+" if value > 0 else "-"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf"
    scaled = round(value / unit)
    return str(scaled) if abs(scaled) < 1000 and scaled > -100 else "-99" if scaled < 0 else "1k+"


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
