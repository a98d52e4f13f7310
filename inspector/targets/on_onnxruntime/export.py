"""Converts a program to an ONNX file, with torch's exporter."""

from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument

from inspector.targets.program_io import user_inputs


def save_as_onnx(program: ExportedProgram, path: Path) -> dict[str, int]:
    """Writes the file, and returns for each of its inputs a position among the program's."""
    converted = torch.onnx.export(program, dynamo=True, verbose=False)
    assert converted is not None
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
