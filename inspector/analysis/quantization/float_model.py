"""The float model behind a method's quantized graph, and the models between the two."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from inspector.analysis.evidence import Evidence
from inspector.analysis.names import completed
from inspector.analysis.quantization.bypass import Choice, bypassed
from inspector.analysis.quantization.originals import find_originals
from inspector.analysis.quantization.quantizers import Quantizer, find_quantizers
from inspector.exceptions import InspectorError, warn
from inspector.formats.etrecord import Record
from inspector.formats.graph import Graph, Node


class FloatModel:
    def __init__(self, record: Record, evidence: Evidence, offered: Mapping[str, Any] | None) -> None:
        """`offered` is the user's state dict. Without one, the record's other programs are searched."""
        self.graph = evidence.graph
        self.quantizers = find_quantizers(self.graph)
        self.originals: dict[str, Any] = {}
        if offered is not None:
            self.originals = find_originals(self.quantizers, evidence.given, offered)
        for program in record.other_programs() if offered is None else ():
            if lacking := [quantizer for quantizer in self.quantizers if not self.covers(quantizer)]:
                with suppress(InspectorError):  # torchao's tensor classes, for one, cannot be opened safely
                    self.originals |= find_originals(lacking, evidence.given, record.weights(program))
        stored = [quantizer for quantizer in self.quantizers if quantizer.is_stored]
        if lacking := [quantizer for quantizer in stored if not self.covers(quantizer)]:
            where = f"{record.name}: has" if offered is None else "the float model has"
            effect = "only activations are covered" if len(lacking) == len(stored) else "those stay quantized"
            warn(
                f"{where} no float original of {len(lacking)} of the {len(stored)} quantized weights (first "
                f"{lacking[0].layer}), so {effect}; give its state dict with float_model= or --float-model"
            )
        self.float_graph = self.variant(lambda *_: True)

    def covers(self, quantizer: Quantizer) -> bool:
        return not quantizer.is_stored or quantizer.source in self.originals

    def variant(self, is_bypassed: Choice) -> Graph:
        return bypassed(self.graph, [quantizer for quantizer in self.quantizers if self.covers(quantizer)], is_bypassed)

    def keeping(self, kept: frozenset[Node]) -> Graph:
        """As an export with these nodes in float would be: a quantizer stays while a neighbour needs it."""
        return self.variant(lambda quantizer, reader: quantizer.needs[reader] <= kept)

    def in_float(self, evidence: Evidence, graph: Graph | None = None) -> Evidence:
        """The evidence with the float model, or another variant, as its graph."""
        plan = replace(evidence.plan, graph=graph or self.float_graph)
        return replace(evidence, plan=plan, given=evidence.given | self.originals)


def nodes_named(graphs: list[Graph], names: list[str]) -> frozenset[Node]:
    """A name is a node's, or a module's, which stands for all that it holds."""
    known: dict[str, list[Node]] = {}
    for graph in graphs:
        for name, nodes in [*graph.modules.items(), *((node.name, [node]) for node in graph.walk())]:
            known.setdefault(name, []).extend(nodes)
    missing = "the model has no module or node"
    return frozenset(node for name in names for node in known[completed(name, known, missing)])
