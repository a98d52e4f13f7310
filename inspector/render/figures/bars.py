"""A bar for each row of a frame."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray

from inspector.exceptions import InspectorError
from inspector.numerics.names import LIKENESSES
from inspector.render import palette
from inspector.render.errors import suspect
from inspector.render.exports import numeric_column
from inspector.render.figures import style
from inspector.render.text import module_name, number, short_op

Floats = NDArray[np.float64]

_MOST_NAMED = 60  # with more rows, an overview takes over and names only the worst
_WORST_NAMED = 12


def bars(frame: pd.DataFrame, metric: str, *, ax: Axes | None = None, log: bool | None = None) -> Figure:
    """Draws a numeric column of an error table or a profile, in the frame's order.

    Up to 60 rows are all named; of more, the worst twelve. The axis is logarithmic where errors span decades,
    unless `log` says otherwise. Infinite values reach the edge in a colour of their own, and rows with no value
    are marked as such.
    """
    values = numeric_column(frame, metric)
    if frame.empty:
        raise InspectorError("the table has no rows to plot")
    several = {key for key in ("method", "phase", "run", "iteration") if key in frame and frame[key].nunique() > 1}
    names = [_name(row, several) for row in frame.to_dict("records")]
    flagged = _flagged(frame)
    named = len(values) <= _MOST_NAMED
    figure, ax = style.axes_for(ax, 10, 1.3 + 0.21 * len(values) if named else 6.5)
    log = _spans_decades(values) and "unit" not in frame and metric not in LIKENESSES if log is None else log
    low, high = _limits(values, log)
    ax.set_xscale("log" if log else "linear")
    ax.set(xlim=(low, high), ylim=(len(values) - 0.4, -0.6), xlabel=_axis_label(frame, metric))
    ax.grid(axis="x", color="0.9")
    flag = "faulty" if "faulty" in frame else "NaN or Inf with mismatches"
    _draw(ax, values, flagged, flag, base=low if log else 0, height=0.75 if named else 1)
    if named:
        ax.set_yticks(range(len(values)), names, fontsize=8)
        ax.tick_params(axis="y", length=0)
        right = ax.secondary_yaxis("right")
        right.set_ticks(range(len(values)), [number(value) for value in values], fontsize=8, color="0.3")
        right.tick_params(length=0)
        right.spines["right"].set_visible(False)
    else:
        _name_worst(ax, values, flagged, names, lower_is_worse=metric in LIKENESSES)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=8, borderaxespad=0.2)
    return figure


def _flagged(frame: pd.DataFrame) -> NDArray[np.bool_]:
    flags = pd.Series(False, frame.index)
    if "faulty" in frame:
        flags |= frame["faulty"].fillna(False)
    elif {"nonfinite", "mismatches"} <= set(frame):
        flags |= suspect(frame)
    return flags.to_numpy(bool)


def _name(row: dict[Any, Any], several: set[str]) -> str:
    text = {key: value for key, value in row.items() if isinstance(value, str)}
    op = text.get("name") if row.get("kind") in ("backend", "framework") else short_op(text.get("op"))
    if op and row.get("output"):
        op = f"{op}[{row['output']}]"
    parts = (
        [module_name(text.get("module")), op] if op or "module" in text else [text.get("node") or text.get("backend")]
    )
    name = "  ".join(part for part in parts if part)
    place = next((f"{row[key]}" for key in ("instruction", "output") if not pd.isna(row.get(key))), "")
    which = [
        f"{word}{row[key]}"
        for key, word in (("method", ""), ("phase", ""), ("run", "run "), ("iteration", "pass "))
        if key in several
    ]
    return style.label("  ".join(filter(None, [name, place and f"#{place}", *which])), 56)


def _axis_label(frame: pd.DataFrame, metric: str) -> str:
    is_time = "unit" in frame and metric not in ("share", "count", "instruction", "run")
    return style.label(f"{metric} ({', '.join(frame['unit'].unique())})" if is_time else metric)


def _spans_decades(values: Floats) -> bool:
    positive = values[np.isfinite(values) & (values > 0)]
    return len(positive) > 0 and not (values < 0).any() and bool(positive.max() > 300 * positive.min())


def _limits(values: Floats, log: bool) -> tuple[float, float]:
    finite = values[np.isfinite(values) & ((values > 0) | (not log))]
    if log:
        return (finite.min() / 3, finite.max() * 3) if len(finite) else (0.1, 10)
    low, high = finite.min(initial=0), finite.max(initial=0)
    span = high - low or 1
    # An infinite bar must stand clear of the longest finite one.
    below, above = (0.15 if infinity in values else 0.03 for infinity in (-np.inf, np.inf))
    return low - span * below * (low < 0 or -np.inf in values), high + span * above


def _draw(ax: Axes, values: Floats, flagged: NDArray[np.bool_], flag: str, base: float, height: float) -> None:
    rows, (low, high) = np.arange(len(values)), ax.get_xlim()
    finite = np.isfinite(values) & ((values > base) | (base == 0))
    for chosen, ends, colour, legend in (
        (np.isposinf(values), np.full(len(values), high), "#BFE0F2", "infinite"),
        (np.isneginf(values), np.full(len(values), low), palette.ORANGE, "minus infinite"),
        (finite & ~flagged, values, palette.BLUE, None),
        (finite & flagged, values, palette.VERMILION, None),
    ):
        if chosen.any():
            top, bottom, end = rows[chosen] - height / 2, rows[chosen] + height / 2, ends[chosen]
            start = np.full(len(end), base)
            corners = np.stack([[start, top], [end, top], [end, bottom], [start, bottom]]).transpose(2, 0, 1)
            # The outline keeps a bar visible when it is thinner than a pixel.
            ax.add_collection(PolyCollection(list(corners), color=colour, linewidth=0.5, label=legend), autolim=False)
    if flagged.any():
        edge = [high] * flagged.sum()
        ax.plot(edge, rows[flagged], "<", color=palette.VERMILION, clip_on=False, label=flag)
    for chosen, marker, legend in ((np.isnan(values), "x", "no value"), (values == 0, "o", "exactly 0")):
        if chosen.any():
            size = 4 if len(values) <= _MOST_NAMED else 2
            ax.plot(
                [base] * chosen.sum(), rows[chosen], marker, color=palette.GREY, ms=size, clip_on=False, label=legend
            )


def _name_worst(ax: Axes, values: Floats, flagged: NDArray[np.bool_], names: list[str], lower_is_worse: bool) -> None:
    """Lists the worst rows beside the plot, evenly spaced, each with a line to its bar."""
    ax.set_ylabel(f"{len(values):,} rows in order; the worst are named")
    ranked = np.lexsort((values if lower_is_worse else -values, ~flagged))
    worst = sorted(row for row in ranked[:_WORST_NAMED] if flagged[row] or not np.isnan(values[row]))
    low, high = ax.get_xlim()
    for slot, row in enumerate(worst):
        tip = float(np.clip(np.nan_to_num(values[row], nan=high), low, high))
        ax.plot(tip, row, "o", color="0.2", ms=3.5, clip_on=False)
        ax.annotate(
            f"{names[row]}: {number(values[row])}",
            (tip, row),
            xytext=(1.06, 1 - (slot + 0.5) / len(worst)),
            textcoords="axes fraction",
            fontsize=8,
            va="center",
            arrowprops={"arrowstyle": "-", "color": "0.4", "linewidth": 0.6, "relpos": (0, 0.5)},
        )
