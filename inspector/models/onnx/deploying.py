"""Puts an ONNX model on a target, and makes the first capture of it."""

import copy
import inspect
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import onnx
import torch

from inspector.exceptions import InspectorError
from inspector.ir.finding import Finding
from inspector.ir.graph import Values
from inspector.models.model import ChooseTaps, Deployment
from inspector.models.onnx.model import OnnxModel
from inspector.models.running import Pace, TargetError, attempt_runs, capture_with_taps, prepare
from inspector.onnx.arrays import to_numpy, to_torch
from inspector.onnx.files import external_tensors, read_model
from inspector.onnx.graph import model_inputs
from inspector.onnx.inputs import bound, runs_of
from inspector.targets.runner import Target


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
    runs = [bound(run, model_inputs(proto), name) for run in given]
    style, onnx_model = _Style.of(given[0]), OnnxModel.of(proto, name, runs)
    if onnx_model.unreplayed and (lent := _lent_values(onnx_model, target, style, pace)):
        onnx_model = OnnxModel.of(proto, name, runs, lent)
    adapted = _adapted(target, style, onnx_model.skipped_outputs)
    first = capture_with_taps(onnx_model, adapted, choose(onnx_model.graph) if choose else (), pace)
    return Deployment(first, onnx_model, adapted)


def _without_defaults(proto: onnx.ModelProto, given: Collection[str]) -> onnx.ModelProto:
    """An input may have an initializer, which counts only if the input is not given."""
    replaced = {value.name for value in proto.graph.input if value.name in given}
    positions = [position for position, tensor in enumerate(proto.graph.initializer) if tensor.name in replaced]
    proto = copy.deepcopy(proto) if positions else proto
    for position in reversed(positions):
        del proto.graph.initializer[position]
    return proto


@dataclass(frozen=True)
class _Style:
    """How the user gave the inputs, which is how a target's function gets them."""

    by_name: bool
    as_torch: bool

    @classmethod
    def of(cls, run: Any) -> "_Style":
        values = run.values() if isinstance(run, Mapping) else run if isinstance(run, tuple) else [run]
        return cls(isinstance(run, Mapping), any(map(torch.is_tensor, values)))


def _lent_values(model: OnnxModel, target: Target, style: _Style, pace: Pace) -> list[Values] | None:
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


def _adapted(target: Target, style: _Style, skipped: Collection[str]) -> Target:
    def adapted(proto: onnx.ModelProto) -> Any:
        inputs, outputs = [value.name for value in model_inputs(proto)], [value.name for value in proto.graph.output]
        function = target(proto)
        return _Function(function, inputs, outputs, style, skipped) if callable(function) else function

    return adapted


@dataclass(frozen=True)
class _Function:
    """A target's function, with all its attributes. It takes torch's tensors in order, and returns torch's."""

    _function: Callable[..., Any]
    _inputs: list[str]
    _outputs: list[str]
    _style: _Style
    _skipped: Collection[str]  # of the outputs

    def __call__(self, *tensors: torch.Tensor) -> list[Any]:
        values = tensors if self._style.as_torch else tuple(map(to_numpy, tensors))
        named = dict(zip(self._inputs, values, strict=True))
        by_name = self._accepts(**named) and (self._style.by_name or not self._accepts(*values))
        returned = self._function(**named) if by_name else self._function(*values)
        if isinstance(returned, Mapping):
            returned = [returned[name] for name in self._outputs if name in returned]
        results = returned if isinstance(returned, list | tuple) else [returned]
        if len(results) != len(self._outputs):
            raise TargetError(
                f"the target returned {len(results)} values, and the model has {len(self._outputs)} outputs",
                "Run the very model that it gets, and return all its outputs in order",
            )
        return [to_torch(one) for name, one in zip(self._outputs, results, strict=True) if name not in self._skipped]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def _accepts(self, /, *arguments: Any, **keywords: Any) -> bool:
        try:
            inspect.signature(self._function).bind(*arguments, **keywords)
        except TypeError:
            return False
        except ValueError:  # a native function does not tell
            return True
        return True
