"""Converts a program to an ONNX file, with torch's exporter."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument

from inspector.io.extras import optional_module
from inspector.io.silence import silence
from inspector.numerics.metrics import digest
from inspector.targets.on_onnxruntime.passes import exporter_without
from inspector.targets.program_io import user_inputs


class Exporter:
    """Each method writes the file, and returns for each of its inputs a position among the program's."""

    def __init__(self) -> None:
        self._translation: tuple[object, Any] = None, None  # the latest, since a search optimizes it in many ways

    def save(self, program: ExportedProgram, path: Path, optimize: bool) -> dict[str, int]:
        optional_module("onnxscript", "onnxruntime")
        return _saved(_converted(program, optimize), program, path)

    def save_without(self, passes: list[str] | None, program: ExportedProgram, path: Path) -> dict[str, int]:
        """None turns the whole optimizer off."""
        weights = [*program.state_dict.values(), *program.constants.values()]
        key = str(program), digest(weights)
        if key != self._translation[0]:
            self._translation = key, _converted(program, optimize=False)
        converted = copy.copy(self._translation[1])
        converted.model = optional_module("onnx_ir", "onnxruntime").from_proto(converted.model_proto)
        if passes is not None:
            with exporter_without(passes):
                converted.optimize()
        return _saved(converted, program, path)


def _converted(program: ExportedProgram, optimize: bool) -> Any:
    with silence():
        return torch.onnx.export(program, dynamo=True, verbose=False, optimize=optimize)


def _saved(converted: Any, program: ExportedProgram, path: Path) -> dict[str, int]:
    converted.save(path)  # puts the weights in a second file if protobuf's 2 GB cannot hold them
    positions = {
        spec.arg.name: position
        for position, spec in enumerate(user_inputs(converted.exported_program or program))
        if not isinstance(spec.arg, ConstantArgument)
    }
    names = [str(value.name) for value in converted.model.graph.inputs]
    if len(names) == len(positions):
        return dict(zip(names, positions.values(), strict=True))
    # An unused input was dropped. The others have their names, with a suffix if they are outputs too.
    return {name: positions[name if name in positions else name.removesuffix("_orig")] for name in names}
