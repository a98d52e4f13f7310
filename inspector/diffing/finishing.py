"""Whether the candidate finished every run that the baseline did."""

from dataclasses import dataclass
from itertools import zip_longest

from inspector.ir.recording import Run


@dataclass(frozen=True)
class Finishing:
    """Of one method."""

    method: str | None
    baseline: int  # how many runs it finished
    candidate: int
    crashes: tuple[int, ...]  # the candidate's runs that did not finish, unless their twins did not either
    shared_crashes: int

    @property
    def is_worse(self) -> bool:
        """A process that dies leaves no trace of its last run, so fewer runs count as a crash does."""
        return bool(self.crashes) or self.candidate < self.baseline


def finishing(method: str | None, baseline: list[Run], candidate: list[Run]) -> Finishing:
    """Runs are twins if they have the same place in their method's order."""
    crashes, shared = [], 0
    for old, new in zip_longest(baseline, candidate):
        if new is None or new.complete:
            continue
        if old is None or old.complete:
            crashes.append(new.number)
        else:
            shared += 1
    finished = (sum(run.complete for run in runs) for runs in (baseline, candidate))
    return Finishing(method, next(finished), next(finished), tuple(crashes), shared)
