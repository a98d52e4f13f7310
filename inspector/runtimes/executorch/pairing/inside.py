"""Ties the events inside a delegate to its nodes."""

from collections import Counter, defaultdict
from dataclasses import replace

from inspector.backends.registry import backend_for
from inspector.ir.graph import Node
from inspector.runtimes.executorch.etrecord.record import Delegate
from inspector.runtimes.executorch.pairing.links import Link

_TAKE_IN_A_NORM = ("convolution", "linear", "addmm")


def nodes_inside(delegate: Delegate, link: Link, identifiers: list[str]) -> tuple[dict[str, tuple[Node, ...]], bool]:
    """The nodes behind each identifier that has any, and whether they were inferred rather than recorded."""
    backend = backend_for(link.backend)
    if not delegate.identifiers:
        lowered = _as_lowered(link, identifiers)
        inferred = backend.infer_nodes(identifiers, list(lowered)) if link.certain else {}
        return {identifier: (lowered[node],) for identifier, node in inferred.items()}, True
    by_handle: dict[int | None, list[Node]] = defaultdict(list)
    for node in link.nodes:
        by_handle[node.handle].append(node)
    found, order = {}, {node: at for at, node in enumerate(link.nodes)}
    for identifier in dict.fromkeys(identifiers):
        key = identifier if identifier in delegate.identifiers else backend.explain(identifier, None).key
        if nodes := {node for handle in delegate.identifiers.get(key or "", ()) for node in by_handle[handle]}:
            found[identifier] = tuple(sorted(nodes, key=order.__getitem__))
    return found, False


def contradicts(link: Link, identifiers: list[str]) -> bool:
    """Whether a delegate's events show that it ran other nodes than the link's."""
    return backend_for(link.backend).contradicts(identifiers, list(_as_lowered(link, identifiers)))


def _as_lowered(link: Link, identifiers: list[str]) -> dict[Node, Node]:
    """The nodes as the backend may have run them, each with the graph's node that it stands for.

    A batch norm that cannot be folded into the layer before it may run as a depthwise convolution.
    """
    if not backend_for(link.backend).contradicts(identifiers, link.nodes):
        return {node: node for node in link.nodes}
    uses = Counter([*(name for node in link.nodes for name in node.inputs), *link.outputs])
    folding = {node.outputs[0] for node in link.nodes if node.family in _TAKE_IN_A_NORM and uses[node.outputs[0]] == 1}
    lowered = {}
    for node in link.nodes:
        runs_alone = "batch_norm" in node.family and folding.isdisjoint(node.inputs[:1])
        lowered[replace(node, op="aten.convolution.default") if runs_alone else node] = node
    return lowered


def unmapped_ids(delegate: Delegate, identifiers: list[str]) -> int:
    """By how many the ids that a backend wrote outnumber those of its map. If any, the map may be another build's."""
    backend = backend_for(delegate.backend)
    keys = {backend.explain(identifier, None).key or identifier for identifier in identifiers}
    numbers = {key for key in keys if key.isdecimal()}
    return max(len(numbers) - len(delegate.identifiers), 0) if delegate.identifiers else 0
