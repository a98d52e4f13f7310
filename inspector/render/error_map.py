"""A text map of where in a tensor the errors lie."""

import math

import torch

from inspector.render.error_planes import Plane, lay_out
from inspector.render.text import WIDTH, paragraph

_CELL = 4
_MOST_COLUMNS, _MOST_ROWS, _MOST_MARKS = (WIDTH - 8) // _CELL, 16, 56
_CLEAN = "·"


def error_map(actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor) -> str:
    layout = lay_out(actual, expected, wrong)
    hit, lines = layout.items_hit, []
    if hit and not any(hit):
        lines.append("No element is wrong.")
    elif len(hit) > 1:
        marks = "".join("x" if flag else _CLEAN for flag in hit[:_MOST_MARKS])
        if len(hit) > _MOST_MARKS:
            marks += "…"
        lines.append(f"{sum(hit)} of {len(hit)} batch items have errors: {marks}")
    lines += [line for plane in layout.planes for line in _lines(plane)]
    return "\n".join([*lines, *(paragraph(f"… and {text}") for text in layout.left_out), layout.foot])


def _lines(plane: Plane) -> list[str]:
    exponent = math.floor(math.log10(plane.peak)) - 1 if plane.peak else 0
    what, unit = {
        "counts": ("how many are wrong at each position", 1.0),
        "differences": (f"actual - expected, in units of 1e{exponent}", 10.0**exponent),
        "flips": ("flips", None),
    }[plane.kind]
    cells, block = plane.pooled(_MOST_ROWS, _MOST_COLUMNS)
    title = ", ".join(filter(None, [plane.title, what]))
    title += f" (the worst of each {block[0]}x{block[1]})" if block != (1, 1) else ""
    starts = [column * block[1] for column in range(cells.shape[1])]
    every = math.ceil((len(str(starts[-1])) + 1) / _CELL)  # long numbers label every other column
    header = "".join(f"{start:>{_CELL * (every if index else 1)}}" for index, start in enumerate(starts[::every]))
    rows = [
        f"{index * block[0]:>6} |" + "".join(f"{_cell(value, unit):>{_CELL}}" for value in row)
        for index, row in enumerate(cells.tolist())
    ]
    return ["", paragraph(f"{title[0].upper()}{title[1:]}:"), " " * 8 + header, *rows]


def _cell(value: float, unit: float | None) -> str:
    if value == 0:
        return _CLEAN
    if unit is None:
        return "+" if value > 0 else "-"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf"
    scaled = round(value / unit)
    return str(scaled) if abs(scaled) < 1000 and scaled > -100 else "-99" if scaled < 0 else "1k+"
