"""ONNX Runtime, through torch's ONNX exporter."""

import threading
import time
from concurrent.futures import Future, wait
from types import ModuleType
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, TensorArgument

from inspector.backends import qualcomm
from inspector.exceptions import InspectorError
from inspector.render.text import first_line
from inspector.targets.on_onnxruntime.export import save_as_onnx
from inspector.targets.on_onnxruntime.providers import CPU_PROVIDER, check_installed, open_session
from inspector.targets.on_onnxruntime.values import to_tensor, to_value
from inspector.targets.program_io import ProgramIO, traced_outputs
from inspector.targets.runner import Target, optional_module
from inspector.targets.scratch import ScratchFolder

_WAKE_SECONDS = 0.05  # a signal does not end a wait without a timeout on every system
_STOP_SECONDS = 1


def onnxruntime(**options: Any) -> Target:
    """Runs the program in an `onnxruntime.InferenceSession(**options)`, by default on its CPU provider.

    It refuses to run on the CPU in place of a provider that was asked for. Buffers that the program writes to, such as
    a KV cache, become inputs and outputs of the ONNX model, and are carried from run to run.
    """
    runtime = optional_module("onnxruntime", "onnxruntime")
    optional_module("onnxscript", "onnxruntime")
    if "sess_options" not in options:
        options.setdefault("providers", [CPU_PROVIDER])
    check_installed(runtime, options)

    def target(program: ExportedProgram) -> _Function:
        return _Function(runtime, program, options)

    # Models ask torch.onnx.is_in_onnx_export(), and must get the answer that they do in torch.onnx.export.
    flags = optional_module("torch.onnx._internal.exporter._flags", "onnxruntime")
    target.exporter = flags.set_onnx_exporting_flag(torch.export.export)  # type: ignore[attr-defined]
    return target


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
        self._session = open_session(runtime, path, options)
        self.nanoseconds: int | None = None  # of the last run, without converting its inputs and outputs
        self.backend = "onnxruntime"
        if "QNNExecutionProvider" in self._session.get_providers():
            self.backend = qualcomm.BACKEND.name
        elif "CUDAExecutionProvider" in self._session.get_providers():
            self.backend = "onnxruntime on cuda"

    def __call__(self, /, *arguments: Any, **keywords: Any) -> list[Any]:
        leaves = self._io.flatten(arguments, keywords)
        given = [*leaves, *self._state]
        feeds = {name: to_value(self._runtime, given[position]) for name, position in self._positions.items()}
        self.nanoseconds = None
        values, self.nanoseconds = self._run(feeds)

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

    def _run(self, feeds: dict[str, Any]) -> tuple[list[Any], int]:
        """Runs in a thread that can be abandoned, since Python handles no signal during a native call."""
        run_options = self._runtime.RunOptions()
        outcome: Future[tuple[list[Any], int]] = Future()

        def run() -> None:
            try:
                start = time.perf_counter_ns()
                values = self._session.run_with_ort_values(None, feeds, run_options)
                outcome.set_result((values, time.perf_counter_ns() - start))
            except BaseException as error:
                outcome.set_exception(error)

        try:
            threading.Thread(target=run, name="onnxruntime", daemon=True).start()
            while not outcome.done():
                wait([outcome], _WAKE_SECONDS)
        except BaseException:
            run_options.terminate = True  # takes effect between two operators
            wait([outcome], _STOP_SECONDS)
            raise

        error = outcome.exception()
        if error is None:
            return outcome.result()
        if type(error).__name__ == "EPFail":
            raise InspectorError(
                f"{self._session.get_providers()[0]} stopped working ({first_line(error)}), where ONNX Runtime would "
                "fall back to another provider; check the device and its driver, or choose another provider"
            ) from error
        raise RuntimeError(str(error)) from error


def _complex_outputs(program: ExportedProgram) -> set[int]:
    """Their positions among the program's outputs."""
    outputs = traced_outputs(program)
    return {position for position, value in enumerate(outputs) if torch.is_tensor(value) and value.is_complex()}


def _complex_if(is_complex: bool, tensor: torch.Tensor) -> torch.Tensor:
    """The exporter stores a complex number as two real ones, on a last axis."""
    return torch.view_as_complex(tensor) if is_complex else tensor
