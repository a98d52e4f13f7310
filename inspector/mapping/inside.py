"""Ties the events inside a delegate to its nodes."""

from collections import defaultdict

from inspector.backends.registry import backend_for
from inspector.formats.etrecord import Delegate
from inspector.formats.graph import Node
from inspector.mapping.links import XNNPACK, Link
from inspector.mapping.xnnpack import tie_all_kernels


def nodes_inside(delegate: Delegate, link: Link, identifiers: list[str]) -> tuple[dict[str, tuple[Node, ...]], bool]:
    """The nodes behind each identifier that has any, and whether they were inferred rather than recorded."""
    if delegate.identifiers or link.backend != XNNPACK:
        by_handle: dict[int | None, list[Node]] = defaultdict(list)
        for node in link.nodes:
            by_handle[node.handle].append(node)
        by_name, order = {node.name: node for node in link.nodes}, {node: at for at, node in enumerate(link.nodes)}
        found, inferred = {}, False
        for identifier in dict.fromkeys(identifiers):
            meaning = backend_for(link.backend).explain(identifier, None)
            handles = delegate.identifiers.get(identifier) or delegate.identifiers.get(meaning.key or "", ())
            if nodes := {node for handle in handles for node in by_handle.get(handle, ())}:
                found[identifier] = tuple(sorted(nodes, key=order.__getitem__))
            elif meaning.node in by_name and not delegate.identifiers:  # the backend's passes may have renamed it
                found[identifier], inferred = (by_name[meaning.node or ""],), True
        return found, inferred
    return {name: (node,) for name, node in tie_all_kernels(identifiers, link).items() if link.certain}, True


def unmapped_ids(delegate: Delegate, identifiers: list[str]) -> int:
    """By how many the ids that a backend wrote outnumber those of its map. If any, the map may be another build's."""
    backend = backend_for(delegate.backend)
    keys = {backend.explain(identifier, None).key or identifier for identifier in identifiers}
    numbers = {key for key in keys if key.isdecimal()}
    return max(len(numbers) - len(delegate.identifiers), 0) if delegate.identifiers else 0
