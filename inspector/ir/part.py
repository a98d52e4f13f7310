"""Some of a graph's nodes, cut out as a model of their own."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from inspector.ir.graph import Graph, Node, Values, outside_inputs
from inspector.ir.op_info import DEQUANTIZE, QUANTIZE


@dataclass(frozen=True)
class Part:
    graph: Graph  # that it was cut from
    nodes: list[Node]  # in order
    values: Values  # all that they read from outside
    outputs: list[str]

    @classmethod
    def of(cls, graph: Graph, chosen: Collection[Node], values_of: Callable[[list[str]], Values]) -> "Part":
        """It takes along what computes their weights, and the quantizers on both sides of them.

        A backend knows an integer layer by those, and treats a weight otherwise than an input.
        """
        members = set(chosen)
        for role in (DEQUANTIZE, QUANTIZE):
            makers = (graph.producers.get(name) for name in outside_inputs(members))
            members.update(node for node in makers if node and node.info.quantizer_role == role)
        makers = (graph.producers.get(name) for name in outside_inputs(members))
        members.update(node for node in makers if node and node.info.quantizer_role)  # which choose dynamic scales
        for role in (QUANTIZE, DEQUANTIZE):
            readers = [graph.users(node) for node in members if role == DEQUANTIZE or not node.info.quantizer_role]
            rounding = (next((user for user in users if user.info.quantizer_role == role), None) for users in readers)
            members.update(node for node in list(rounding) if node and node.info.grid)
        members.update(graph.upstream(name for name in outside_inputs(members) if name in graph.foldable))

        nodes = sorted(members, key=graph.order.__getitem__)
        read = {name for node in nodes for name in node.inputs}
        # A file's operator that has no reference has no known type either.
        made = [name for node in nodes for name in node.outputs if name in graph.specs or node.info.is_layer]
        ends = [
            name for name in made if name not in graph.foldable and (name not in read or _leaves(graph, name, members))
        ]
        outputs = [name for name in ends if graph.is_used(name)] or ends
        return cls(graph, nodes, values_of(outside_inputs(nodes)), outputs)

    @property
    def inputs(self) -> Values:
        """The tensors among its values that are no weights."""
        specs, constants = self.graph.specs, self.graph.constants
        return {name: value for name, value in self.values.items() if name in specs and name not in constants}


def _leaves(graph: Graph, name: str, members: set[Node]) -> bool:
    """Integers are not among a part's outputs for the sake of another dequantizer."""
    outside = [user for user in graph.consumers.get(name, ()) if user not in members]
    return name in graph.returned or any(user.info.quantizer_role != DEQUANTIZE for user in outside)
