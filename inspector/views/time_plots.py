"""Plots of where the time goes."""

import re

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from inspector.analysis.timeline import NO_TIME, Slices
from inspector.exceptions import InspectorError
from inspector.views import style
from inspector.views.text import module_name, short_op

_COLOURS = {"kernel": style.ORANGE, "delegate": style.SKY, "backend": style.BLUE, "framework": style.GREY}
_NAMES = {
    "kernel": "CPU kernels",
    "delegate": "delegate calls",
    "backend": "inside delegates",
    "framework": "framework",
}


def timeline_figure(run: Slices, unit: str, ticks_per_unit: float, ax: Axes | None) -> Figure:
    rows = run.items.iloc[run.item].assign(start=run.start / ticks_per_unit, length=run.duration / ticks_per_unit)
    lanes = np.where(run.track < 0, "backend's clock", np.where(rows["kind"] == "backend", "inside", "instructions"))
    rows = rows.assign(lane=lanes)[run.track != NO_TIME]
    names = [name for name in ("instructions", "inside", "backend's clock") if name in set(rows["lane"])]
    figure, ax = style.axes_for(ax, 12, 1.3 + 0.8 * len(names))
    whole = max(run.length / ticks_per_unit, (rows["start"] + rows["length"]).max() if len(rows) else 0) or 1
    for lane, name in enumerate(names):
        part = rows[rows["lane"] == name].sort_values("length", ascending=False)  # children are drawn over parents
        spans = list(zip(part["start"], part["length"], strict=True))
        colours = [_COLOURS[kind] for kind in part["kind"]]
        ax.broken_barh(spans, (lane - 0.42, 0.84), facecolors=colours, edgecolor="white", linewidth=0.4)
        for row in part[part["length"] > whole / 25].to_dict("records"):
            room = int(row["length"] / whole * 150)
            texts = (
                re.sub(r" \(.*", "", str(short_op(row["name"] if pd.isna(row["op"]) else row["op"])))[:room],
                module_name(row["module"]),
            )
            text = "\n".join(style.label(text, room) for text in texts if isinstance(text, str))
            colour = "white" if row["kind"] == "backend" else "black"
            ax.text(row["start"] + row["length"] / 2, lane, text, ha="center", va="center", fontsize=7, color=colour)
    ax.set_yticks(range(len(names)), names)
    ax.set(xlim=(0, whole), ylim=(max(len(names), 1) - 0.5, -0.5), xlabel=f"{unit} into run {run.run.number}")
    _legend(ax, set(rows["kind"]))
    return figure


def breakdown_figure(profile: pd.DataFrame, depth: int | None, top: int, ax: Axes | None) -> Figure:
    if not {"kind", "module", "self_time"} <= set(profile):
        raise InspectorError("this plots the profile by op; give it profile(), ungrouped")
    rows = profile[profile["self_time"].notna()]
    modules = rows["module"].map(lambda path: module_name(".".join(path.split(".")[:depth])), na_action="ignore")
    modules = modules.astype(object).fillna("(untied)").mask(rows["kind"] == "framework", "(framework)")
    if rows["method"].nunique() > 1:
        modules = rows["method"] + ": " + modules
    times = rows.assign(module=modules).pivot_table("self_time", "module", "kind", "sum", fill_value=0)
    times = times.loc[times.sum(axis=1).sort_values(ascending=False).index]
    if len(times) > top:
        times = pd.concat([times[:top], times[top:].sum().to_frame(f"({len(times) - top} others)").T])
    figure, ax = style.axes_for(ax, 9, 1.3 + 0.26 * len(times))
    left = np.zeros(len(times))
    for kind in (kind for kind in _COLOURS if kind in times):
        ax.barh(range(len(times)), times[kind], 0.75, left, color=_COLOURS[kind])
        left = left + times[kind].to_numpy()
    ax.set_yticks(range(len(times)), [style.label(name) for name in times.index], fontsize=8)
    ax.set(ylim=(len(times) - 0.4, -0.6), xlim=(0, left.max() * 1.03 or 1), xlabel=f"{rows['unit'].iloc[0]} a run")
    ax.grid(axis="x", color="0.9")
    _legend(ax, set(times.columns))
    return figure


def _legend(ax: Axes, kinds: set[str]) -> None:
    handles = [Patch(color=colour, label=_NAMES[kind]) for kind, colour in _COLOURS.items() if kind in kinds]
    ax.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=8)
