"""Builds event blocks from a recording."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inspector.aten.origins import module_stack
from inspector.compat.events import Event, EventBlock, MetadataParser, PerfData, TimeScale
from inspector.exceptions import warn
from inspector.ir.graph import Graph, Node
from inspector.runtimes.executorch.etdump.events import (
    MISSING,
    Column,
    Logged,
    RunData,
    SpanColumns,
    TensorRef,
    ValueColumns,
    elapsed,
)
from inspector.runtimes.executorch.etdump.runs import DELEGATE_CALL, RunRows, rows_between, run_outputs
from inspector.runtimes.executorch.pairing.inside import nodes_inside
from inspector.runtimes.executorch.pairing.links import InstructionMap
from inspector.runtimes.executorch.recording import ETDumpRecording

TimeConverter = Callable[[int | str, int | float], int | float]
EventSource = tuple[int, int | str | None]  # an instruction, and a backend's identifier within it


@dataclass(frozen=True)
class Settings:
    source: TimeScale
    target: TimeScale
    parse_metadata: MetadataParser | None
    convert_time: TimeConverter | None
    graph: Graph | None  # to take the nodes from, in place of the one that was compiled


def event_blocks(recording: ETDumpRecording, settings: Settings) -> list[EventBlock]:
    events, runs = recording.dump, {run.stop: run for run in recording.rows if run.stop > run.start}
    if not recording.has_tensors and len(events.tensors.dtype):
        warn(f"{events.name}: without debug_buffer_path, each logged tensor is None")
    alike: dict[object, list[RunData]] = defaultdict(list)
    for block in (block for block in events.blocks if block.stop > block.start):
        method = recording.matches[runs[block.stop].number].method if block.stop in runs else None
        columns = [events.spans.name[rows_between(events.spans.position, block.start, block.stop)]]
        for kind in (events.spans, events.values):
            rows = rows_between(kind.position, block.start, block.stop)
            columns += [kind.instruction[rows], kind.delegate_number[rows], kind.delegate_text[rows]]
        alike[block.name, block.bundled_input, method, *(column.tobytes() for column in columns)].append(block)
    return [
        _Builder(recording, settings, blocks, [runs[block.stop] for block in blocks if block.stop in runs]).block()
        for blocks in alike.values()
    ]


class _Builder:
    def __init__(
        self, recording: ETDumpRecording, settings: Settings, blocks: list[RunData], runs: list[RunRows]
    ) -> None:
        self._recording, self._events, self._settings = recording, recording.dump, settings
        self._first, self._runs = blocks[0], runs
        self._pairing = recording.matches[runs[0].number].pairing if runs else None
        # The blocks have the same spans, so each one's rows are the first's, shifted.
        starts = np.searchsorted(self._events.spans.position, np.array([block.start for block in blocks], np.int32))
        self._shifts = starts - starts[0]

    def block(self) -> EventBlock:
        index = MISSING if self._first.bundled_input is None else self._first.bundled_input
        scales = self._settings.source, self._settings.target
        return EventBlock(self._first.name, list(self._all_events()), *scales, index, self._outputs(), self._expected())

    def _all_events(self) -> Iterator[Event]:
        events = self._events
        found = sorted([*self._places(events.spans), *self._places(events.values)], key=lambda entry: entry[0])
        spans: dict[EventSource, dict[int, list[int]]] = {place: defaultdict(list) for _, place, _, _ in found}
        logged: dict[EventSource, list[Any]] = defaultdict(list)
        for _, place, row, is_span in found:
            if is_span:
                spans[place][events.spans.name[row]].append(row)
            elif place[0] != MISSING:
                logged[place].append(self._inflate(events.value(row)))
        for place, by_name in spans.items():
            instruction, identifier = place
            for code, rows in (by_name or ({MISSING: []} if logged[place] else {})).items():
                name = str(identifier) if identifier is not None else "" if code == MISSING else events.strings[code]
                event = Event(name, delegate_debug_identifier=identifier, is_delegated_op=identifier is not None)
                event = replace(event, debug_data=list(logged[place]), _instruction_id=max(instruction, 0))
                event = self._timed(event, np.add.outer(self._shifts, rows)) if rows else event
                yield self._labelled(event, self._pairing, instruction) if self._pairing else event

    def _places(self, kind: SpanColumns | ValueColumns) -> Iterator[tuple[int, EventSource, int, bool]]:
        rows = rows_between(kind.position, self._first.start, self._first.stop)
        for row in range(rows.start, rows.stop):
            number, text = int(kind.delegate_number[row]), kind.delegate_text[row]
            identifier = (
                number if number != MISSING else None if text == MISSING else self._events.strings[text] or None
            )
            yield int(kind.position[row]), (int(kind.instruction[row]), identifier), row, isinstance(kind, SpanColumns)

    def _timed(self, event: Event, rows: Column) -> Event:
        """`rows` has a line for each run, and a column for each pass of a loop."""
        spans, convert = self._events.spans, self._settings.convert_time
        start, end = spans.start[rows.ravel()], spans.end[rows.ravel()]
        times = elapsed(start, end)
        if convert and event.is_delegated_op:
            pairs = zip(start.tolist(), times.tolist(), strict=True)
            ends = [(first, first + int(ticks) if ticks >= 0 else ticks) for first, ticks in pairs]
            times = np.array([convert(event.name, last) - convert(event.name, first) for first, last in ends])
        else:
            times /= self._recording.clock.conversion(self._settings.target.value)[1]
        metadata = ["" if code == MISSING else self._events.metadata[code] or "" for code in spans.metadata[rows[:, 0]]]
        return replace(
            event,
            perf_data=PerfData(times.reshape(rows.shape).sum(axis=1).tolist()),
            _start_time=spans.start[rows[:, 0]].tolist(),
            _delegate_debug_metadatas=metadata if any(metadata) else [],
            _delegate_metadata_parser=self._settings.parse_metadata,
        )

    def _labelled(self, event: Event, pairing: InstructionMap, instruction: int) -> Event:
        link, delegate = pairing.links.get(instruction), pairing.method.delegates.get(instruction)
        nodes, handles = list(link.nodes if link else ()), pairing.method.kernels.get(instruction)
        event = replace(event, debug_handles=handles)
        if delegate:
            event = replace(event, debug_handles=list(delegate.handles), num_outputs=delegate.output_count or 1)
            if event.is_delegated_op or event.name == DELEGATE_CALL:
                event = replace(event, delegate_backend_name=delegate.backend)
            if event.is_delegated_op:
                recorded = delegate.identifiers.get(event.name)
                event = replace(event, debug_handles=recorded and list(recorded))
                nodes = list(
                    nodes_inside(delegate, link, [event.name])[0].get(event.name, ()) if link and recorded else ()
                )
        if self._settings.graph:
            wanted = {node.handle for node in nodes} - {None}
            nodes = [node for node in self._settings.graph.nodes if node.handle in wanted]
        return _with_nodes(event, nodes)

    def _inflate(self, value: Logged) -> Any:
        if self._recording.has_tensors or not isinstance(value, TensorRef | list):
            return self._recording.inflate(value)
        return [None] * len(value) if isinstance(value, list) else None

    def _outputs(self) -> list[Any]:
        logged = [run_outputs(self._events, run) for run in self._runs] or [[]]
        if self._recording.has_tensors and self._differ(logged):
            warn(
                f"{self._events.name}: its runs have different outputs, and an event block holds the tensors of its "
                "first; inspector.load gives each run's"
            )
        return [self._inflate(value) for value in logged[0]]

    def _differ(self, runs: list[list[Logged]]) -> bool:
        from inspector.numerics.metrics import digest

        return len({digest([self._inflate(value) for value in values]) for values in runs}) > 1

    def _expected(self) -> list[Any] | None:
        cases = (
            self._recording.record.reference_outputs(self._pairing.method)
            if self._recording.record and self._pairing
            else []
        )
        index = 0 if self._first.bundled_input is None and len(cases) == 1 else self._first.bundled_input
        return cases[index] if index is not None and index < len(cases) else None


def _with_nodes(event: Event, nodes: list[Node]) -> Event:
    return replace(
        event,
        op_types=[node.op for node in nodes],
        stack_traces={f"{node.name}_": node.stack_trace for node in nodes},
        module_hierarchy={f"{node.name}_": module_stack(node.module_stack or "") or None for node in nodes},
    )
