"""One ONNX model in a session of ONNX Runtime."""

import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from inspector.backends import qualcomm
from inspector.backends.in_process import ONNX_RUNTIME
from inspector.exceptions import InspectorError, InspectorWarning, warn
from inspector.io.source import Source
from inspector.render.text import first_line
from inspector.runtimes.captures.operator_times import OperatorTimes
from inspector.runtimes.onnxruntime.recording import ProfileRecording
from inspector.targets.on_onnxruntime.providers import WEBGPU_PROVIDER, fallback_notes, open_session
from inspector.targets.scratch import ScratchFolder
from inspector.targets.toolchain import is_timing_operators

_WAKE_SECONDS = 0.05  # a signal does not end a wait without a timeout on every system
_STOP_SECONDS = 1


class Session:
    def __init__(self, runtime: ModuleType, model: Path | bytes, options: dict[str, Any]) -> None:
        self._runtime, self._session = runtime, open_session(runtime, model, options)
        self._origin = (model, options) if is_timing_operators() else None
        self.backend = ONNX_RUNTIME.name
        if "QNNExecutionProvider" in self._session.get_providers():
            self.backend = qualcomm.BACKEND.name
        elif "CUDAExecutionProvider" in self._session.get_providers():
            self.backend = "onnxruntime on cuda"
        elif WEBGPU_PROVIDER in self._session.get_providers():
            self.backend = "onnxruntime on webgpu"
        self.notes = fallback_notes(self._session, options)

    @classmethod
    def unoptimised(cls, runtime: ModuleType, model: Path | bytes, options: dict[str, Any]) -> "Session":
        with _with_settings(
            runtime, options, graph_optimization_level=runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        ) as changed:
            return cls(runtime, model, changed)

    def operator_times(self, run_again: Callable[["Session"], bool]) -> OperatorTimes | None:
        """The profiler adds some microseconds to each node, so it gets a session of its own."""
        if self._origin is None:
            return None
        model, options = self._origin
        folder = ScratchFolder()
        settings = {"enable_profiling": True, "profile_file_prefix": str(folder.path / "profile")}
        with _with_settings(self._runtime, options, **settings) as changed:
            twin = Session(self._runtime, model, changed)
        has_finished, profile = run_again(twin), twin._session.end_profiling()
        if not has_finished:
            return None
        record = Source.named("model.onnx", model) if isinstance(model, bytes) else Source.at(model, "model")
        with warnings.catch_warnings(action="ignore", category=InspectorWarning):  # they are about files of our own
            recording = ProfileRecording(Source.at(profile, "dump"), record, None)
        times = OperatorTimes.of(recording, recording.runs)
        kernels = times.items[times.items["kind"] == "kernel"]
        if untied := int(kernels["node"].isna().sum()):
            warn(f"ONNX Runtime made {untied:,} of its {len(kernels):,} nodes itself, and their times have no module")
        return times

    def run(self, feeds: dict[str, Any]) -> tuple[list[Any], int]:
        """Returns the outputs and the nanoseconds.

        It runs in a thread that can be abandoned, since Python handles no signal during a native call.
        """
        run_options = self._runtime.RunOptions()
        outcome: Future[tuple[list[Any], int]] = Future()

        def in_thread() -> None:
            try:
                start = time.perf_counter_ns()
                values = self._session.run_with_ort_values(None, feeds, run_options)
                outcome.set_result((values, time.perf_counter_ns() - start))
            except BaseException as error:
                outcome.set_exception(error)

        try:
            threading.Thread(target=in_thread, name="onnxruntime", daemon=True).start()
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


@contextmanager
def _with_settings(runtime: ModuleType, options: dict[str, Any], **settings: Any) -> Iterator[dict[str, Any]]:
    """Session options cannot be copied, so the user's own are changed for as long as it takes to open a session."""
    session_options = options.get("sess_options") or runtime.SessionOptions()
    before = {name: getattr(session_options, name) for name in settings}
    try:
        for name, value in settings.items():
            setattr(session_options, name, value)
        yield options | {"sess_options": session_options}
    finally:
        for name, value in before.items():
            setattr(session_options, name, value)


OpenSession = Callable[[Path | bytes], Session]
