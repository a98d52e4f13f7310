"""Qualcomm's events start at 0 and end at a value, which may be a time, a size or a count."""

import re

from inspector.backends.base import RAW, Backend, Meaning

_UNIT = r" \((us|bytes|count|cycles)\)$"


def _explain(name: str, metadata: bytes | None) -> Meaning:
    unit = re.search(_UNIT, name)
    return Meaning(name, re.sub(_UNIT, "", name), unit[1] if unit else RAW, metadata)


BACKEND = Backend("QnnBackend", _UNIT, _explain)
