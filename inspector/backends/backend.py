"""What a backend's file provides."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from inspector.ir.arithmetic import Arithmetic
from inspector.ir.graph import Graph, Node

RAW = "raw"  # the unit of a value that is not known to be a time


@dataclass(frozen=True)
class Meaning:
    """Of one of a backend's events. With no `unit` it is on the host's clock, if it lies within its parent."""

    name: str
    op: str
    unit: str | None = None
    metadata: Any = None
    key: str | None = None  # under which the delegate's map lists it, if that is not its identifier


def as_written(name: str, metadata: bytes | None) -> Meaning:
    return Meaning(name, re.sub(r" #\d+$", "", name), metadata=metadata)


@dataclass(frozen=True)
class Backend:
    name: str  # as in a record
    signature: str | None = None  # a pattern that only its events match, to know it by without a record
    explain: Callable[[str, bytes | None], Meaning] = as_written
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    # Given a delegate's events and its nodes: which node each event is, where the backend writes no map; and whether
    # the events cannot be those of the nodes.
    infer_nodes: Callable[[list[str], Sequence[Node]], dict[str, Node]] = lambda events, nodes: {}
    contradicts: Callable[[list[str], Sequence[Node]], bool] = lambda events, nodes: False
    # Given the same: the events that only change a layout or a type, as tensors come from the CPU or go back to it.
    borders: Callable[[list[str], Sequence[Node]], dict[str, str]] = lambda events, nodes: {}
    # By the function that a model calls: what to write in its place, if it falls back. Each has been measured.
    remedies: Mapping[str, str] = field(default_factory=dict, compare=False)
    # Given the graph too: what it computes in place of some of the nodes, by their names.
    replacements: Callable[[Graph, Sequence[Node], list[str]], dict[str, Callable[..., Any]]] = lambda *_: {}
    weight_key: str | None = None  # the pattern of the keys by which its blob asks for weights that are stored apart
    partitioner: str = "..."  # the code that makes its partitioner, for a message
    # What users add: bytes -> anything; (event, ticks) -> nanoseconds; (identifier, tensor) -> tensor.
    parse_metadata: Callable[[bytes], Any] | None = None
    to_nanoseconds: Callable[[str, Any], Any] | None = None
    transform: Callable[[str, Any], Any] | None = None
