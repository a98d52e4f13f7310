"""How a capture's runs lie in time."""

from itertools import pairwise

import numpy as np

from inspector.ir.recording import Recording, Run
from inspector.ir.units import Clock

# After a pause, caches are cold: 0.1 s made a small model three times as slow. Copying tensors takes less than this.
_PAUSE_SECONDS, _PAUSE_FACTOR = 0.05, 10


def seconds_covered(runs: list[Run], clock: Clock) -> float:
    """By the usual step from run to run, since one long wait between two bursts does not spread them."""
    steps = np.diff([run.start for run in runs])
    step = np.fmax(np.median(steps), np.median([run.ticks for run in runs]))
    return float(step) * len(runs) / _ticks_a_second(clock)


def only_one_paused(recordings: list[Recording]) -> bool:
    shorter, longer = np.sort([_usual_pause(recording) for recording in recordings])
    return bool(longer >= _PAUSE_SECONDS and longer > _PAUSE_FACTOR * shorter)


def _usual_pause(recording: Recording) -> float:
    """In seconds. NaN if the dump does not say when its runs began."""
    runs = [run for run in recording.runs if run.complete]
    gaps = [after.start - before.start - before.ticks for before, after in pairwise(runs)]
    if not gaps or np.median(gaps) < 0:
        return np.nan
    return float(np.median(gaps)) / _ticks_a_second(recording.clock)


def _ticks_a_second(clock: Clock) -> float:
    return clock.ticks_per("s") or np.nan
