"""Carries mutable buffers from one run's replay to the next."""

from collections.abc import Callable, Iterator
from itertools import takewhile

from inspector.analysis.evidence import Collector, Evidence
from inspector.formats.graph import Graph
from inspector.formats.runs import Run
from inspector.replay.interpreter import Values


class StateChain:
    """What the mutable buffers hold before each run. Only the latest values are kept, as they can be large."""

    def __init__(self, collector: Collector, advance: Callable[[Evidence], object], shared: frozenset[str]) -> None:
        """`shared` has the buffers, by their keys, of which all methods use one copy."""
        self._collector, self._advance, self._shared = collector, advance, shared
        self._latest: dict[str | None, tuple[int, Values]] = {}  # a run's number, and the buffers after it by key

    def before(self, evidence: Evidence) -> Values:
        keys = self._keys(evidence)
        if not keys or next(self._earlier_runs(evidence), None) is None:
            return {}
        done = self._latest.get(self._group(evidence.plan.method.name), (None,))[0]
        for run in reversed([*takewhile(lambda run: run.number != done, self._earlier_runs(evidence))]):
            self._advance(self._collector.evidence(run))
        held = self._latest[self._group(evidence.plan.method.name)][1]
        return {name: held[key] for name, key in keys.items() if key in held}

    def note(self, evidence: Evidence, final: Values) -> None:
        group, keys = self._group(evidence.plan.method.name), self._keys(evidence)
        number, held = self._latest.get(group, (None, {}))
        previous = next(self._earlier_runs(evidence), None) if self._shared else None
        if previous and previous.number != number:
            return  # a replay from a start of its own: the other methods' buffers at that time are not known
        written = {keys[buffer]: final[value] for buffer, value in evidence.graph.state.items()}
        self._latest[group] = evidence.run.number, (held if previous else {}) | written

    def _group(self, method: str | None) -> str | None:
        """The runs of a group follow on from one another."""
        return None if self._shared else method

    def _keys(self, evidence: Evidence) -> dict[str, str]:
        """For each placeholder that is state, a key that is the same wherever its memory is."""
        graph, method = evidence.graph, evidence.plan.method.name
        return {
            given.name: given.key if given.key in self._shared else f"{method}/{given.name}"
            for given in graph.placeholders
            if given.name in graph.state or given.key in self._shared
            if given.key is not None
        }

    def _earlier_runs(self, evidence: Evidence) -> Iterator[Run]:
        """Those of its group, the latest first."""
        runs, identities = self._collector.runs, self._collector.mapper.identities
        for number in reversed(range(evidence.run.number)):
            # Loading a method again resets its buffers. With several methods, a dump does not say which was loaded.
            if runs[number + 1].after_load and len(self._collector.record.methods) == 1:
                return
            identity = identities[number]
            if identity.plan and self._group(identity.method) == self._group(evidence.plan.method.name):
                yield runs[number]


def common_buffers(collector: Collector) -> frozenset[str]:
    """The keys of the buffers that one method writes and another has too. They may or may not share memory."""
    graphs = {identity.method: identity.plan.graph for identity in collector.mapper.identities if identity.plan}
    written = {key for graph in graphs.values() for key in _buffer_keys(graph, only_written=True)}
    held = [_buffer_keys(graph, only_written=False) for graph in graphs.values()]
    return frozenset(key for key in written if sum(key in keys for keys in held) > 1)


def _buffer_keys(graph: Graph, only_written: bool) -> set[str]:
    return {given.key for given in graph.placeholders if given.key and (given.name in graph.state or not only_written)}
