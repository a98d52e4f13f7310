"""Opens a capture's files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inspector.analysis.units import unit_named
from inspector.dump import Dump
from inspector.exceptions import InspectorError
from inspector.formats.etdump import is_dump, read_dump
from inspector.formats.etrecord import Record, is_record
from inspector.formats.folder import Folder
from inspector.formats.source import Location, Source


def load(
    path: Location,
    *,
    record: Location | None = None,
    buffer: Location | None = None,
    inputs: Any = None,
    method: str | Sequence[str] | None = None,
    tick_unit: str | None = None,
) -> Dump:
    """Opens a dump. Tensors and weights stay on disk until a question needs them.

    Args:
        path: the dump's file or bytes, or a folder, which is also searched for whichever of the next three
            are not given.
        record: the ETRecord. It names operators, modules and source lines, and holds the reference.
        buffer: the debug buffer, which holds the logged tensors.
        inputs: a list with one tuple of arguments a run, one tuple for all runs, or a .pt, .npz or
            .safetensors file. Without it, the record's inputs are assumed, and checked against the dump.
        method: the method to choose where a run could be of several, or a list with each run's method.
        tick_unit: what the device's clock counts: "ns" (the default), "us", "ms", "s" or "cycles".
    """
    tick_unit = "ns" if tick_unit is None else unit_named(tick_unit)
    if isinstance(path, str | os.PathLike) and os.path.isdir(directory := Path(path).expanduser()):
        folder = Folder(directory)
        if (found := folder.find("dump")) is None:
            raise InspectorError(f"{directory}: has no dump in it; give the folder with the .etdp file, or that file")
        path = found
        record = folder.find("record") if record is None else record
        buffer = folder.find("buffer") if buffer is None else buffer
        inputs = folder.find("inputs") if inputs is None else inputs
    return Dump(
        read_dump(Source.at(path, "dump")),
        None if record is None else Record(Source.at(record, "record")),
        None if buffer is None else _buffer(buffer),
        Source.at(inputs, "inputs") if isinstance(inputs, str | os.PathLike) else inputs,
        method,
        tick_unit,
    )


def _buffer(location: Location) -> Source:
    source = Source.at(location, "debug buffer")
    if is_dump(source.head(12)) or is_record(source):
        raise InspectorError(f"{source.name}: a dump or a record, not a debug buffer; give the debug.bin file here")
    return source
