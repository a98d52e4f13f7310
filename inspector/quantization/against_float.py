"""The device against the float model, layer by layer."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from inspector.accuracy.reference import Reference, ReferenceSetup, ReferenceValue, replay_reference
from inspector.accuracy.tables import compared
from inspector.ir.graph import Graph, Node, Values
from inspector.ir.trace import Trace, loaded
from inspector.ir.unknown import INPUT_UNKNOWN, Unknown
from inspector.numerics.names import COMPARED
from inspector.quantization.float_model import FloatModel
from inspector.quantization.qparams import qparams_of
from inspector.replay.interpreter import evaluate, in_float32, replay


@dataclass(frozen=True)
class StoredGraph:
    graph: Graph
    weights: Values

    def run(self, graph: Graph, start: Values, keep: list[str]) -> Values:
        """From the inputs, and the state, that a replay of the quantized `graph` starts with."""
        by_key = {given.key: given.name for given in graph.placeholders if given.name in graph.state}
        state = {given.name: start[by_key[given.key]] for given in self.graph.placeholders if given.key in by_key}
        inputs = {theirs: start[ours] for ours, theirs in zip(graph.inputs, self.graph.inputs, strict=False)}
        return replay(self.graph, self.weights | state | inputs, in_float32(evaluate), keep=keep)


def marked(comparison: dict[str, Any], lender: str | None) -> dict[str, Any]:
    """An error leaves out all that went wrong before a value that the float model took from the device."""
    if lender is None or comparison["status"] != COMPARED:
        return comparison
    return comparison | {
        "status": f"understated: the float model borrowed the device's result of {lender}",
        "lender": lender,
    }


def against_float(
    trace: Trace, model: FloatModel, setup: ReferenceSetup, stored: StoredGraph | None
) -> tuple[dict[int, dict[str, Any]], Reference]:
    """Replays the float model. Returns each observation's comparison, by its position, and that replay.

    A quantized value is held to the float value that it stands for.
    """
    start = setup.start
    sources = {name: q.source for q in model.quantizers for name in (*q.outputs, *q.node.outputs)}
    quantize_nodes = {q.node.outputs[0]: q.node for q in model.quantizers if not q.is_stored}
    stands_for = {}
    for name, _ in trace.observed:
        stands_for[name] = name
        while stands_for[name] in sources:
            stands_for[name] = sources[stands_for[name]]
    partners = counterparts(trace.graph, stored.graph) if stored else {}
    theirs = stored.run(trace.graph, start, list(partners.values())) if stored else {}
    held = dict(start)  # the float values that quantized ones stand for
    wanted = {source for name, source in stands_for.items() if name != source}
    positions = {observation: position for position, observation in enumerate(trace.observations)}
    comparisons = {}

    def compare(passing: ReferenceValue) -> None:
        (name, iteration), result = passing.key, passing.value
        if name in wanted:
            held[name] = result
        if (observation := trace.observed.get((name, iteration))) is None:
            return
        source = stands_for[name]
        expected = result if source == name else held.get(source, Unknown("no float weight"))
        if stored and source not in start and expected is not INPUT_UNKNOWN:
            expected = theirs.get(partners.get(source, ""), Unknown("no counterpart in the float graph"))
        actual = loaded(observation.tensor)
        if trace.contradicts_graph(name, actual):
            actual = Unknown("it has the wrong type or shape")
        elif name in quantize_nodes:
            actual = _dequantized(trace, quantize_nodes[name], actual, iteration)
        comparison = compared(Unknown("its scale was not logged") if actual is None else actual, expected)
        comparisons[positions[observation]] = marked(comparison, None if stored else passing.lender_of([source]))

    return comparisons, replay_reference(setup, compare)


def _dequantized(trace: Trace, node: Node, levels: torch.Tensor, iteration: int) -> torch.Tensor | None:
    """With the device's own scale, where it chose one."""
    parameters = {name: trace.given.get(name, trace.device(name, iteration)) for name in node.inputs[1:]}
    qparams = qparams_of(node, parameters, levels.shape)
    return None if qparams is None else qparams.dequantize(levels)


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
        if not node.info.quantizer_role and not node.implicit
        if not any(user.ancestor == node.ancestor and not user.info.quantizer_role for user in graph.users(node))
    ]
    counts = Counter(node.ancestor for node in ends)
    return {node.ancestor: node for node in ends if counts[node.ancestor] == 1}
