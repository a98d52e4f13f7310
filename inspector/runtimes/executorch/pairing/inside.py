"""Ties the events inside a delegate to its nodes."""

from collections import defaultdict

from inspector.backends.registry import backend_for
from inspector.ir.graph import Node
from inspector.runtimes.executorch.etrecord.record import Delegate
from inspector.runtimes.executorch.pairing.links import Link


def nodes_inside(delegate: Delegate, link: Link, identifiers: list[str]) -> tuple[dict[str, tuple[Node, ...]], bool]:
    """The nodes behind each identifier that has any, and whether they were inferred rather than recorded."""
    backend = backend_for(link.backend)
    if not delegate.identifiers:
        inferred = backend.infer_nodes(identifiers, link.nodes) if link.certain else {}
        return {identifier: (node,) for identifier, node in inferred.items()}, True
    by_handle: dict[int | None, list[Node]] = defaultdict(list)
    for node in link.nodes:
        by_handle[node.handle].append(node)
    found, order = {}, {node: at for at, node in enumerate(link.nodes)}
    for identifier in dict.fromkeys(identifiers):
        key = identifier if identifier in delegate.identifiers else backend.explain(identifier, None).key
        if nodes := {node for handle in delegate.identifiers.get(key or "", ()) for node in by_handle[handle]}:
            found[identifier] = tuple(sorted(nodes, key=order.__getitem__))
    return found, False


def unmapped_ids(delegate: Delegate, identifiers: list[str]) -> int:
    """By how many the ids that a backend wrote outnumber those of its map. If any, the map may be another build's."""
    backend = backend_for(delegate.backend)
    keys = {backend.explain(identifier, None).key or identifier for identifier in identifiers}
    numbers = {key for key in keys if key.isdecimal()}
    return max(len(numbers) - len(delegate.identifiers), 0) if delegate.identifiers else 0
