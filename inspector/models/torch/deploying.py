"""Puts a PyTorch model on a target in the way that its user would, and makes the first capture of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram

from inspector.backends.backend import Backend
from inspector.backends.in_process import converted_type
from inspector.backends.registry import backend_for
from inspector.comparing.transfers import tensors_in
from inspector.exceptions import InspectorError, warn
from inspector.ir.constraints import size_violation
from inspector.models.model import ChooseTaps, Deployment
from inspector.models.running import (
    Pace,
    Returned,
    attempt_runs,
    capture_of,
    capture_program,
    capture_with_taps,
    on_host,
    prepare,
)
from inspector.models.torch.by_modules import ModuleOnTarget, capture_modules, checked_results, finer_captures
from inspector.models.torch.copying import copy_module
from inspector.models.torch.departures import export_findings, quantizer_findings
from inspector.models.torch.eager import EagerModel, ModelError, in_type, run_eagerly
from inspector.models.torch.exported import ExportedModel, MisfitError
from inspector.models.torch.exporting import Exporter, ExportError, export
from inspector.models.torch.submodules import called_submodule
from inspector.runtimes.captures.capture import Capture
from inspector.targets.calls import Call, as_calls
from inspector.targets.converting import exported_parts, needs_converting
from inspector.targets.on_torch import TorchTarget
from inspector.targets.quantizing import Quantization, calibration_of
from inspector.targets.runner import Target
from inspector.targets.toolchain import is_timing_operators

TorchModel = torch.nn.Module | ExportedProgram

_GUESSED_CASTS = (
    "An exported program does not say which of its casts to float32 are the model's own, so its conversion only comes "
    "near to model.to(dtype). Give the module itself to test just that."
)


def deploy(model: TorchModel, inputs: Any, target: Target, pace: Pace, choose_taps: ChooseTaps | None) -> Deployment:
    if isinstance(model, ExportedProgram):
        program, calls = model, as_calls(inputs, model)
        exported = ExportedModel.of(program, calls, [])
        return _on_program_target(exported, lambda: run_eagerly(program.module(), calls), target, pace, choose_taps)
    model = uncompiled(model)
    warn_of_training(model)
    eager = run_eagerly(model, as_calls(inputs, model))  # first, or wrong inputs would be blamed on the export
    if isinstance(target, TorchTarget) and choose_taps is None:
        return replace(_on_torch(eager, target, pace), submodule=partial(called_submodule, eager))
    exported = _exported(eager, getattr(target, "exporter", None) or torch.export.export, calibration_of(target, model))
    return _on_program_target(exported, lambda: eager, target, pace, choose_taps)


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, "_orig_mod", model)


def warn_of_training(model: torch.nn.Module) -> None:
    names = [type(module).__name__ for module in model.modules() if module.training]
    if any("Dropout" in name or "BatchNorm" in name for name in names):
        warn("the model is in training mode, so dropout and batch norm change its outputs; call model.eval()")


def _exported(
    eager: EagerModel, exporter: Exporter = torch.export.export, calibration: Sequence[Call] = ()
) -> ExportedModel:
    """Exports the model, and holds the export against it."""
    program, calls = export(eager.module, eager.calls, exporter, calibration)
    try:
        model = ExportedModel.of(program, calls, eager.outputs)
    except MisfitError as error:
        raise ExportError(f"one export does not serve all the runs: {error.reason}") from None
    for run, inputs in enumerate(model.tensors.inputs):
        shapes = {name: tuple(value.shape) for name, value in inputs.items() if torch.is_tensor(value)}
        if violation := size_violation(model.graph, shapes):
            raise ExportError(f"one export does not serve all the runs: in run {run}, {violation.evidence}")
    return replace(model, findings=export_findings(model, eager, exporter))


def _converted(eager: EagerModel, module: torch.nn.Module, calls: list[Call]) -> ExportedModel:
    """Exports the model in another type. It is held to the outputs that the model has in its own."""
    model = _exported(run_eagerly(module, calls))
    notes = (_GUESSED_CASTS,) if exported_parts(eager.module) else ()
    return replace(model, tensors=replace(model.tensors, expected=eager.outputs), notes=notes, is_converted=True)


def _is_converted_by(dtype: torch.dtype, eager: EagerModel) -> bool:
    return needs_converting(eager.module, tensors_in([call.tree for call in eager.calls]), dtype)


def _on_torch(eager: EagerModel, target: TorchTarget, pace: Pace) -> Deployment:
    """The target runs the module itself. An export only serves to look inside, and only if it is the model."""
    subject = ModuleOnTarget(eager, eager.module, eager.calls, target, pace, is_converted=False)
    if target.dtype and _is_converted_by(target.dtype, eager):
        subject = ModuleOnTarget(eager, *in_type(eager, target.dtype), target, pace, is_converted=True)
    try:
        model = _converted(eager, subject.module, subject.calls) if subject.is_converted else _exported(eager)
    except ExportError as error:
        return _by_modules_alone(subject, error.reason)
    except ModelError:  # the target's run will fail too, and say why
        return Deployment(capture_modules(subject, ()), None, target)
    if model.findings:
        place = next(iter(model.findings.values()))[0].place.origin.module
        return _by_modules_alone(subject, f"its export departs from it in {place or 'its own forward method'}")
    return Deployment(_capture_module(subject, model), model, target, partial(finer_captures, subject))


def _by_modules_alone(subject: ModuleOnTarget, reason: str) -> Deployment:
    def noted(capture: Capture) -> Capture:
        return replace(capture, notes=(f"The model is judged by modules, and not by operators, because {reason}.",))

    first = noted(capture_modules(subject, ()))
    return Deployment(first, None, subject.target, lambda: map(noted, finer_captures(subject)))


def _capture_module(subject: ModuleOnTarget, model: ExportedModel) -> Capture:
    """Runs the module on the target, and gives what it returns and writes the names that they have in the graph."""
    module, graph = copy_module(subject.module), model.graph
    function = prepare(subject.target.function_of, module, subject.pace)
    buffers = {given.name: str(given.key) for given in graph.placeholders if given.name in graph.state}

    def run(number: int) -> Returned:
        call = subject.call(number)
        written = model.written_inputs(call.unpacked())
        results, nanoseconds = checked_results(function, call, subject.eager.outputs[number])
        written |= {name: module.get_buffer(key) for name, key in buffers.items()}
        values = {graph.writes[name]: on_host(tensor) for name, tensor in written.items()}
        return Returned([on_host(result) for result in results], values, nanoseconds)

    runs = attempt_runs(run, len(subject.calls), subject.pace)
    if subject.target.compiles_as_it_runs and is_timing_operators():
        for number, again in enumerate(attempt_runs(run, len(runs), subject.pace)):
            if isinstance(first := runs[number], Returned) and isinstance(again, Returned):
                runs[number] = replace(first, nanoseconds=again.nanoseconds, end=again.end)
    return capture_of(model, graph, subject.target.backend, runs)


def _on_program_target(
    model: ExportedModel, eager: Callable[[], EagerModel], target: Target, pace: Pace, choose_taps: ChooseTaps | None
) -> Deployment:
    """A target may convert or quantize what it gets, also behind a wrapper of the user's, so only its function can
    tell. Then it is that other model whose layers are tapped and judged."""
    choose = choose_taps or (lambda graph: ())
    program = model.with_taps(choose(model.graph))
    function = prepare(target, program.content, pace)

    if hasattr(function, "quantization"):
        if program.taps:  # they would change what is quantized
            function = prepare(target, model.with_taps(()).content, pace)
        quantization: Quantization = function.quantization
        backend = backend_for(getattr(function, "backend", None))
        model, target = _quantized(model, quantization, backend), quantization.target
        if choose_taps:
            return Deployment(capture_with_taps(model, target, choose(model.graph), pace), model, target)
        program = replace(program, graph=model.graph)
    elif converted := _in_type_of(function, eager):
        return Deployment(capture_with_taps(converted, target, choose(converted.graph), pace), converted, target)
    return Deployment(capture_program(model, program, function, pace), model, target)


def _in_type_of(function: Any, run_model: Callable[[], EagerModel]) -> ExportedModel | None:
    """None if the function's target converts nothing, or if the converted model has no export."""
    name = converted_type(getattr(function, "backend", ""))
    if name is None or not _is_converted_by(dtype := getattr(torch, name), eager := run_model()):
        return None
    try:
        return _converted(eager, *in_type(eager, dtype))
    except (ExportError, ModelError):
        return None


def _quantized(floating: ExportedModel, quantization: Quantization, backend: Backend) -> ExportedModel:
    model = ExportedModel.of(quantization.program, floating.calls, floating.tensors.expected)
    if len(model.graph.results) != len(floating.graph.results):
        raise InspectorError("the quantizer changed the model's outputs; quantize it yourself, and give the result")
    findings = floating.findings or quantizer_findings(floating, quantization.prepared, model, backend)
    tensors = replace(model.tensors, float_outputs=floating.tensors.expected)
    return replace(model, tensors=tensors, findings=findings)
