"""The profiler's events, as two tables. Times are in microseconds."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from inspector.exceptions import InspectorError
from inspector.io import limits
from inspector.io.source import Source

_NODE_ENDING = "_kernel_time"
_LOADING = ("model_loading_uri", "model_loading_array", "model_loading_proto", "session_initialization")
_SPAN = {"start": float, "duration": float}


@dataclass(frozen=True)
class Events:
    runs: pd.DataFrame  # `start` and `duration`, in the order that they began
    nodes: (
        pd.DataFrame
    )  # those too, and `run`, `name`, `op`, `provider`, `shape`, the shapes of `inputs`, and `own` time
    loading: float
    doubts: list[str]


def is_profile(source: Source) -> bool:
    head = source.head(4096)
    return source.name.lower().removesuffix(".gz").endswith(".json") or (b"[" in head[:64] and b'"cat"' in head)


def read_events(source: Source) -> Events:
    if source.size > limits.LOG_BYTES:
        raise InspectorError(f"{source.name}: over the limit of {limits.LOG_BYTES >> 20} MiB; profile fewer runs")
    try:
        content = json.loads(source.head(source.size))
    except (ValueError, RecursionError) as error:
        raise InspectorError(
            f"{source.name}: cut short, or not JSON ({error}); call session.end_profiling() before you copy the file"
        ) from None
    try:
        return _events(content["traceEvents"] if isinstance(content, dict) else content, source.name)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise InspectorError(
            f"{source.name}: not a dump, nor a profile of ONNX Runtime; give one that end_profiling() names"
        ) from None


def _events(entries: list[dict[str, Any]], name: str) -> Events:
    session = [entry for entry in entries if entry.get("cat") == "Session"]
    if not session:
        raise ValueError("no session")
    runs = pd.DataFrame([_span(one) for one in session if one["name"] == "model_run"], columns=[*_SPAN, "thread"])
    runs = runs.astype(_SPAN).sort_values("start", ignore_index=True)
    rows = [_node(entry) for entry in entries if entry.get("cat") == "Node" and entry["name"].endswith(_NODE_ENDING)]
    nodes = pd.DataFrame(rows, columns=[*_SPAN, "thread", "name", "op", "provider", "shape", "inputs"]).astype(_SPAN)
    nodes["run"] = _runs_of(nodes, runs)

    others = Counter(str(entry["cat"]) for entry in entries if entry.get("cat") not in ("Session", "Node", None))
    doubts = [
        f"{name}: its {count:,} events of kind {kind} are a device's own, and are not shown. A node's time is the "
        "host's, which for a GPU may be only that of starting the work"
        for kind, count in others.items()
    ]
    if stray := int((nodes["run"] < 0).sum()):
        doubts.append(f"{name}: {stray:,} of its nodes' events belong to no finished run, and are left out")
    nodes = nodes[nodes["run"] >= 0].reset_index(drop=True)
    loading = [float(entry["dur"]) for entry in session if entry["name"] in _LOADING]
    return Events(runs, nodes.assign(own=_own_times(nodes)), sum(loading) if loading else np.nan, doubts)


def _span(entry: dict[str, Any]) -> tuple[float, float, str]:
    start, duration = float(entry["ts"]), float(entry["dur"])
    if not (np.isfinite(start) and 0 <= duration < np.inf):
        raise ValueError("not a time")
    return start, duration, str(entry.get("tid"))


def _node(entry: dict[str, Any]) -> tuple[Any, ...]:
    details = entry["args"]
    outputs = [item for output in details.get("output_type_shape", ()) for item in output.items()]
    shape = ", ".join(f"{dtype}{sizes}" for dtype, sizes in outputs[:1]) or None
    inputs = [list(map(int, sizes)) for given in details.get("input_type_shape", ()) for sizes in given.values()]
    name = entry["name"].removesuffix(_NODE_ENDING)
    provider = None if details.get("provider") is None else str(details["provider"])
    return *_span(entry), name, str(details["op_name"]), provider, shape, inputs


def _runs_of(nodes: pd.DataFrame, runs: pd.DataFrame) -> "np.ndarray[Any, Any]":
    """The run that was under way on a node's own thread, or else on any. -1 if none was."""
    found = np.full(len(nodes), -1)
    groups = [(runs, np.ones(len(nodes), bool))] if len(runs) else []
    groups += [(own, (nodes["thread"] == thread).to_numpy()) for thread, own in runs.groupby("thread")]
    for own, chosen in groups:
        starts = nodes["start"].to_numpy()
        latest = own.iloc[np.maximum(np.searchsorted(own["start"], starts, side="right") - 1, 0)]
        since = starts - latest["start"].to_numpy()
        is_inside = chosen & (since >= 0) & (since <= latest["duration"].to_numpy())
        found[is_inside] = latest.index[is_inside]
    return found


def _own_times(nodes: pd.DataFrame) -> "np.ndarray[Any, Any]":
    """A node such as Loop has the nodes of its subgraph within its time, and ends after them."""
    starts, own = nodes["start"].to_numpy(), nodes["duration"].to_numpy(copy=True)
    durations, has_subgraph = own.copy(), nodes["op"].isin(["If", "Loop", "Scan", "SequenceMap", "BeamSearch"])
    has_subgraph |= nodes["op"].isin(["GreedySearch", "Sampling", "WhisperBeamSearch"])
    for rows in nodes.groupby(["run", "thread"]).indices.values() if has_subgraph.any() else ():
        outermost: list[int] = []
        for row in map(int, rows):
            while has_subgraph[row] and outermost and _is_within(outermost[-1], row, starts, durations):
                own[row] -= durations[outermost.pop()]
            outermost.append(row)
    return own.clip(min=0)  # each time is rounded to a microsecond


def _is_within(inner: int, outer: int, starts: Any, durations: Any) -> bool:
    return bool(starts[inner] >= starts[outer] and starts[inner] + durations[inner] > starts[outer])
