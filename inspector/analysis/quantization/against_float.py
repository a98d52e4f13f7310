"""The device against the float model, layer by layer."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from inspector.analysis.errors import Comparer, as_table
from inspector.analysis.evidence import INPUT_UNKNOWN, Evidence
from inspector.analysis.judging.judge import Judgement
from inspector.analysis.quantization.float_graph import counterparts
from inspector.analysis.quantization.float_model import FloatModel
from inspector.analysis.quantization.grid import grid_of
from inspector.analysis.reference import Reference
from inspector.formats.graph import Graph, Node
from inspector.replay.interpreter import Unknown, Values, evaluate, replay, resolve


@dataclass(frozen=True)
class StoredGraph:
    graph: Graph
    weights: Values

    def run(self, graph: Graph, start: Values, keep: list[str]) -> Values:
        """From the inputs, and the state, that a replay of the quantized `graph` starts with."""
        by_key = {given.key: given.name for given in graph.placeholders if given.name in graph.state}
        state = {given.name: start[by_key[given.key]] for given in self.graph.placeholders if given.key in by_key}
        inputs = {theirs: start[ours] for ours, theirs in zip(graph.inputs, self.graph.inputs, strict=False)}
        return replay(
            self.graph, self.weights | state | inputs, lambda node, _, values: evaluate(node, values), keep=keep
        )


def float_outputs(evidence: Evidence, reference: Reference, stored: StoredGraph | None) -> list[Any]:
    """`evidence` and `reference` are of the float model."""
    if stored is None:
        final, graph = reference.replay(evidence), evidence.graph
    else:
        final, graph = stored.run(evidence.graph, reference.start(evidence), []), stored.graph
    return [resolve(result, final) for result in graph.results]


def float_error_table(
    evidence: Evidence, judgement: Judgement, model: FloatModel, reference: Reference, stored: StoredGraph | None
) -> pd.DataFrame:
    """`reference` replays the float model. A quantized value is held to the float value that it stands for."""
    floating, comparer = model.in_float(evidence), Comparer(evidence)
    start = reference.start(floating)
    sources = {name: q.source for q in model.quantizers for name in (*q.outputs, *q.node.outputs)}
    quantize_nodes = {q.node.outputs[0]: q.node for q in model.quantizers if not q.is_stored}
    stands_for = {}
    for name, _ in evidence.logged:
        stands_for[name] = name
        while stands_for[name] in sources:
            stands_for[name] = sources[stands_for[name]]
    partners = counterparts(evidence.graph, stored.graph) if stored else {}
    theirs = stored.run(evidence.graph, start, list(partners.values())) if stored else {}
    held = dict(start)  # the float values that quantized ones stand for
    wanted = {source for name, source in stands_for.items() if name != source}

    def observe(name: str, iteration: int, result: Any) -> None:
        if name in wanted:
            held[name] = result
        if (name, iteration) not in evidence.logged:
            return
        source = stands_for[name]
        expected = result if source == name else held.get(source, Unknown("no float weight"))
        if stored and source not in start and expected is not INPUT_UNKNOWN:
            expected = theirs.get(partners.get(source, ""), Unknown("no counterpart in the float graph"))
        actual = evidence.device(name, iteration)
        if name in quantize_nodes and actual is not None:
            actual = _dequantized(evidence, quantize_nodes[name], actual, iteration)
        comparer.compare(
            (name, iteration), actual, expected if actual is not None else Unknown("its scale was not logged")
        )

    reference.replay(floating, observe, start)
    return as_table([comparer.row(slot, judgement) for slot in evidence.slots])


def _dequantized(evidence: Evidence, node: Node, levels: torch.Tensor, iteration: int) -> torch.Tensor | None:
    """With the device's own scale, where it chose one."""
    parameters = {name: evidence.given.get(name, evidence.device(name, iteration)) for name in node.inputs[1:]}
    grid = grid_of(node, parameters, levels.shape)
    return None if grid is None else grid.dequantize(levels)
