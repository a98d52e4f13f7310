"""Replays a run for salvage to hold bytes against. torch is imported only once a question is asked."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

from inspector.io.source import Source
from inspector.runtimes.executorch.etdump.events import TensorRef
from inspector.runtimes.executorch.etdump.runs import RunRows
from inspector.runtimes.executorch.etrecord.record import Record
from inspector.runtimes.executorch.pairing.links import InstructionMap
from inspector.runtimes.executorch.pairing.methods import MethodMatcher
from inspector.runtimes.executorch.salvage.expected import Shapes


class Replays:
    def __init__(
        self, record: Record, buffer: Source, matcher: MethodMatcher, runs: list[RunRows], inputs: Callable[[], Any]
    ) -> None:
        self._record, self._buffer, self._matcher, self._runs = record, buffer, matcher, runs
        self._read_inputs = cache(inputs)
        self._latest: tuple[int, dict[str, Any]] = -1, {}  # a run's number, and its values

    def input_shapes(self, run: int) -> Shapes:
        pairing = self._pairing(run)
        values = self._inputs(run)
        return {name: tuple(value.shape) for name, value in values.items() if name in pairing.graph.specs}

    def is_constant(self, run: int, name: str, content: bytes) -> bool:
        import torch

        from inspector.numerics.layouts import to_bytes

        pairing = self._pairing(run)
        value = (self._weights(pairing) if name in pairing.graph.weights else self._values(run)).get(name)
        return torch.is_tensor(value) and to_bytes(value).numpy().tobytes() == content

    def distance(self, run: int, name: str, tensor: TensorRef) -> float:
        from inspector.numerics.metrics import measure
        from inspector.runtimes.executorch.etdump.buffer import DebugBuffer

        expected = self._values(run).get(name)
        if getattr(expected, "shape", None) != tensor.shape or expected is None:
            return math.inf
        actual = DebugBuffer(self._buffer, self._buffer.name).read(tensor)
        if not actual.isfinite().equal(expected.isfinite()):
            return math.inf
        metrics = measure(actual, expected)
        return metrics.rel_l2 if metrics.max_abs > 0 else 0.0

    def _pairing(self, run: int) -> InstructionMap:
        return self._matcher.pairing(self._runs[run])

    def _inputs(self, run: int) -> dict[str, Any]:
        pairing, given = self._pairing(run), self._read_inputs()
        if given is not None:
            return dict(given.bind(pairing.graph, run))
        return self._record.recorded_inputs(pairing.method, pairing.graph) or {}

    def _weights(self, pairing: InstructionMap) -> dict[str, Any]:
        return self._record.placeholder_values(pairing.method.program or "", pairing.graph)

    def _values(self, run: int) -> dict[str, Any]:
        """All that instructions make or are passed. Buffers carry over from the run that was asked for last."""
        from inspector.replay.interpreter import replay

        if self._latest[0] != run:
            pairing = self._pairing(run)
            follows_on = run > 0 and self._latest[0] == run - 1 and self._pairing(run - 1).graph is pairing.graph
            earlier = self._latest[1] if follows_on else {}
            state = {buffer: earlier[value] for buffer, value in pairing.graph.state.items() if value in earlier}
            given = self._weights(pairing) | state | self._inputs(run)
            logged = {
                name for link in pairing.links.values() for name in link.outputs if name
            } | pairing.graph.constants
            self._latest = run, replay(pairing.graph, given, keep=logged)
        return self._latest[1]
