"""ONNX Runtime, for an ONNX model or through torch's ONNX exporter."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.export import ExportedProgram

from inspector.exceptions import InspectorError
from inspector.io.extras import optional_module
from inspector.ir.experiment import Runtime
from inspector.ir.graph import Values
from inspector.runtimes.captures.operator_times import OperatorTimes
from inspector.targets.on_onnxruntime.export import Exporter
from inspector.targets.on_onnxruntime.passes import exporter_passes, runtime_passes
from inspector.targets.on_onnxruntime.providers import CPU_PROVIDER, check_installed
from inspector.targets.on_onnxruntime.session import OpenSession, Session
from inspector.targets.on_onnxruntime.values import to_tensor, to_value
from inspector.targets.on_onnxruntime.workarounds import workarounds
from inspector.targets.runner import RunAgain, Target
from inspector.targets.scratch import ScratchFolder
from inspector.targets.stateless import Stateless
from inspector.targets.toolchain import BuiltInTarget, Toolchain, ToolchainStep, Workarounds, is_plain_data


def onnxruntime(**options: Any) -> Target:
    """Runs an ONNX model, or a program that it converts to one, in an `onnxruntime.InferenceSession(**options)`.

    The default provider is the CPU's. It refuses to run on that in place of a provider that was asked for. Buffers that
    a program writes to, such as a KV cache, become inputs and outputs of the ONNX model, and are carried from run to
    run.
    """
    return _onnxruntime(options, optimize=True)


def _onnxruntime(options: dict[str, Any], optimize: bool) -> Target:
    """`optimize` is the exporter's option."""
    runtime = optional_module("onnxruntime", "onnxruntime")
    optional_module("onnx", "onnxruntime")
    if "sess_options" not in options:
        options.setdefault("providers", [CPU_PROVIDER])
    check_installed(runtime, options)

    exporter = Exporter()

    def in_session(model: Any, open_session: OpenSession) -> Callable[..., list[Any]]:
        if isinstance(model, ExportedProgram):
            return _Function(
                model, partial(exporter.save, optimize=optimize), lambda path: _InSession(runtime, open_session(path))
            )
        if isinstance(model, bytes):
            raise InspectorError("ONNX Runtime cannot run a .tflite file; use inspector.targets.litert()")
        from inspector.targets.on_onnxruntime.file import FileFunction

        return FileFunction(runtime, model, options, open_session)

    def with_optimizers_off(passes: list[str]) -> Target:
        disabled = {"disabled_optimizers": {*options.get("disabled_optimizers", ()), *passes}} if passes else {}
        return partial(in_session, open_session=lambda model: Session(runtime, model, options | disabled))

    def with_rules_off(passes: list[str] | None) -> Target:
        """None is with no optimizer. The result runs on our reference, which owes nothing to the runtime."""
        return lambda program: _Function(program, partial(exporter.save_without, passes), _on_the_reference)

    unoptimised = partial(in_session, open_session=partial(Session.unoptimised, runtime, options=options))
    for_files = [
        ToolchainStep("provider", unoptimised),
        ToolchainStep("runtime optimizer", with_optimizers_off([]), runtime_passes, with_optimizers_off),
    ]
    exporting = [
        ToolchainStep("translation", with_rules_off(None)),
        ToolchainStep("exporter optimizer", with_rules_off([]), exporter_passes, with_rules_off),
    ]

    def changed(variables: dict[str, Any]) -> Target:
        own = {name: variables[name] for name in ("disabled_optimizers", "sess_options") if name in variables}
        return _onnxruntime(options | own, variables.get("optimize", optimize))

    steps = (exporting if optimize else exporting[:1]) + for_files
    recipe = Runtime("onnxruntime", options) if is_plain_data(options) else None
    toolchain = Toolchain(
        steps, for_files, recipe, Workarounds(partial(workarounds, options), changed), times_operators=True
    )
    return BuiltInTarget(for_files[-1].target, toolchain, _export)


def _export(*arguments: Any, **keywords: Any) -> ExportedProgram:
    """Models ask torch.onnx.is_in_onnx_export(), and must get the answer that they do in torch.onnx.export."""
    flags = optional_module("torch.onnx._internal.exporter._flags", "onnxruntime")
    program: ExportedProgram = flags.set_onnx_exporting_flag(torch.export.export)(*arguments, **keywords)
    return program


class _Function:
    def __init__(
        self,
        program: ExportedProgram,
        save: Callable[[ExportedProgram, Path], dict[str, int]],
        load: Callable[[Path], Any],
    ) -> None:
        self._stateless = Stateless(program)
        self._folder = ScratchFolder()  # a session maps large weights from their file
        path = self._folder.path / "model.onnx"
        self._positions = save(self._stateless.program, path)
        self.nbytes = self._folder.nbytes
        self._run = load(path)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> list[Any]:
        return self._run_with(self._run, *arguments, **keywords)

    def _run_with(self, run: Callable[[Values], list[Any]], /, *arguments: Any, **keywords: Any) -> list[Any]:
        given = self._stateless.inputs(arguments, keywords)
        return self._stateless.outputs(given, run({name: given[at] for name, at in self._positions.items()}))

    def operator_times(self, run_again: RunAgain) -> OperatorTimes | None:
        def run_in(session: Session) -> bool:
            self._stateless.reset()
            return run_again(partial(self._run_with, _InSession(self._run.runtime, session)))

        times: OperatorTimes | None = self._run.session.operator_times(run_in)
        return times

    def __getattr__(self, name: str) -> Any:
        """The backend, the notes and the last run's time are the session's."""
        if name not in ("backend", "notes", "nanoseconds"):
            raise AttributeError(name)
        return getattr(self._run, name)


class _InSession:
    def __init__(self, runtime: ModuleType, session: Session) -> None:
        self.runtime, self.session = runtime, session
        self.backend, self.notes = session.backend, session.notes
        self.nanoseconds: int | None = None  # of the last run, without converting its inputs and outputs

    def __call__(self, inputs: Values) -> list[torch.Tensor]:
        feeds = {name: to_value(self.runtime, value) for name, value in inputs.items()}
        self.nanoseconds = None
        values, self.nanoseconds = self.session.run(feeds)
        return [to_tensor(value) for value in values]


def _on_the_reference(path: Path) -> Callable[[Values], list[Any]]:
    from inspector.onnx.files import read_model
    from inspector.replay.onnx.survey import reference_outputs

    return partial(reference_outputs, read_model(path))
