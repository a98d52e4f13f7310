"""Finds which runtime wrote a set of files, and opens them."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from inspector.exceptions import InspectorError, option, warn, worded
from inspector.io.source import Location, Source
from inspector.ir.recording import Recording
from inspector.ir.units import Clock, unit_named
from inspector.runtimes.ascend import OpStatistics, is_op_statistics
from inspector.runtimes.captures.layout import is_capture
from inspector.runtimes.captures.reading import read_capture
from inspector.runtimes.captures.recording import CaptureRecording, SavedFiles
from inspector.runtimes.executorch.etdump.console_log import Log, read_log
from inspector.runtimes.executorch.etdump.reader import is_dump, read_dump, read_dumps
from inspector.runtimes.executorch.etdump.runs import is_of_modules
from inspector.runtimes.executorch.etrecord.record import Record, is_record
from inspector.runtimes.executorch.program.reader import Program, is_program
from inspector.runtimes.executorch.recording import Companions, ETDumpRecording, ProgramAlone
from inspector.runtimes.folder import Folder
from inspector.runtimes.onnxruntime.events import is_profile
from inspector.runtimes.onnxruntime.recording import ProfileRecording


def open_recording(
    path: Location,
    files: dict[str, Any],
    method: str | Sequence[str] | None = None,
    tick_unit: str | None = None,
    clock_rate: float | None = None,
) -> Recording:
    """`files` has the "record", "program", "buffer" and "inputs" that the user named. `inspector.load` has the rest."""
    folder, given = _container(path)
    if folder is not None:
        given = folder.find("dump") or _only_log(folder)
    assert given is not None
    if is_op_statistics(given) and not is_dump(given.head(12)):
        return OpStatistics(given)
    if is_profile(given) and not is_dump(given.head(12)):
        named = (files.get(role) and Source.at(files[role], "model") for role in ("record", "program"))
        return ProfileRecording(given, *named)
    if given.name.lower().endswith(".onnx"):
        raise InspectorError(f"{given.name}: a model, not a dump; run it with locate, or give it as a profile's record")
    if given.name.lower().endswith(".tflite"):
        raise InspectorError(f"{given.name}: a model, not a dump; run it with locate")

    log = None if is_dump(given.head(12)) else read_log(given)
    events = read_dump(given) if log is None else read_dumps(given.name, _placed(log))
    files = {role: file for role, file in files.items() if file is not None}
    if log is not None and (logged := b"".join(data for _, data in log.captures)):
        files.setdefault("buffer", Source.named(given.name, logged))
    companions, graph_file, doubts = _companions(files, folder)
    if folder is None and isinstance(path, str | os.PathLike):
        companions = replace(companions, advice=partial(_advice, Path(path).expanduser().parent))
    is_ours = graph_file is not None or is_of_modules(events)
    ticks = tick_unit or (log.tick_unit if log else "cycles" if clock_rate else "ns" if is_ours else None)
    clock = Clock(unit_named(ticks or "ns"), clock_rate, assumed=ticks is None)
    recording: Recording | None = None
    if graph_file is not None:
        try:
            capture = read_capture(graph_file, events, given, companions.buffer, companions.inputs)
            recording = CaptureRecording(capture, SavedFiles(events, graph_file, companions, clock))
        except InspectorError as error:
            companions = replace(companions, record_problem=str(error))
            doubts.append(f"{error}. The dump is read without it")
    recording = recording or ETDumpRecording(events, companions, method, clock)
    recording.doubt(*(log.doubts if log else ()), *events.doubts, *doubts, *filter(None, [recording.salvage]))
    return recording


def _companions(files: dict[str, Any], folder: Folder | None) -> tuple[Companions, Source | None, list[str]]:
    """Returns the files beside the dump, a capture's graph file if that is the record, and doubts.

    Times need neither record nor program, so one that cannot be used is a doubt, and stops nothing.
    """
    found = {role: folder.find(role) for role in ("record", "buffer", "inputs") if folder and role not in files}
    record, buffer, inputs = ((files | found).get(role) for role in ("record", "buffer", "inputs"))
    programs = [Source.at(files["program"], "program", unpack=False)] if "program" in files else []
    programs = programs or (folder.all("program") if folder else [])
    problems: dict[str, str] = {}
    graph_file = None
    if not isinstance(record, Record | None):  # a batch opens a shared one once
        source, record = Source.at(record, "record", unpack=False), None
        if is_dump(source.head(12)):
            raise InspectorError(f"{source.name}: a dump, not an ETRecord; give it as the dump, and the .etrecord here")
        try:
            if is_capture(source := source.unpacked()):
                graph_file = source
            else:
                record = Record(source)
        except InspectorError as error:
            problems["record"] = str(error)
    program = None
    try:
        program = _only_program(programs)
    except InspectorError as error:
        problems["program"] = str(error)
    data = partial(_data_files, files.get("program"), folder)
    buffer = None if buffer is None else _buffer(buffer)
    companions = Companions(record, program, buffer, _inputs(inputs), problems.get("record"), data)
    return companions, graph_file, [f"{problem}. The dump is read without it" for problem in problems.values()]


def _advice(directory: Path, role: str) -> str | None:
    """A file that is named is loaded alone, since those beside it may be of another capture."""
    folder = Folder.at(directory, depth=1)
    if not (files := folder.all(role)):
        return None
    if len(files) > 1 or len(folder.all("dump")) > 1:
        names = " or ".join(Path(file.name).name for file in files[:5])
        return f"if {names} in the dump's folder is of the same capture, give that with {option(role)}"
    remedy = worded(f"load its folder: load({str(directory)!r})", f"give its folder: {shlex.quote(str(directory))}")
    return f"the dump was loaded without the {Path(files[0].name).name} beside it, so {remedy}"


def _inputs(inputs: Any) -> Any:
    """Live tensors are copied, since their owner may go on to change them."""
    if inputs is None or isinstance(inputs, str | os.PathLike | Source):
        return inputs and Source.at(inputs, "inputs")
    from inspector.comparing.transfers import copied

    return copied(inputs, to_host=False)


def open_program(path: Location) -> Recording | None:
    """None unless the path is a program's, or that of a folder with a program and no dump."""
    folder, source = _container(path)
    if folder is None:
        assert source is not None
        return ProgramAlone(Program(source), _data_files(path, None)) if is_program(source.head(8)) else None
    program = None if folder.all("dump") or folder.logs()[0] else _only_program(folder.all("program"))
    return ProgramAlone(program, _data_files(None, folder)) if program else None


def _data_files(program: Location | None, folder: Folder | None) -> list[Source]:
    """Those beside a program that was named, or else in the folder."""
    if isinstance(program, str | os.PathLike):
        folder = Folder.at(Path(program).expanduser().parent, depth=1)
    return [source.unpacked() for source in folder.all("data")] if folder else []


def _only_program(sources: list[Source]) -> Program | None:
    if len(sources) > 1:
        names = " and ".join(source.name for source in sources[:5])
        raise InspectorError(f"{names} could each be the program; name one with {option('program')}")
    return Program(sources[0].unpacked()) if sources else None


def _container(path: Location) -> tuple[Folder | None, Source | None]:
    if isinstance(path, str | os.PathLike) and os.path.isdir(directory := Path(path).expanduser()):
        return Folder.at(directory), None
    source = Source.at(path, "dump")
    return Folder.in_zip(source), source


def _only_log(folder: Folder) -> Source:
    logs, unreadable = folder.logs()
    if unreadable and not logs:
        raise InspectorError(next(iter(unreadable.values())))
    for problem in unreadable.values():
        warn(f"{problem}. It is passed over")
    if not logs:
        raise InspectorError(f"{folder.name}: has no dump in it; give the folder with the .etdp file, or that file")
    if len(logs) > 1:
        names = " and ".join(Path(log.name).name for log in logs)
        raise InspectorError(f"{folder.name}: {names} could each be the dump; give the path of the one you mean")
    return logs[0]


def _placed(log: Log) -> list[tuple[Source, int]]:
    """A dump with no buffer of its own is pointed past the end of the others', where nothing can be read."""
    starts = [0, *accumulate(len(data) for _, data in log.captures)]
    return [(dump, starts[index if data else -1]) for index, (dump, data) in enumerate(log.captures)]


def _buffer(location: Location | Source) -> Source:
    source = Source.at(location, "debug buffer")
    if is_dump(source.head(12)) or is_record(source):
        raise InspectorError(f"{source.name}: a dump or a record, not a debug buffer; give the debug.bin file here")
    return source
