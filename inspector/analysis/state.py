"""Carries mutable buffers from one run's replay to the next."""

from collections.abc import Callable

from inspector.analysis.evidence import Collector, Evidence
from inspector.formats.runs import Run
from inspector.replay.interpreter import Values


class StateChain:
    """What a method's mutable buffers hold before each run. Only the latest is kept, as they can be large."""

    def __init__(self, collector: Collector, advance: Callable[[Evidence], object]) -> None:
        self._collector, self._advance = collector, advance
        self._latest: dict[str, tuple[int, Values]] = {}

    def before(self, evidence: Evidence) -> Values:
        earlier = self._earlier_runs(evidence) if evidence.graph.state else []
        if not earlier:
            return {}
        method = evidence.plan.method.name
        numbers = [run.number for run in earlier]
        done = self._latest.get(method, (None,))[0]
        for run in earlier[numbers.index(done) + 1 if done in numbers else 0 :]:
            self._advance(self._collector.evidence(run))
        return self._latest[method][1]

    def note(self, evidence: Evidence, final: Values) -> None:
        state = {buffer: final[value] for buffer, value in evidence.graph.state.items()}
        self._latest[evidence.plan.method.name] = evidence.run.number, state

    def _earlier_runs(self, evidence: Evidence) -> list[Run]:
        runs = self._collector.runs[: evidence.run.number + 1]
        # Loading a method again resets its buffers. With several methods, a dump does not say which was loaded.
        if len(self._collector.record.methods) == 1:
            runs = runs[max((run.number for run in runs if run.after_load), default=0) :]
        identities = self._collector.mapper.identities
        return [run for run in runs[:-1] if identities[run.number].method == evidence.plan.method.name]
