"""Runs a model that is ONNX already."""

from functools import partial
from types import ModuleType
from typing import Any

import onnx
import torch

from inspector.numerics.arrays import to_numpy, to_torch
from inspector.onnx.graph import model_inputs
from inspector.onnx.types import TORCH_NAMES
from inspector.runtimes.captures.operator_times import OperatorTimes
from inspector.targets.on_onnxruntime.handover import needs_files, write_files
from inspector.targets.on_onnxruntime.session import OpenSession, Session
from inspector.targets.on_onnxruntime.values import to_tensor, to_value
from inspector.targets.runner import RunAgain
from inspector.targets.scratch import ScratchFolder


class FileFunction:
    """It takes the inputs by position or by name. It returns torch's tensors if it is given any, and else NumPy's."""

    def __init__(
        self, runtime: ModuleType, model: onnx.ModelProto, options: dict[str, Any], open_session: OpenSession
    ) -> None:
        self._runtime, self._inputs = runtime, [value.name for value in model_inputs(model)]
        if needs_files(model, options):
            self._folder = ScratchFolder()  # the session maps its weights from their file
            self._session = open_session(write_files(model, self._folder.path))
        else:
            self._session = open_session(model.SerializeToString())
        self.backend, self.notes = self._session.backend, self._session.notes
        self.nanoseconds: int | None = None  # of the last run, without converting its inputs and outputs

    def __call__(self, /, *arguments: Any, **keywords: Any) -> list[Any]:
        return self._run_in(self._session, *arguments, **keywords)

    def _run_in(self, session: Session, /, *arguments: Any, **keywords: Any) -> list[Any]:
        given = dict(zip(self._inputs, arguments, strict=False)) | keywords
        feeds = {name: to_value(self._runtime, to_torch(value)) for name, value in given.items()}
        self.nanoseconds = None
        values, self.nanoseconds = session.run(feeds)
        results = [to_tensor(value) if _is_torch_tensor(value) else None for value in values]
        return results if any(map(torch.is_tensor, given.values())) else list(map(to_numpy, results))

    def operator_times(self, run_again: RunAgain) -> OperatorTimes | None:
        return self._session.operator_times(lambda session: run_again(partial(self._run_in, session)))


def _is_torch_tensor(value: Any) -> bool:
    """A sequence, a map or a string is not."""
    return bool(value.has_value() and value.is_tensor() and value.element_type() in TORCH_NAMES)
