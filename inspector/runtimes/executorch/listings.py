"""Plain lists of what the files hold: events, nodes and allocations."""

from typing import Any

import numpy as np
import pandas as pd

from inspector.ir.graph import Graph, Node
from inspector.ir.trace import CPU
from inspector.runtimes.executorch.etdump.events import (
    MISSING,
    Column,
    Events,
    SpanColumns,
    TensorRef,
    ValueColumns,
    elapsed,
    value_kind,
)
from inspector.runtimes.executorch.etdump.runs import RunRows
from inspector.runtimes.executorch.etrecord.record import Record
from inspector.runtimes.executorch.pairing.links import merged_links
from inspector.runtimes.executorch.pairing.methods import MethodMatch

_EVENT_COLUMNS = (
    *("run", "block", "kind", "instruction", "name", "delegate_id", "start", "end", "ticks", "metadata"),
    *("value_kind", "value", "dtype", "shape", "is_output", "allocator", "bytes"),
)


def list_events(events: Events, runs: list[RunRows]) -> pd.DataFrame:
    count = events.blocks[-1].stop if events.blocks else 0
    block = np.repeat(np.arange(len(events.blocks)), [block.stop - block.start for block in events.blocks])
    run_of = np.full(count, MISSING)
    for run in runs:
        run_of[run.start : run.stop] = run.number
    parts = [_span_rows(events), _value_rows(events), _allocation_rows(events, block)]
    table = pd.concat(parts).reindex(range(count))
    return table.assign(kind=table["kind"].fillna("unknown"), run=_nullable(run_of), block=block)[list(_EVENT_COLUMNS)]


def list_nodes(record: Record, matches: list[MethodMatch]) -> pd.DataFrame:
    rows = []
    for method in record.methods.values():
        if method.program is None:
            continue
        pairings = [match.pairing for match in matches if match.pairing and match.method == method.name]
        graph, links = pairings[0].graph if pairings else record.graph(method), merged_links(pairings)
        places = {node: (index, link.backend or CPU) for index, link in links.items() for node in link.nodes}
        rows += [node_row(method.name, graph, node, places) for node in graph.walk()]
    return node_table(rows)


def node_row(method: str | None, graph: Graph, node: Node, places: dict[Node, tuple[int, str]]) -> tuple[Any, ...]:
    """`places` has the instruction and the backend of the nodes that ran."""
    (instruction, backend), origin = places.get(node, (None, None)), node.origin
    outputs = [str(graph.specs[name]) for name in node.outputs if name in graph.specs]
    return method, node.name, node.op, node.handle, instruction, origin.module, origin.source, backend, outputs


def node_table(rows: list[tuple[Any, ...]]) -> pd.DataFrame:
    columns = ["method", "node", "op", "debug_handle", "instruction", "module", "source", "backend", "outputs"]
    return pd.DataFrame(rows, columns=columns).astype({"debug_handle": "Int64", "instruction": "Int64"})


def _nullable(column: Column) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(column.astype(np.int64), column == MISSING)


def _looked_up(table: list[Any], codes: Column) -> Column:
    found: Column = np.array([*table, None], object)[codes]
    return found


def _shared_columns(events: Events, columns: SpanColumns | ValueColumns, kind: str) -> pd.DataFrame:
    identifier = _looked_up(events.strings, columns.delegate_text)
    numbered = columns.delegate_number != MISSING
    identifier[numbered] = columns.delegate_number[numbered].tolist()
    return pd.DataFrame(
        {
            "kind": kind,
            "instruction": _nullable(columns.instruction),
            "name": _looked_up(events.strings, columns.name),
            "delegate_id": pd.Series(identifier, columns.position, object),
        },
        index=columns.position,
    )


def _span_rows(events: Events) -> pd.DataFrame:
    spans = events.spans
    return _shared_columns(events, spans, "profile").assign(
        start=pd.array(spans.start, "UInt64"),
        end=pd.array(spans.end, "UInt64"),
        ticks=elapsed(spans.start, spans.end),
        metadata=_looked_up(events.metadata, spans.metadata),
    )


def _value_rows(events: Events) -> pd.DataFrame:
    values = events.values
    logged = [events.value(row) for row in range(len(values.position))]

    def described(attribute: str) -> list[Any]:
        return [
            [getattr(item, attribute) for item in value] if isinstance(value, list) else getattr(value, attribute, None)
            for value in logged
        ]

    scalars = [None if isinstance(value, TensorRef | list) else value for value in logged]
    objects = {"value": scalars, "dtype": described("dtype"), "shape": described("shape")}
    return _shared_columns(events, values, "debug").assign(
        value_kind=[value_kind(code) for code in values.kind],
        is_output=pd.array(values.is_output, "boolean"),
        **{name: pd.Series(column, values.position, object) for name, column in objects.items()},
    )


def _allocation_rows(events: Events, block: Column) -> pd.DataFrame:
    allocations = events.allocations
    names = [
        dict(enumerate(events.blocks[block[position]].allocators)).get(index, f"allocator {index + 1}")
        for position, index in zip(allocations.position, allocations.allocator.tolist(), strict=True)
    ]
    columns = {"kind": "allocation", "allocator": names, "bytes": pd.array(allocations.size, "UInt64")}
    return pd.DataFrame(columns, index=allocations.position)


def list_allocations(events: Events, runs: list[RunRows]) -> pd.DataFrame:
    block = np.searchsorted(
        [block.stop for block in events.blocks], np.arange(events.allocations.position.max(initial=0) + 1), "right"
    )
    rows = _allocation_rows(events, block)
    latest = np.searchsorted([run.start for run in runs], rows.index, "right") - 1
    owners = [
        run if run >= 0 and place < runs[run].stop else None for run, place in zip(latest, rows.index, strict=True)
    ]
    groups = rows.assign(run=pd.array(owners, "Int64")).groupby(["run", "allocator"], dropna=False, sort=False)
    return groups["bytes"].agg(count="size", bytes="sum", largest="max").reset_index()
