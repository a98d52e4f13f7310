"""The reference: the graph replayed from the model's inputs, with mutable buffers carried from run to run."""

from collections.abc import Callable
from typing import Any

import torch

from inspector.analysis.evidence import INPUT_UNKNOWN, Collector, Evidence
from inspector.analysis.judging.judge import Judge
from inspector.analysis.state import StateChain
from inspector.exceptions import InspectorError
from inspector.formats.graph import Node
from inspector.replay.interpreter import Unknown, Values, replay

# Told each value of a replay: its name, its iteration, and the tensor, number or Unknown. It may return another.
Observer = Callable[[str, int, Any], Any]


class Reference:
    def __init__(
        self, collector: Collector, judge: Judge, as_variant: Callable[[Evidence], Evidence] | None = None
    ) -> None:
        """`as_variant` gives a run's evidence the graph to replay, if that is not the record's."""
        self._judge = judge
        self._state = StateChain(
            collector, lambda evidence: self.replay(as_variant(evidence) if as_variant else evidence), judge.shared
        )

    def start(self, evidence: Evidence) -> Values:
        """The weights, state and inputs that a run's replay starts from."""
        return (
            evidence.given | self._state.before(evidence) | dict.fromkeys(self._judge.refuted(evidence), INPUT_UNKNOWN)
        )

    def replay(self, evidence: Evidence, observe: Observer | None = None, start: Values | None = None) -> Values:
        """Returns the graph's results."""
        final = replay_from(evidence, start or self.start(evidence), observe, f"replaying run {evidence.run.number}")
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


def replay_from(evidence: Evidence, start: Values, observe: Observer | None, label: str | None = None) -> Values:
    """An operator that cannot be replayed takes the device's value."""

    def visit(node: Node, iteration: int, values: Values) -> list[Any]:
        results = evidence.evaluate(node, values)
        if any(values.get(name) is INPUT_UNKNOWN for name in node.inputs):
            results = [INPUT_UNKNOWN] * len(results)
        for index, (name, result) in enumerate(zip(node.outputs, results, strict=True)):
            if observe and (replacement := observe(name, iteration, result)) is not None:
                results[index] = replacement
            elif isinstance(result, Unknown) and result is not INPUT_UNKNOWN:
                device = evidence.device(name, iteration)
                results[index] = result if device is None else device
        return results

    return replay(evidence.graph, start, visit, label=label)
