"""The profile: timings labelled from the graph, grouped, and summed up over runs."""

import re
from typing import Any

import numpy as np
import pandas as pd

from inspector.analysis.timings import time_runs
from inspector.exceptions import InspectorError, warn
from inspector.formats.events import MISSING, Events
from inspector.formats.graph import Node, Origin
from inspector.formats.runs import KERNEL_CALL, Run
from inspector.mapping.links import CPU, XNNPACK, Link, kernel_op, merged_links
from inspector.mapping.methods import Identity
from inspector.mapping.xnnpack import tie_kernels

GROUPINGS = {"op": None, "op_type": "op", "module": "module", "backend": "backend"}
FRAMEWORK, UNKNOWN = "(framework)", "(unknown)"
RAW = "raw"  # the unit of an event that is not on the run's clock

_LABELS = ["instruction", "name", "kind", "op", "module", "source", "backend", "node", "inferred"]
TIMES = ["p10", "p50", "p90", "mean", "min", "max", "self_time"]


def profile(
    events: Events, runs: list[Run], identities: list[Identity], by: str, unit: str, ticks_per_unit: float
) -> pd.DataFrame:
    if by not in GROUPINGS:
        raise InspectorError(f"a profile cannot be grouped by {by!r}; choose from {', '.join(GROUPINGS)}")
    frames = []
    for method in dict.fromkeys(identity.method for identity in identities):
        chosen = _whole_runs(events, [run for run in runs if identities[run.number].method == method])
        links = merged_links(identities[run.number].plan for run in chosen)
        frame = _method_profile(events, chosen, links, GROUPINGS[by])
        frames.append(frame.assign(method=method))
    if not any(len(frame) for frame in frames):
        raise InspectorError(f"{events.name}: has no timed run; execute the method before writing the dump")
    table = pd.concat([frame for frame in frames if len(frame)], ignore_index=True)
    table.loc[table["counted"], TIMES] /= ticks_per_unit
    table["unit"] = np.where(table["counted"], unit, RAW)
    return table[["method", *([column] if (column := GROUPINGS[by]) else _LABELS), "count", "unit", *TIMES, "share"]]


def _whole_runs(events: Events, runs: list[Run]) -> list[Run]:
    """A run that failed part-way would drag the means down."""
    finished = [run for run in runs if run.complete]
    if broken := [str(run.number) for run in runs if not run.complete]:
        effect = "left out of the profile" if finished else "profiled as far as it got"
        warn(f"{events.name}: run {', '.join(broken)} did not finish, and is {effect}")
    return finished or runs


def _method_profile(events: Events, runs: list[Run], links: dict[int, Link], column: str | None) -> pd.DataFrame:
    timings = time_runs(events, runs)
    items, samples = timings.items, timings.samples
    if items.empty:
        return items
    tied = _tied_kernels(items, links)
    labels = [
        _labels(kind, name, links.get(instruction), tied.get((instruction, name)), grouped=column is not None)
        for kind, name, instruction in zip(items["kind"], items["name"], items["instruction"], strict=True)
    ]
    items = pd.concat([items, pd.DataFrame(labels)], axis=1)
    if samples["own"][items["counted"].to_numpy()[samples["item"]]].isna().any():
        warn(f"{events.name}: its clock steps backwards, so some times are unknown and shown as NaN")
    if column:
        items, samples = _grouped(items, samples, column)
    table = pd.concat([items, _statistics(samples, len(runs))], axis=1)
    whole = np.mean([run.ticks for run in runs]) if runs[0].complete else table["self_time"].sum()
    table["share"] = table["self_time"] / whole if whole else np.nan
    if column:
        return table.sort_values("self_time", ascending=False, kind="stable")
    table["instruction"] = table["instruction"].astype("Int64").mask(table["instruction"] == MISSING)
    return table


def _tied_kernels(items: pd.DataFrame, links: dict[int, Link]) -> dict[tuple[int, str], Node]:
    inside = items[items["kind"] == "backend"].groupby("instruction")["name"].agg(list).to_dict()
    return {
        (instruction, name): node
        for instruction, link in links.items()
        if link.backend == XNNPACK and link.certain
        for name, node in (tie_kernels(inside.get(instruction, []), link) or {}).items()
    }


def _labels(kind: str, name: str, link: Link | None, tied: Node | None, grouped: bool) -> dict[str, Any]:
    """`tied` is the node that a backend's event was inferred to be."""
    if kind == "framework":
        return dict.fromkeys(("op", "module", "source", "backend", "node"), FRAMEWORK if grouped else None) | {
            "inferred": False
        }
    backend = CPU if kind == "kernel" else link.backend if link else None
    node = link.nodes[0] if link and kind == "kernel" else tied
    # An untied event is known to be inside its delegate, but not which of the layers there it belongs to.
    origin = node.origin if node else link.origin if link and (grouped or kind == "delegate") else Origin()
    if kind == "kernel":
        op = node.op if node else "(primitive)" if name == KERNEL_CALL else kernel_op(name)
    else:
        op = f"{backend or 'delegate'} call" if kind == "delegate" else re.sub(r" #\d+$", "", name)
    if grouped:
        module = UNKNOWN if origin.module is None else origin.module
        return {"op": op, "module": module, "backend": backend or "(delegate)"}
    place = {"module": origin.module, "source": origin.source, "backend": backend}
    return {"op": op, **place, "node": node and node.name, "inferred": tied is not None}


def _grouped(items: pd.DataFrame, samples: pd.DataFrame, column: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A group's time in a run is the sum of its members' own times, so groups never overlap."""
    if not items["counted"].all():
        warn(f"{(~items['counted']).sum()} events are not on the run's clock, and appear only in the profile by op")
    group, names = pd.factorize(items[column].where(items["counted"]))
    samples = samples.assign(item=group[samples["item"]], unknown=samples["own"].isna())
    sums = samples[samples["item"] >= 0].groupby(["item", "run"], as_index=False)[["count", "own", "unknown"]].sum()
    own = sums["own"].mask(sums["unknown"] > 0)
    return pd.DataFrame({column: names, "counted": True}), sums.assign(own=own, total=own)


def _statistics(samples: pd.DataFrame, run_count: int) -> pd.DataFrame:
    by_item = samples.groupby("item")
    percentiles = by_item["total"].quantile(np.array([0.1, 0.5, 0.9])).unstack().set_axis(TIMES[:3], axis=1)
    table = pd.concat([percentiles, by_item["total"].agg(["mean", "min", "max"])], axis=1)
    whole = by_item[["total", "own"]].count().eq(by_item.size(), axis=0)
    table[~whole["total"]] = np.nan
    return table.assign(self_time=by_item["own"].sum().where(whole["own"]) / run_count, count=by_item["count"].sum())
