"""The objects that `Inspector.event_blocks` holds, and their tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

MetadataParser = Callable[[list[Any]], dict[str, Any]]

_STATISTICS = ("p10", "p50", "p90", "avg", "min", "max")
_DETAILS = (
    *("delegate_debug_identifier", "stack_traces", "module_hierarchy", "is_delegated_op"),
    *("delegate_backend_name", "debug_data", "start_time"),
)
_MOST_OP_TYPES = 4


class TimeScale(Enum):
    NS = "ns"
    US = "us"
    MS = "ms"
    S = "s"
    CYCLES = "cycles"


def _statistic(function: Callable[..., Any], *arguments: float) -> property:
    return property(lambda self: float(function(self.raw, *arguments)))


@dataclass
class PerfData:
    """One event's time in each run."""

    raw: list[float]

    p10, p50, p90 = (_statistic(np.percentile, rank) for rank in (10, 50, 90))
    avg, min, max = _statistic(np.mean), _statistic(np.min), _statistic(np.max)


@dataclass
class Event:
    """One span or logged value, over the runs of its block."""

    name: str
    perf_data: PerfData | None = None
    op_types: list[str] = field(default_factory=list)
    delegate_debug_identifier: int | str | None = None
    debug_handles: int | Sequence[int] | None = None
    num_outputs: int = 1
    stack_traces: dict[str, str | None] = field(default_factory=dict)
    module_hierarchy: dict[str, dict[str, tuple[str, str]] | None] = field(default_factory=dict)
    is_delegated_op: bool | None = None
    delegate_backend_name: str | None = None
    _delegate_debug_metadatas: list[Any] = field(default_factory=list)
    debug_data: list[Any] = field(default_factory=list)
    _instruction_id: int | None = None
    _delegate_metadata_parser: MetadataParser | None = None
    _start_time: list[int] | None = None

    @property
    def start_time(self) -> list[int] | None:
        """In ticks."""
        return self._start_time

    @property
    def raw_delegate_debug_metadatas(self) -> list[Any]:
        return self._delegate_debug_metadatas

    @cached_property
    def delegate_debug_metadatas(self) -> list[Any] | dict[str, Any]:
        parse = self._delegate_metadata_parser if self.is_delegated_op else None
        return parse(self._delegate_debug_metadatas) if parse else self._delegate_debug_metadatas

    def asdict(self, _units: str = "") -> dict[str, Any]:
        """The columns of a frame of one row, so lists and dictionaries are wrapped in a list."""
        wrapped = ("raw", "op_types", "stack_traces", "module_hierarchy", "debug_data", "start_time")
        return {name: [cell] if name in wrapped else cell for name, cell in _row(self, _units).items()}

    def to_dataframe(self, _units: str = "") -> pd.DataFrame:
        return pd.DataFrame([_row(self, _units)])


def _row(event: Event, units: str) -> dict[str, Any]:
    ops, times = event.op_types, event.perf_data
    summary = f"[{ops[0]!r}, {ops[1]!r} ... {ops[-1]!r}] ({len(ops)} total)" if ops[_MOST_OP_TYPES:] else ops
    return (
        {"event_name": event.name, "raw": times and times.raw}
        | {name + units: times and getattr(times, name) for name in _STATISTICS}
        | {"op_types": summary}
        | {name: getattr(event, name) for name in _DETAILS}
    )


@dataclass
class EventBlock:
    """The runs, or the loadings, that have the same events. Its tensors are those of the first."""

    name: str
    events: list[Event] = field(default_factory=list)
    source_time_scale: TimeScale = TimeScale.NS
    target_time_scale: TimeScale = TimeScale.MS
    bundled_input_index: int | None = None
    run_output: list[Any] | None = None
    reference_output: list[Any] | None = None

    def to_dataframe(self, include_units: bool = False, include_delegate_debug_data: bool = False) -> pd.DataFrame:
        units = f" ({self.target_time_scale.value})" if include_units else ""
        first = {"event_block_name": self.name}
        table = pd.DataFrame(
            [first | _row(event, units) for event in self.events], columns=[*first, *_row(Event(""), units)]
        )
        for name in ("delegate_debug_identifier", "delegate_backend_name"):  # else pandas turns None into NaN
            table[name] = pd.Series([getattr(event, name) for event in self.events], dtype=object)
        if not include_delegate_debug_data:
            return table
        found = (event.delegate_debug_metadatas or {} for event in self.events)
        extra = pd.DataFrame([item if isinstance(item, dict) else {"delegate_debug_metadata": item} for item in found])
        return pd.concat([table, extra], axis=1)
