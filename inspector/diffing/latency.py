"""The change in the time of a method's runs, of its modules and of its operators."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from inspector.diffing.drift import (
    BURST_DRIFT,
    FASTER,
    MANY_PARTS,
    NOT_TIMED,
    SLOWER,
    UNCLEAR,
    UNSURE,
    Series,
    judged_change,
    speedup,
)
from inspector.diffing.intervals import FEWEST_RUNS, Times, relative_change
from inspector.diffing.pacing import only_one_paused, seconds_covered
from inspector.diffing.parts import Level, MethodRuns
from inspector.diffing.workloads import Shapes, Workload
from inspector.ir.recording import Run

TOO_FEW, TOO_FEW_WARM = "too few runs", "too few runs after the warm-up"
COLUMNS = ("phase", "inputs", "unit", "baseline", "candidate", "change", "low", "high", "status")

_LEAST_SHARE = 0.02  # of the run, by which a part must change it
_GROSS = 0.5  # by which a part must differ from the other parts, unless the whole run changed as it did


def series(side: MethodRuns, runs: list[Run], divisors: Times) -> Series:
    """The times of some of a method's runs, each divided by its number of ticks in `divisors`."""
    parts = np.empty((0, len(runs)))
    if side.timings:
        samples, numbers = side.timings.samples, [run.number for run in runs]
        is_counted = side.timings.items["counted"].to_numpy()[samples["item"]]
        samples = samples[is_counted & samples["run"].isin(numbers)]
        if samples["own"].notna().all():
            table = samples.set_index(["item", "run"])["own"].unstack(fill_value=0)
            parts = table.reindex(columns=numbers, fill_value=0).to_numpy(np.float64)
    durations = np.array([[run.ticks for run in runs]])
    clock = side.recording.clock
    unit = float(np.median(divisors)) / (clock.ticks_per("s") or np.nan)
    return Series(durations / divisors, parts / divisors, seconds_covered(runs, clock), unit)


def _directions(low: Times, high: Times, bound: float) -> NDArray[np.str_]:
    return np.select([np.isnan(low), low > bound, high < speedup(bound)], [NOT_TIMED, SLOWER, FASTER], UNCLEAR)


class TimeComparison:
    """Of one workload."""

    def __init__(
        self, sides: tuple[MethodRuns, MethodRuns], workload: Workload, warmup: int, max_slowdown: float
    ) -> None:
        self._sides, self._workload, self._max_slowdown = sides, workload, max_slowdown
        warm = [{run.number for run in side.runs[warmup:]} for side in sides]
        self._runs = [[run for run in workload.runs[side] if run.number in warm[side]] for side in (0, 1)]
        clocks = [side.recording.clock for side in sides]
        self._unit = next((unit for unit in ("ms", "cycles") if all(clock.ticks_per(unit) for clock in clocks)), None)
        self._ticks = [clock.ticks_per(self._unit or "ms") or np.nan for clock in clocks]
        self._counts = [len(runs) for runs in self._runs]
        self._durations = [np.array([[run.ticks for run in runs]]) for runs in self._runs]

    @cached_property
    def whole(self) -> dict[Any, Any]:
        """A row of `COLUMNS`, with the counts of runs and what its status rests on."""
        (row,) = self._table(*self._durations).to_dict("records")
        row |= {"baseline_runs": self._counts[0], "candidate_runs": self._counts[1]}
        if self._obstacle:
            return row | {"status": UNSURE if self._few_runs_look_slower() else self._obstacle}
        old, new = (series(self._sides[i], self._runs[i], self._ticks[i] * self._sizes[i]) for i in (0, 1))
        return row | judged_change(old, new, self._max_slowdown)

    def modules(self) -> pd.DataFrame:
        """Self times, indexed by module."""
        found = (side.timings.items["within"].dropna() for side in self._sides if side.timings)
        modules = list(dict.fromkeys(module for column in found for module in column))
        return self._of_parts(*(self._times(side, "within", modules) for side in (0, 1))).set_axis(modules)

    def parts(self, level: Level, names: Sequence[Sequence[str | None]]) -> pd.DataFrame:
        """`names` are each side's for the same parts."""
        label = "within" if level == "module" else level
        return self._of_parts(*(self._times(side, label, names[side]) for side in (0, 1)))

    def _of_parts(self, baseline: Times, candidate: Times) -> pd.DataFrame:
        """One process finds its memory and caches laid out otherwise than the next. So a part can be steadily faster in
        one, which its interval cannot show, and more is asked of a part than of the whole run."""
        table, whole = self._table(baseline, candidate), self.whole
        if self._obstacle:
            return table.assign(status=self._obstacle)
        low, high = table["low"].to_numpy(), table["high"].to_numpy()
        status = _directions(low, high, self._max_slowdown)
        # Unless the whole run changed in the same direction, what all parts share is the device's drift.
        shared = 1 + table["change"].median() if table["change"].count() >= MANY_PARTS else 1
        beside_others = _directions((1 + low) / shared - 1, (1 + high) / shared - 1, max(self._max_slowdown, _GROSS))
        least = _LEAST_SHARE * min(whole["baseline"], whole["candidate"])
        matters = (table["candidate"] - table["baseline"]).abs() >= least
        has_changed = matters & ((status == whole["status"]) | (status == beside_others))
        return table.assign(status=np.where(has_changed | (status == NOT_TIMED), status, UNCLEAR))

    def _times(self, side: int, label: str, names: Sequence[str | None]) -> Times:
        """NaN for what has no time of its own on this side."""
        timings, numbers = self._sides[side].timings, [run.number for run in self._runs[side]]
        if timings is None or not numbers:
            return np.full((len(names), len(numbers)), np.nan)
        items, samples = timings.items, timings.samples
        labels = (
            items[label]
            .astype(object)
            .map(str, na_action="ignore")
            .where(items["counted"])
            .to_numpy(object)[samples["item"]]
        )
        groups = samples.assign(label=labels, unknown=samples["own"].isna()).groupby(["label", "run"])
        sums = groups[["own", "unknown"]].sum()
        # A run that did not enter a branch spent no time there.
        times = sums["own"].mask(sums["unknown"] > 0).unstack(fill_value=0).reindex(columns=numbers, fill_value=0)
        return times.reindex(pd.Index(names, dtype=object)).to_numpy(np.float64)

    def _table(self, baseline: Times, candidate: Times) -> pd.DataFrame:
        times = baseline / self._ticks[0], candidate / self._ticks[1]
        table = pd.DataFrame(np.nan, range(len(baseline)), COLUMNS)
        table = table.assign(unit=self._unit, phase=self._workload.phase, inputs=self._workload.inputs)
        for name, side in zip(("baseline", "candidate"), times, strict=True):
            table[name] = np.median(side, axis=1) if side.shape[1] else np.nan
        if all(self._counts) and self._unit:
            table[["change", "low", "high"]] = relative_change(times[0] / self._sizes[0], times[1] / self._sizes[1])
        return table.assign(low=np.nan, high=np.nan) if self._obstacle else table

    @cached_property
    def _sizes(self) -> list[Times]:
        """For each run, the usual time of its size of inputs. Divided by that, runs of several sizes are alike."""
        if self._workload.shapes is None:
            return [np.ones(count) for count in self._counts]
        shapes = [[self._workload.shapes[side][run.number] for run in self._runs[side]] for side in (0, 1)]
        times: dict[Shapes, list[float]] = defaultdict(list)
        for side in (0, 1):
            for shape, run in zip(shapes[side], self._runs[side], strict=True):
                times[shape].append(max(run.ticks, 1) / self._ticks[side])
        usual = {shape: np.exp(np.log(own).mean()) for shape, own in times.items()}
        return [np.array([usual[shape] for shape in side]) for side in shapes]

    @cached_property
    def _obstacle(self) -> str | None:
        recorded = [len(runs) for runs in self._workload.runs]
        if recorded[0] and not recorded[1]:
            return "only the baseline has such runs"
        if min(recorded) < FEWEST_RUNS:
            return TOO_FEW
        if min(self._counts) < FEWEST_RUNS:
            return TOO_FEW_WARM
        return self._mismatch()

    def _mismatch(self) -> str | None:
        """Why the two captures' times do not mean the same."""
        if self._unit is None:
            return "only one counts cycles"
        if len({any(run.has_values for run in runs) for runs in self._runs}) > 1:
            return "only one logged tensors"
        if only_one_paused([side.recording for side in self._sides]):
            return "only one paused between runs"
        return None

    def _few_runs_look_slower(self) -> bool:
        """Too few runs prove nothing, but their quickest can be too slow to pass. A dump of one cold run cannot."""
        if self._obstacle != TOO_FEW or not all(self._counts) or self._mismatch():
            return False
        if min(len(side.runs) for side in self._sides) < 2:
            return False
        old, new = (np.min(self._durations[side] / self._ticks[side] / self._sizes[side]) for side in (0, 1))
        return bool(new > old * (1 + max(self._max_slowdown, BURST_DRIFT)))
