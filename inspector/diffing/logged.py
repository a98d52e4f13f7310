"""What a run logged, by the part that made it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch

from inspector.diffing.parts import Level, MethodRuns
from inspector.ir.graph import Graph, Node, enclosing
from inspector.ir.recording import Run
from inspector.ir.trace import UNKNOWN_TYPE, Trace

TensorId = tuple[str, int, int]  # a part's name, its iteration and its output


@dataclass(frozen=True)
class LoggedTensor:
    """A tensor that is still on disk."""

    dtype: str
    read: Callable[[], Any]
    is_used: bool = True
    # The batch norm that alone reads it, which another build may have folded into it.
    norm: str | None = None
    value: str | None = None  # its name in the graph


def logged_tensors(side: MethodRuns, run: Run, level: Level) -> dict[TensorId, LoggedTensor]:
    """In the order that they were made."""
    if side.graph and level != "instruction":
        trace = side.recording.trace(run.number) if run.graph else Trace()
        return dict(_by_node(trace) if level == "node" else _by_module(trace))
    found = {}
    for one in side.recording.trace(run.number, graph=False).observations:
        name = one.origin.module if level == "module" else str(one.instruction)
        if name is not None and one.tensor and one.problem != UNKNOWN_TYPE:
            found[name, one.iteration, one.output] = LoggedTensor(one.tensor.dtype, one.tensor.read)
    return found


def _logged(trace: Trace, value: str, iteration: int) -> LoggedTensor:
    tensor, graph = trace.observed[value, iteration].tensor, trace.graph
    assert tensor is not None
    users = graph.consumers.get(value, [])
    norm = users[0].name if len(users) == 1 and "batch_norm" in users[0].family else None
    return LoggedTensor(tensor.dtype, tensor.read, graph.is_used(value), norm, value)


def _by_node(trace: Trace) -> Iterator[tuple[TensorId, LoggedTensor]]:
    for (value, iteration), observation in trace.observed.items():
        if observation.node and not observation.node.implicit:
            yield (observation.node.name, iteration, observation.output), _logged(trace, value, iteration)


def _by_module(trace: Trace) -> Iterator[tuple[TensorId, LoggedTensor]]:
    """A graph does not say what a module returned. That is known where just one tensor leaves it."""
    graph, calls = trace.graph, []
    members: dict[str, list[tuple[int, Node]]] = {}
    for index, node in enumerate(graph.nodes):
        for module in enclosing(node.origin.module or "")[1:]:
            members.setdefault(module, []).append((index - len(members.get(module, ())), node))
    for module, nodes in members.items():
        stretches = [[node for _, node in stretch] for _, stretch in groupby(nodes, lambda member: member[0])]
        for iteration, stretch in enumerate(stretches):
            if len(leaving := _leaving(graph, stretch)) == 1 and (logged := _through_views(trace, leaving[0])):
                calls.append(((graph.order[stretch[-1]], -len(module)), (module, iteration, 0), logged))
    return ((place, logged) for _, place, logged in sorted(calls, key=lambda call: call[0]))


def _leaving(graph: Graph, nodes: list[Node]) -> list[str]:
    inside, made = set(nodes), (name for node in nodes for name in node.outputs if name in graph.specs)
    return [name for name in made if name in graph.returned or not inside.issuperset(graph.consumers.get(name, ()))]


def _through_views(trace: Trace, value: str) -> LoggedTensor | None:
    """A view is never logged, so its tensor is that of its input."""
    graph, shape = trace.graph, [size if isinstance(size, int) else -1 for size in trace.graph.specs[value].shape]
    if (value, 0) in trace.observed:
        return _logged(trace, value, 0)
    while (node := graph.producers.get(value)) and node.family == "view_copy" and node.inputs:
        value = node.inputs[0]
    if (value, 0) not in trace.observed or shape.count(-1) > 1:
        return None
    logged = _logged(trace, value, 0)
    return replace(logged, read=lambda: torch.reshape(logged.read(), shape))
