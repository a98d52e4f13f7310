"""An exported program as a Model."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument

from inspector.exceptions import InspectorError
from inspector.ir.graph import COND, Evaluate, Graph, Values
from inspector.ir.inputs import bind
from inspector.ir.op_info import DEQUANTIZE, QUANTIZE
from inspector.ir.unknown import Unknown
from inspector.models.model import Model, Program
from inspector.models.torch.exporting import ExportError
from inspector.models.torch.graph import read_graph, read_weights
from inspector.models.torch.programs import flattened, functional, with_branch, with_outputs
from inspector.render.text import reason
from inspector.replay.interpreter import evaluate, replay
from inspector.runtimes.captures.capture import ModelTensors
from inspector.targets.calls import Call
from inspector.targets.program_io import is_same_constant, user_inputs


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
        return _without_settled_branches(cls(graph, tensors, calls, shipped=shipped, functional=without_writes))

    def replays(self, keep: Collection[str] = (), oracle: Evaluate = evaluate) -> Iterator[tuple[Values, Values]]:
        """Yields for each run what the graph starts from, and what it ends with."""
        state = Values()
        for inputs in self.tensors.inputs:
            start = self.tensors.weights | state | inputs
            final = replay(self.graph, start, oracle, keep=keep)
            yield start, final
            state = {buffer: final[value] for buffer, value in self.graph.state.items()}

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

    def layers(self, operands: list[tuple[Any, Any]]) -> tuple[Model, tuple[str, ...]]:
        inputs, weights = zip(*operands, strict=True)
        with torch.no_grad():
            program = torch.export.export(_Layers(weights), inputs)
        return ExportedModel.of(program, [Call(inputs, {})], []), ("linear", "conv2d")

    def written_inputs(self, call: Call) -> dict[str, Any]:
        given = _by_name(self.functional, call)
        return {name: given[name] for name in self.graph.inputs if name in self.graph.writes}


class _Layers(torch.nn.Module):
    def __init__(self, weights: tuple[torch.Tensor, ...]) -> None:
        super().__init__()
        self.matrices = torch.nn.ParameterList(weights)
        self.filters = torch.nn.ParameterList(weight[:, :, None, None].clone() for weight in weights)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        results = []
        for rows, matrix, filters in zip(inputs, self.matrices, self.filters, strict=True):
            image = rows.T[None, :, :, None].contiguous()
            # With a batch, as in a transformer. Some quantizers pass over a product of two plain matrices.
            results.append(torch.nn.functional.linear(rows[None], matrix)[0].clone())
            results.append(torch.conv2d(image, filters)[0, :, :, 0].T.clone())
        return results


def _without_settled_branches(model: ExportedModel) -> ExportedModel:
    """Where all runs take one branch of a cond, the graph needs only that. What ships keeps both."""
    conditions = {node: node.inputs[0] for node in model.graph.nodes if node.op == COND}
    finals = [final for _, final in model.replays(keep=conditions.values())] if conditions else []
    for node, condition in conditions.items():
        choices = {None if isinstance(final[condition], Unknown) else bool(final[condition]) for final in finals}
        if choices in ({True}, {False}) and all(name in model.graph.specs for name in node.outputs):
            program = with_branch(model.functional, node, is_true=True in choices)
            return _without_settled_branches(replace(model, graph=read_graph(program), functional=program))
    return model


def _by_name(program: ExportedProgram, call: Call) -> Values:
    """Raises ValueError unless the call has the structure of the program's example."""
    names = [spec.arg.name for spec in user_inputs(program)]
    return dict(zip(names, program.call_spec.in_spec.flatten_up_to(call.tree), strict=True))


def _bound(program: ExportedProgram, graph: Graph, call: Call, run: int) -> Values:
    try:
        given = _by_name(program, call.copy())
    except ValueError as error:
        raise MisfitError(f"run {run} does not pass the program's arguments ({reason(error)})") from None
    for spec in program.graph_signature.input_specs:
        if isinstance(spec.arg, ConstantArgument) and not is_same_constant(given[spec.arg.name], spec.arg.value):
            name = spec.arg.name
            raise MisfitError(f"run {run} has {given[name]!r} for {name}, which export fixed at {spec.arg.value!r}")
    try:
        return bind(graph, {name: given[name] for name in graph.inputs})
    except ValueError as error:
        raise MisfitError(f"run {run} {error}") from None
