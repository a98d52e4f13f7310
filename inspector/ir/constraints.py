"""What an export assumes of the sizes of its inputs."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from inspector.ir.graph import Graph

# Export allows an input's size to be a symbol, times a number, plus a number.
_LINEAR = re.compile(r"(?:(\d{1,9})\*)?(s\d+)(?: ([+-] \d{1,9}))?")
# Export traces every dynamic size as at least 2, and the graph holds for 0 and 1 all the same.
_TRACED_FROM = 2


@dataclass(frozen=True)
class Violation:
    value: str | None  # the input, or the result that shows its size
    cause: str
    evidence: str


def size_violation(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> Violation | None:
    """The first size of these values that the export ruled out."""
    symbols: dict[str, tuple[int, str]] = {}  # the value of each, and the size that gave it
    for name, shape in shapes.items():
        for dim, (text, size) in enumerate(zip(graph.specs[name].shape, shape, strict=False)):
            if not (isinstance(text, str) and (parts := _LINEAR.fullmatch(text))):
                continue
            factor, symbol, offset = int(parts[1] or 1) or 1, parts[2], int((parts[3] or "0").replace(" ", ""))
            (value, remainder), (low, high) = divmod(size - offset, factor), graph.bounds.get(symbol, (0, math.inf))
            fact = f"dimension {dim} of {name} is {size}"
            if size > factor * high + offset:
                return Violation(
                    name, "size over bound", f"{fact}, over the exported bound of {factor * high + offset}"
                )
            if value < low > _TRACED_FROM:
                return Violation(name, "size constraint", f"{fact}, under the exported least, {factor * low + offset}")
            if remainder:
                form = f"a multiple of {factor}" + (f", {parts[3]}" if offset else "")
                return Violation(name, "size constraint", f"{fact}, and the export assumed {form}")
            earlier, source = symbols.setdefault(symbol, (value, fact))
            if value != earlier:
                needed = factor * earlier + offset
                return Violation(name, "size constraint", f"{fact}, but {source}, and the export then needs {needed}")
    return None


def has_no_bound(graph: Graph, size: int | str) -> bool:
    parts = _LINEAR.fullmatch(size) if isinstance(size, str) else None
    return parts is not None and graph.bounds.get(parts[2], (0, math.inf))[1] == math.inf
