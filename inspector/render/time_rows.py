"""Decides what the pictures of time show."""

import re

import numpy as np
import pandas as pd

from inspector.exceptions import InspectorError
from inspector.profiling.profile import FRAMEWORK, module_labels
from inspector.profiling.timeline import HOST, NO_TIME, Slices
from inspector.render.text import counted, module_name, short_op


def timeline_rows(run: Slices, ticks_per_unit: float) -> tuple[pd.DataFrame, list[str]]:
    """Each slice with its `start`, `length`, `label` and `lane`, and the lanes' names. A child is below its parent."""
    rows = run.items.iloc[run.item].assign(start=run.start, length=run.duration, track=run.track)[run.track != NO_TIME]
    places = list(zip(rows["track"].tolist(), _depths(rows), strict=True))
    lanes = sorted(set(places), key=lambda place: (place[0] < 0, abs(place[0]), place[1]))
    numbers = {place: number for number, place in enumerate(lanes)}
    labels = [re.sub(r" \(.*", "", str(short_op(name))) for name in rows["op"].fillna(rows["name"])]
    rows = rows.assign(lane=[numbers[place] for place in places], label=labels)
    rows[["start", "length"]] /= ticks_per_unit
    return rows, [_lane_name(*place) for place in lanes]


def _depths(rows: pd.DataFrame) -> list[int]:
    starts, ends, tracks = rows["start"].to_numpy(), (rows["start"] + rows["length"]).to_numpy(), rows["track"].tolist()
    depths = [0] * len(rows)
    open_ends: dict[int, list[float]] = {}
    # Of two that span the same time, the parent was written last. One of no length comes before the next.
    for index in np.lexsort((-np.arange(len(rows)), -ends, ends > starts, starts)).tolist():
        stack = open_ends.setdefault(tracks[index], [])
        while stack and stack[-1] <= starts[index]:
            stack.pop()
        depths[index] = len(stack)
        stack.append(ends[index])
    return depths


def _lane_name(track: int, depth: int) -> str:
    return "inside" if depth else "operators" if track == HOST else "overlapping" if track > 0 else "backend's clock"


def drawn_time(profile: pd.DataFrame) -> tuple[str, str]:
    """The column that orders and sizes the bars, and the label of their axis.

    It is the median, by which the tables are ranked too. A table of totals has none, and a coarse clock makes all zero.
    """
    unit = profile.loc[profile["self_time"].notna(), "unit"].iloc[0]
    if "self_p50" in profile and profile["self_p50"].sum():
        return "self_p50", f"median self time, {unit}"
    is_total = "self_p50" in profile and profile["self_p50"].isna().all()
    return "self_time", f"{'total' if is_total else 'mean'} self time, {unit}"


def module_times(profile: pd.DataFrame, depth: int | None, top: int) -> pd.DataFrame:
    """A row for each of the `top` modules and one for the rest, and a column for each kind of item."""
    if not {"kind", "module", "self_time"} <= set(profile):
        raise InspectorError("this plots the profile by op; give it profile(), ungrouped")
    rows = profile.assign(within=profile.get("within", profile["module"]))  # a table from an earlier release has none
    return _times(profile, module_labels(rows, depth).map(module_name), top)


def operator_times(profile: pd.DataFrame, top: int) -> pd.DataFrame:
    """The same for each type of operator."""
    return _times(profile, profile["op"].astype(object).fillna(profile["name"]).map(short_op), top)


def run_kinds(profile: pd.DataFrame) -> "pd.Series[str]":
    """Each row's method, with its phase where the method has two."""
    has_two = profile.groupby("method", dropna=False)["phase"].transform("nunique") > 1
    return (
        profile["method"]
        .astype(object)
        .mask(has_two, profile["method"].astype(str) + ", " + profile["phase"].astype(str))
    )


def _times(profile: pd.DataFrame, names: "pd.Series[str]", top: int) -> pd.DataFrame:
    profile = profile.assign(phase=profile.get("phase"))
    names = names.mask(profile["kind"] == "framework", FRAMEWORK)
    if (groups := run_kinds(profile)).nunique() > 1:
        names = groups + ": " + names
    rows = profile.assign(name=names)[profile["self_time"].notna()]
    times = rows.pivot_table(drawn_time(profile)[0], "name", "kind", "sum", fill_value=0)
    times = times.loc[times.sum(axis=1).sort_values(ascending=False, kind="stable").index]
    if len(times) > top:
        times = pd.concat([times[:top], times[top:].sum().to_frame(f"({counted(len(times) - top, 'other')})").T])
    return times
