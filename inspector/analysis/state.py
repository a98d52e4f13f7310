"""Carries mutable buffers from one run's replay to the next."""

from collections.abc import Callable, Iterator
from itertools import takewhile

from inspector.analysis.evidence import Collector, Evidence
from inspector.formats.runs import Run
from inspector.replay.interpreter import Values


class StateChain:
    """What a method's mutable buffers hold before each run. Only the latest is kept, as they can be large."""

    def __init__(self, collector: Collector, advance: Callable[[Evidence], object]) -> None:
        self._collector, self._advance = collector, advance
        self._latest: dict[str, tuple[int, Values]] = {}

    def before(self, evidence: Evidence) -> Values:
        if not evidence.graph.state:
            return {}
        method = evidence.plan.method.name
        done = self._latest.get(method, (None,))[0]
        if next(self._earlier_runs(evidence), None) is None:
            return {}
        for run in reversed([*takewhile(lambda run: run.number != done, self._earlier_runs(evidence))]):
            self._advance(self._collector.evidence(run))
        return self._latest[method][1]

    def note(self, evidence: Evidence, final: Values) -> None:
        state = {buffer: final[value] for buffer, value in evidence.graph.state.items()}
        self._latest[evidence.plan.method.name] = evidence.run.number, state

    def _earlier_runs(self, evidence: Evidence) -> Iterator[Run]:
        """Those of its method, the latest first."""
        runs, identities = self._collector.runs, self._collector.mapper.identities
        for number in reversed(range(evidence.run.number)):
            # Loading a method again resets its buffers. With several methods, a dump does not say which was loaded.
            if runs[number + 1].after_load and len(self._collector.record.methods) == 1:
                return
            if identities[number].method == evidence.plan.method.name:
                yield runs[number]
