"""The float model behind a method's quantized graph, and the models between the two."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from inspector.exceptions import InspectorError, option
from inspector.ir.graph import HALF_TYPES, Graph, Node, Ref, Values
from inspector.ir.names import completed
from inspector.ir.recording import Recording
from inspector.ir.trace import Trace
from inspector.quantization.embeddings import with_plain_embeddings
from inspector.quantization.originals import find_originals
from inspector.quantization.quantizers import Quantizer, find_quantizers

Choice = Callable[[Quantizer, Node | None], bool]


class FloatModel:
    def __init__(self, recording: Recording, trace: Trace, offered: Mapping[str, Any] | None) -> None:
        """`offered` is the user's state dict. Without one, the models that the files hold are searched."""
        self.graph, self._unpacked = with_plain_embeddings(trace.graph, trace.given)
        self.notes, given = list[str](), trace.given | self._unpacked
        self.quantizers = find_quantizers(self.graph)
        self.originals: dict[str, Any] = {}
        if offered is not None:
            self.originals = find_originals(self.quantizers, given, offered)
        for stored_model in recording.stored_models().values() if offered is None else ():
            if lacking := [quantizer for quantizer in self.quantizers if not self.covers(quantizer)]:
                with suppress(InspectorError):  # torchao's tensor classes, for one, cannot be opened safely
                    self.originals |= find_originals(lacking, given, stored_model.state_dict())
        stored = [quantizer for quantizer in self.quantizers if quantizer.is_stored]
        if lacking := [quantizer for quantizer in stored if not self.covers(quantizer)]:
            where = f"{recording.graph_name}: has" if offered is None else "the float model has"
            effect = "only activations are covered" if len(lacking) == len(stored) else "those stay quantized"
            self.notes.append(
                f"{where} no float original of {len(lacking)} of the {len(stored)} quantized weights (first "
                f"{lacking[0].layer}), so {effect}; give its state dict with {option('float_model')}"
            )
        if packed := _packed_weights(self.graph, stored):
            self.notes.append(
                f"{recording.graph_name}: keeps {packed[0]} and {len(packed) - 1} more as integers in a form that "
                "we cannot undo, so they stay quantized in the float model"
            )
        self._unrounded = _unrounded_weights(trace, offered or {})
        self.float_graph = self.variant(lambda *_: True)

    @property
    def weights(self) -> Values:
        """Those that its graphs read and the trace lacks."""
        return self._unpacked | self.originals

    def covers(self, quantizer: Quantizer) -> bool:
        return not quantizer.is_stored or quantizer.source in self.originals

    def variant(self, is_bypassed: Choice) -> Graph:
        return bypassed(self.graph, [quantizer for quantizer in self.quantizers if self.covers(quantizer)], is_bypassed)

    def keeping(self, kept: frozenset[Node]) -> Graph:
        """As an export with these nodes in float would be: a quantizer stays while a neighbour needs it."""
        return self.variant(lambda quantizer, reader: quantizer.needs[reader] <= kept)

    def in_float(self, trace: Trace, graph: Graph | None = None) -> Trace:
        """The trace with the float model, or another variant, as its graph."""
        given = trace.given | self.weights | ({} if graph else self._unrounded)
        return replace(trace, graph=graph or self.float_graph, given=given)


def _packed_weights(graph: Graph, stored: list[Quantizer]) -> list[str]:
    """Weights and caches of bytes that operators read with no dequantize node between."""
    known = {name for quantizer in stored for name in quantizer.node.inputs}
    specs = {
        name: graph.specs[name] for name in sorted(graph.weights - known) if name in graph.specs and graph.is_used(name)
    }
    return [name for name, spec in specs.items() if spec.dtype in ("int8", "uint8") and len(spec.shape) > 1]


def _unrounded_weights(trace: Trace, offered: Mapping[str, Any]) -> Values:
    """The user's weights, for those that the graph has in float16 or bfloat16."""
    graph, found = trace.graph, {}
    for given in graph.placeholders:
        weight, spec = offered.get(given.key or ""), graph.specs.get(given.name)
        if spec and spec.dtype in HALF_TYPES and torch.is_tensor(weight) and tuple(weight.shape) == spec.shape:
            found[given.name] = weight.detach().cpu().float()
    return found


def nodes_named(graphs: list[Graph], names: list[str]) -> frozenset[Node]:
    """A name is a node's, or a module's, which stands for all that it holds."""
    known: dict[str, list[Node]] = {}
    for graph in graphs:
        for name, nodes in [*graph.modules.items(), *((node.name, [node]) for node in graph.walk())]:
            known.setdefault(name, []).extend(nodes)
    missing = "the model has no module or node"
    return frozenset(node for name in names for node in known[completed(name, known, missing)])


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
