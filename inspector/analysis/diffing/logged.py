"""What a run logged, by the part that made it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch

from inspector.analysis.diffing.build import Level, MethodRuns
from inspector.analysis.evidence import Evidence
from inspector.analysis.lookup import module_steps
from inspector.formats.buffer import can_inflate
from inspector.formats.events import TensorRef
from inspector.formats.graph import Graph, Node, enclosing
from inspector.formats.runs import DELEGATE_CALL, Run, run_steps

Place = tuple[str, int, int]  # a part's name, its iteration and its output


@dataclass(frozen=True)
class Held:
    """A tensor that is still on disk."""

    dtype: str
    read: Callable[[], Any]
    is_used: bool = True
    # The batch norm that alone reads it, which another build may have folded into it.
    norm: str | None = None
    value: str | None = None  # its name in the graph


def logged_tensors(side: MethodRuns, run: Run, level: Level) -> dict[Place, Held]:
    """In the order that they were made."""
    build = side.build
    if side.graph and level != "instruction":
        if build.identities[run.number].plan is None:
            return {}
        evidence = build.evidence(run.number)
        return dict(_by_node(evidence) if level == "node" else _by_module(evidence))
    steps = run_steps(build.events, run)
    # Without a record, nothing tells a delegate's results from its arguments, but those come first.
    named = module_steps(steps) if level == "module" else {(str(s.instruction), s.iteration): s for s in steps}
    return {
        (name, iteration, output): Held(tensor.dtype, partial(build.inflate, tensor))
        for (name, iteration), step in named.items()
        for output, tensor in enumerate(step.tensors[-1:] if step.call == DELEGATE_CALL else step.tensors)
        if can_inflate(tensor)
    }


def _held(evidence: Evidence, value: str, iteration: int) -> Held:
    tensor, graph = evidence.logged[value, iteration].tensor, evidence.graph
    assert isinstance(tensor, TensorRef)
    users = graph.consumers.get(value, [])
    norm = users[0].name if len(users) == 1 and "batch_norm" in users[0].family else None
    return Held(tensor.dtype, partial(evidence.device, value, iteration), graph.is_used(value), norm, value)


def _by_node(evidence: Evidence) -> Iterator[tuple[Place, Held]]:
    for (value, iteration), slot in evidence.logged.items():
        if slot.node and not slot.node.implicit:
            yield (slot.node.name, iteration, slot.output), _held(evidence, value, iteration)


def _by_module(evidence: Evidence) -> Iterator[tuple[Place, Held]]:
    """A graph does not say what a module returned. That is known where just one tensor leaves it."""
    graph, calls = evidence.graph, []
    members: dict[str, list[tuple[int, Node]]] = {}
    for index, node in enumerate(graph.nodes):
        for module in enclosing(node.origin.module or "")[1:]:
            members.setdefault(module, []).append((index - len(members.get(module, ())), node))
    for module, nodes in members.items():
        stretches = [[node for _, node in stretch] for _, stretch in groupby(nodes, lambda member: member[0])]
        for iteration, stretch in enumerate(stretches):
            if len(leaving := _leaving(graph, stretch)) == 1 and (held := _through_views(evidence, leaving[0])):
                calls.append(((graph.order[stretch[-1]], -len(module)), (module, iteration, 0), held))
    return ((place, held) for _, place, held in sorted(calls, key=lambda call: call[0]))


def _leaving(graph: Graph, nodes: list[Node]) -> list[str]:
    inside, made = set(nodes), (name for node in nodes for name in node.outputs if name in graph.specs)
    return [name for name in made if name in graph.returned or not inside.issuperset(graph.consumers.get(name, ()))]


def _through_views(evidence: Evidence, value: str) -> Held | None:
    """A view is never logged, so its tensor is that of its input."""
    graph, shape = evidence.graph, [size if isinstance(size, int) else -1 for size in evidence.graph.specs[value].shape]
    if (value, 0) in evidence.logged:
        return _held(evidence, value, 0)
    while (node := graph.producers.get(value)) and node.family == "view_copy" and node.inputs:
        value = node.inputs[0]
    if (value, 0) not in evidence.logged or shape.count(-1) > 1:
        return None
    held = _held(evidence, value, 0)
    return replace(held, read=lambda: torch.reshape(held.read(), shape))
