"""One ONNX model in a session of ONNX Runtime."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from types import ModuleType
from typing import Any

from inspector.backends import qualcomm
from inspector.backends.in_process import ONNX_RUNTIME
from inspector.exceptions import InspectorError
from inspector.render.text import first_line
from inspector.targets.on_onnxruntime.providers import WEBGPU_PROVIDER, fallback_notes, open_session

_WAKE_SECONDS = 0.05  # a signal does not end a wait without a timeout on every system
_STOP_SECONDS = 1


class Session:
    def __init__(self, runtime: ModuleType, model: Path | bytes, options: dict[str, Any]) -> None:
        self._runtime, self._session = runtime, open_session(runtime, model, options)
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
        """Session options cannot be copied, so the user's own are changed for as long as it takes to open."""
        settings = options.get("sess_options") or runtime.SessionOptions()
        level, settings.graph_optimization_level = (
            settings.graph_optimization_level,
            runtime.GraphOptimizationLevel.ORT_DISABLE_ALL,
        )
        try:
            return cls(runtime, model, options | {"sess_options": settings})
        finally:
            settings.graph_optimization_level = level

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


OpenSession = Callable[[Path | bytes], Session]
