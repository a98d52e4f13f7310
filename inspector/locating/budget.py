"""The time that a search has left, and the line that says what it is doing."""

import time
from collections.abc import Callable
from dataclasses import replace

from inspector.exceptions import InspectorError
from inspector.models.running import Pace

BUDGET = 3600.0  # seconds


class OutOfTimeError(Exception):
    """The budget is spent."""


class Budget:
    def __init__(self, seconds: float, pace: Pace, say: Callable[[str], None]) -> None:
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise InspectorError(f"budget is {seconds!r}; give seconds from 0 up, or math.inf for no limit")
        self._end, self._pace, self._say = time.monotonic() + seconds, pace, say
        self.missed: str | None = None  # what the search was doing when it ran out

    @property
    def left(self) -> float:
        return max(self._end - time.monotonic(), 0)

    @property
    def is_spent(self) -> bool:
        return time.monotonic() >= self._end

    def start(self, work: str) -> Pace:
        """Returns the time limits for the next run of a target. Raises OutOfTimeError if there is no time for one."""
        left = self.left
        self.check(work)
        self._say(work)
        return replace(self._pace, timeout=min(self._pace.timeout, left))

    def check(self, work: str) -> None:
        """A run that the budget has cut short says nothing of the target."""
        if self.is_spent:
            self.missed = self.missed or work
            raise OutOfTimeError
