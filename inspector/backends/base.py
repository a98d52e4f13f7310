"""What a backend's file provides."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

RAW = "raw"  # the unit of a value that is not known to be a time


@dataclass(frozen=True)
class Meaning:
    """Of one of a backend's events. With no `unit` it is on the host's clock, if it lies within its parent."""

    name: str
    op: str
    unit: str | None = None
    metadata: Any = None
    # What ties it to nodes, if its identifier does not: a key of the delegate's map, or the name of a node.
    key: str | None = None
    node: str | None = None


def as_written(name: str, metadata: bytes | None) -> Meaning:
    return Meaning(name, re.sub(r" #\d+$", "", name), metadata=metadata)


@dataclass(frozen=True)
class Backend:
    name: str  # as in a record
    signature: str | None = None  # a pattern that only its events match, to know it by without a record
    explain: Callable[[str, bytes | None], Meaning] = as_written
    narrow_types: tuple[str, ...] = ()  # what it may compute in by default, behind float32 edges; the finest first
    # What users add: bytes -> anything; (event, ticks) -> nanoseconds; (identifier, tensor) -> tensor.
    parse_metadata: Callable[[bytes], Any] | None = None
    to_nanoseconds: Callable[[str, Any], Any] | None = None
    transform: Callable[[str, Any], Any] | None = None
