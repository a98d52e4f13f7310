"""Divides each run's time among its instructions and their backends' events, counting no tick twice."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from inspector.formats.events import MISSING, Column, Events, elapsed
from inspector.formats.runs import CALLS, DELEGATE_CALL, EXECUTE, KERNEL_CALL, MODULE_CALL, STEP, Run


@dataclass(frozen=True)
class Timings:
    """`items` has a row for each thing that took time: instruction, name, kind, and `counted` if its time is
    part of the run's. `samples` has a row for each item in each run: count, and `total` and `own` ticks.
    """

    items: pd.DataFrame
    samples: pd.DataFrame
    # The spans behind the samples, in file order: each one's row, item and ticks, and whether it is an instruction.
    rows: Column
    item: Column
    total: Column
    is_call: Column


def time_runs(events: Events, runs: list[Run], label: Callable[[pd.DataFrame], pd.DataFrame]) -> Timings:
    """For runs of one method. `label` adds to the items, among other things, which have a unit of their own."""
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
    inner, parent = inner[~in_kernel], parent[~in_kernel]
    stray = (parent == MISSING) & (spans.instruction[inner] != MISSING)
    parent[stray] = _next_among(np.flatnonzero(is_frame), inner[stray], run_of)
    name[inner] = np.where(spans.delegate_text[inner] != MISSING, spans.delegate_text[inner], name[inner])

    rows = np.sort(np.concatenate([calls, inner]))
    keys = pd.DataFrame({"instruction": spans.instruction[rows], "name": name[rows], "id": spans.delegate_number[rows]})
    item = np.full(len(name), MISSING, np.int32)
    item[rows] = keys.groupby(list(keys), sort=False).ngroup()
    first = rows[np.unique(item[rows], return_index=True)[1]]

    found = {
        "instruction": spans.instruction[first],
        "name": [_label(events, name[row], spans.delegate_number[row]) for row in first],
        "kind": [_kind(events, row, is_call[row]) for row in first],
        "metadata": [None if code == MISSING else events.metadata[code] for code in spans.metadata[first]],
    }
    items = label(pd.DataFrame(found))

    total = elapsed(spans.start, spans.end)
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
    return _with_overhead(
        Timings(items.assign(counted=counted), samples, rows, item[rows], total[rows], is_call[rows]), runs
    )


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


def _with_overhead(timings: Timings, runs: list[Run]) -> Timings:
    """Adds the time of each finished run that no instruction covers."""
    items, samples = timings.items, timings.samples
    finished = [run for run in runs if run.complete]
    if not finished:
        return timings
    counted = samples[items["counted"].to_numpy()[samples["item"]]]
    covered = np.bincount(counted["run"], counted["own"], minlength=runs[-1].number + 1)
    numbers = [run.number for run in finished]
    rest = np.array([run.ticks for run in finished]) - covered[numbers]
    rest[rest < 0] = np.nan  # the counter wrapped more than once
    name = "framework overhead" if items["kind"].isin(["kernel", "delegate"]).any() else "untimed instructions"
    overhead = pd.DataFrame(
        {"instruction": [MISSING], "name": name, "kind": "framework", "counted": True, "inferred": False}
    )
    rests = pd.DataFrame({"item": len(items), "run": numbers, "count": 1, "total": rest, "own": rest})
    if items.empty:
        return replace(timings, items=overhead.reindex(columns=items.columns), samples=rests)
    items, samples = (pd.concat(parts, ignore_index=True) for parts in ([items, overhead], [samples, rests]))
    return replace(timings, items=items, samples=samples)
