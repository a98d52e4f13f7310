"""The report's pictures of time, quantization, tokens and memory, as data."""

from typing import Any

import numpy as np
import pandas as pd

from inspector.profiling.memory import Memory
from inspector.profiling.timeline import Slices
from inspector.render import palette
from inspector.render.html.tables import plotted
from inspector.render.memory import arena_rectangles
from inspector.render.text import byte_size, cell, module_name
from inspector.render.time_rows import drawn_time, module_times, operator_times, timeline_rows
from inspector.render.tokens import colour_range, error_grid
from inspector.tokens.generation import Generation

MOST_BARS, _DEEPEST = 15, 8


def time_bars(profile: pd.DataFrame) -> dict[str, Any]:
    """Several groupings, for the reader to choose from. The `first` is the finest whose bars name most of the time."""
    modules = profile["within"].dropna().unique() if "within" in profile else []
    deepest = max((len(module.split(".")) for module in modules if module), default=0)
    views = {"module": module_times(profile, None, MOST_BARS)} if deepest else {}
    views |= {
        f"module, to depth {depth}": module_times(profile, depth, MOST_BARS)
        for depth in range(min(deepest - 1, _DEEPEST), 0, -1)
    }
    views["operator type"] = operator_times(profile, MOST_BARS)
    return {
        "axis": drawn_time(profile)[1],
        "stacked": True,
        "first": int(
            np.argmax([times.to_numpy()[MOST_BARS:].sum() < times.to_numpy().sum() / 4 for times in views.values()])
        ),
        "views": [{"title": title, **_bars(times, palette.KINDS)} for title, times in views.items()],
    }


def impact_bars(parts: pd.DataFrame) -> dict[str, Any]:
    """`parts` has a row for each layer, and a column for its weights and one for its activations."""
    view = {"title": "layer", **_bars(parts.head(MOST_BARS), palette.QUANTIZED)}
    return {
        "axis": "relative L2 error in the outputs, with all else in float",
        "stacked": False,
        "first": 0,
        "views": [view],
    }


def _bars(frame: pd.DataFrame, kinds: dict[str, tuple[str, str]]) -> dict[str, Any]:
    series = [
        {"name": name, "colour": colour, "values": plotted(frame[kind])}
        for kind, (name, colour) in kinds.items()
        if kind in frame
    ]
    return {"labels": [cell(label) for label in frame.index], "series": series}


def timeline(run: Slices, unit: str, ticks_per_unit: float) -> dict[str, Any]:
    rows, lanes = timeline_rows(run, ticks_per_unit)
    series = [
        {
            "name": name,
            "colour": colour,
            "start": plotted(own["start"], digits=9),
            "length": plotted(own["length"], digits=6),
            "lane": own["lane"].tolist(),
            "label": [cell(label) for label in own["label"]],
            "module": ["" if pd.isna(module) else cell(module_name(module)) for module in own["module"]],
        }
        for kind, (name, colour) in palette.KINDS.items()
        if len(own := rows[rows["kind"] == kind])
    ]
    return {"unit": unit, "lanes": lanes, "series": series}


def token_grid(found: Generation) -> dict[str, Any] | None:
    grid = error_grid(found)
    if grid.isna().all(axis=None):
        return None
    return {
        "layers": [cell(name) for name in grid.index],
        "runs": found.runs["run"].tolist(),
        "errors": [plotted(row, digits=3) for _, row in grid.iterrows()],
        "range": colour_range(grid),
        "differing": found.runs["run"][~found.runs["top1_agrees"].fillna(True)].tolist(),
    }


def arena(found: Memory, method: str) -> dict[str, Any]:
    rows, height = arena_rectangles(found, method)
    series = [
        {
            "name": name,
            "colour": colour,
            **{
                key: own[key].astype(float).tolist()
                for key in ("first_instruction", "last_instruction", "bottom", "bytes")
            },
            "label": [cell(label) for label in own["label"]],
            "size": [byte_size(size) for size in own["bytes"]],
        }
        for look, (name, colour) in palette.MEMORY.items()
        if len(own := rows[rows["look"] == look])
    ]
    return {"height": height, "series": series}
