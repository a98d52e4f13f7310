"""The change in the time of a method's runs, of its modules and of its operators."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from inspector.diffing.parts import Level, MethodRuns

SLOWER, FASTER, UNCLEAR, TOO_FEW = "slower", "faster", "no clear change", "too few runs"
JUDGED = (SLOWER, FASTER, UNCLEAR)
COLUMNS = ("unit", "baseline", "candidate", "change", "low", "high", "status")

Times = NDArray[np.float64]  # a row for each thing timed, and a column for each run

CONFIDENCE = 0.99
FEWEST_RUNS = 5  # with fewer on each side, even times that never overlap come by chance once in a hundred
# Runs close in time are slow or fast together, so stretches of runs count as one sample.
_MOST_STRETCHES = 8
# A short capture can fall wholly within a slow spell of its device, which no interval shows.
ENOUGH_RUNS, _GROSS = 10, 0.5
_LEAST_SHARE = 0.02  # of the run, by which a part must change it
_MANY_PARTS = 5  # for their median change to be the device's, and not one part's


def statuses(low: Times, high: Times, runs: int, allowed: float) -> NDArray[np.str_]:
    """From the ends of each change's interval. With few runs, only a gross change counts."""
    needed = allowed if runs >= ENOUGH_RUNS else max(allowed, _GROSS)

    def is_faster(bound: float) -> NDArray[np.bool_]:
        """By as much as would be a slowdown of `bound`, seen from the other side."""
        return high < 1 / (1 + bound) - 1

    conditions = {
        "not timed": np.isnan(low),
        SLOWER: low > needed,
        FASTER: is_faster(needed),
        TOO_FEW: (low > allowed) | is_faster(allowed),
    }
    return np.select(list(conditions.values()), list(conditions), UNCLEAR)


class TimeComparison:
    def __init__(self, sides: tuple[MethodRuns, MethodRuns], warmup: int, max_slowdown: float) -> None:
        self._sides, self._max_slowdown = sides, max_slowdown
        self._runs = [[run for run in side.runs[warmup:] if run.complete] for side in sides]
        clocks = [side.recording.clock for side in sides]
        self._unit = next((unit for unit in ("ms", "cycles") if all(clock.ticks_per(unit) for clock in clocks)), None)
        self._ticks = [clock.ticks_per(self._unit or "ms") or np.nan for clock in clocks]
        self.counts = [len(runs) for runs in self._runs]

    def whole(self) -> pd.DataFrame:
        return self._table(*(np.array([[run.ticks for run in runs]]) for runs in self._runs))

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
        table, (whole,) = self._table(baseline, candidate), self.whole().to_dict("records")
        has_changed = table["status"] == whole["status"]
        # Unless the whole run changed in the same direction, what all parts share is the device's drift.
        drift = 1 + table["change"].median() if table["change"].count() >= _MANY_PARTS else 1
        low, high = ((1 + table[end].to_numpy()) / drift - 1 for end in ("low", "high"))
        is_gross = statuses(low, high, 0, self._max_slowdown) == table["status"]
        matters = (table["candidate"] - table["baseline"]).abs() >= _LEAST_SHARE * min(
            whole["baseline"], whole["candidate"]
        )
        is_noise = table["status"].isin([SLOWER, FASTER]) & ~(matters & (has_changed | is_gross))
        return table.assign(status=table["status"].mask(is_noise, UNCLEAR))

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
        table = pd.DataFrame(np.nan, range(len(baseline)), COLUMNS).assign(unit=self._unit)
        for name, side in zip(("baseline", "candidate"), times, strict=True):
            table[name] = np.median(side, axis=1) if side.shape[1] else np.nan
        if all(self.counts) and self._unit:
            table[["change", "low", "high"]] = relative_change(*times)
        if obstacle := self._obstacle():
            return table.assign(low=np.nan, high=np.nan, status=obstacle)
        return table.assign(
            status=statuses(table["low"].to_numpy(), table["high"].to_numpy(), min(self.counts), self._max_slowdown)
        )

    def _obstacle(self) -> str | None:
        if self._unit is None:
            return "only one counts cycles"
        if min(self.counts) < FEWEST_RUNS:
            return TOO_FEW
        if len({any(run.has_values for run in runs) for runs in self._runs}) > 1:
            return "only one logged tensors"
        return None


def relative_change(baseline: Times, candidate: Times) -> Times:
    """For each row: the change in the median, and the ends of Mann and Whitney's interval, or NaN for those."""
    old, new = _stretches(baseline), _stretches(candidate)
    with np.errstate(divide="ignore", invalid="ignore"):
        change = np.median(candidate, axis=1) / np.median(baseline, axis=1) - 1
        pairwise = np.sort((new[:, :, None] / old[:, None, :]).reshape(len(old), old.shape[1] * new.shape[1])) - 1
    pairwise[np.isnan(pairwise).any(axis=1)] = np.nan
    if min(old.shape[1], new.shape[1]) < FEWEST_RUNS:
        return np.stack([change, change + np.nan, change + np.nan], axis=1)
    outside = _outside(old.shape[1], new.shape[1])
    return np.stack(
        [change, np.minimum(change, pairwise[:, outside]), np.maximum(change, pairwise[:, -1 - outside])], axis=1
    )


def _stretches(times: Times) -> Times:
    parts = np.array_split(times, min(times.shape[1], _MOST_STRETCHES), axis=1)
    return np.stack([np.median(part, axis=1) for part in parts], axis=1)


@cache
def _outside(first: int, second: int) -> int:
    """How many of the pairwise ratios lie beyond each end of the interval."""
    wins = Counter(sum(ranks) for ranks in combinations(range(first + second), first))
    tail = np.cumsum([count for _, count in sorted(wins.items())]) / wins.total()
    return int((tail <= (1 - CONFIDENCE) / 2).sum()) - 1
