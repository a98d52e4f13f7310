"""Tells a slower model from a slower device.

An interval covers the noise within each capture. But a device has slow spells, as when another process shares its
core, and a whole capture can fall within one. A spell leaves traces: some runs, or some operators of each run, escape
it. So a slowdown counts only if it also shows in the best times, by more than those are known to drift.
benchmarks/false_alarms.py measures what follows from these constants.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inspector.diffing.intervals import Times, relative_change

SLOWER, FASTER, UNCLEAR, UNSURE, NOT_TIMED = "slower", "faster", "no clear change", "may be slower", "not timed"

# On a shared machine, whole bursts of one model were 1.7 times apart. The best times of runs that were spread out,
# with their operators timed, were up to 1.6 times apart.
BURST_DRIFT, SPREAD_DRIFT = 0.75, 0.6
SPREAD_RUNS, SPREAD_SECONDS = 10, 1
MANY_PARTS = 5  # for some of them to escape a stall, and for their median change to be the device's
# If the best time has grown by more, medians that agree may mean that the baseline was disturbed. Nine in ten pairs
# of one model's captures are closer.
_SUSPECT = 0.25
# A device whose runs all lie within this share has no spells: it is a simulator or a microcontroller.
_STEADY = 0.002
# Linux gives processes that share a core turns of about 4 ms. A part that is far shorter often escapes a stall, and a
# longer one may never. The short parts must have run for two turns in all to show how often stalls come.
_SHORT_SECONDS, _SAMPLE_SECONDS = 0.001, 0.008


@dataclass(frozen=True)
class Series:
    """One capture's times of one workload."""

    runs: Times  # one row
    parts: Times  # self times, which add up to the runs'. It has no rows if they are not known.
    seconds: float  # over which the runs were spread; NaN if that is not known
    unit: float  # the seconds in 1 of these times; NaN if that is not known

    @cached_property
    def best(self) -> float:
        """The time of a run in which nothing is disturbed: the sum of each part's quickest time."""
        quickest = self.parts.min(axis=1).sum()
        return float(quickest if quickest > 0 else self.runs.min())

    @cached_property
    def disturbance(self) -> float:
        return float(np.median(self.runs) / self.best)

    @cached_property
    def long_share(self) -> float:
        """Of the best time, the share of the parts that are too long to escape a stall."""
        return float(self.parts[~self._is_short].min(axis=1).sum() / self.best)

    @cached_property
    def contention(self) -> float:
        """By what factor stalls lengthen the short parts on average, as they do the long ones. NaN if unknown."""
        short = self.parts[self._is_short]
        undisturbed = short.min(axis=1).sum() * self.runs.size
        return float(short.sum() / undisturbed) if undisturbed * self.unit >= _SAMPLE_SECONDS else np.nan

    @property
    def _is_short(self) -> NDArray[np.bool_]:
        return np.asarray(self.parts.min(axis=1) * self.unit < _SHORT_SECONDS)

    @property
    def drift(self) -> float:
        """The share by which its best time may be off with no change to the model."""
        if self.runs.size < SPREAD_RUNS:
            return BURST_DRIFT
        if self.runs.max() <= (1 + _STEADY) * self.runs.min():
            return 0.0
        return SPREAD_DRIFT if self.seconds >= SPREAD_SECONDS and len(self.parts) >= MANY_PARTS else BURST_DRIFT


def judged_change(baseline: Series, candidate: Series, allowed: float) -> dict[str, Any]:
    """The `status`, with the `best_change` and the `drift` that it rests on."""
    ((change, low, high),) = relative_change(baseline.runs, candidate.runs)
    if np.isnan(low) or not (baseline.best > 0 and candidate.best > 0):
        return {"status": NOT_TIMED}
    drift, best_change = max(baseline.drift, candidate.drift), candidate.best / baseline.best - 1
    if low > allowed and _sure_slowdown(baseline, candidate) > drift:
        status = SLOWER
    elif change > allowed or best_change > max(allowed, _SUSPECT):
        status = UNSURE
    elif high < speedup(allowed) and _sure_slowdown(candidate, baseline) > drift:
        status = FASTER
    else:
        status = UNCLEAR
    return {"status": status, "best_change": best_change, "drift": drift}


def speedup(slowdown: float) -> float:
    """The same change, seen from the other side."""
    return 1 / (1 + slowdown) - 1


def _sure_slowdown(quick: Series, slow: Series) -> float:
    """Of the best time. Even that is too long in a capture that was disturbed throughout, so it is discounted."""
    stalls = 1 + slow.long_share * (slow.contention / np.fmax(quick.contention, 1) - 1)
    discount = np.nanmax([1, slow.disturbance / quick.disturbance, stalls])
    return float(slow.best / quick.best / discount - 1)
