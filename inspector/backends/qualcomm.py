"""Qualcomm's events start at 0 and end at a value, which may be a time, a size or a count."""

import re

from inspector.backends.base import RAW, Backend, Meaning

_UNIT = r" \((us|bytes|count|cycles)\)$"


def _explain(name: str, metadata: bytes | None) -> Meaning:
    unit = re.search(_UNIT, name)
    operator = re.match(r"(\w+):OpId_\d+", name)  # it starts with its node's name
    node = operator[1] if operator else None
    return Meaning(name, re.sub(_UNIT, "", name), unit[1] if unit else RAW, metadata, node and f"{node}@0", node)


BACKEND = Backend("QnnBackend", _UNIT, _explain, ("float16",))
