"""Finds the output that a user names."""

import difflib

from inspector.exceptions import InspectorError
from inspector.formats.graph import Graph


def value_named(graph: Graph, node: str, output: int) -> str:
    nodes = {candidate.name: candidate for candidate in graph.walk()}
    if node not in nodes:
        near = difflib.get_close_matches(str(node), nodes, n=3, cutoff=0.5)
        hint = f"the nearest are {', '.join(near)}" if near else "nodes() lists them"
        raise InspectorError(f"the graph has no node {node!r}; {hint}")
    outputs = nodes[node].outputs
    if not 0 <= output < len(outputs):
        raise InspectorError(f"{node} has {len(outputs)} outputs, and none numbered {output}; they count from 0")
    return outputs[output]
