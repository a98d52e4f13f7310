"""Opens a capture's files."""

import os
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from inspector.analysis.units import Clock, unit_named
from inspector.dump import Dump
from inspector.exceptions import InspectorError, heard_warnings, warn
from inspector.formats.console_log import Log, has_snippet, read_log
from inspector.formats.etdump import is_dump, read_dump, read_dumps
from inspector.formats.etrecord import Record, is_record
from inspector.formats.folder import Folder
from inspector.formats.op_statistics import is_op_statistics, read_op_statistics
from inspector.formats.program import Program
from inspector.formats.runs import is_of_modules
from inspector.formats.source import Location, Source
from inspector.mapping.links import Plan
from inspector.mapping.salvage.restoring import restore
from inspector.mapping.salvage.witness import RunInputs
from inspector.op_statistics import OpStatistics

_FOUND = ("record", "buffer", "inputs")


def load(
    path: Location,
    *,
    record: Location | None = None,
    program: Location | None = None,
    buffer: Location | None = None,
    inputs: Any = None,
    method: str | Sequence[str] | None = None,
    tick_unit: str | None = None,
    clock_rate: float | None = None,
) -> Dump:
    """Opens a dump. Tensors and weights stay on disk until a question needs them.

    Args:
        path: the dump or an Arm console log, as a file or bytes; or a folder or zip file, which is also searched
            for whichever of the next four are not given. Any file may be gzipped. Ascend's op_statistic.csv
            gives a Dump that answers only `profile`.
        record: the ETRecord. It names operators, modules and source lines, and holds the reference.
        program: the .pte file that ran. It is optional, and makes the pairing of instructions with nodes exact.
        buffer: the debug buffer, which holds the logged tensors.
        inputs: a list with one tuple of arguments a run, one tuple for all runs, or a .pt, .npz or
            .safetensors file. Without it, the record's inputs are assumed, and checked against the dump.
        method: the method to choose where a run could be of several, or a list with each run's method.
        tick_unit: what the device's clock counts: "ns", "us", "ms", "s" or "cycles". By default cycles for a console
            log or with a `clock_rate`, and otherwise ns.
        clock_rate: cycles a second, to report cycles as time.
    """
    files = {"record": record, "program": program, "buffer": buffer, "inputs": inputs}
    with heard_warnings() as doubts:
        dump = _open(path, files, method, tick_unit, clock_rate)
    dump._doubts = doubts
    return dump


def _open(
    path: Location,
    files: dict[str, Any],
    method: str | Sequence[str] | None,
    tick_unit: str | None,
    clock_rate: float | None,
) -> Dump:
    folder, given = _container(path)
    if folder is not None:
        given = folder.find("dump") or _only_log(folder)
    assert given is not None
    if is_op_statistics(given) and not is_dump(given.head(12)):
        return OpStatistics(given.name, read_op_statistics(given))
    log = None if is_dump(given.head(12)) else read_log(given)
    events = read_dump(given) if log is None else read_dumps(given.name, _placed(log))
    if log is not None and files["buffer"] is None and (logged := b"".join(data for _, data in log.captures)):
        files["buffer"] = Source.named(given.name, logged)
    programs = [files["program"]] if files["program"] is not None else folder.all("program") if folder else []
    files = {role: folder.find(role) if folder and files[role] is None else files[role] for role in _FOUND}
    ticks = tick_unit or (log.tick_unit if log else "cycles" if clock_rate else None)
    ticks = ticks or ("ns" if is_of_modules(events) else None)
    clock = Clock(unit_named(ticks or "ns"), clock_rate, assumed=ticks is None)
    record, unusable = _record(files["record"])
    program = _program(programs)
    tensors = None if files["buffer"] is None else _buffer(files["buffer"])
    inputs = Source.at(files["inputs"], "inputs") if isinstance(files["inputs"], str | os.PathLike) else files["inputs"]
    if events.malformed:
        events = restore(events, record, program, tensors, method, _run_inputs(record, inputs))
        warn(events.salvage or "")
    return Dump(events, record, program, tensors, inputs, method, clock, unusable)


def _record(location: Location | Source | Record | None) -> tuple[Record | None, str | None]:
    """The record, or why it cannot be used. Times need none, so only a wrong path or a swap stops the loading."""
    if location is None or isinstance(location, Record):  # a batch opens a shared one once
        return location, None
    source = Source.at(location, "record", unpack=False)
    if is_dump(source.head(12)):
        raise InspectorError(f"{source.name}: a dump, not an ETRecord; give it as the dump, and the .etrecord here")
    try:
        return Record(source.unpacked()), None
    except InspectorError as error:
        warn(f"{error}. The dump is read without it")
        return None, str(error)


def _program(locations: Sequence[Location | Source]) -> Program | None:
    sources = [Source.at(location, "program", unpack=False) for location in locations]
    try:
        if len(sources) > 1:
            names = " and ".join(source.name for source in sources[:5])
            raise InspectorError(f"{names} could each be the program; name one with program= or --program")
        return Program(sources[0].unpacked()) if sources else None
    except InspectorError as error:
        warn(f"{error}. The dump is read without it")
        return None


def _run_inputs(record: Record | None, inputs: Any) -> RunInputs:
    """Salvage seldom needs them, and reading them imports torch."""

    @cache
    def given(run_count: int) -> Any:
        from inspector.analysis.inputs import GivenInputs

        return GivenInputs(inputs, run_count)

    def values(plan: Plan, run: int, run_count: int) -> dict[str, Any]:
        from inspector.analysis.inputs import recorded_inputs

        if inputs is not None:
            return dict(given(run_count).bind(plan.graph, run))
        return (recorded_inputs(record, plan) if record else None) or {}

    return values


def _container(path: Location) -> tuple[Folder | None, Source | None]:
    if isinstance(path, str | os.PathLike) and os.path.isdir(directory := Path(path).expanduser()):
        return Folder.at(directory), None
    source = Source.at(path, "dump")
    return Folder.in_zip(source), source


def _only_log(folder: Folder) -> Source:
    logs = [source for source in folder.others() if has_snippet(source)]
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
