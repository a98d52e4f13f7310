"""Lays a run's timed items along its clock, so that those on one track nest."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from inspector.ir.recording import Recording, Run, Timings
from inspector.ir.units import Clock
from inspector.profiling.profile import timed_methods

HOST, OTHER_CLOCK, NO_TIME = 0, -1, -2  # tracks; those from 1 up take host events that overlap others in part


@dataclass(frozen=True)
class Slices:
    """One run. Times are in the dump's ticks from its start; on the track `NO_TIME`, `duration` is a bare value."""

    run: Run
    method: str | None
    length: float
    items: pd.DataFrame  # shared by the method's runs
    item: NDArray[Any]
    start: NDArray[Any]
    duration: NDArray[Any]
    track: NDArray[Any]


def timeline(recording: Recording, runs: list[Run]) -> Iterator[Slices]:
    timed: dict[int, tuple[Timings, Any]] = {}
    for _, chosen, timings in timed_methods(recording, runs):
        scales = _scales(timings.items, recording.clock)
        timed |= {run.number: (timings, scales) for run in chosen}
    return (_slices(run, *timed[run.number]) for run in runs if run.number in timed)


def _scales(items: pd.DataFrame, clock: Clock) -> NDArray[Any]:
    """How many of each item's own units make a tick; NaN if it is not a time."""
    units = items["own_unit"].where(items["own_unit"].isin(["ns", "us"]))
    scales = units.map({unit: clock.ticks_per(clock.tick_unit, unit) for unit in ("ns", "us")}).astype(float)
    return scales.mask(items["counted"], 1.0).to_numpy()


def _slices(run: Run, timings: Timings, scales: NDArray[Any]) -> Slices:
    spans = timings.spans(run.number)
    item, start, duration = spans.item, spans.since_run_began, spans.duration
    on_host, track = timings.items["counted"].to_numpy()[item], np.zeros(len(item), np.int64)

    # Another clock has no place on this one. Its events are put at their delegate's start, then spaced below.
    calls, foreign = np.flatnonzero(spans.is_instruction), np.flatnonzero(~spans.is_instruction & ~on_host)
    start[foreign] = np.append(start[calls], 0)[np.searchsorted(calls, foreign)]
    track[foreign] = np.where(np.isnan(scales[item[foreign]]), NO_TIME, OTHER_CLOCK)
    others = np.flatnonzero(track == OTHER_CLOCK)
    for anchor in np.unique(start[others]):
        group = others[start[others] == anchor]
        ticks = spans.start[group]
        start[group] += (ticks - ticks.min()).astype(np.float64) / scales[item[group]]
    duration[others] /= scales[item[others]]
    if not spans.is_instruction.all():
        _separate(start, duration, track)
    known = ~np.isnan(start + duration)
    last_end = float((start + duration)[known & (track >= 0)].max(initial=0))
    length = timings.length(run) if run.complete else last_end
    return Slices(run, run.method, length, timings.items, item[known], start[known], duration[known], track[known])


def _separate(start: NDArray[Any], duration: NDArray[Any], track: NDArray[Any]) -> None:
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
