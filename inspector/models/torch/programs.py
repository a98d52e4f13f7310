"""Copies and edits exported programs."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, OutputKind, OutputSpec, TensorArgument
from torch.utils._pytree import tree_structure

from inspector.ir.graph import Node
from inspector.targets.program_io import all_nodes, placeholders

aten = torch.ops.aten

_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_NUMBER_TYPES = (
    ((bool, torch.SymBool), torch.bool),
    ((int, torch.SymInt), torch.int64),
    ((float, torch.SymFloat), torch.float64),
)


def flattened(program: ExportedProgram) -> ExportedProgram:
    """Returns a program with the same weights that returns a flat tuple of tensors. Each number becomes one."""
    module, results = _copy_graph(program), []
    for result, spec in _results(module, program):
        value = result.meta.get("val") if isinstance(result, fx.Node) else result
        dtype = next((dtype for kinds, dtype in _NUMBER_TYPES if isinstance(value, kinds)), None)
        if spec.kind != OutputKind.USER_OUTPUT or torch.is_tensor(value):
            results.append((result, spec))
        elif dtype is not None:
            results.append(_output(_number_as_tensor(module.graph, result, dtype)))
    return _rebuilt(program, module, results, (program.state_dict, program.constants))


def functional(program: ExportedProgram) -> ExportedProgram:
    """Returns the program with no operator that writes in place, so that a tapped value stays what it was."""
    has_plain_weights = all(
        type(weight) in (torch.Tensor, torch.nn.Parameter) for weight in program.state_dict.values()
    )
    if has_plain_weights and not any(map(_has_effect, all_nodes(program))):
        return program

    module = _copy_graph(program)
    for region in _regions(module):
        region.forward = fx.Interpreter(region).run  # which keeps each node's module and line when it is traced again
    program = _rebuilt(program, module, _results(module, program), (program.state_dict, program.constants))
    program = program.run_decompositions({})
    # That made each reshape a view if the strides allowed it. They need not, in a backend or in the replay.
    for part in (part for part in program.graph_module.modules() if isinstance(part, fx.GraphModule)):
        for node in part.graph.nodes:
            if node.target in (aten.view.default, aten._unsafe_view.default):  # noqa: SLF001
                node.target = aten.reshape.default
        part.recompile()
    return program


def with_outputs(program: ExportedProgram, taps: Collection[str], dequantizers: dict[str, str]) -> ExportedProgram:
    """Returns a copy, with weights of its own, that also returns the values named in `taps`.

    For a tap on integers, `dequantizers` names a node that turns them into floats. The tap gets its own copy of that,
    since backends match the others with the layers that read them.
    """
    module = _copy_graph(program)
    nodes, results = {node.name: node for node in module.graph.nodes}, _results(module, program)
    for name in taps:
        tap = nodes[name]
        if name in dequantizers:
            model = nodes[dequantizers[name]]
            with module.graph.inserting_after(tap):
                tap = module.graph.create_node("call_function", model.target, model.args, model.kwargs, f"{name}_tap")
            tap.meta = nodes[name].meta | {"val": model.meta["val"]}
        results.append(_output(tap))
    return _rebuilt(program, module, results, copy.deepcopy((dict(program.state_dict), dict(program.constants))))


def with_branch(program: ExportedProgram, taken: Node, is_true: bool) -> ExportedProgram:
    """Returns the program with one branch of a cond in the cond's place, where its layers can be tapped."""
    module, body = _copy_graph(program), taken.bodies[0 if is_true else 1]
    graph = module.graph
    (cond,) = (node for node in graph.nodes if node.name == taken.name)
    _, *branches, operands = cond.args
    attribute = branches[0 if is_true else 1].target
    branch: Any = module.get_submodule(attribute)
    copies = dict(zip(branch.graph.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(cond):
        results = graph.graph_copy(branch.graph, copies)

    # Export gives the nodes of a branch no module and no line. The Graph has worked those out.
    for original, copied in copies.items():
        if original.op == "get_attr":  # the body of a cond within the branch
            copied.target = f"{attribute}_{original.target}"
            module.add_module(copied.target, branch.get_submodule(original.target))
        elif original.op == "call_function":
            node = body.by_name.get(f"{attribute}.{original.name}")
            path = node.origin.module if node and node.origin.module else ""
            stack = {**cond.meta.get("nn_module_stack", {}), **({path: (path, "torch.nn.Module")} if path else {})}
            copied.meta |= {"nn_module_stack": stack, "stack_trace": cond.meta.get("stack_trace"), "from_node": []}

    for picker in list(cond.users):
        # The graph's signature has the picker's name, so the picker stays, as a copy of the branch's result.
        picker.target, picker.args = aten.clone.default, (results[picker.args[1]],)  # type: ignore[index]
        picker.meta |= {key: value for key, value in picker.args[0].meta.items() if key == "nn_module_stack"}
    graph.erase_node(cond)
    for unused in branches:
        graph.erase_node(unused)
        delattr(module, unused.target)
    return _rebuilt(program, module, _results(module, program), (program.state_dict, program.constants))


def _has_effect(node: fx.Node) -> bool:
    """Whether it writes to a tensor, or changes how the nodes after it run, as a region and vmap do."""
    if schema := getattr(node.target, "_schema", None):
        return bool(schema.is_mutable)
    is_vmap = (getattr(node.target, "__module__", None) or "").startswith("torch._functorch")
    return is_vmap or getattr(node.target, "__name__", "") in _REGIONS


def _regions(module: fx.GraphModule) -> list[fx.GraphModule]:
    """The bodies of the model's `no_grad` and `autocast` blocks."""
    found = []
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", "") in _REGIONS:
            (body,) = (module.get_submodule(read.target) for read in node.all_input_nodes if read.op == "get_attr")
            assert isinstance(body, fx.GraphModule)
            found += [body, *_regions(body)]
    return found


def _copy_graph(program: ExportedProgram) -> fx.GraphModule:
    graph = copy.deepcopy(program.graph)
    # A copy renames the nodes that hide a built-in, such as input. The program may be such a copy itself.
    names = {node: name for name, node in placeholders(program).items()}
    for node, original in zip(graph.nodes, program.graph.nodes, strict=True):
        node.name = names.get(original, original.name)
    module = fx.GraphModule(program.graph_module, graph)
    for name, body in list(module.named_children()):
        module.add_module(name, copy.deepcopy(body))
    module.meta = dict(program.graph_module.meta)
    return module


def _results(module: fx.GraphModule, program: ExportedProgram) -> list[tuple[Any, OutputSpec]]:
    specs = copy.deepcopy(program.graph_signature.output_specs)
    results: Any = module.graph.output_node().args[0]
    return list(zip(results, specs, strict=True))


def _output(node: fx.Node) -> tuple[fx.Node, OutputSpec]:
    return node, OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None)


def _number_as_tensor(graph: fx.Graph, number: Any, dtype: torch.dtype) -> fx.Node:
    with graph.inserting_before(graph.output_node()):
        node = graph.call_function(aten.scalar_tensor.default, (number,), {"dtype": dtype})
    example = next(other.meta["val"] for other in graph.nodes if hasattr(other.meta.get("val"), "fake_mode"))
    with example.fake_mode:
        value = torch.empty((), dtype=dtype)
    inherited = number.meta if isinstance(number, fx.Node) else {}
    node.meta = {key: inherited[key] for key in ("nn_module_stack", "stack_trace") if key in inherited} | {"val": value}
    return node


def _rebuilt(
    program: ExportedProgram, module: fx.GraphModule, results: list[tuple[Any, OutputSpec]], weights: Any
) -> ExportedProgram:
    """`weights` are the state dict and the constants."""
    output = module.graph.output_node()
    output.args, output.meta = (tuple(result for result, _ in results),), {}
    signature = ExportGraphSignature(copy.deepcopy(program.graph_signature.input_specs), [spec for _, spec in results])
    whole = program.module_call_graph[0]
    assert whole.signature is not None
    flat = tree_structure((0,) * len(signature.user_outputs))
    entries = [replace(whole, signature=replace(whole.signature, out_spec=flat))]
    state_dict, constants = weights
    ranges, examples = program.range_constraints, program.example_inputs
    return ExportedProgram(
        module, module.graph, signature, state_dict, ranges, entries, examples, constants, verifiers=program.verifiers
    )
