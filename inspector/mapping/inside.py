"""Ties the events inside a delegate to its nodes."""

from inspector.formats.etrecord import Delegate
from inspector.formats.graph import Node
from inspector.mapping.links import XNNPACK, Link
from inspector.mapping.xnnpack import tie_all_kernels


def nodes_inside(delegate: Delegate, link: Link, identifiers: list[str]) -> tuple[dict[str, tuple[Node, ...]], bool]:
    """The nodes behind each identifier that has any, and whether they were inferred rather than recorded."""
    if delegate.identifiers or link.backend != XNNPACK:
        found = {
            identifier: tuple(node for node in link.nodes if node.handle in delegate.identifiers.get(identifier, ()))
            for identifier in identifiers
        }
        return {identifier: nodes for identifier, nodes in found.items() if nodes}, False
    return {name: (node,) for name, node in tie_all_kernels(identifiers, link).items() if link.certain}, True
