"""ONNX Runtime, for an ONNX model or through torch's ONNX exporter."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.export import ExportedProgram

from inspector.exceptions import InspectorError
from inspector.io.extras import optional_module
from inspector.targets.on_onnxruntime.export import save_as_onnx
from inspector.targets.on_onnxruntime.providers import CPU_PROVIDER, check_installed
from inspector.targets.on_onnxruntime.session import Session
from inspector.targets.on_onnxruntime.values import to_tensor, to_value
from inspector.targets.runner import Target
from inspector.targets.scratch import ScratchFolder
from inspector.targets.stateless import Stateless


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
        if isinstance(model, bytes):
            raise InspectorError("ONNX Runtime cannot run a .tflite file; use inspector.targets.litert()")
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
        self._runtime, self._stateless = runtime, Stateless(program)
        self._folder = ScratchFolder()  # the session maps large weights from their file
        path = self._folder.path / "model.onnx"
        self._positions = save_as_onnx(self._stateless.program, path)
        self._session = Session(runtime, path, options)
        self.backend, self.notes = self._session.backend, self._session.notes
        self.nanoseconds: int | None = None  # of the last run, without converting its inputs and outputs

    def __call__(self, /, *arguments: Any, **keywords: Any) -> list[Any]:
        given = self._stateless.inputs(arguments, keywords)
        feeds = {name: to_value(self._runtime, given[position]) for name, position in self._positions.items()}
        self.nanoseconds = None
        values, self.nanoseconds = self._session.run(feeds)
        return self._stateless.outputs(given, map(to_tensor, values))
