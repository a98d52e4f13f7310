"""Reads what the user gave as `float_model`: float weights in any case, and the real model if it is one."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram

from inspector.accuracy.real_float import RealModel, stored_model
from inspector.exceptions import InspectorError
from inspector.io.source import Source
from inspector.io.tensor_files import read_tensor_file
from inspector.ir.recording import Recording, StoredModel
from inspector.ir.trace import Trace
from inspector.quantization.live_model import live_model

# A module, an exported program, a state dict, a file with one of the last two, or the label of a graph in the record.
FloatSource = Mapping[str, Any] | torch.nn.Module | ExportedProgram | str | os.PathLike[str] | None


class GivenFloat:
    def __init__(self, source: FloatSource, recording: Recording) -> None:
        self._source, self._recording = source, recording

    def named_graph(self, trace: Trace) -> StoredModel | None:
        """The float model among the files, if that is what the user named."""
        names = [f"{self._source}/{method}" for method in (trace.method, "forward") if isinstance(self._source, str)]
        models = self._recording.stored_models()
        return next((models[name] for name in names if name in models), None)

    def real_model(self, trace: Trace) -> RealModel | None:
        """Weights alone are no model."""
        if graph := self.named_graph(trace):
            return stored_model(str(self._source), graph)
        if isinstance(self._opened, torch.nn.Module | ExportedProgram):
            return live_model(self._opened, self._recording)
        return None

    def weights(self, trace: Trace) -> Mapping[str, Any] | None:
        if graph := self.named_graph(trace):
            return graph.state_dict()
        if isinstance(self._opened, ExportedProgram):
            return {**self._opened.constants, **self._opened.state_dict}
        return self._opened.state_dict() if isinstance(self._opened, torch.nn.Module) else self._opened

    @cached_property
    def _opened(self) -> Mapping[str, Any] | torch.nn.Module | ExportedProgram | None:
        source = self._source
        if not isinstance(source, str | os.PathLike):
            return source
        if not os.path.exists(source):
            stored = self._recording.stored_models()
            labels = ", ".join(dict.fromkeys(name.partition("/")[0] for name in stored if "/" in name))
            raise InspectorError(
                f"{source}: neither a file nor a graph in {self._recording.graph_name}; "
                "give a .pt2 file or a state dict" + (f", or one of the record's graphs: {labels}" if labels else "")
            )
        file = Source.at(source, "float model")
        if os.fspath(source).lower().endswith(".pt2"):
            from inspector.io.pt2 import read_program  # imports torch's deserializer, which takes a second

            return read_program(file)
        state = read_tensor_file(file)
        if not isinstance(state, Mapping):
            raise InspectorError(f"{source}: holds no state dict; save it with torch.save(model.state_dict(), ...)")
        return {key: torch.as_tensor(value) if hasattr(value, "dtype") else value for key, value in state.items()}
