"""Converts a program to an ONNX file, with torch's exporter."""

from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.export.exported_program import ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
)
from torch.utils._pytree import tree_structure

from inspector.targets.program_io import ProgramIO, placeholders, user_inputs, writes_state


def save_as_onnx(program: ExportedProgram, io: ProgramIO, path: Path) -> dict[str, int]:
    """Writes the file, and returns for each of its inputs a position among the call's leaves followed by the state.

    The file's outputs are the new state, the written inputs, and then the program's outputs that are not constants.
    """
    returns_a_constant = any(isinstance(output, ConstantArgument) and output.value is not None for output in io.outputs)
    if io.state or io.written_inputs or returns_a_constant:
        program = _with_explicit_writes(program, io)
    converted = torch.onnx.export(program, dynamo=True, verbose=False)
    assert converted is not None
    converted.save(path)  # puts the weights in a second file if protobuf's 2 GB cannot hold them

    positions = {
        spec.arg.name: position
        for position, spec in enumerate(user_inputs(converted.exported_program or program))
        if not isinstance(spec.arg, ConstantArgument)
    }
    names = [str(value.name) for value in converted.model.graph.inputs]
    if len(names) == len(positions):
        return dict(zip(names, positions.values(), strict=True))
    # An unused input was dropped. The others have their names, with a suffix if they are outputs too.
    return {name: positions[name if name in positions else name.removesuffix("_orig")] for name in names}


def _with_explicit_writes(program: ExportedProgram, io: ProgramIO) -> ExportedProgram:
    """A copy that takes its state as further inputs, and returns all that it writes.

    ONNX has no state, so the exporter freezes each buffer at its first value and drops every write. It also fails on
    an output that is a Python number, so the copy returns none.
    """
    program = program.run_decompositions({})
    graph, signature, nodes = program.graph, program.graph_signature, placeholders(program)

    inputs = [spec for spec in signature.input_specs if spec.target not in io.state]
    by_target = {spec.target: spec for spec in signature.input_specs}
    inputs += [InputSpec(InputKind.USER_INPUT, by_target[name].arg, None) for name in io.state]
    first_operator = next(node for node in graph.nodes if node.op != "placeholder")
    for name in io.state:
        first_operator.prepend(nodes[by_target[name].arg.name])

    output = graph.output_node()
    results = list(zip(signature.output_specs, output.args[0], strict=True))
    kept = [(spec, node) for spec, node in results if writes_state(spec)]
    kept += [(spec, node) for spec, node in results if spec.kind == OutputKind.USER_INPUT_MUTATION]
    kept += [
        (spec, node)
        for spec, node in results
        if spec.kind == OutputKind.USER_OUTPUT and not isinstance(spec.arg, ConstantArgument)
    ]
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, spec.arg, None) for spec, _ in kept]
    output.args = (tuple(node for _, node in kept),)
    output.meta = {}
    program.graph_module.recompile()

    in_spec = tree_structure(((0,) * (len(io.inputs) + len(io.state)), {}))
    call = ModuleCallSignature([], [], in_spec, out_spec=tree_structure((0,) * len(outputs)))
    return ExportedProgram(
        program.graph_module,
        graph,
        ExportGraphSignature(inputs, outputs),
        {name: tensor for name, tensor in program.state_dict.items() if name not in io.state},
        program.range_constraints,
        [ModuleCallEntry("", call)],
        constants={name: value for name, value in program.constants.items() if name not in io.state},
    )
