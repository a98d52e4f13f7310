"""A float graph that the user stored in the record, as the reference for the quantized graph's values."""

from collections import Counter

from inspector.formats.graph import Graph, Node
from inspector.formats.origins import is_quantizer


def counterparts(quantized: Graph, floating: Graph) -> dict[str, str]:
    """For the values of `quantized` that have one, the value of `floating` that it stands for.

    Two exports name their nodes differently. Both trace back to the same first export, whose names tie them.
    """
    theirs, ours = _last_by_ancestor(floating), _last_by_ancestor(quantized)
    found = dict(zip(quantized.inputs, floating.inputs, strict=False))
    for ancestor, node in ours.items():
        if (other := theirs.get(ancestor)) is None:
            continue
        users = floating.users(other)
        if len(users) == 1 and "batch_norm" in users[0].family and users[0].ancestor not in ours:
            other = users[0]  # it was folded into the convolution
        for mine, their in zip(node.outputs, other.outputs, strict=False):
            if mine in quantized.specs and quantized.specs[mine] == floating.specs.get(their):
                found[mine] = their
    return found


def _last_by_ancestor(graph: Graph) -> dict[str, Node]:
    """Of the nodes decomposed from one operator, the one with its result, where that is clear."""
    ends = [
        node
        for node in graph.nodes
        if not is_quantizer(node) and not node.implicit
        if not any(user.ancestor == node.ancestor and not is_quantizer(user) for user in graph.users(node))
    ]
    counts = Counter(node.ancestor for node in ends)
    return {node.ancestor: node for node in ends if counts[node.ancestor] == 1}
