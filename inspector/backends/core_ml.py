"""Core ML names an event <output>:<operator>, and counts nanoseconds from another origin than the host's."""

import json
from contextlib import suppress

from inspector.backends.backend import Backend, Meaning
from inspector.ir.arithmetic import Arithmetic


def _explain(name: str, metadata: bytes | None) -> Meaning:
    parsed: object = metadata
    with suppress(ValueError, RecursionError):
        parsed = json.loads(metadata or b"")
    return Meaning(name, name.rpartition(":")[2], "ns", parsed)


BACKEND = Backend("CoreMLBackend", explain=_explain, arithmetic=Arithmetic(narrow_type="float16"))
