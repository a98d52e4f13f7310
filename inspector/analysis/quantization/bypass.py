"""Rewires a graph so that chosen readers get the float value in place of the dequantized one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from inspector.analysis.quantization.quantizers import Quantizer
from inspector.formats.graph import Graph, Node, Ref

Choice = Callable[[Quantizer, Node | None], bool]


def bypassed(graph: Graph, quantizers: list[Quantizer], is_bypassed: Choice) -> Graph:
    """The quantizers' own nodes stay, so what they would make can still be seen."""
    by_output = {name: quantizer for quantizer in quantizers for name in quantizer.outputs}

    def rerouted(argument: Any, reader: Node | None) -> Any:
        if isinstance(argument, list):
            return [rerouted(item, reader) for item in argument]
        if isinstance(argument, Graph):
            return rewired(argument)
        while (
            isinstance(argument, Ref) and (quantizer := by_output.get(argument.name)) and is_bypassed(quantizer, reader)
        ):
            # The source may itself be dequantized, and this quantizer is then the one that reads it.
            argument, reader = Ref(quantizer.source), quantizer.node
        return argument

    def rewired(part: Graph) -> Graph:
        nodes = tuple(
            replace(node, arguments=tuple((name, rerouted(value, node)) for name, value in node.arguments))
            if node.bodies or not by_output.keys().isdisjoint(node.inputs)
            else node
            for node in part.nodes
        )
        return replace(part, nodes=nodes, results=tuple(rerouted(result, None) for result in part.results))

    return rewired(graph)
