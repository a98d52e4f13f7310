"""Divides each run's time among its instructions and their backends' events, counting no tick twice."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from inspector.backends.backend import Backend, Meaning
from inspector.backends.registry import backend_for
from inspector.exceptions import warn
from inspector.ir.graph import Graph, Node, Origin, outside_inputs
from inspector.ir.recording import FROM_CPU, ITEM_COLUMNS, Spans, Timings
from inspector.ir.trace import CPU
from inspector.runtimes.executorch.etdump.events import MISSING, Column, Events, elapsed
from inspector.runtimes.executorch.etdump.runs import (
    CALLS,
    DELEGATE_CALL,
    EXECUTE,
    KERNEL_CALL,
    MODULE_CALL,
    STEP,
    RunRows,
    split_module,
)
from inspector.runtimes.executorch.pairing.inside import nodes_inside, unmapped_ids
from inspector.runtimes.executorch.pairing.links import Link, kernel_op, merged_links
from inspector.runtimes.executorch.pairing.methods import MethodMatch


def time_runs(events: Events, runs: list[RunRows], matches: list[MethodMatch]) -> Timings:
    """For runs of one method."""
    spans = events.spans
    run_of = np.full(len(spans.position), MISSING, np.int32)
    for run in runs:
        run_of[run.spans] = run.number
    is_frame = events.named(spans.name, EXECUTE, STEP) & (run_of != MISSING)
    is_call = events.named(spans.name, *CALLS) & (spans.instruction != MISSING) & (run_of != MISSING)
    calls = np.flatnonzero(is_call)
    inner = np.flatnonzero(~is_call & ~is_frame & (run_of != MISSING))

    # A span ends before its parent, so its parent is the next call, or the next frame if instructions were not timed.
    parent = _next_among(calls, inner, run_of, spans.instruction)
    in_kernel = (parent != MISSING) & ~events.named(spans.name[parent], DELEGATE_CALL)
    name = spans.name.copy()
    outermost = in_kernel & (inner + 1 == parent) & (name[inner] != MISSING)
    name[parent[outermost]] = name[inner[outermost]]
    # What the call adds around its kernel is the framework's time.
    is_wrapped = outermost & events.named(spans.name[parent], KERNEL_CALL)
    wrappers, kernels = parent[is_wrapped], inner[is_wrapped]
    start, total = spans.start.copy(), elapsed(spans.start, spans.end)
    start[wrappers], total[wrappers] = start[kernels], total[kernels]
    inner, parent = inner[~in_kernel], parent[~in_kernel]
    stray = (parent == MISSING) & (spans.instruction[inner] != MISSING)
    parent[stray] = _next_among(np.flatnonzero(is_frame), inner[stray], run_of)
    name[inner] = np.where(spans.delegate_text[inner] != MISSING, spans.delegate_text[inner], name[inner])

    rows = np.sort(np.concatenate([calls, inner]), kind="stable")  # which only merges them, as both are in order
    item = np.full(len(name), MISSING, np.int32)
    item[rows] = _numbered(spans.instruction[rows], name[rows], spans.delegate_number[rows])
    first = rows[~pd.Index(item[rows]).duplicated()]

    found = {
        "instruction": spans.instruction[first],
        "name": [_label(events, name[row], spans.delegate_number[row]) for row in first],
        "kind": [_kind(events, row, is_call[row]) for row in first],
        "metadata": [None if code == MISSING else events.metadata[code] for code in spans.metadata[first]],
    }
    items = label_items(pd.DataFrame(found), matches)

    for index, (label_name, unit, convert) in enumerate(items[["name", "own_unit", "convert"]].to_numpy().tolist()):
        if callable(convert) and unit == "ns":
            total[item == index] = convert(label_name, total[item == index])
    longest = np.full(runs[-1].number + 1, np.nan)
    longest[[run.number for run in runs]] = [run.ticks for run in runs]
    total[calls[total[calls] > longest[run_of[calls]]]] = np.nan  # a step back that only looks like a wrap
    begin = elapsed(spans.start[parent], spans.start[inner])
    # Backends may write another clock, or counts that are no time at all. Those do not fall inside their parent.
    counted = items["own_unit"].isna().to_numpy(copy=True)
    counted[item[inner[(parent == MISSING) | ~(begin + total[inner] <= total[parent])]]] = False
    own = np.where(counted[item], total, np.nan) if len(first) else total.copy()
    if len(modules := calls[events.named(spans.name[calls], MODULE_CALL)]):
        since = (spans.start[modules] - spans.start[modules].min()).astype(np.float64)
        own[modules] = _own_times(run_of[modules], since, total[modules])
    nested = counted[item[inner]]
    own[inner[nested]] = _own_times(parent[nested], begin[nested], total[inner[nested]])
    np.subtract.at(own, parent[nested], own[inner[nested]])

    samples = _per_run(item[rows], run_of[rows], total[rows], own[rows])
    items, samples = _with_overhead(items.assign(counted=counted), samples, runs)
    items["instruction"] = items["instruction"].astype("Int64").mask(items["instruction"] == MISSING)
    by_number = {run.number: run for run in runs}

    def spans_of(number: int) -> Spans:
        run = by_number[number]
        own = rows[slice(*np.searchsorted(rows, [run.spans.start, run.spans.stop]))]
        # The run begins with its frame or, if it has none, with its first instruction.
        firsts = np.concatenate([np.flatnonzero(is_frame[run.spans]) + run.spans.start, own[is_call[own]], own])
        began = np.full(len(own), spans.start[firsts[0]] if len(firsts) else 0, np.uint64)
        return Spans(item[own], start[own], elapsed(began, start[own]), total[own], is_call[own])

    return Timings(items, samples, spans_of)


def _numbered(first: Column, *others: Column) -> Column:
    """Numbers the distinct rows of some 32-bit columns, in the order in which they appear."""
    numbers = first.astype(np.int64)
    for column in others:
        numbers, _ = pd.factorize(numbers << 32 | column.astype(np.uint32), size_hint=1024)
    return numbers


def _next_among(candidates: Column, rows: Column, *shared: Column) -> Column:
    """For each row, the first candidate after it, if the two agree in the `shared` columns."""
    following = np.append(candidates, MISSING)[np.searchsorted(candidates, rows)]
    for column in shared:
        following[column[following] != column[rows]] = MISSING
    return following


def _own_times(parent: Column, begin: Column, total: Column) -> Column:
    """The part of each span that no sibling which ended before it covers."""
    own, end = total.copy(), begin + total
    overlaps = (parent[1:] == parent[:-1]) & (begin[1:] < end[:-1])
    for which in np.unique(parent[1:][overlaps]):
        first, last = np.searchsorted(parent, [which, which + 1])
        covered: list[tuple[float, float]] = []  # disjoint, in order
        for row in sorted(range(first, last), key=lambda row: (end[row], -begin[row])):
            start = begin[row]
            while covered and covered[-1][1] > start:
                low, high = covered.pop()
                own[row] -= high - max(low, begin[row])
                start = min(start, low)
            covered.append((start, end[row]))
    return own


def _label(events: Events, name: int, number: int) -> str:
    return events.strings[name] if name != MISSING else str(number) if number != MISSING else "(unnamed)"


def _kind(events: Events, row: int, is_call: bool) -> str:
    if not is_call:
        return "framework" if events.spans.instruction[row] == MISSING else "backend"
    kinds = {KERNEL_CALL: "kernel", MODULE_CALL: "module", DELEGATE_CALL: "delegate"}
    return kinds.get(events.strings[events.spans.name[row]], "framework")


def _per_run(item: Column, run: Column, total: Column, own: Column) -> pd.DataFrame:
    """Adds up the passes of a loop. Unlike pandas' sums, these keep a NaN."""
    keys = run.astype(np.int64) << 32 | item
    if (keys[1:] > keys[:-1]).all():  # nothing ran twice
        return pd.DataFrame({"item": item, "run": run, "count": 1, "total": total, "own": own}, copy=False)
    group, keys = pd.factorize(keys)
    sums = {"count": np.bincount(group), "total": np.bincount(group, total), "own": np.bincount(group, own)}
    return pd.DataFrame({"item": keys & 0xFFFFFFFF, "run": keys >> 32, **sums})


def _with_overhead(
    items: pd.DataFrame, samples: pd.DataFrame, runs: list[RunRows]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Adds the time of each finished run that no instruction covers."""
    finished = [run for run in runs if run.complete]
    if not finished:
        return items, samples
    counted = np.where(items["counted"].to_numpy()[samples["item"]], samples["own"], 0)
    covered = np.bincount(samples["run"], counted, minlength=runs[-1].number + 1)
    numbers = [run.number for run in finished]
    rest = np.array([run.ticks for run in finished]) - covered[numbers]
    rest[rest < 0] = np.nan  # the counter wrapped more than once
    name = "framework overhead" if items["kind"].isin(["kernel", "delegate"]).any() else "untimed operators"
    overhead = pd.DataFrame(
        {"instruction": [MISSING], "name": name, "kind": "framework", "counted": True}
        | {"inferred": False, "foldable": False}
    )
    rests = pd.DataFrame({"item": len(items), "run": numbers, "count": 1, "total": rest, "own": rest})
    rests = rests.astype(samples.dtypes)  # or all the samples would be converted
    if items.empty:
        return overhead.reindex(columns=items.columns), rests
    return pd.concat([items, overhead], ignore_index=True), pd.concat([samples, rests], ignore_index=True)


def label_items(items: pd.DataFrame, matches: list[MethodMatch]) -> pd.DataFrame:
    """Adds the labels. `own_unit` is set where an event is known not to be on the host's clock."""
    pairings = [match.pairing for match in matches]
    compiled = matches[0].compiled
    listed = dict(enumerate(step.name for step in compiled.instructions)) if compiled else {}
    links, pairing = merged_links(pairings), next(filter(None, pairings), None)
    graph = pairing.graph if pairing else None
    names = items[items["kind"] == "backend"].groupby("instruction")["name"].agg(list).to_dict()
    backends: dict[int, Backend] = {}
    borders: dict[int, dict[str, str]] = {}
    tied: dict[int, tuple[dict[str, tuple[Node, ...]], bool]] = {}
    for instruction in items["instruction"][items["kind"].isin(["delegate", "backend"])].unique():
        link, inside = links.get(instruction), names.get(instruction, [])
        backends[instruction] = backend_for(link.backend if link else listed.get(instruction), inside)
        borders[instruction] = backends[instruction].borders(inside, link.nodes) if link else {}
        if pairing and link and instruction in pairing.method.delegates:
            delegate = pairing.method.delegates[instruction]
            tied[instruction] = nodes_inside(delegate, link, inside)
            if extra := unmapped_ids(delegate, inside):
                warn(
                    f"{delegate.backend} wrote {extra:,} more ids in instruction {instruction} than the "
                    f"{len(delegate.identifiers):,} in the record's map, so its events may be tied to the wrong nodes"
                )
    rows, instructions = [], {node: number for number, link in links.items() for node in link.nodes}
    for kind, name, instruction, metadata in items[["kind", "name", "instruction", "metadata"]].to_numpy().tolist():
        link, row = links.get(instruction), {"name": name, "inferred": False, "metadata": None}
        row["foldable"] = bool(graph and link and kind != "backend" and _is_foldable(graph, link))
        if kind == "kernel":
            kernel = listed.get(instruction) if name == KERNEL_CALL else name
            op = link.nodes[0].op if link and not link.main else kernel_op(kernel or "(primitive)")
            row |= _place(graph, link) | {"op": op, "backend": CPU, "inferred": bool(link and link.inferred)}
            row |= _as_written(link) if link and link.nodes else {}
        elif kind == "module":
            row |= _of_module(name, metadata)
        elif kind == "delegate":
            backend = backends[instruction].name
            row |= _place(None, link) | {"op": f"{backend or 'delegate'} call", "backend": backend or None}
        elif kind == "backend":
            nodes, inferred = tied.get(instruction, ({}, False))
            meaning = _meaning(backends[instruction], name, metadata)
            row |= _place(graph, Link(nodes[name], ()) if name in nodes else None)
            row |= {"name": meaning.name, "op": meaning.op, "metadata": meaning.metadata, "own_unit": meaning.unit}
            row |= {"backend": backends[instruction].name or None, "inferred": inferred and name in nodes}
            row |= {"convert": backends[instruction].to_nanoseconds, "border": borders[instruction].get(name)}
            if graph and link and name in borders[instruction]:
                row["across"] = _across(graph, link, borders[instruction][name], instructions)
            # An untied event is known to be inside its delegate, but not which of the layers there it belongs to.
            row["within"] = row["within"] if name in nodes else (link.origin if link else Origin()).module
        rows.append(row)
    columns = [name for name in ITEM_COLUMNS if name not in ("instruction", "kind", "counted")]
    labels = pd.DataFrame(rows, columns=[*columns, "convert"])
    items = items.assign(kind=items["kind"].replace("module", "kernel"))
    return pd.concat([items.drop(columns=["name", "metadata"]), labels], axis=1)


def _as_written(link: Link) -> dict[str, Any]:
    node = link.main or link.nodes[-1]
    only_moves = all((one.info.only_moves and not one.info.chooses) or one.info.quantizer_role for one in link.nodes)
    return {"written": node.written or node.family, "call": node.call or node.ancestor, "only_moves": only_moves}


def _across(graph: Graph, link: Link, border: str, instructions: dict[Node, int]) -> int:
    """The instruction that makes a delegate's largest image, or reads the largest that it makes, or else MISSING."""

    def size(name: str) -> tuple[bool, int]:
        shape = graph.specs[name].shape if name in graph.specs else ()
        return len(shape) == 4, math.prod(length for length in shape if isinstance(length, int))

    def beyond(names: Iterable[str]) -> Node | None:
        name = max((name for name in names if name not in graph.foldable), key=size, default="")
        others = [graph.producers.get(name)] if border == FROM_CPU else graph.consumers.get(name, [])
        return next((node for node in others if node not in link.nodes), None)

    node = beyond(outside_inputs(link.nodes) if border == FROM_CPU else filter(None, link.outputs))
    while node is not None and node not in instructions:  # a view needs no instruction
        node = beyond(node.inputs if border == FROM_CPU else node.outputs)
    return MISSING if node is None else instructions[node]


def _is_foldable(graph: Graph, link: Link) -> bool:
    return bool(link.nodes) and all(node.outputs and node.outputs[0] in graph.foldable for node in link.nodes)


def _of_module(name: str, metadata: bytes | None) -> dict[str, Any]:
    op, module = split_module(name)
    labels = {"op": op, "module": module, "within": module}
    with suppress(ValueError, AttributeError, RecursionError):  # the metadata is optional
        labels |= {key: str(text) for key, text in json.loads(metadata or b"").items() if key in ("source", "backend")}
    return labels


def _place(graph: Graph | None, link: Link | None) -> dict[str, Any]:
    origin = link.origin if link else Origin()
    place: dict[str, Any] = {"module": origin.module, "within": origin.module, "source": origin.source}
    if graph and link and link.nodes:
        spec = graph.specs.get(link.nodes[-1].outputs[0])
        place |= {"node": link.nodes[-1].name, "shape": spec and str(spec)}
    return place


def _meaning(backend: Backend, name: str, metadata: bytes | None) -> Meaning:
    meaning = backend.explain(name, metadata)
    if backend.parse_metadata and metadata is not None:
        meaning = replace(meaning, metadata=backend.parse_metadata(metadata))
    return replace(meaning, unit="ns") if backend.to_nanoseconds and meaning.unit not in ("bytes", "count") else meaning
