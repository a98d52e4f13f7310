"""Carries mutable buffers from one run's replay to the next."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from inspector.ir.graph import Values
from inspector.ir.recording import Run
from inspector.ir.trace import Trace

FaultCount = Callable[[int], int]  # given a run, how many of its outputs are faulty


@dataclass(frozen=True)
class State:
    """What the buffers hold after a run."""

    shared: frozenset[str]  # the keys of the buffers of which all methods use one copy
    run: int | None = None
    buffers: Values = field(default_factory=dict)
    borrowed: str | None = None  # the operator whose result on the device a reference took into them

    def of(self, trace: Trace) -> Values:
        """By the names in the trace's graph."""
        return {name: self.buffers[key] for name, key in self._keys(trace).items() if key in self.buffers}

    def after(self, trace: Trace, final: Values) -> "State":
        """`final` is the end of the trace's replay."""
        keys = self._keys(trace)
        written = {keys[buffer]: final[value] for buffer, value in trace.graph.state.items()}
        return State(self.shared, trace.run, self.buffers | written)

    def _keys(self, trace: Trace) -> dict[str, str]:
        """For each placeholder that is state, a key that is the same wherever its memory is."""
        return {
            given.name: given.key if given.key in self.shared else f"{trace.method}/{given.name}"
            for given in trace.graph.placeholders
            if given.key and (given.name in trace.graph.state or given.key in self.shared)
        }


class Checkpoints:
    """Says where a run's replay must start from. Only the latest states are kept, as buffers can be large."""

    def __init__(self, runs: list[Run], shared: frozenset[str]) -> None:
        self._empty = State(shared)
        # Runs follow on from one another within a method or, if the methods share buffers, among all of them.
        self._groups = [None if shared else run.method for run in runs]
        self._previous: list[int | None] = []
        last: dict[str | None, int] = {}
        for run, group in zip(runs, self._groups, strict=True):
            last = {} if run.resets_state else last
            has_state = run.graph is not None and bool(shared or run.graph.state)
            self._previous.append(last.get(group) if has_state else None)
            if has_state:
                last[group] = run.number
        self._latest: dict[str | None, State] = {}

    def pending(self, run: int) -> list[int]:
        """The runs that must be replayed before this one, in order."""
        latest, found = self._latest.get(self._groups[run], self._empty), []
        earlier = self._previous[run]
        while earlier is not None and earlier != latest.run:
            found.append(earlier)
            earlier = self._previous[earlier]
        return found[::-1]

    def before(self, run: int) -> State:
        """Once none is pending."""
        return self._empty if self._previous[run] is None else self._latest[self._groups[run]]

    def save(self, state: State) -> None:
        self._latest[self._groups[state.run or 0]] = state


def common_buffers(runs: list[Run]) -> frozenset[str]:
    """The keys of the buffers that one method writes and another has too. They may or may not share memory."""
    graphs = {run.method: run.graph for run in runs if run.graph}.values()
    written = {given.key for graph in graphs for given in graph.placeholders if given.name in graph.state}
    holders = Counter(key for graph in graphs for key in {given.key for given in graph.placeholders})
    return frozenset(key for key in written if key and holders[key] > 1)


def shared_buffers(runs: list[Run], faults_if_shared: Callable[[frozenset[str]], FaultCount]) -> frozenset[str]:
    """The keys of the buffers of which all methods use one copy.

    That is up to the application, so no file says. Both ways are tried, until one leaves fewer faults in a run.
    """
    common, none = common_buffers(runs), frozenset[str]()
    if not common:
        return none
    faults_apart, faults_together = faults_if_shared(none), faults_if_shared(common)
    for run in runs:
        if run.graph and run.has_values:
            apart, together = faults_apart(run.number), faults_together(run.number)
            if together != apart:
                return common if together < apart else none
    return none
