"""Exports a model, and makes some of its intermediate values extra outputs: taps."""

import copy
import fnmatch
import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, OutputKind, OutputSpec, TensorArgument
from torch.utils._pytree import tree_map_only, tree_structure

from inspector.aten.facts import operator_facts
from inspector.exceptions import InspectorError
from inspector.ir.graph import enclosing
from inspector.ir.names import nearest
from inspector.ir.op_info import CHOOSE_QPARAMS, DEQUANTIZE, QUANTIZE, OpInfo
from inspector.render.text import first_line

Model = torch.nn.Module | ExportedProgram
Taps = bool | str | Iterable[str] | None

# Backends fuse these into the operator before them. A tap in between would undo that.
_FUSED = ("batch_norm", "relu", "hardtanh", "clamp", "dropout")


def exported(model: Model, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> ExportedProgram:
    """With no operator that writes in place, so that a tapped value stays what it was."""
    try:
        program = model if isinstance(model, ExportedProgram) else torch.export.export(model, arguments, dict(keywords))
        is_functional = all(_is_functional(node) for node in program.graph.nodes if node.op == "call_function")
        return program if is_functional else program.run_decompositions({})
    except Exception as error:  # the exporter raises many kinds, and so may the model
        raise InspectorError(
            f"torch.export cannot export the model: {first_line(error)}. Give an ExportedProgram of your own, or the "
            "submodule that you suspect. Or capture it on each device without on=, and diff the two"
        ) from error


def candidates(program: ExportedProgram) -> list[str]:
    """The values that can be tapped without changing what a backend fuses, in graph order."""
    return [node.name for node in _intermediate(program) if _ends_a_group(node)]


def module_borders(program: ExportedProgram, values: Collection[str]) -> list[str]:
    """Those of the values that one module hands to another. A tap there may part what a backend fuses."""
    return [
        node.name
        for node in _intermediate(program)
        if node.name in values and _is_tensor(node) and not _info(node).quantizer_role
        if not any(_info(user).quantizer_role or _family(user) == "dropout" for user in node.users)
        if any(_module(user) != _module(node) for user in node.users)
    ]


def _intermediate(program: ExportedProgram) -> list[fx.Node]:
    """The nodes that depend on an input, and are not returned."""
    varying, found = {*program.graph_signature.user_inputs, *_mutated_buffers(program)}, []
    for node in program.graph.nodes:
        if node.op == "call_function" and any(source.name in varying for source in node.all_input_nodes):
            varying.add(node.name)
            found.append(node)
    return [node for node in found if node.name not in program.graph_signature.user_outputs]


def chosen_taps(program: ExportedProgram, taps: Taps) -> list[str]:
    """`taps` is True for all, or patterns of nodes and modules. A module stands for all the candidates in it."""
    every = candidates(program) if taps else []
    if taps is True or not taps:
        return every
    nodes = {node.name: node for node in program.graph.nodes if node.op == "call_function" and _is_tensor(node)}
    layers = [node for node in _intermediate(program) if not _only_moves(node)]
    found: set[str] = set()
    for pattern in [taps] if isinstance(taps, str) else taps:
        named = [node for node in layers if fnmatch.filter([node.name, *enclosing(_module(node))[1:]], pattern)]
        fitting = {pattern} & nodes.keys() or {_group_end(node, every) for node in named}
        if not fitting:
            known = [*every, *(_module(node) for node in nodes.values())]
            raise InspectorError(f"there is nothing to tap in {pattern!r}; {nearest(pattern, known, 'taps=True')}")
        found |= fitting
    return [name for name in nodes if name in found]


def _group_end(node: fx.Node, candidates: list[str]) -> str:
    """A layer that is fused with what follows is tapped after that."""
    while node.name not in candidates and node.users:
        node = next((user for user in node.users if user.users), next(iter(node.users)))
    return node.name


def tapped(program: ExportedProgram, taps: Collection[str]) -> ExportedProgram:
    """A copy that returns a flat tuple: the model's output tensors, and then the taps. It has weights of its own."""
    graph = copy.deepcopy(program.graph)
    for node, original in zip(graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # a copy renames those that hide a built-in, such as input
    module = fx.GraphModule(program.graph_module, graph)
    taps = [node.name for node in graph.nodes if node.name in taps]
    nodes, output = {node.name: node for node in module.graph.nodes}, module.graph.output_node()
    results = [
        (result, spec)
        for result, spec in zip(output.args[0], copy.deepcopy(program.graph_signature.output_specs), strict=True)  # type: ignore[arg-type]
        if spec.kind != OutputKind.USER_OUTPUT or _is_tensor(result)
    ]
    for name in taps:
        tap = _dequantized(module.graph, nodes[name]) if _info(nodes[name]).quantizer_role == QUANTIZE else nodes[name]
        results.append((tap, OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(tap.name), None)))
    output.args = (tuple(result for result, _ in results),)
    output.meta = {}
    module.recompile()
    signature = ExportGraphSignature(copy.deepcopy(program.graph_signature.input_specs), [spec for _, spec in results])
    call = program.module_call_graph[0]
    assert call.signature is not None
    flat = tree_structure((0,) * len(signature.user_outputs))
    calls = [replace(call, signature=replace(call.signature, out_spec=flat))]
    weights, constants = tree_map_only(torch.Tensor, copy.deepcopy, (dict(program.state_dict), dict(program.constants)))
    return ExportedProgram(
        module, module.graph, signature, weights, program.range_constraints, calls, program.example_inputs, constants
    )


def _dequantized(graph: fx.Graph, quantizer: fx.Node) -> fx.Node:
    """A dequantize node of its own, since backends match the others with the layers that read them."""
    model = next(user for user in quantizer.users if _info(user).quantizer_role == DEQUANTIZE)
    with graph.inserting_after(quantizer):
        tap = graph.create_node("call_function", model.target, model.args, model.kwargs, f"{quantizer.name}_tap")
    tap.meta = quantizer.meta | {"val": model.meta["val"]}
    return tap


def _ends_a_group(node: fx.Node) -> bool:
    info, users = _info(node), [user for user in node.users if user.users or user.op == "output"]
    if not _is_tensor(node) or not users or info.quantizer_role in (DEQUANTIZE, CHOOSE_QPARAMS):
        return False
    if info.quantizer_role == QUANTIZE:  # a dynamic one is fused with the layer that reads it
        is_static = len(node.all_input_nodes) == 1 and any(_info(user).quantizer_role == DEQUANTIZE for user in users)
        is_last = all(reader.op == "output" for user in users for reader in user.users)
        return is_static and not is_last and not _only_moves(node.all_input_nodes[0])
    if _only_moves(node) or not node.meta["val"].is_floating_point():
        return False
    is_quantized = all(_info(user).quantizer_role == QUANTIZE and len(user.all_input_nodes) == 1 for user in users)
    return not is_quantized and not (len(users) == 1 and any(name in _family(users[0]) for name in _FUSED))


def _only_moves(node: fx.Node) -> bool:
    """Pooling and activations choose values, and are layers all the same."""
    family = _family(node)
    if family == "dropout":
        return _only_moves(node.all_input_nodes[0])
    if node.op != "call_function" or _info(node).quantizer_role == DEQUANTIZE:
        return True
    return _info(node).is_exact and not any(
        name in family for name in (*_FUSED, "pool", "embedding", "upsample", "pad")
    )


def _family(node: fx.Node) -> str:
    """Of the operator whose result it is."""
    if node.target is operator.getitem:
        return _family(node.all_input_nodes[0])
    return getattr(node.target, "__name__", "").partition(".")[0]


def _info(node: fx.Node) -> OpInfo:
    return operator_facts(_family(node))


def _is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and torch.is_tensor(node.meta.get("val"))


def _is_functional(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return not schema.is_mutable if schema else not str(node.target).startswith("wrap_with")


def _module(node: fx.Node) -> str:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    return str(stack[-1][0]) if stack else ""


def _mutated_buffers(program: ExportedProgram) -> list[str]:
    signature = program.graph_signature
    return [name for name, key in signature.inputs_to_buffers.items() if key in signature.buffers_to_mutate.values()]
