"""Ties the events inside a delegate to its nodes."""

from collections import defaultdict

from inspector.formats.etrecord import Delegate
from inspector.formats.graph import Node
from inspector.mapping.links import XNNPACK, Link
from inspector.mapping.xnnpack import tie_all_kernels


def nodes_inside(delegate: Delegate, link: Link, identifiers: list[str]) -> tuple[dict[str, tuple[Node, ...]], bool]:
    """The nodes behind each identifier that has any, and whether they were inferred rather than recorded."""
    if delegate.identifiers or link.backend != XNNPACK:
        named: dict[int | None, list[str]] = defaultdict(list)
        for identifier in dict.fromkeys(identifiers):
            for handle in set(delegate.identifiers.get(identifier, ())):
                named[handle].append(identifier)
        found: dict[str, list[Node]] = defaultdict(list)
        for node in link.nodes:
            for identifier in named.get(node.handle, ()):
                found[identifier].append(node)
        return {identifier: tuple(nodes) for identifier, nodes in found.items()}, False
    return {name: (node,) for name, node in tie_all_kernels(identifiers, link).items() if link.certain}, True
