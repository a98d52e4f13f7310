"""Finds the taps that show something else than their readers got.

A tap is returned when the run ends, and by then its memory may have been reused. A GPU may also never write it out.
Such a tap is wrong, its readers are wrong for what it shows, and they are right for what lies before it.
"""

from collections.abc import Callable

from inspector.accuracy.judging.output import JudgedOutput
from inspector.ir.trace import Observation, Trace
from inspector.ir.unknown import Unknown

LYING = Unknown("its tap does not show what its readers got, so it was judged together with those")

_MOST_IN_A_ROW = 3  # each costs the reader one more judgement

# Judges an observed value as if these taps were not there. None if that gives no result.
JudgeAcross = Callable[[Observation, set[str]], JudgedOutput | None]


class LyingTaps:
    """It is told of each verdict of a run, in order."""

    def __init__(self, trace: Trace, judge_across: JudgeAcross) -> None:
        self._trace, self._judge_across = trace, judge_across
        self._wrong: dict[str, list[str]] = {}  # the faulty taps, each with what it reads
        self._contradicted: set[str] = set()
        self._believers: dict[str, list[Observation]] = {}  # the readers that are right for what a faulty tap shows

    def note(self, observation: Observation, operands: list[str], is_faulty: bool) -> None:
        if is_faulty:
            self._wrong[observation.key[0]] = operands
        for name in () if is_faulty else self._wrong.keys() & operands:
            self._believers.setdefault(name, []).append(observation)

    def retry(self, observation: Observation, operands: list[str]) -> JudgedOutput | None:
        """The output judged across the faulty taps before it, if it is sound so."""
        skipped, reached = set[str](), operands
        for _ in range(_MOST_IN_A_ROW):
            doubted = (self._wrong.keys() & reached) - skipped
            if not doubted:
                break
            skipped |= doubted
            judged = self._judge_across(observation, skipped)
            if judged and not judged.verdict.faulty:
                self._contradicted |= skipped
                return judged
            reached = [name for tap in doubted for name in self._wrong[tap]]
        return None

    def found(self) -> set[str]:
        """A value that the run returns is wrong whatever its readers got, and so is one that any of them got."""

        def was_read_as_shown(name: str) -> bool:
            retried = (self._judge_across(reader, self._contradicted) for reader in self._believers.get(name, ()))
            return any(judged is None or judged.verdict.faulty for judged in retried)

        return {name for name in self._contradicted - self._trace.graph.returned if not was_read_as_shown(name)}
