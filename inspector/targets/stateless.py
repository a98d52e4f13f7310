"""Runs a program that writes to its buffers or its inputs on a runtime whose models only return values."""

from collections.abc import Iterable
from typing import Any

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
    TensorArgument,
)
from torch.utils._pytree import tree_structure

from inspector.targets.program_io import ProgramIO, placeholders, traced_outputs, writes_state


class Stateless:
    """`program` is what to convert. It takes the leaves of a call and then the state.

    It returns the new state, the written inputs, and then the model's outputs that are not constants.
    """

    def __init__(self, program: ExportedProgram) -> None:
        self._io = io = ProgramIO.of(program)
        weights: dict[str, Any] = {**program.state_dict, **program.constants}
        self._state = self._first_state = [weights[name].detach().clone() for name in io.state]
        self._traced_outputs = traced_outputs(program)
        returns_a_constant = any(isinstance(one, ConstantArgument) and one.value is not None for one in io.outputs)
        needs_rewriting = io.state or io.written_inputs or returns_a_constant
        self.program = _with_explicit_writes(program, io) if needs_rewriting else program

    def reset(self) -> None:
        self._state = self._first_state

    def inputs(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        return [*self._io.flatten(arguments, keywords), *self._state]

    def outputs(self, inputs: list[Any], returned: Iterable[torch.Tensor]) -> list[Any]:
        """Keeps the new state, writes to the caller's tensors, and returns the model's own outputs."""
        results = iter(returned)
        state = [next(results) for _ in self._state]
        written = [_like(inputs[position], next(results)) for position in self._io.written_inputs]
        outputs: list[Any] = []
        for output, traced in zip(self._io.outputs, self._traced_outputs, strict=True):
            if isinstance(output, ConstantArgument):
                outputs.append(output.value)
            elif isinstance(output, TensorArgument):
                outputs.append(_like(traced, next(results)))
            else:
                outputs.append(next(results).item())  # a size, or a number made from one
        self._io.write_back(inputs, written)
        self._state = state
        return outputs


def _like(model: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """ONNX stores a complex number as two real ones, on a last axis."""
    return torch.view_as_complex(result) if model.is_complex() and not result.is_complex() else result


def _with_explicit_writes(program: ExportedProgram, io: ProgramIO) -> ExportedProgram:
    """A copy that takes its state as further inputs, and returns all that it writes.

    A converter freezes each buffer at its first value, and drops every write. ONNX's also fails on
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
