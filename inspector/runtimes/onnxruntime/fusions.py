"""Ties the nodes that ran to those of the model. The runtime's optimizer fuses, renames and adds nodes."""

import math
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import pandas as pd

from inspector.exceptions import InspectorError
from inspector.io.extras import optional_module
from inspector.io.source import Source
from inspector.ir.graph import MOST_LAYERS, Graph, Node
from inspector.onnx.files import read_model
from inspector.onnx.graph import read_graph
from inspector.onnx.nodes import operands

_LEVELS = ("ORT_ENABLE_ALL", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_BASIC")
_FUSED_INTO_CONVOLUTIONS = ("BatchNormalization", "Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh")


@dataclass(frozen=True)
class Tie:
    nodes: tuple[Node, ...]
    is_inferred: bool = False


def tie_nodes(ran: pd.DataFrame, record: Source, optimized: Source | None) -> tuple[Graph, dict[str, Tie]] | None:
    """`ran` has a row for each node that ran. The result is None if they are not this model's.

    A fused node's name says little, but its outputs keep theirs. Those are in the `optimized` model. Without that, we
    have the runtime optimize the model again, and use the result if it has every node that the model lacks.
    """
    model = read_model(record, with_weights=False)
    read, ops = read_graph(model, record.name), dict(zip(ran["name"], ran["op"], strict=True))
    graph = read.graph
    known = graph.by_name | _unnamed(model, graph)
    ties = {name: Tie((known[name],)) for name in ops if name in known}
    forms = [read_model(optimized, with_weights=False)] if optimized else _optimized_again(record)
    for form in forms if len(ties) < len(ops) or optimized else ():
        _name_inlined(form, [name for name in ops if name not in known])
        made = {node.name: node for node in form.graph.node if ops.get(node.name) == node.op_type}
        if optimized or made.keys() >= ops.keys() - ties.keys():
            ties |= _by_outputs(made, form, graph, is_inferred=not optimized)
            break
    ties = {name: tie for name in ops if (tie := ties.get(name) or _by_name(name, graph))}
    # A provider that compiles the model runs it as a few nodes, whose types are names of its own.
    own = {name for name, op in ops.items() if op.isalnum()}
    if 2 * len(own & ties.keys()) < len(own) or _has_other_weights(ran, known, read.constants):
        return None
    return graph, ties


def _has_other_weights(ran: pd.DataFrame, known: dict[str, Node], weights: dict[str, onnx.TensorProto]) -> bool:
    """Exporters give the nodes of all models much the same names, but their constants differ in size."""
    fits = []
    for name, op, shapes in ran[["name", "op", "inputs"]].to_numpy().tolist():
        node = known.get(name)
        given = [ref.name for ref in operands(node) if ref] if node and node.family == op else []
        if len(given) == len(shapes):  # the runtime leaves out a weight that it has packed
            fits += [math.prod(weights[one].dims) in map(math.prod, shapes) for one in given if one in weights]
    return 5 * fits.count(False) > len(fits)


def _unnamed(model: onnx.ModelProto, graph: Graph) -> dict[str, Node]:
    """The runtime calls a node with no name by its type and its position among those that are no constants."""
    nodes = enumerate(node for node in model.graph.node if node.op_type != "Constant")
    makers = {f"{node.op_type}_{at}": graph.producers.get(node.output[0]) for at, node in nodes if not node.name}
    return {name: maker for name, maker in makers.items() if maker}


def _name_inlined(form: onnx.ModelProto, ran: list[str]) -> None:
    """An operator with no kernel, such as Mish, is replaced by nameless nodes. They run as "Tanh_45" and the like."""
    nameless = [node for node in form.graph.node if not node.name]
    for op in {node.op_type for node in nameless}:
        nodes = [node for node in nameless if node.op_type == op]
        names = [name for name in ran if re.fullmatch(rf"{re.escape(op)}_\d+", name)]
        if len(names) == len(nodes):
            for node, name in zip(nodes, names, strict=True):
                node.name = name


def _optimized_again(record: Source) -> Iterator[onnx.ModelProto]:
    """At each level in turn, for the CPU. There are none if the runtime is missing, or cannot take the model."""
    try:
        runtime, model = optional_module("onnxruntime", "onnxruntime"), read_model(record)
    except InspectorError:
        return
    for level in _LEVELS if not any(node.op_type == "EPContext" for node in model.graph.node) else ():
        with tempfile.TemporaryDirectory() as folder:
            options, path = runtime.SessionOptions(), Path(folder) / "optimized.onnx"
            options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, level)
            options.optimized_model_filepath, options.log_severity_level = str(path), 4
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
            try:
                runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            except Exception:  # the runtime raises its own kinds
                return
            yield read_model(path, with_weights=False)


def _by_outputs(
    made: dict[str, onnx.NodeProto], form: onnx.ModelProto, graph: Graph, is_inferred: bool
) -> dict[str, Tie]:
    """A node that was added, such as a change of layout, counts for what it feeds."""
    kept = {name for node in form.graph.node for name in node.output} | graph.constants
    readers = {name: node.name for node in reversed(form.graph.node) for name in node.input}
    ties: dict[str, Tie] = {}
    for node in reversed(form.graph.node):
        nodes = graph.upstream([name for name in node.output if name in graph.producers], stop=kept)
        has_own_inputs = all(name in graph.consumers or name not in kept for name in node.input)
        if node.name in graph.by_name and not (nodes and has_own_inputs):
            ties[node.name] = Tie((graph.by_name[node.name],))
        elif nodes:
            is_renamed = node.name not in graph.by_name
            own = nodes if has_own_inputs else _last_group(nodes, node.op_type)
            ties[node.name] = Tie(tuple(own), is_inferred and is_renamed)
        elif tie := _by_name(node.name, graph):
            ties[node.name] = tie
        elif fed := [readers[name] for name in node.output if readers.get(name) in ties]:
            ties[node.name] = Tie(ties[fed[0]].nodes, is_inferred=True)
    return {name: tie for name, tie in ties.items() if name in made}


def _last_group(nodes: list[Node], op: str) -> list[Node]:
    """Behind a change of layout, the nodes reach back too far. Its own begin with the last one of its type."""
    ends = (nodes[-count:] for count in range(1, MOST_LAYERS + 1))
    return next((group for group in ends if group[0].family == op), nodes[-1:])


def _by_name(name: str, graph: Graph) -> Tie | None:
    """Many a new node is named after an old one, or after its output."""
    name = name.removeprefix("fused ")
    for end in [len(name), *(match.start() for match in reversed(list(re.finditer("[/_]", name))))]:
        if node := graph.by_name.get(name[:end]) or graph.producers.get(name[:end]):
            return Tie(_with_convolution(node, graph) if name[end:] == "_nchwc" else (node,), is_inferred=True)
    return None


def _with_convolution(last: Node, graph: Graph) -> tuple[Node, ...]:
    """A convolution in the runtime's own layout is named after the batch norm or activation that was fused into it."""
    chain = [last]
    while chain[0].family in _FUSED_INTO_CONVOLUTIONS:
        makers = [graph.producers[name] for name in chain[0].inputs[:1] if name in graph.producers]
        if not makers:
            break
        chain = makers + chain
    return tuple(chain) if chain[0].family == "Conv" else (last,)
