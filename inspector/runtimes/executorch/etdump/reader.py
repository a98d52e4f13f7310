"""Decodes a dump into columns."""

from dataclasses import fields
from typing import TypeVar

import numpy as np
from flatbuffers import util

from inspector.exceptions import InspectorError
from inspector.io import limits
from inspector.io.flatbuffer import Bytes, Field, Ints, LimitError, MalformedError, Mask, StringPool, Tables
from inspector.io.source import Source
from inspector.runtimes.executorch.etdump import schema as wire
from inspector.runtimes.executorch.etdump.events import (
    MISSING,
    AllocationColumns,
    Column,
    Events,
    RunData,
    SpanColumns,
    TensorColumns,
    ValueColumns,
)
from inspector.runtimes.executorch.etdump.malformed import check_found, count_openings, find_events, is_malformed

# Events are decoded this many at a time, so that the working arrays stay in the cache.
BATCH = 1 << 16

Columns = TypeVar("Columns", SpanColumns, ValueColumns, TensorColumns, AllocationColumns)


def is_dump(head: bytes) -> bool:
    return any(util.BufferHasIdentifier(head, 0, wire.IDENTIFIER, prefixed) for prefixed in (True, False))


def read_dump(source: Source) -> Events:
    return read_dumps(source.name, [(source, 0)])


def read_dumps(name: str, parts: list[tuple[Source, int]]) -> Events:
    """Several dumps as one, each with the place where its buffer starts among theirs, end to end."""
    decoder = _Decoder()
    for source, buffer_start in parts:
        root = _root_position(source)
        try:
            decoder.add(Bytes(source.map()), root, buffer_start)
        except LimitError as error:
            raise InspectorError(f"{source.name}: {error}; copy it again, or capture fewer runs") from None
        except MalformedError as error:
            raise InspectorError(
                f"{source.name}: damaged or cut short ({error}); copy it from the device again"
            ) from None
    events = decoder.events(name)
    if decoder.unknown:
        events.doubts.append(
            f"{name}: {decoder.unknown:,} events are of a kind that we do not know, and only events() lists them"
        )
    return events


def _root_position(source: Source) -> int:
    head = source.head(12)
    if util.BufferHasIdentifier(head, 0, wire.IDENTIFIER, size_prefixed=True):
        # Bytes past the stated size are harmless: a dump cut from memory often has some.
        if (stated := util.GetSizePrefix(head, 0) % (1 << 32) + 4) > source.size:
            raise InspectorError(
                f"{source.name}: cut short, {source.size:,} of {stated:,} bytes; copy it from the device again"
            )
        return 4
    if is_dump(head):
        return 0
    if not head:
        problem = "the file is empty; capture it again, on a runtime built with the event tracer"
    elif head.startswith(b"PK"):
        problem = "a zip file such as an ETRecord, not a dump; give the dump (.etdp) here and the record as the record"
    elif len(head) < 12:
        problem = f"cut short, only {len(head)} bytes; copy it from the device again"
    elif source.size > limits.LOG_BYTES:
        problem = f"not a dump, and over the limit of {limits.LOG_BYTES >> 20} MiB for a log; cut the log down"
    else:
        problem = "not a dump, nor a console log with one; give the .etdp file that the runtime wrote"
    raise InspectorError(f"{source.name}: {problem}")


class _Decoder:
    def __init__(self) -> None:
        self._strings, self._metadata = StringPool(), StringPool()
        self._blocks: list[RunData] = []
        self._malformed = False
        self.unknown = 0
        self._batches: list[tuple[SpanColumns, ValueColumns, TensorColumns, AllocationColumns]] = []

    def add(self, file: Bytes, root: int, buffer_start: int) -> None:
        before = self._blocks[-1].stop if self._blocks else 0
        if is_malformed(file, root):
            found, starts = find_events(file, before)
            self._blocks += found
            self._decode(file, starts, before, buffer_start)
            check_found(self.events(""), before, count_openings(file))
            self._malformed = True
            return
        _, blocks = Tables(file, file.follow(np.array([root]))).tables(wire.ETDump.run_data, limits.BLOCKS, "runs")
        counts, slots = blocks.vector(wire.RunData.events, limits.EVENTS - before, "events")
        self._blocks += _blocks(blocks, counts, before)
        self._decode(file, file.follow(slots), before, buffer_start)

    def _decode(self, file: Bytes, starts: Ints, before: int, buffer_start: int) -> None:
        for first in range(0, max(len(starts), 1), BATCH):
            events = Tables(file, starts[first : first + BATCH])
            position = np.arange(len(events), dtype=np.int32) + (before + first)
            is_span, span = events.table(wire.Event.profile_event)
            is_allocation, allocation = events.table(wire.Event.allocation_event)
            is_value, value = events.table(wire.Event.debug_event)
            is_later = ~(is_span | is_allocation | is_value) & events.has_field_after(wire.Event.debug_event)
            self.unknown += int(is_later.sum())
            if (is_span.astype(np.int8) + is_allocation + is_value + is_later != 1).any():
                raise MalformedError("an event is not of exactly one kind")
            spans = _spans(span, position[is_span], self._strings, self._metadata)
            values, tensors = _values(value, position[is_value], self._strings)
            tensors.offset[tensors.offset >= 0] += buffer_start
            allocator = allocation.scalar(wire.AllocationEvent.allocator_id) - 1  # the wire counts them from 1
            sizes = AllocationColumns(
                position[is_allocation], allocator, allocation.scalar(wire.AllocationEvent.allocation_size)
            )
            self._batches.append((spans, values, tensors, sizes))

    def events(self, name: str) -> Events:
        spans, values, tensors, allocations = (_joined(list(kind)) for kind in zip(*self._batches, strict=True))
        texts, metadata = self._strings.texts(), list(self._metadata.codes)
        events = Events(name, self._blocks, spans, values, tensors, allocations, texts, metadata)
        events.malformed = self._malformed
        return events


def _blocks(tables: Tables, event_counts: Ints, before: int) -> list[RunData]:
    pool = StringPool()
    names = tables.strings(wire.RunData.name, pool)
    allocator_counts, allocators = tables.tables(wire.RunData.allocators, limits.BLOCKS, "allocators")
    allocator_names = np.split(allocators.strings(wire.Allocator.name, pool), np.cumsum(allocator_counts))
    texts = [*pool.texts(), ""]
    bundled, stops = (
        tables.scalar(wire.RunData.bundled_input_index).tolist(),
        (before + np.cumsum(event_counts)).tolist(),
    )
    return [
        RunData(
            name=texts[names[index]],
            bundled_input=bundled[index] if bundled[index] >= 0 else None,
            allocators=tuple(texts[code] for code in allocator_names[index]),
            start=stops[index] - int(event_counts[index]),
            stop=stops[index],
        )
        for index in range(len(tables))
    ]


def _instructions(tables: Tables, kind: type[wire.ProfileEvent | wire.DebugEvent]) -> Column:
    # Events outside any instruction carry id 0; only their chain, which is all ones, tells them apart.
    chain, identifier = tables.scalar(kind.chain_index), tables.scalar(kind.instruction_id)
    return np.where((~chain == 0) | (identifier < 0), MISSING, identifier)


def _spans(tables: Tables, position: Column, strings: StringPool, metadata: StringPool) -> SpanColumns:
    return SpanColumns(
        position=position,
        name=tables.strings(wire.ProfileEvent.name, strings),
        instruction=_instructions(tables, wire.ProfileEvent),
        delegate_number=tables.scalar(wire.ProfileEvent.delegate_debug_id_int),
        delegate_text=tables.strings(wire.ProfileEvent.delegate_debug_id_str, strings),
        metadata=tables.strings(wire.ProfileEvent.delegate_debug_metadata, metadata),
        start=tables.scalar(wire.ProfileEvent.start_time),
        end=tables.scalar(wire.ProfileEvent.end_time),
    )


def _values(events: Tables, position: Column, strings: StringPool) -> tuple[ValueColumns, TensorColumns]:
    entries = events.required(wire.DebugEvent.debug_entry, "a debug event has no value")
    kinds = entries.scalar(wire.Value.val)

    def payload(kind: wire.ValueType, field: Field) -> tuple[Mask, Tables]:
        wanted = kinds == kind
        return wanted, entries.where(wanted).required(field, f"a value of kind {kind.name} has no payload")

    integer, real = np.zeros(len(events), np.int64), np.zeros(len(events), np.float64)
    for column, kind, holder, number in (
        (integer, wire.ValueType.Int, wire.Value.int_value, wire.Int.int_val),
        (real, wire.ValueType.Float, wire.Value.float_value, wire.Float.float_val),
        (real, wire.ValueType.Double, wire.Value.double_value, wire.Double.double_val),
        (integer, wire.ValueType.Bool, wire.Value.bool_value, wire.Bool.bool_val),
    ):
        wanted, tables = payload(kind, holder)
        column[wanted] = tables.scalar(number)

    is_output, flags = entries.table(wire.Value.output)
    is_output[is_output] = flags.scalar(wire.Bool.bool_val) != 0

    is_single, singles = payload(wire.ValueType.Tensor, wire.Value.tensor)
    is_list, lists = payload(wire.ValueType.TensorList, wire.Value.tensor_list)
    counts = is_single.astype(np.int64)
    counts[is_list], members = lists.tables(wire.TensorList.tensors, limits.BLOCKS, "tensors in lists")
    in_order = np.empty(counts.sum(), np.int64)
    single = np.repeat(is_single, counts)
    in_order[single], in_order[~single] = singles.positions, members.positions

    values = ValueColumns(
        position=position,
        name=events.strings(wire.DebugEvent.name, strings),
        instruction=_instructions(events, wire.DebugEvent),
        delegate_number=events.scalar(wire.DebugEvent.delegate_debug_id_int),
        delegate_text=events.strings(wire.DebugEvent.delegate_debug_id_str, strings),
        kind=kinds,
        is_output=is_output,
        integer=integer,
        real=real,
        tensor_count=counts,
    )
    return values, _tensors(Tables(events.file, in_order))


def _tensors(tables: Tables) -> TensorColumns:
    rank, sizes = tables.numbers(wire.Tensor.sizes)
    stride_count, strides = tables.numbers(wire.Tensor.strides)
    if (rank != stride_count).any():
        raise MalformedError("a tensor has impossible sizes or strides")
    check_shapes(rank, sizes)
    return TensorColumns(
        tables.scalar(wire.Tensor.scalar_type), tables.scalar(wire.Tensor.offset), rank, sizes, strides
    )


def check_shapes(rank: Ints, sizes: Ints) -> None:
    """`sizes` has those of all tensors, end to end."""
    if (sizes < 0).any():
        raise MalformedError("a tensor has impossible sizes or strides")
    if len(sizes) and (rank.max() > limits.RANK or _largest(rank, sizes) > limits.ELEMENTS):
        raise LimitError(f"a tensor is over the limit of {limits.RANK} dimensions or {limits.ELEMENTS:,} elements")


def _largest(rank: Ints, sizes: Ints) -> float:
    """An empty tensor counts by its other sizes, which torch multiplies too."""
    return float(np.exp2(min(np.bincount(np.repeat(np.arange(len(rank)), rank), np.log2(sizes.clip(1))).max(), 100)))


def _joined(batches: list[Columns]) -> Columns:
    kind = type(batches[0])
    return kind(*(np.concatenate([getattr(batch, column.name) for batch in batches]) for column in fields(kind)))
