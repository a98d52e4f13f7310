"""Replays a run for salvage to hold bytes against. torch is imported only once a question is asked."""

import math
from collections.abc import Callable
from typing import Any

from inspector.formats.etrecord import Record
from inspector.formats.events import TensorRef
from inspector.formats.runs import Run
from inspector.formats.source import Source
from inspector.mapping.links import Plan
from inspector.mapping.methods import Mapper
from inspector.mapping.salvage.expected import Shapes

RunInputs = Callable[[Plan, int, int], dict[str, Any]]  # given a plan, a run's number and how many runs there are


class Replays:
    def __init__(self, record: Record, buffer: Source, mapper: Mapper, runs: list[Run], inputs: RunInputs) -> None:
        self._record, self._buffer, self._mapper, self._runs, self._inputs = record, buffer, mapper, runs, inputs
        self._latest: tuple[int, dict[str, Any]] = -1, {}  # a run's number, and its values

    def input_shapes(self, run: int) -> Shapes:
        plan = self._plan(run)
        values = self._inputs(plan, run, len(self._runs))
        return {name: tuple(value.shape) for name, value in values.items() if name in plan.graph.specs}

    def is_constant(self, run: int, name: str, content: bytes) -> bool:
        import torch

        plan = self._plan(run)
        value = (self._weights(plan) if name in plan.graph.weights else self._values(run)).get(name)
        return torch.is_tensor(value) and value.reshape(-1).view(torch.uint8).numpy().tobytes() == content

    def distance(self, run: int, name: str, tensor: TensorRef) -> float:
        from inspector.formats.buffer import DebugBuffer
        from inspector.numerics.metrics import measure

        expected = self._values(run).get(name)
        if getattr(expected, "shape", None) != tensor.shape or expected is None:
            return math.inf
        actual = DebugBuffer(self._buffer, self._buffer.name).read(tensor)
        if not actual.isfinite().equal(expected.isfinite()):
            return math.inf
        metrics = measure(actual, expected)
        return metrics.rel_l2 if metrics.max_abs > 0 else 0.0

    def _plan(self, run: int) -> Plan:
        return self._mapper.plan(self._runs[run])

    def _weights(self, plan: Plan) -> dict[str, Any]:
        from inspector.replay.weights import weights_of

        return weights_of(self._record, plan.method.program or "", plan.graph)

    def _values(self, run: int) -> dict[str, Any]:
        """All that instructions make or are passed. Buffers carry over from the run that was asked for last."""
        from inspector.replay.interpreter import evaluate, replay

        if self._latest[0] != run:
            plan = self._plan(run)
            earlier = (
                self._latest[1]
                if self._latest[0] == run - 1 and run and self._plan(run - 1).graph is plan.graph
                else {}
            )
            state = {buffer: earlier[value] for buffer, value in plan.graph.state.items() if value in earlier}
            given = self._weights(plan) | state | self._inputs(plan, run, len(self._runs))
            logged = {name for link in plan.links.values() for name in link.outputs if name} | plan.graph.constants
            self._latest = run, replay(plan.graph, given, lambda node, _, values: evaluate(node, values), keep=logged)
        return self._latest[1]
