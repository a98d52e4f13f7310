"""Recognises a wrong output that is an older tensor, bit for bit."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch

from inspector.accuracy.diagnosis.patterns import Cause, distinct
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.graph import outside_inputs
from inspector.ir.trace import Observation, Trace
from inspector.numerics.blocks import numeric
from inspector.numerics.metrics import digest, identical

_STALE = "stale data"
_FEWEST_VALUES = 4  # a tensor with fewer is too plain to be known again


class OlderTensors:
    """Of one run. Each is read once, however many outputs are wrong."""

    def __init__(self, trace: Trace, previous: Trace | None) -> None:
        """`previous` is the same method's run before this one."""
        self._trace, self._previous = trace, previous
        self._by_size: dict[int, dict[bytes, list[Observation]]] = {}

    def other_output(self, subgraph: Subgraph) -> Cause | None:
        if _is_plain(subgraph.actual):
            return None
        before = self._previous.device(*subgraph.observation.key) if self._previous else None
        if self._previous and before is not None and identical(before, subgraph.actual) and not self._is_a_repeat:
            return Cause(_STALE, f"it is, bit for bit, the same output of run {self._previous.run}")
        inputs = outside_inputs(subgraph.nodes)
        for other in self._equal_to(subgraph):
            if other.value not in inputs and other.node and not self._do_the_same(other, subgraph.observation):
                return Cause(_STALE, f"it is, bit for bit, the earlier output of {other.node.name}")
        return None

    def _equal_to(self, subgraph: Subgraph) -> Iterator[Observation]:
        """The earlier outputs with its elements, the latest first."""
        size, positions, own = subgraph.actual.numel(), self._trace.positions, subgraph.observation
        if size not in self._by_size:
            self._by_size[size] = {}
            for one in self._trace.observed.values():
                if one.tensor and one.tensor.numel == size:
                    self._by_size[size].setdefault(digest(one.tensor.read().flatten()), []).append(one)
        equal = self._by_size[size].get(digest(subgraph.actual.flatten()), [])
        return (one for one in reversed(equal) if positions[one] < positions.get(own, math.inf) and one.key != own.key)

    def _do_the_same(self, first: Observation, second: Observation) -> bool:
        """Whether they are one operator on equal operands, so that even a fault gives both the same result."""

        def operands(one: Observation) -> list[bytes]:
            names = outside_inputs(one.nodes)
            return [digest(self._trace.given.get(name, self._trace.device(name, one.iteration))) for name in names]

        return first.op == second.op and operands(first) == operands(second)

    @cached_property
    def _is_a_repeat(self) -> bool:
        """Whether the run had the inputs of the one before and no state, so that even a faulty output is the same."""
        trace, previous = self._trace, self._previous
        if previous is None or trace.assumed or previous.assumed or trace.graph.state:
            return False
        names = trace.graph.inputs
        return trace.graph is previous.graph and all(identical(trace.given[one], previous.given[one]) for one in names)


def _is_plain(tensor: torch.Tensor) -> bool:
    return distinct(numeric(tensor).double()) < _FEWEST_VALUES
