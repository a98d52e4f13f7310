"""Recovers dumps from the console log of the Arm runner, which prints them in base64 inside a shell snippet."""

import binascii
import io
import re
from dataclasses import dataclass
from itertools import pairwise

from inspector.exceptions import InspectorError
from inspector.io import limits
from inspector.io.source import Source
from inspector.runtimes.executorch.etdump.reader import is_dump

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# What terminals and CI systems put before each line: [anything], a date and time, or a job's name and a bar.
_PREFIX = re.compile(
    r"^(?:[ \t]*(?:\[(?!END\]|RUN THIS\])[^\]\n]*\]:?"
    r"|(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?(?: ->|:)?"
    r"|[\w.-]+ +\| ))+",
    re.MULTILINE,
)
# These match once all white space is gone, since a line may be wrapped anywhere.
_SNIPPET = re.compile(rb"#\[RUNTHIS\]|#---")
_FILE = re.compile(rb'(?:echo"|<<<"\\?)(?P<data>[^"]*+)(?P<end>"(?:\|base64-d)?>(?P<name>\w+)\.bin|"[^"]{0,30}$|$)')
_UNIT = re.compile(rb"--source_time_scale(ns|us|ms|cycles|s)")
_SPACE = bytes(code for code in range(256) if chr(code).isspace())
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Log:
    captures: list[tuple[Source, bytes]]  # each dump, with its buffer
    tick_unit: str
    doubts: list[str]


def has_snippet(source: Source) -> bool:
    return bool(_snippets(_plain(source)))


def _plain(source: Source) -> bytearray:
    """The log without colours, prefixes and white space. It is read in pieces, to hold only this one copy."""
    text = bytearray()
    if source.size <= limits.LOG_BYTES and source.head(2) != b"PK":
        with io.TextIOWrapper(source.open(), "latin-1") as file:
            while lines := file.read(_CHUNK) + file.readline(_CHUNK):
                lines = _PREFIX.sub("", _COLOUR.sub("", lines).replace("\0", ""))
                text += lines.encode("latin-1").translate(None, _SPACE)
    return text


def _snippets(text: bytearray) -> list[list[re.Match[bytes]]]:
    starts = [marker.start() for marker in _SNIPPET.finditer(text)]
    return [files for start, end in pairwise([*starts, len(text)]) if (files := list(_FILE.finditer(text, start, end)))]


def read_log(source: Source) -> Log | None:
    """None if the file has no such snippet."""
    if not (snippets := _snippets(text := _plain(source))):
        return None
    captures, problems = [], []
    for number, files in enumerate(snippets, 1):
        name = source.name if len(snippets) == 1 else f"{source.name} (dump {number} of {len(snippets)})"
        try:
            captures.append(_capture(name, files))
        except InspectorError as error:
            problems.append(str(error))
    if not captures:
        raise InspectorError(problems[0])
    unit = _UNIT.search(text)
    return Log(
        captures, unit[1].decode() if unit else "cycles", [f"{problem}. That dump is left out" for problem in problems]
    )


def _capture(name: str, files: list[re.Match[bytes]]) -> tuple[Source, bytes]:
    cut = f"{name}: the log is cut short before the dump's end; capture the console again, up to its last line"
    garbled = f"{name}: the log has lost characters, or has other output inside the dump; capture the console again"
    if any(not file["end"] for file in files):
        raise InspectorError(cut)
    try:
        contents = [(file["name"] or b"", _decoded(file)) for file in files]
    except binascii.Error:
        raise InspectorError(garbled) from None
    dumps = [data for _, data in contents if is_dump(data[:12])]
    if len(dumps) != 1:
        raise InspectorError(garbled if dumps else cut)
    if int.from_bytes(dumps[0][:4], "little") + 4 != len(dumps[0]):  # the only check that the format allows
        raise InspectorError(garbled)
    return Source.named(name, dumps[0]), next((data for label, data in contents if b"buffer" in label), b"")


def _decoded(file: re.Match[bytes]) -> bytes:
    encoded = memoryview(file.string)[file.start("data") : file.end("data")]
    return binascii.a2b_base64(encoded[:-1] if bytes(encoded[-1:]) == b"\\" else encoded, strict_mode=True)
