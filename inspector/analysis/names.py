"""Completes a name that is given in part, and suggests others for one that is wrong."""

import difflib
import re
from collections.abc import Collection, Iterable

from inspector.exceptions import InspectorError

_MOST_LISTED = 6


def completed(part: str, known: Collection[str], missing: str, lister: str = "nodes()") -> str:
    """The one name that `part` fits best. `missing` begins the error for one that fits none."""
    if part in known:
        return part
    # A number is never split, so that layers.1 does not stand for layers.10.
    text = re.escape(part)
    for pattern in (f"^{text}$", f"(?<![a-z0-9]){text}$", rf"(?!(?<=\d)\d){text}(?!(?<=\d)\d)") if part else ():
        fits = list(dict.fromkeys(filter(re.compile(pattern, re.IGNORECASE).search, known)))
        if len(fits) == 1:
            return fits[0]
        if fits:
            raise InspectorError(f"{part!r} could be {listed(fits)}; give more of the name")
    raise InspectorError(f"{missing} {part!r}; {nearest(part, known, lister)}")


def listed(names: list[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f" or {rest:,} more" * (rest > 0)


def nearest(name: str, known: Iterable[str], lister: str = "nodes()") -> str:
    near = difflib.get_close_matches(name, known, n=3, cutoff=0.45)
    return f"the nearest are {', '.join(near)}" if near else f"{lister} lists them"
