"""Lays a run's timed items along its clock, so that those on one track nest."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from inspector.analysis.profile import timed_methods
from inspector.analysis.timings import Timings
from inspector.analysis.units import Clock
from inspector.formats.events import Column, Events, elapsed
from inspector.formats.runs import EXECUTE, STEP, Run
from inspector.mapping.methods import Identity

HOST, OTHER_CLOCK, NO_TIME = 0, -1, -2  # tracks; those from 1 up take host events that overlap others in part


@dataclass(frozen=True)
class Slices:
    """One run. Times are in the dump's ticks from its start; on the track `NO_TIME`, `duration` is a bare value."""

    run: Run
    method: str | None
    length: float
    items: pd.DataFrame  # shared by the method's runs
    item: Column
    start: Column
    duration: Column
    track: Column


def timeline(events: Events, runs: list[Run], identities: list[Identity], clock: Clock) -> Iterator[Slices]:
    methods = {
        run.number: (method, timings, scales)
        for method, chosen, timings in timed_methods(events, runs, identities)
        for scales in [_scales(timings.items, clock)]
        for run in chosen
    }
    is_frame = events.named(events.spans.name, EXECUTE, STEP)
    for run in runs:
        if run.number in methods:
            yield _slices(events, run, is_frame, *methods[run.number])


def _scales(items: pd.DataFrame, clock: Clock) -> Column:
    """How many of each item's own units make a tick; NaN if it is not a time."""
    units = items["own_unit"].where(items["own_unit"].isin(["ns", "us"]))
    scales = units.map({unit: clock.ticks_per(clock.tick_unit, unit) for unit in ("ns", "us")}).astype(float)
    return scales.mask(items["counted"], 1.0).to_numpy()


def _slices(events: Events, run: Run, is_frame: Column, method: str | None, timings: Timings, scales: Column) -> Slices:
    spans = events.spans
    part = slice(*np.searchsorted(timings.rows, [run.spans.start, run.spans.stop]))
    rows, item = timings.rows[part], timings.item[part]
    on_host = timings.items["counted"].to_numpy()[item]
    origins = np.concatenate([np.flatnonzero(is_frame[run.spans]) + run.spans.start, rows[timings.is_call[part]], rows])
    start = elapsed(np.full(len(rows), spans.start[origins[0]] if len(origins) else 0, np.uint64), spans.start[rows])
    duration, track = timings.total[part].copy(), np.zeros(len(rows), np.int64)
    # Another clock has no place on this one. Its events are put at their delegate's start, then spaced below.
    calls, foreign = np.flatnonzero(timings.is_call[part]), np.flatnonzero(~timings.is_call[part] & ~on_host)
    start[foreign] = np.append(start[calls], 0)[np.searchsorted(calls, foreign)]
    track[foreign] = np.where(np.isnan(scales[item[foreign]]), NO_TIME, OTHER_CLOCK)
    others = np.flatnonzero(track == OTHER_CLOCK)
    for anchor in np.unique(start[others]):
        group = others[start[others] == anchor]
        ticks = spans.start[rows[group]]
        start[group] += (ticks - ticks.min()).astype(np.float64) / scales[item[group]]
    duration[others] /= scales[item[others]]
    if not timings.is_call[part].all():
        _separate(start, duration, track)
    known = ~np.isnan(start + duration)
    length = run.ticks if run.complete else float((start + duration)[known & (track >= 0)].max(initial=0))
    return Slices(run, method, length, timings.items, item[known], start[known], duration[known], track[known])


def _separate(start: Column, duration: Column, track: Column) -> None:
    """Moves each slice that neither nests in nor follows the open ones to the first track where it does."""
    open_ends: dict[int, list[float]] = {}
    ends = start + duration
    for index in np.lexsort((-ends, start)).tolist():
        lane = int(track[index])
        while lane != NO_TIME:
            stack = open_ends.setdefault(lane, [])
            while stack and stack[-1] <= start[index]:
                stack.pop()
            if not stack or not ends[index] > stack[-1]:
                stack.append(ends[index])
                break
            lane = lane + 1 if lane >= 0 else min(lane - 1, NO_TIME - 1)
        track[index] = lane
