"""The values that a part of a run reads, and the same part on smaller tensors."""

from dataclasses import replace
from typing import Any

import torch

from inspector.ir.graph import Evaluate, Values, outside_inputs
from inspector.ir.part import Part
from inspector.ir.trace import Trace
from inspector.ir.unknown import Unknown
from inspector.replay.interpreter import replay

_SMALL = 16  # sizes up to this are left alone, as kernels, strides and heads are


class RunValues:
    """The target's own where it showed them, and else computed from those."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._known = trace, dict(trace.given)
        self._seen = {name for name, _ in trace.observed}

    def __call__(self, names: list[str]) -> Values:
        graph, known = self._trace.graph, self._known
        missing = [name for name in names if name not in known and name not in self._seen]
        nodes = graph.upstream(missing, stop=self._seen | known.keys())
        given = {name: self._at_hand(name) for name in outside_inputs(nodes)}
        known |= replay(graph, given, self._trace.oracle, nodes=nodes, keep=missing)
        return {name: self._at_hand(name) for name in names}

    def _at_hand(self, name: str) -> Any:
        return self._known[name] if name in self._known else self._trace.device(name, 0)


def expected_of(part: Part, oracle: Evaluate) -> list[Any]:
    final = replay(part.graph, part.values, oracle, nodes=part.nodes, keep=part.outputs)
    return [final[name] for name in part.outputs]


def shrunk(part: Part, oracle: Evaluate) -> Part:
    """Cuts each large size down in all its tensors and arguments at once, where the part can still be computed."""
    sizes = {size for value in part.values.values() if torch.is_tensor(value) for size in value.shape}
    for position, size in enumerate(sorted(size for size in sizes if size > _SMALL)):
        smaller = _with_size(part, size, min(size, _SMALL // 2 + 4 * position))  # sizes that differ still do
        if not any(isinstance(output, Unknown) for output in expected_of(smaller, oracle)):
            part = smaller
    return part


def _with_size(part: Part, old: int, new: int) -> Part:
    def argument(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(argument, value))
        return new if type(value) is int and value == old else value

    def tensor(name: str, value: Any) -> Any:
        if not torch.is_tensor(value):
            return argument(value)
        value = value[tuple(slice(new if size == old else None) for size in value.shape)].clone()
        if value.dtype not in (torch.int32, torch.int64):
            return value
        if name in part.inputs:  # most likely indices
            return value.where((value < new) | (value >= old), value % new)
        return value.masked_fill(value == old, new)  # a shape

    nodes = [
        replace(node, arguments=tuple((name, argument(value)) for name, value in node.arguments)) for node in part.nodes
    ]
    return replace(part, nodes=nodes, values={name: tensor(name, value) for name, value in part.values.items()})
