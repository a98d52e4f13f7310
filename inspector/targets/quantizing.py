"""Puts PT2E quantization in front of a target."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_leaves

from inspector.exceptions import InspectorError
from inspector.io.extras import optional_module
from inspector.render.text import reason
from inspector.targets.calls import Call, as_calls
from inspector.targets.program_io import traced_inputs
from inspector.targets.runner import Target, compiled_by
from inspector.targets.toolchain import Toolchain


@dataclass(frozen=True)
class Quantization:
    """The steps from a float program to what the runtime got."""

    prepared: torch.fx.GraphModule  # with observers, which round nothing, so it must still be the float model
    program: ExportedProgram
    target: Target  # which takes the quantized program


class QuantizedRunner:
    """The target's function, with all its attributes, and how its program was made."""

    def __init__(self, function: Callable[..., Any], quantization: Quantization) -> None:
        self._function, self.quantization = function, quantization

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


@dataclass(frozen=True)
class QuantizingTarget:
    """It takes a float program."""

    target: Any  # a built-in one, which takes the quantized program
    quantizer: Any
    calibration: Any

    def __post_init__(self) -> None:
        if self.quantizer is None or self.calibration is None:
            raise InspectorError("quantizer= and calibration= go together; calibration is a list of the model's inputs")
        pt2e()

    def __call__(self, program: ExportedProgram) -> QuantizedRunner:
        self.toolchain.announce()
        prepared = pt2e().prepare_pt2e(program.module(check_guards=False), self.quantizer)
        uncalibrated = copy.deepcopy(prepared)
        calibrate(prepared, program, self.calibration)
        quantized = _exported_like(pt2e().convert_pt2e(prepared), program)
        function = compiled_by(self.target, copy.deepcopy(quantized))
        return QuantizedRunner(function, Quantization(uncalibrated, quantized, self.target))

    @property
    def toolchain(self) -> Toolchain:
        toolchain: Toolchain = self.target.toolchain
        return toolchain


def calibration_of(target: Target, model: torch.nn.Module) -> list[Call]:
    """Empty unless the target quantizes."""
    return as_calls(target.calibration, model) if isinstance(target, QuantizingTarget) else []


def pt2e() -> ModuleType:
    return optional_module("torchao.quantization.pt2e.quantize_pt2e", "executorch")


def calibrate(prepared: torch.fx.GraphModule, program: ExportedProgram, calibration: Any) -> None:
    """The model's buffers get their first values again, so that it does not ship with what calibration left."""
    own = set(program.graph_signature.buffers)
    first_values = [(buffer, buffer.clone()) for name, buffer in prepared.named_buffers() if name in own]
    with torch.no_grad():
        for index, call in enumerate(as_calls(calibration, program)):
            try:
                call.copy().of(prepared)
            except Exception as error:  # the model may raise any kind
                _require_that_it_runs(program, call, index)
                raise RuntimeError(f"the quantizer has broken the model, which now raises {reason(error)}") from None
        for buffer, value in first_values:
            buffer.copy_(value)


def _require_that_it_runs(program: ExportedProgram, call: Call, index: int) -> None:
    try:
        call.copy().of(program.module(check_guards=False))
    except Exception as error:  # the model may raise any kind
        raise InspectorError(
            f"the model fails on entry {index} of calibration: {reason(error)}; "
            "give a list of inputs of the same form and sizes as those to test"
        ) from error


def _exported_like(module: torch.nn.Module, program: ExportedProgram) -> ExportedProgram:
    """Exports a module with the program's example, and with the sizes dynamic that are so there."""
    shapes = ShapesCollection()  # type: ignore[no-untyped-call]
    for example, traced in zip(tree_leaves(program.example_inputs), traced_inputs(program), strict=True):
        if torch.is_tensor(traced):
            sizes = {dim: size for dim, size in enumerate(traced.shape) if isinstance(size, torch.SymInt)}
            shapes[example] = {dim: _dimension(size) for dim, size in sizes.items()}
    return torch.export.export(module, *program.example_inputs, dynamic_shapes=shapes)  # type: ignore[arg-type]


def _dimension(size: Any) -> Any:
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper
    return Dim.AUTO(max=int(bound)) if bound.is_Integer else Dim.AUTO
