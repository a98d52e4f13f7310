"""Puts an ONNX model on a target, and makes the first capture of it."""

import copy
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import onnx
import torch

from inspector.exceptions import InspectorError
from inspector.ir.file_inputs import bound, runs_of
from inspector.ir.finding import Finding
from inspector.ir.graph import Values
from inspector.models.file_function import AdaptedFunction, Style
from inspector.models.model import ChooseTaps, Deployment
from inspector.models.onnx.model import OnnxModel
from inspector.models.running import Pace, attempt_runs, capture_with_taps, prepare
from inspector.onnx.files import external_tensors, read_model
from inspector.onnx.graph import model_inputs
from inspector.onnx.inputs import declared_inputs
from inspector.targets.runner import Target, TargetError


def deploy(
    model: str | os.PathLike[str] | onnx.ModelProto, inputs: Any, target: Target, pace: Pace, choose: ChooseTaps | None
) -> Deployment:
    if isinstance(model, onnx.ModelProto):
        if external_tensors(model):
            raise InspectorError("the model's external data is not loaded; give the path of its .onnx file")
        proto, name = model, "the model"
    else:
        proto, name = read_model(model), os.fspath(model)
    given = runs_of(inputs)
    proto = _without_defaults(proto, given[0].keys() if isinstance(given[0], Mapping) else ())
    runs = [bound(run, declared_inputs(proto, name), name) for run in given]
    style, onnx_model = Style.of(given[0]), OnnxModel.of(proto, name, runs)
    if onnx_model.unreplayed and (lent := _lent_values(onnx_model, target, style, pace)):
        onnx_model = OnnxModel.of(proto, name, runs, lent)
    adapted = _adapted(target, style, onnx_model.skipped_outputs)
    first = capture_with_taps(onnx_model, adapted, choose(onnx_model.graph) if choose else (), pace)
    return Deployment(
        first, onnx_model, adapted, adapt=lambda other: _adapted(other, style, onnx_model.skipped_outputs)
    )


def _without_defaults(proto: onnx.ModelProto, given: Collection[str]) -> onnx.ModelProto:
    """An input may have an initializer, which counts only if the input is not given."""
    replaced = {value.name for value in proto.graph.input if value.name in given}
    positions = [position for position, tensor in enumerate(proto.graph.initializer) if tensor.name in replaced]
    proto = copy.deepcopy(proto) if positions else proto
    for position in reversed(positions):
        del proto.graph.initializer[position]
    return proto


def _lent_values(model: OnnxModel, target: Target, style: Style, pace: Pace) -> list[Values] | None:
    """The target's results for the operators that have no reference, so that what follows them can be judged."""
    outputs = {output.name for output in model.proto.graph.output}
    taps = [name for name in model.unreplayed if name not in outputs]
    program = model.with_taps(taps)
    names = [output.name for output in model.proto.graph.output] + list(program.taps)
    with suppress(TargetError):
        function = prepare(_adapted(target, style, ()), program.content, pace)
        runs = attempt_runs(lambda run: model.calls[run].copy().of(function), len(model.calls), pace)
        if len(runs) == len(model.calls) and not any(isinstance(run, Finding) for run in runs):
            by_name = (dict(zip(names, run, strict=True)) for run in runs)  # type: ignore[arg-type]
            return [{name: run[name] for name in model.unreplayed if torch.is_tensor(run[name])} for run in by_name]
    return None


def _adapted(target: Target, style: Style, skipped: Collection[str]) -> Target:
    def adapted(proto: onnx.ModelProto) -> Any:
        inputs, outputs = [value.name for value in model_inputs(proto)], [value.name for value in proto.graph.output]
        function = target(proto)
        return AdaptedFunction(function, inputs, outputs, style, skipped) if callable(function) else function

    return adapted
