"""Builds a PyTorch model with a fix."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from inspector.ir.change import Change, Fault, Fix, Point
from inspector.locating.trials import Subject
from inspector.models.running import on_host, own_random_state
from inspector.models.torch.copying import copy_module
from inspector.models.torch.deploying import TorchModel, uncompiled, warn_of_training
from inspector.models.torch.eager import results_of, run_eagerly
from inspector.models.torch.exporting import export
from inspector.models.torch.programs import flattened, with_outputs
from inspector.numerics.metrics import digest
from inspector.numerics.names import dtype_name
from inspector.numerics.user_metric import Sample
from inspector.repairing.decomposing import decompositions
from inspector.repairing.output_form import OutputForm
from inspector.repairing.repairable import Built, Repairable, changed_target, workarounds_of
from inspector.targets.calls import Call, as_calls
from inspector.targets.converting import convert
from inspector.targets.on_torch import TorchTarget, moved
from inspector.targets.quantizing import QuantizingTarget, calibration_of
from inspector.targets.runner import Target

_HALF_TYPES = (torch.float16, torch.bfloat16)


class RepairableModel(Repairable):
    def __init__(self, model: TorchModel, runs: list[Any], target: Target) -> None:
        """It keeps a copy, so `build` gives what was measured even if the user goes on to change the model."""
        if isinstance(model, ExportedProgram):
            self.original: TorchModel = with_outputs(flattened(model), (), {})
            module: torch.nn.Module = copy_module(model.module())
        else:
            warn_of_training(uncompiled(model))
            self.original = module = copy_module(uncompiled(model))
        calls = as_calls(runs, self.original)
        dtype = target.dtype if isinstance(target, TorchTarget) else None
        self.half_type = dtype_name(dtype) if dtype in _HALF_TYPES else None  # to which the target converts the model
        if self.half_type and any(weight.dtype in _HALF_TYPES for weight in module.parameters()):
            # A checkpoint in a half type rounds as much as the target does, and is no reference as it is.
            module, calls = module.float(), [moved(call.copy(), None, torch.float32) for call in calls]
        parts = model.modules() if isinstance(model, torch.nn.Module) else ()
        self.has_nested_tensors = any(getattr(part, "use_nested_tensor", False) for part in parts)  # no copy has
        eager = run_eagerly(module, calls)
        self.target, self.calls = target, eager.calls
        self._programs: dict[Fix, ExportedProgram] = {}
        self._outputs = OutputForm(module, self.calls[0])
        self.samples = [
            Sample(inputs, outputs, self._outputs.arranged) for inputs, outputs in zip(runs, eager.outputs, strict=True)
        ]
        self.digests = [call_digest(call) for call in self.calls]

    def build(self, fix: Fix) -> Built:
        target = self.target_with(fix)
        if isinstance(target, TorchTarget) and isinstance(self.original, torch.nn.Module):
            return self._in_torch(fix, target)
        runner = target(self.program(fix))

        def results(call: Call) -> list[Any]:
            """A runtime may return the inputs that it has written to before the outputs."""
            with torch.no_grad():
                leaves = [leaf for leaf in tree_leaves(call.unpacked().of(runner)) if leaf is not None]
            return leaves[-len(self.samples[0].expected) :]

        def function(*arguments: Any, **keywords: Any) -> Any:
            _, call = as_calls([self.calls[0].tree, (arguments, keywords)], self.original)
            return self._outputs.arranged([on_host(result) for result in results(call)])

        nbytes = getattr(runner, "nbytes", math.nan)
        return Built(function, partial(self._run, results), runner, self.calls[0].unpacked(), nbytes)

    def for_locate(self, fix: Fix, runs: list[int]) -> tuple[Subject, Target]:
        model = self.module(fix) if isinstance(self.original, torch.nn.Module) else self.original
        subject, target = Subject(model, [self.calls[run].tree for run in runs]), self.target_with(fix)
        if not fix.at(Point.PROGRAM).changes:
            return subject, target
        return subject, lambda program: target(_edited(program, fix))

    def workarounds(self, fix: Fix, faults: list[Fault]) -> Iterator[Change]:
        target = self.target_with(fix)
        has_modules = isinstance(self.original, torch.nn.Module)
        if own := workarounds_of(target):
            yield from (change for change in own.changes(faults) if has_modules or change.point is not Point.MODEL)
        if not (isinstance(target, TorchTarget) and has_modules):  # which is never exported
            yield from decompositions(self.program(fix), faults)

    def module(self, fix: Fix) -> torch.nn.Module:
        """A copy, as the fix leaves it."""
        assert isinstance(self.original, torch.nn.Module)
        variables = {"calibration": self.calibration} if isinstance(self.target, QuantizingTarget) else {}
        with torch.no_grad(), own_random_state():
            module = fix.run(Point.MODEL, model=copy_module(self.original), **variables)["model"]
            changed: torch.nn.Module = fix.run(Point.CONVERSION, model=module)["model"]
        return changed

    def program(self, fix: Fix) -> ExportedProgram:
        """A copy, as the fix leaves it. One export serves all fixes that do the same to the model."""
        key = fix.at(Point.MODEL)
        if isinstance(self.original, ExportedProgram):
            self._programs[key] = self.original
        elif key not in self._programs:
            exporter = getattr(self.target, "exporter", None) or torch.export.export
            calibration = calibration_of(self.target, self.original)
            self._programs[key] = flattened(export(self.module(key), self.calls, exporter, calibration)[0])
        return _edited(with_outputs(self._programs[key], (), {}), fix)

    def target_with(self, fix: Fix) -> Target:
        if not isinstance(self.target, QuantizingTarget):
            return changed_target(self.target, fix)
        quantizer = fix.run(Point.QUANTIZER, quantizer=_copy_quantizer(self.target.quantizer))["quantizer"]
        return replace(self.target, target=changed_target(self.target.target, fix), quantizer=quantizer)

    @property
    def calibration(self) -> list[Any]:
        """A target takes a single input too."""
        given = getattr(self.target, "calibration", [])
        return given if isinstance(given, list) else [given]

    def _in_torch(self, fix: Fix, target: TorchTarget) -> Built:
        """Code that converts the model casts its inputs too."""
        module, dtype = self.module(fix), None if fix.at(Point.CONVERSION).changes else target.dtype
        runner = target.function_of(convert(module, dtype) if dtype else module)

        def on_device(call: Call) -> Call:
            """An argument that needs no moving stays the very object, which the model may write to."""

            def move(argument: Any) -> Any:
                return moved(Call((argument,), {}), target.device, dtype).arguments[0]

            return Call(tuple(map(move, call.arguments)), {name: move(one) for name, one in call.keywords.items()})

        def function(*arguments: Any, **keywords: Any) -> Any:
            with torch.no_grad():
                return on_device(Call(arguments, keywords)).of(runner)

        def results(call: Call) -> list[Any]:
            return results_of(runner, on_device(call))

        nbytes = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
        return Built(function, partial(self._run, results), runner, on_device(self.calls[0]), nbytes)

    def _run(self, results: Callable[[Call], list[Any]], run: int) -> list[torch.Tensor]:
        return [on_host(result) for result in results(self.calls[run].copy())]


def call_digest(call: Call) -> bytes:
    return digest([leaf.cpu() if torch.is_tensor(leaf) else leaf for leaf in tree_leaves(call.unpacked().tree)])


def _copy_quantizer(quantizer: Any) -> Any:
    """One that has been used may hold nodes of that model, whose fake tensors cannot be copied."""
    with patch.object(torch.fx.Node, "__deepcopy__", lambda node, memo: node, create=True):
        return copy.deepcopy(quantizer)


def _edited(program: ExportedProgram, fix: Fix) -> ExportedProgram:
    edited: ExportedProgram = fix.run(Point.PROGRAM, program=program)["program"]
    return edited
