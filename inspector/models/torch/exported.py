"""An exported program as a Model."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from inspector.exceptions import InspectorError
from inspector.ir.graph import Graph, Values
from inspector.ir.inputs import bind
from inspector.ir.op_info import DEQUANTIZE, QUANTIZE
from inspector.models.model import Model, Program
from inspector.models.torch.exporting import ExportError
from inspector.models.torch.graph import read_graph, read_weights
from inspector.models.torch.programs import flattened, functional, with_outputs
from inspector.render.text import reason
from inspector.runtimes.captures.capture import ModelTensors
from inspector.targets.calls import Call


class MisfitError(InspectorError):
    """A run's inputs are not what the program takes."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}; give inputs like the program's example, or export it with dynamic shapes")
        self.reason = reason


@dataclass(kw_only=True)
class ExportedModel(Model):
    """The graph is that of the functional program, which is the one that can be tapped."""

    shipped: ExportedProgram
    functional: ExportedProgram

    @classmethod
    def of(cls, program: ExportedProgram, calls: list[Call], expected: list[list[torch.Tensor]]) -> "ExportedModel":
        try:
            shipped = flattened(program)
            without_writes = functional(shipped)
        except Exception as error:  # the exporter raises many kinds
            raise ExportError(f"torch.export cannot trace its own program again: {reason(error)}") from error
        graph = read_graph(without_writes)
        inputs = [_bound(without_writes, graph, call, run) for run, call in enumerate(calls)]
        tensors = ModelTensors(read_weights(without_writes, graph), inputs, expected)
        return cls(graph, tensors, calls, shipped=shipped, functional=without_writes)

    def with_taps(self, taps: Collection[str]) -> Program:
        if not taps:
            return Program(with_outputs(self.shipped, (), {}), self.graph, ())
        ordered = [name for node in self.graph.nodes for name in node.outputs if name in taps]
        dequantizers = {
            name: next(user.name for user in self.graph.consumers[name] if user.info.quantizer_role == DEQUANTIZE)
            for name in ordered
            if self.graph.producers[name].info.quantizer_role == QUANTIZE
        }
        program = with_outputs(self.functional, ordered, dequantizers)
        graph = replace(read_graph(program), results=self.graph.results) if dequantizers else self.graph
        returned = program.graph_signature.user_outputs[len(graph.results) :]
        return Program(program, graph, tuple(map(str, returned)))

    def written_inputs(self, call: Call) -> dict[str, Any]:
        given = _by_name(self.functional, call)
        return {name: given[name] for name in self.graph.inputs if name in self.graph.writes}


def _by_name(program: ExportedProgram, call: Call) -> Values:
    """Raises ValueError unless the call has the structure of the program's example."""
    names = [spec.arg.name for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    return dict(zip(names, program.call_spec.in_spec.flatten_up_to(call.tree), strict=True))


def _bound(program: ExportedProgram, graph: Graph, call: Call, run: int) -> Values:
    try:
        given = _by_name(program, call.copy())
    except ValueError as error:
        raise MisfitError(f"run {run} does not pass the program's arguments ({reason(error)})") from None
    for spec in program.graph_signature.input_specs:
        if isinstance(spec.arg, ConstantArgument) and not _is_same(given[spec.arg.name], spec.arg.value):
            name = spec.arg.name
            raise MisfitError(f"run {run} has {given[name]!r} for {name}, which export fixed at {spec.arg.value!r}")
    try:
        return bind(graph, {name: given[name] for name in graph.inputs})
    except ValueError as error:
        raise MisfitError(f"run {run} {error}") from None


def _is_same(given: Any, constant: Any) -> bool:
    return not torch.is_tensor(given) and given == constant
