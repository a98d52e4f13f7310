"""Plots of where the time goes."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from inspector.profiling.timeline import Slices
from inspector.render.figures import style
from inspector.render.palette import KINDS
from inspector.render.text import module_name
from inspector.render.time_rows import drawn_time, module_times, timeline_rows


def timeline_figure(run: Slices, unit: str, ticks_per_unit: float, ax: Axes | None) -> Figure:
    rows, lanes = timeline_rows(run, ticks_per_unit)
    figure, ax = style.axes_for(ax, 12, 1.3 + 0.7 * len(lanes))
    whole = max(run.length / ticks_per_unit, (rows["start"] + rows["length"]).max() if len(rows) else 0) or 1
    for lane in range(len(lanes)):
        part = rows[rows["lane"] == lane]
        spans = list(zip(part["start"], part["length"], strict=True))
        colours = [KINDS[kind][1] for kind in part["kind"]]
        # An outline would hide a slice that is no wider than it.
        outlines = np.where(part["length"] > whole / 500, 0.4, 0)
        ax.broken_barh(spans, (lane - 0.42, 0.84), facecolors=colours, edgecolor=ax.get_facecolor(), linewidth=outlines)
    for row in rows[rows["length"] > whole / 25].to_dict("records"):
        room = int(row["length"] / whole * 150)
        texts = row["label"][:room], module_name(row["module"])
        text = "\n".join(style.label(text, room) for text in texts if isinstance(text, str))
        colour = "white" if row["kind"] == "backend" else "black"
        ax.text(row["start"] + row["length"] / 2, row["lane"], text, ha="center", va="center", fontsize=7, color=colour)
    ax.set_yticks(range(len(lanes)), lanes)
    ax.set(xlim=(0, whole), ylim=(max(len(lanes), 1) - 0.5, -0.5), xlabel=f"{unit} into run {run.run.number}")
    _legend(ax, set(rows["kind"]))
    return figure


def breakdown_figure(profile: pd.DataFrame, depth: int | None, top: int, ax: Axes | None) -> Figure:
    times = module_times(profile, depth, top)
    figure, ax = style.axes_for(ax, 9, 1.3 + 0.26 * len(times))
    left = np.zeros(len(times))
    for kind in (kind for kind in KINDS if kind in times):
        ax.barh(range(len(times)), times[kind], 0.75, left, color=KINDS[kind][1])
        left = left + times[kind].to_numpy()
    ax.set_yticks(range(len(times)), [style.label(name) for name in times.index], fontsize=8)
    ax.set(ylim=(len(times) - 0.4, -0.6), xlim=(0, left.max() * 1.03 or 1), xlabel=drawn_time(profile)[1])
    ax.grid(axis="x", **style.GRID)
    _legend(ax, set(times.columns))
    return figure


def _legend(ax: Axes, kinds: set[str]) -> None:
    handles = [Patch(color=colour, label=name) for kind, (name, colour) in KINDS.items() if kind in kinds]
    ax.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=8)
