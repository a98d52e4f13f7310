"""Translates between a call of the model and the flat lists of values that a runtime takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, InputSpec, OutputKind, OutputSpec
from torch.utils._pytree import TreeSpec

from inspector.exceptions import InspectorError
from inspector.render.text import first_line

_STATE_WRITES = ("BUFFER_MUTATION", "PARAMETER_MUTATION")  # by name, as torch 2.8 lacks the second


@dataclass(frozen=True)
class ProgramIO:
    """What a program takes, returns and writes to. It holds no weights."""

    in_spec: TreeSpec
    inputs: tuple[Any, ...]  # torch.export's description of each leaf of a call, such as a TensorArgument
    outputs: tuple[Any, ...]  # and of each leaf of the result
    written_inputs: tuple[int, ...]  # positions in `inputs`
    state: tuple[str, ...]  # the names of the buffers that a run writes to

    @classmethod
    def of(cls, program: ExportedProgram) -> "ProgramIO":
        if _writes_in_place(program):
            program = program.run_decompositions({})  # only a functional program's signature shows its writes
        inputs = tuple(spec.arg for spec in user_inputs(program))
        names = [argument.name for argument in inputs]
        results = program.graph_signature.output_specs
        written = [spec.target for spec in results if spec.kind == OutputKind.USER_INPUT_MUTATION]
        return cls(
            in_spec=program.call_spec.in_spec,
            inputs=inputs,
            outputs=tuple(spec.arg for spec in results if spec.kind == OutputKind.USER_OUTPUT),
            written_inputs=tuple(names.index(str(name)) for name in written),
            state=tuple(str(spec.target) for spec in results if writes_state(spec)),
        )

    def flatten(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        """The leaves of a call, in the program's order."""
        try:
            leaves = list(self.in_spec.flatten_up_to((arguments, keywords)))
        except ValueError as error:
            raise InspectorError(
                f"these inputs are not arranged as the program's were ({first_line(error)}); "
                "give the same arguments and keywords as to the export"
            ) from None
        for argument, leaf in zip(self.inputs, leaves, strict=True):
            # A runtime may ignore such an input, and then be blamed for the answer to another question.
            if isinstance(argument, ConstantArgument) and not is_same_constant(leaf, argument.value):
                raise InspectorError(
                    f"the program was exported with {argument.name}={argument.value!r}, and cannot take {leaf!r}; "
                    "pass the value as a tensor, or export once for each value"
                )
        return leaves

    def write_back(self, leaves: Sequence[Any], values: Sequence[torch.Tensor]) -> None:
        """Copies the new values of the written inputs into the caller's tensors."""
        for position, value in zip(self.written_inputs, values, strict=True):
            tensor = leaves[position]
            if (value.dtype, value.shape) != (tensor.dtype, tensor.shape):  # copy_ would cast and broadcast
                raise RuntimeError(
                    f"the runtime wrote {value.dtype} {list(value.shape)} to the input {self.inputs[position].name}, "
                    f"which is {tensor.dtype} {list(tensor.shape)}"
                )
            with torch.no_grad():
                tensor.copy_(value)


def user_inputs(program: ExportedProgram) -> list[InputSpec]:
    return [spec for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]


def writes_state(spec: OutputSpec) -> bool:
    return spec.kind.name in _STATE_WRITES


def placeholders(program: ExportedProgram) -> dict[str, fx.Node]:
    """By their names in the signature. A deep copy of a program renames a node that hides a built-in, such as input."""
    nodes = program.graph.find_nodes(op="placeholder")
    return {spec.arg.name: node for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True)}


def traced_inputs(program: ExportedProgram) -> list[Any]:
    """What export knew of each leaf of a call: a tensor with no elements, a symbol or a constant."""
    nodes = placeholders(program)
    return [nodes[spec.arg.name].meta.get("val") for spec in user_inputs(program)]


def traced_outputs(program: ExportedProgram) -> list[Any]:
    """The same for each leaf of the result."""
    results: Any = program.graph.output_node().args[0]
    pairs = zip(results, program.graph_signature.output_specs, strict=True)
    outputs = [result for result, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]
    return [output.meta.get("val") if isinstance(output, fx.Node) else output for output in outputs]


def all_nodes(program: ExportedProgram) -> list[fx.Node]:
    """With those inside branches, loops, and no_grad or autocast regions."""
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def _writes_in_place(program: ExportedProgram) -> bool:
    return any(hasattr(node.target, "_schema") and node.target._schema.is_mutable for node in all_nodes(program))


def is_same_constant(leaf: object, constant: object) -> bool:
    if torch.is_tensor(leaf):
        return False
    both_are_nan = leaf != leaf and constant != constant
    return leaf == constant or both_are_nan
