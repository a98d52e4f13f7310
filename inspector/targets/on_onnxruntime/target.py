"""ONNX Runtime, for an ONNX model or through torch's ONNX exporter."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, TensorArgument

from inspector.io.extras import optional_module
from inspector.targets.on_onnxruntime.export import save_as_onnx
from inspector.targets.on_onnxruntime.providers import CPU_PROVIDER, check_installed
from inspector.targets.on_onnxruntime.session import Session
from inspector.targets.on_onnxruntime.values import to_tensor, to_value
from inspector.targets.program_io import ProgramIO, traced_outputs
from inspector.targets.runner import Target
from inspector.targets.scratch import ScratchFolder


def onnxruntime(**options: Any) -> Target:
    """Runs an ONNX model, or a program that it converts to one, in an `onnxruntime.InferenceSession(**options)`.

    The default provider is the CPU's. It refuses to run on that in place of a provider that was asked for. Buffers that
    a program writes to, such as a KV cache, become inputs and outputs of the ONNX model, and are carried from run to
    run.
    """
    runtime = optional_module("onnxruntime", "onnxruntime")
    optional_module("onnx", "onnxruntime")
    if "sess_options" not in options:
        options.setdefault("providers", [CPU_PROVIDER])
    check_installed(runtime, options)

    def target(model: Any) -> Callable[..., list[Any]]:
        if isinstance(model, ExportedProgram):
            optional_module("onnxscript", "onnxruntime")
            return _Function(runtime, model, options)
        from inspector.targets.on_onnxruntime.file import FileFunction

        return FileFunction(runtime, model, options)

    target.exporter = _export  # type: ignore[attr-defined]
    return target


def _export(*arguments: Any, **keywords: Any) -> ExportedProgram:
    """Models ask torch.onnx.is_in_onnx_export(), and must get the answer that they do in torch.onnx.export."""
    flags = optional_module("torch.onnx._internal.exporter._flags", "onnxruntime")
    program: ExportedProgram = flags.set_onnx_exporting_flag(torch.export.export)(*arguments, **keywords)
    return program


class _Function:
    def __init__(self, runtime: ModuleType, program: ExportedProgram, options: dict[str, Any]) -> None:
        self._runtime = runtime
        self._io = ProgramIO.of(program)
        weights: dict[str, Any] = {**program.state_dict, **program.constants}
        self._state = [weights[name].detach().clone() for name in self._io.state]
        self._complex_outputs = _complex_outputs(program)
        self._folder = ScratchFolder()  # the session maps large weights from their file
        path = self._folder.path / "model.onnx"
        self._positions = save_as_onnx(program, self._io, path)
        self._session = Session(runtime, path, options)
        self.backend = self._session.backend
        self.nanoseconds: int | None = None  # of the last run, without converting its inputs and outputs

    def __call__(self, /, *arguments: Any, **keywords: Any) -> list[Any]:
        leaves = self._io.flatten(arguments, keywords)
        given = [*leaves, *self._state]
        feeds = {name: to_value(self._runtime, given[position]) for name, position in self._positions.items()}
        self.nanoseconds = None
        values, self.nanoseconds = self._session.run(feeds)

        results = map(to_tensor, values)
        state = [next(results) for _ in self._state]
        written = [_complex_if(leaves[at].is_complex(), next(results)) for at in self._io.written_inputs]
        outputs: list[Any] = []
        for position, output in enumerate(self._io.outputs):
            if isinstance(output, ConstantArgument):
                outputs.append(output.value)
            elif isinstance(output, TensorArgument):
                outputs.append(_complex_if(position in self._complex_outputs, next(results)))
            else:
                outputs.append(next(results).item())  # a size, or a number made from one
        self._io.write_back(leaves, written)
        self._state = state
        return outputs


def _complex_outputs(program: ExportedProgram) -> set[int]:
    """Their positions among the program's outputs."""
    outputs = traced_outputs(program)
    return {position for position, value in enumerate(outputs) if torch.is_tensor(value) and value.is_complex()}


def _complex_if(is_complex: bool, tensor: torch.Tensor) -> torch.Tensor:
    """The exporter stores a complex number as two real ones, on a last axis."""
    return torch.view_as_complex(tensor) if is_complex else tensor
