"""What the fuzzer and the seeded tests do with arbitrary bytes. Anything but a result or an InspectorError is a bug."""

import copy
import io
import json
import warnings
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import inspector

DATA = Path(__file__).parents[2] / "data"
SMALL = ("loop", "four_outputs_xnnpack", "half", "two_methods", "release_0_5", "branches", "scan", "mutating_xnnpack")
LOWERED = ("cache_operators", "saved_after_to_executorch_cache", "inserted_copies", "int8_in_and_out_xnnpack")
LOWERED += ("linears_from_mm", "float16_look_alike_outputs", "shared_buffer")
SMALL += LOWERED
ODD_VALUES = (None, 0, 1, -1, 7, 2**70, 0.5, float("nan"), "", "x", [], [[]], {}, {"as_int": 3}, {"as_later": 1}, True)


@cache
def read(case, name):
    return (DATA / ("flows" if case in LOWERED else "corpus") / case / name).read_bytes()


@cache
def members(case):
    with zipfile.ZipFile(io.BytesIO(read(case, "model.etrecord"))) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def question(dump, deeply=True, **files):
    """Says whether the files opened, the record and the program too."""
    with warnings.catch_warnings(record=True, action="always") as heard, suppress(inspector.InspectorError):
        opened = inspector.load(dump, **files)
        names = (
            "runs",
            "profile",
            "outputs",
            "events",
            "allocations",
            "nodes",
            "errors",
            "diagnose",
            "memory",
            "tokens",
        )
        for name in names if deeply else names[:1]:
            with suppress(inspector.InspectorError):
                repr(answer) if (answer := getattr(opened, name)()).__class__ is inspector.Diagnosis else None
        return not any("is read without it" in str(warning.message) for warning in heard)
    return False


def dump(data):
    """The first byte chooses the record and the buffer that go with the rest."""
    case = SMALL[data[0] % len(SMALL)] if data else SMALL[0]
    files = {"record": read(case, "model.etrecord")} if data and data[0] < 128 else {}
    return question(data[1:], buffer=read(case, "debug.bin"), **files)


def program(data):
    """The first byte chooses the dump, the record and the buffer that go with the rest."""
    case = LOWERED[data[0] % len(LOWERED)] if data else LOWERED[0]
    files = {"record": read(case, "model.etrecord"), "buffer": read(case, "debug.bin")}
    return question(read(case, "model.etdp"), program=data[1:], **files)


def log(data):
    return question(data, deeply=False)


def record(data):
    """Three bytes choose a case, a member and a way: the rest is the record, the member, or edits to its JSON."""
    case, choice, way = data.ljust(3, b"\0")[:3]
    case, rest = SMALL[case % len(SMALL)], data[3:]
    if way % 3:
        name = list(members(case))[choice % len(members(case))]
        content = members(case)[name]
        content = edited(content, rest) if way % 3 == 2 and content.startswith(b"{") else rest
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for member, stored in (members(case) | {name: content}).items():
                archive.writestr(member, stored)
        rest = file.getvalue()
    return question(read(case, "model.etdp"), record=rest, buffer=read(case, "debug.bin"))


def edited(content, edits):
    """Each five bytes choose a place, and remove it or put an odd value or another place's value there."""
    document = json.loads(content)
    for start in range(0, min(len(edits) - 4, 40), 5):
        if not (found := list(places(document))):
            break
        (holder, key), (source, other) = (
            found[int.from_bytes(edits[at : at + 2]) % len(found)] for at in (start, start + 2)
        )
        way = edits[start + 4]
        if way < 32:
            del holder[key]
        elif way < 160:
            holder[key] = copy.deepcopy(ODD_VALUES[way % len(ODD_VALUES)])
        else:  # the same field of another object is the likeliest to get past the parser
            alike = [(source, other)] if way < 176 else [place for place in found if place[1] == key]
            source, other = alike[edits[start + 2] % len(alike)]
            holder[key] = copy.deepcopy(source[other])
    return json.dumps(document).encode()


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def seeds(target):
    if target == "log":
        return [path.read_bytes() for path in sorted(DATA.glob("logs/*.log"))]
    if target == "program":
        return [bytes([index]) + read(case, "model.pte") for index, case in enumerate(LOWERED)]
    if target == "dump":
        return [
            bytes([index + alone]) + read(case, "model.etdp") for index, case in enumerate(SMALL) for alone in (0, 128)
        ]
    found = [b"\0\0\0" + read(SMALL[0], "model.etrecord")]
    for index, case in enumerate(SMALL):
        for choice, content in enumerate(members(case).values()):
            is_json = content.startswith(b"{")
            found.append(bytes([index, choice, 1 + is_json]) + (bytes(range(160, 165)) if is_json else content))
    return found
