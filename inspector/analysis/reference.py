"""The reference: the graph replayed from the model's inputs, with mutable buffers carried from run to run."""

from collections.abc import Callable
from typing import Any

import torch

from inspector.analysis.evidence import INPUT_UNKNOWN, Collector, Evidence
from inspector.exceptions import InspectorError
from inspector.formats.graph import Node
from inspector.formats.runs import Run
from inspector.numerics.metrics import measure
from inspector.replay.interpreter import Unknown, Values, replay

# Told each value of a replay: its name, its iteration, and the tensor, number or Unknown.
Observer = Callable[[str, int, Any], None]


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


class Reference:
    def __init__(self, collector: Collector) -> None:
        self._state = StateChain(collector, self.replay)

    def replay(self, evidence: Evidence, observe: Observer | None = None) -> Values:
        """Returns the graph's results. An operator that cannot be replayed takes the device's value."""

        def visit(node: Node, iteration: int, values: Values) -> list[Any]:
            results = evidence.evaluate(node, values)
            if any(values.get(name) is INPUT_UNKNOWN for name in node.inputs):
                results = [INPUT_UNKNOWN] * len(results)
            for index, (name, result) in enumerate(zip(node.outputs, results, strict=True)):
                if observe:
                    observe(name, iteration, result)
                if isinstance(result, Unknown) and result is not INPUT_UNKNOWN:
                    device = evidence.device(name, iteration)
                    results[index] = result if device is None else device
            return results

        given = evidence.given | self._state.before(evidence)
        given |= dict.fromkeys(self.refuted(evidence, given), INPUT_UNKNOWN)
        final = replay(evidence.graph, given, visit, label=f"run {evidence.run.number}")
        self._state.note(evidence, final)
        return final

    def tensor(self, evidence: Evidence, value: str, iteration: int) -> torch.Tensor:
        found: list[Any] = [Unknown("the replay does not reach it")]

        def observe(name: str, count: int, result: Any) -> None:
            if (name, count) == (value, iteration):
                found[0] = result

        self.replay(evidence, observe)
        if isinstance(found[0], Unknown):
            raise InspectorError(f"{value} has no reference in run {evidence.run.number}: {found[0].reason}")
        return torch.as_tensor(found[0]).clone()  # it may be a weight, which later replays share

    def refuted(self, evidence: Evidence, given: Values) -> set[str]:
        """The assumed inputs that the first operators to read them show to be wrong."""
        refuted: set[str] = set()
        logged = {name for name, _ in evidence.logged}

        def visit(node: Node, iteration: int, values: Values) -> list[Any]:
            results = evidence.evaluate(node, values)
            for index, name in enumerate(node.outputs):
                if (device := evidence.device(name, iteration)) is not None:
                    ours, results[index] = results[index], device
                    if torch.is_tensor(ours) and (ours.shape != device.shape or measure(device, ours).rel_l2 > 0.05):
                        cone = evidence.graph.upstream([name], stop=logged)
                        refuted.update(evidence.assumed.intersection(x for member in cone for x in member.inputs))
            return results

        if evidence.assumed:
            replay(evidence.graph, given, visit)
        return refuted
