"""A confidence interval for the change from one series of times to another."""

from collections import Counter
from functools import cache
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]  # a row for each thing timed, and a column for each run

CONFIDENCE = 0.99
FEWEST_RUNS = 5  # with fewer on each side, even times that never overlap come by chance once in a hundred
# Runs close in time are slow or fast together, so stretches of runs count as one sample.
_MOST_STRETCHES = 8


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
