"""A bar for each row of a frame."""

import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray

from inspector.exceptions import InspectorError
from inspector.numerics.names import LIKENESSES, METRICS
from inspector.render import palette
from inspector.render.errors import as_delegates, at_fault, empty_outputs, is_marked, suspect
from inspector.render.exports import numeric_column
from inspector.render.figures import style
from inspector.render.text import counted, module_name, number, short_op, shortened

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_MOST_NAMED = 60  # with more rows, an overview takes over and names only those that matter
_MOST_FAULTS, _MOST_WORST = 12, 6  # named in an overview
_SHORTEST_NAME, _LONGEST_NAME = 16, 56
_ROW_HEIGHT, _MARGINS = 0.115, 0.9  # inches: the least that a named row needs, and the legend with the axis
_NAME_LETTERS, _CAPTION_LETTERS = 6, 9  # for each inch of width, which leaves about half of it to the bars
_OURS = "inspector bars"  # the id of what `_draw` adds
_NEAR_ONE = ("cosine", "pcc")  # even where much is wrong, so what is drawn is their distance from 1
_MARKS = {"faulty": "faulty", "finding": "has a finding"}
_MEANINGS = {
    "introduced": "introduced (the relative L2 error that an operator adds)",
    "rel_l2": "rel_l2 (the accumulated relative L2 error)",
    "snr_db": "snr_db (more is better)",
    "cosine": "1 - cosine",
    "pcc": "1 - pcc",
}


@dataclass(frozen=True)
class _Rows:
    values: Floats
    names: list[str]
    flagged: Flags
    flag: str  # what that means
    bounds: Floats | None  # what is allowed


def bars_figure(frame: pd.DataFrame, metric: str, ax: Axes | None, log: bool | None) -> Figure:
    numeric_column(frame, metric)  # a wrong name is the likelier mistake
    is_empty = empty_outputs(frame)
    if is_empty.all():
        raise InspectorError("the table has no rows to plot")
    frame = _with_its_groups(frame[~is_empty])
    is_long = len(frame) > _MOST_NAMED
    figure, ax = style.axes_for(ax, *((12, 4.5) if is_long else (10, 1.3 + 0.21 * len(frame))))
    _require_no_bars(ax)
    width, height = style.room_of(ax)
    is_overview = is_long or len(frame) * _ROW_HEIGHT > height - _MARGINS
    rows = _rows(frame, metric, min(_LONGEST_NAME, max(_SHORTEST_NAME, int(width * _NAME_LETTERS))))
    drawn = rows.values if rows.bounds is None else np.append(rows.values, rows.bounds[np.isfinite(rows.bounds)])
    if log is None:
        log = _spans_decades(drawn) and "unit" not in frame and metric != "snr_db"
    low, high = _limits(drawn, log)
    scale, caption = "log" if log else "linear", _axis_label(frame, metric)
    left_out = f"{counted(int(is_empty.sum()), 'empty tensor')} left out" if is_empty.any() else ""
    if is_overview:
        ax.set(yscale=scale, ylim=(low, high), xlim=(-1, len(frame)))
        ax.set_ylabel(_wrapped(caption, height))
        ax.grid(axis="y", **style.GRID)
        _number_rows(ax, frame, left_out, width)
        _name_few(ax, rows, *_notable(frame, metric, rows))
    else:
        ax.set(xscale=scale, xlim=(low, high), ylim=(len(frame) - 0.4, -0.6))
        ax.set_xlabel(_wrapped("; ".join(filter(None, [caption, left_out])), width))
        ax.grid(axis="x", **style.GRID)
        _name_all(ax, rows)
    if not log:  # in place of a power of ten in a corner, which is easily missed
        (ax.yaxis if is_overview else ax.xaxis).set_major_formatter(lambda value, _: number(value))
    _draw(ax, rows, base=low if log else 0, upright=is_overview)
    if ax.get_legend_handles_labels()[0]:
        across = max(1, int(width / 2))
        ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=across, frameon=False, fontsize=8, borderaxespad=0.2)
    return figure


def _with_its_groups(frame: pd.DataFrame) -> pd.DataFrame:
    """After `groupby` or `set_index`, the rows go by their index. An instruction's number may be a sum by then."""
    keys = [name for name in frame.index.names if name is not None and name not in frame]
    if not keys:
        return frame
    return frame.drop(columns=["instruction", "output", "iteration", "run"], errors="ignore").reset_index(keys)


def _require_no_bars(ax: Axes) -> None:
    """The names and the scale belong to one table, so a second's bars would be misread."""
    if any(artist.get_gid() == _OURS for artist in (*ax.collections, *ax.lines)):
        raise InspectorError(
            "these axes have bars already, which more would hide; give each plot its own from plt.subplots(1, 2), "
            "or call ax.clear() first"
        )


def _wrapped(caption: str, inches: float) -> str:
    return textwrap.fill(caption, max(_SHORTEST_NAME, int(inches * _CAPTION_LETTERS)))


def _rows(frame: pd.DataFrame, metric: str, name_width: int) -> _Rows:
    values = numeric_column(frame, metric)
    if metric in _NEAR_ONE:
        values = np.maximum(1 - values, 0)
    flagged = at_fault(frame)
    flag = " or ".join(words for column, words in _MARKS.items() if is_marked(frame, column).any())
    if "faulty" not in frame and {"nonfinite", "mismatches"} <= set(frame) and not flagged.any():
        flagged, flag = suspect(frame), "NaN or Inf with mismatches"
    several = {key for key in ("method", "phase", "run", "iteration") if key in frame and frame[key].nunique() > 1}
    names = [_name(row, several, name_width) for row in as_delegates(frame).to_dict("records")]
    bounds = numeric_column(frame, "allowed") if metric == "introduced" and "allowed" in frame else None
    return _Rows(values, names, flagged.to_numpy(bool), flag, bounds)


def _name(row: dict[Any, Any], several: set[str], width: int) -> str:
    text = {key: value for key, value in row.items() if isinstance(value, str)}
    op = text.get("name") if row.get("kind") in ("backend", "framework") else short_op(text.get("op"))
    if op and row.get("output"):
        op = f"{op}[{row['output']}]"
    other = next((text[key] for key in ("layer", "node", "name", "backend") if key in text), None)
    path = module_name(text.get("module")) if op or "module" in text else other
    place = next((f"{row[key]}" for key in ("instruction", "output") if not pd.isna(row.get(key))), "")
    which = [
        f"{word}{row[key]}"
        for key, word in (("method", ""), ("phase", ""), ("run", "run "), ("iteration", "pass "))
        if key in several
    ]
    op_width = width // 2 if path else width
    details = "  ".join(filter(None, [op and shortened(op, op_width, keep_end=False), place and f"#{place}", *which]))
    path_width = max(width - len(details) - 2, width // 2) if details else width
    return "  ".join(filter(None, [path and style.label(path, path_width), style.label(details, _LONGEST_NAME)]))


def _axis_label(frame: pd.DataFrame, metric: str) -> str:
    if "unit" in frame and metric not in ("share", "count", "instruction", "run", *METRICS):
        return style.label(f"{metric} ({', '.join(frame['unit'].dropna().unique())})")
    is_explained = "introduced" in frame or metric != "rel_l2"
    return _MEANINGS[metric] if metric in _MEANINGS and is_explained else style.label(metric)


def _spans_decades(values: Floats) -> bool:
    positive = values[np.isfinite(values) & (values > 0)]
    return len(positive) > 0 and not (values < 0).any() and bool(positive.max() > 300 * positive.min())


def _limits(values: Floats, log: bool) -> tuple[float, float]:
    finite = values[np.isfinite(values) & ((values > 0) | (not log))]
    if log:
        low, high = (finite.min(), finite.max()) if len(finite) else (0.3, 3)
        margin = max(3, (high / low) ** 0.08)
        return low / margin, high * margin
    low, high = finite.min(initial=0), finite.max(initial=0)
    high = high if high > low else 1
    span = high - low
    # An infinite bar must stand clear of the longest finite one.
    below, above = (0.15 if infinity in values else 0.08 for infinity in (-np.inf, np.inf))
    return low - span * below * (low < 0 or -np.inf in values), high + span * above


def _draw(ax: Axes, rows: _Rows, base: float, upright: bool) -> None:
    """Each point is made as (value, row), and turned over if the bars stand upright."""
    values, flagged, places = rows.values, rows.flagged, np.arange(len(rows.values))
    ends = np.clip(values, *(ax.get_ylim() if upright else ax.get_xlim()))
    turn, half = -1 if upright else 1, 0.5 if len(values) > 300 else 0.38
    has_bar = ~np.isnan(values) & (ends != base) & (values != 0)
    for chosen, look in (
        (np.isposinf(values) & ~flagged, {"color": palette.SKY, "alpha": 0.3, "linewidth": 0, "label": "infinite"}),
        (np.isneginf(values) & ~flagged, {"color": palette.ORANGE, "linewidth": 0, "label": "minus infinite"}),
        (has_bar & np.isfinite(values) & ~flagged, {"color": palette.BLUE, "linewidth": 0.3}),
        # The outline keeps a bar visible when it is thinner than a pixel.
        (has_bar & flagged, {"color": palette.VERMILION, "linewidth": 1.5 if upright else 0.3, "label": rows.flag}),
    ):
        if chosen.any():
            first, last, end = places[chosen] - half, places[chosen] + half, ends[chosen]
            start = np.full(len(end), base)
            corners = np.stack([[start, first], [end, first], [end, last], [start, last]]).transpose(2, 0, 1)
            bars = PolyCollection(list(corners[..., ::turn]), gid=_OURS, **look)  # type: ignore[arg-type]
            ax.add_collection(bars, autolim=False)

    size = 5 if not upright else 3 if len(values) < 300 else 1.5
    at_base = np.full(len(values), base)
    marks = []
    for has_none, marker, legend in ((np.isnan(values), "x", "no value"), (values == 0, "o", "exactly 0")):
        marks.append((has_none & ~flagged, at_base, marker, palette.GREY, legend))
        marks.append((has_none & flagged, at_base, marker, palette.VERMILION, f"{rows.flag}; {legend}"))
    if rows.bounds is not None:
        has_bound = np.isfinite(rows.bounds) & (rows.bounds > 0)
        marks.append((has_bound, rows.bounds, "_" if upright else "|", palette.GREY, "allowed"))
    for chosen, where, marker, colour, legend in marks:
        if chosen.any():
            points = (where[chosen], places[chosen])[::turn]
            length = 1.8 * size if legend == "allowed" else size
            ax.plot(*points, marker, color=colour, markersize=length, clip_on=False, label=legend, gid=_OURS)


def _name_all(ax: Axes, rows: _Rows) -> None:
    places = range(len(rows.values))
    ax.set_yticks(places, rows.names, fontsize=8)
    ax.tick_params(axis="y", length=0, pad=6)
    right = ax.secondary_yaxis("right")
    right.set_ticks(places, [number(value) for value in rows.values], fontsize=8)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)
    for row in np.flatnonzero(rows.flagged):
        for side in (ax, right):
            side.get_yticklabels()[row].set(color=palette.VERMILION, fontweight="bold")


def _number_rows(ax: Axes, frame: pd.DataFrame, left_out: str, width: float) -> None:
    is_run = "instruction" in frame and frame["instruction"].dropna().is_monotonic_increasing
    ticks = {row: str(at) for row, at in enumerate(frame["instruction"] if is_run else range(len(frame)))}
    ax.xaxis.set_major_locator(MaxNLocator(max(2, int(width)), integer=True))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda row, _: ticks.get(row, "").replace("<NA>", "")))
    caption = f"{'instruction' if is_run else 'row'}, with a bar for each of {len(frame):,} rows"
    ax.set_xlabel(_wrapped("; ".join(filter(None, [caption, left_out])), width))


def _notable(frame: pd.DataFrame, metric: str, rows: _Rows) -> tuple[str, list[int]]:
    """A heading, and the rows to name: those at fault or, if none is, the worst that are more than rounding."""
    worst_first = np.argsort(rows.values if metric in LIKENESSES and metric not in _NEAR_ONE else -rows.values)
    if count := int(rows.flagged.sum()):
        chosen = worst_first[rows.flagged[worst_first]][:_MOST_FAULTS]
        heading = rows.flag[0].upper() + rows.flag[1:]
        return heading + (f": the worst {len(chosen)} of {count:,}" if count > len(chosen) else ""), sorted(chosen)
    stands_out = ~np.isnan(rows.values) & ((rows.values != 0) | (metric == "snr_db"))
    if {"faulty", "allowed", "rel_l2"} <= set(frame) and frame["faulty"].notna().any():
        bounds = numeric_column(frame, "allowed")
        stands_out &= numeric_column(frame, "rel_l2") > bounds[np.isfinite(bounds)].max(initial=0)
        if metric in ("introduced", "allowed") or not stands_out.any():
            return "No row is faulty", []
    return "The worst", sorted(worst_first[stands_out[worst_first]][:_MOST_WORST])


def _name_few(ax: Axes, rows: _Rows, heading: str, chosen: list[int]) -> None:
    """Numbers the chosen bars, and lists their names beside the plot. Neighbours share one label."""
    colour = palette.VERMILION if rows.flagged.any() else palette.GREY
    tips = np.clip(np.nan_to_num(rows.values, nan=-np.inf), *ax.get_ylim())
    neighbours: list[list[int]] = []
    for row in chosen:
        if neighbours and row - neighbours[-1][-1] < len(tips) / 25:
            neighbours[-1].append(row)
        else:
            neighbours.append([row])
    for group in neighbours:
        first, last = chosen.index(group[0]) + 1, chosen.index(group[-1]) + 1
        ax.annotate(
            str(first) if first == last else f"{first}-{last}",
            ((group[0] + group[-1]) / 2, tips[group].max()),
            xytext=(0, 9),
            textcoords="offset points",
            ha="center",
            va="center",
            fontsize=8,
            fontweight="bold",
            color="white",
            bbox={"boxstyle": "round,pad=0.25", "facecolor": colour, "linewidth": 0},
        )
    ax.text(1.02, 1, heading, transform=ax.transAxes, va="top", fontsize=9, fontweight="bold")
    key = [f"{index}. {rows.names[row]}: {number(rows.values[row])}" for index, row in enumerate(chosen, 1)]
    ax.annotate(
        "\n".join(key), (1.02, 1), (0, -18), "axes fraction", "offset points", va="top", fontsize=8, linespacing=1.7
    )
