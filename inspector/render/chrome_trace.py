"""A Chrome trace, for Perfetto. It is made a run at a time, so memory does not grow with it."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from inspector.profiling.timeline import HOST, NO_TIME, Slices
from inspector.render.exports import json_ready
from inspector.render.text import short_op

_ARGUMENTS = ("instruction", "op", "module", "source", "node", "backend", "metadata")
# Times are written in whole thousandths of a microsecond, so that rounding cannot push a slice out of its parent.
_FINE = 1000


def trace_chunks(runs: Iterable[Slices], ticks_per_us: float) -> Iterator[bytes]:
    """Runs follow each other with no gap: what a device does between them is not in the dump."""
    yield b'{"displayTimeUnit":"ns","traceEvents":[{"name":"process_name","ph":"M","pid":1,"args":{"name":"device"}}'
    heads: dict[str | None, list[str]] = {}
    tracks, now = {HOST}, 0.0
    for run in runs:
        if run.method not in heads:
            heads[run.method] = [_head(row) for row in run.items.to_dict("records")]
        head, scale = heads[run.method], _FINE / ticks_per_us
        begin, end = np.round((now + run.start) * scale), np.round((now + run.start + run.duration) * scale)
        whole = round(now * scale), round((now + run.length) * scale)
        name = json.dumps(f"{run.method or 'run'} #{run.run.number}")
        when = f'"ts":{whole[0] / _FINE},"dur":{(whole[1] - whole[0]) / _FINE}'
        lines = [f',\n{{"name":{name},"cat":"run","pid":1,"ph":"X","tid":{_thread(HOST)},{when}}}']
        order = np.lexsort((-np.arange(len(end)), -end, begin))  # parents first, also where they are no longer
        columns = (run.item, begin / _FINE, (end - begin) / _FINE, run.track, run.duration)
        for item, ts, dur, track, value in zip(*(column[order].tolist() for column in columns), strict=True):
            if track == NO_TIME:
                lines.append(f'{head[item]},"value":{value}}},"ph":"i","s":"t","tid":{_thread(track)},"ts":{ts}}}')
            else:
                lines.append(f'{head[item]}}},"ph":"X","tid":{_thread(track)},"ts":{ts},"dur":{dur}}}')
        yield "".join(lines).encode()
        tracks.update(np.unique(run.track).tolist())
        now += 0 if np.isnan(run.length) else run.length
    for track in sorted(tracks):
        title = {HOST: "host", NO_TIME: "counts"}.get(track, "host, overlapping" if track > 0 else "backend's clock")
        event = {"name": "thread_name", "ph": "M", "pid": 1, "tid": _thread(track), "args": {"name": title}}
        yield f",\n{json.dumps(event)}".encode()
    yield b"\n]}\n"


def _thread(track: int) -> int:
    return 1 + track if track >= 0 else 1000 - track


def _head(row: dict[Any, Any]) -> str:
    """An event up to the end of its arguments."""
    name = short_op(row["op"]) if row["kind"] in ("kernel", "delegate") else row["name"]
    arguments = {key: row[key] for key in _ARGUMENTS if pd.isna(row[key]) is not True}
    return ",\n" + json.dumps({"name": name, "cat": row["kind"], "pid": 1, "args": json_ready(arguments)})[:-2]
