"""Finds the events in a dump that the runtime left malformed.

Asked to log a tensor of a type that it does not know, the runtime's writer gives up with two tables open. Every
later event is still written whole, but the vectors that should list them are not. The writer works from the end of
the file to its start and puts each Event right before its content, so the events can be found by their layouts.
"""

import re
import struct
from collections import Counter

import numpy as np

from inspector.io.flatbuffer import Bytes, Field, Ints, MalformedError, Tables
from inspector.runtimes.executorch.etdump import schema as wire
from inspector.runtimes.executorch.etdump.events import MISSING, Events, RunData
from inspector.runtimes.executorch.etdump.runs import CALLS, EXECUTE

# The vtable of an Event with one field set: its own size, the table's, a gap for each earlier field, and the field.
_EVENT_LAYOUTS = [
    struct.pack(f"<{3 + slot}H", 6 + 2 * slot, 8, *[0] * slot, 4)
    for slot, *_ in (wire.Event.profile_event, wire.Event.allocation_event, wire.Event.debug_event)
]
_FARTHEST_CONTENT = 24  # an offset, a vtable and padding
_BLOCK_NAMES = ("Default", "Execute")


def is_malformed(file: Bytes, root: int) -> bool:
    """Closing an abandoned table as a vector leaves a null offset at its end, which no sound writer does."""
    top = Tables(file, file.follow(np.array([root])))
    if _ends_in_null(top, wire.ETDump.run_data):
        return True
    last = top.vector(wire.ETDump.run_data)[1][-1:]
    return _ends_in_null(Tables(file, file.follow(last)), wire.RunData.events)


def find_events(file: Bytes, before: int) -> tuple[list[RunData], Ints]:
    """The blocks, and the positions of their Event tables in the order they were logged."""
    words = np.frombuffer(file.data, "<i4", len(file.data) // 4)
    starts = np.flatnonzero((words[:-1] < 0) & (words[1:] >= 4) & (words[1:] <= _FARTHEST_CONTENT)) * 4
    layouts = [place for layout in _EVENT_LAYOUTS for place in _places(file, layout)]
    starts = starts[np.isin(starts - words[starts // 4], layouts)]
    # Some other tables have the first layout. They hold a string or a vector, whose length is not negative.
    starts = starts[file.gather(file.follow(starts + 4), "<i4") < 0]
    opened = sorted(((place, name) for name in _BLOCK_NAMES for place in _places(file, _string(name))), reverse=True)
    # A block's name is written before its events, so further on in the file.
    firsts = [before + len(starts) - int(np.searchsorted(starts, place)) for place, _ in opened]
    names, bounds = ["", *(name for _, name in opened)], [before, *firsts, before + len(starts)]
    blocks = [
        RunData(name, None, (), start, stop) for name, start, stop in zip(names, bounds, bounds[1:], strict=False)
    ]
    return [block for block in blocks if block.stop > block.start or block.name], starts[::-1]


def count_openings(file: Bytes) -> Counter[str]:
    """A span's name is written anew each time that one begins."""
    return Counter({name: len(_places(file, _string(name))) for name in (*CALLS, EXECUTE)})


def check_found(events: Events, first: int, openings: Counter[str]) -> None:
    """Every span that began must be among the events from position `first` on."""
    names = events.spans.name[(events.spans.position >= first) & (events.spans.name != MISSING)]
    found = Counter({name: int(events.named(names, name).sum()) for name in openings})
    # A run that fails never ends its outermost span.
    runs = sum(block.name == "Execute" for block in events.blocks if block.start >= first)
    found[EXECUTE] = max(found[EXECUTE], min(runs, openings[EXECUTE]))
    if not openings.total() or found != openings:
        raise MalformedError("its lists of events are broken, and not every event can be found without them")


def _ends_in_null(tables: Tables, field: Field) -> bool:
    return bool((tables.file.gather(tables.vector(field)[1][-1:], "<u4") == 0).any())


def _places(file: Bytes, content: bytes) -> list[int]:
    return [match.start() for match in re.finditer(re.escape(content), file.data)]


def _string(text: str) -> bytes:
    return struct.pack("<I", len(text)) + text.encode() + b"\0"
