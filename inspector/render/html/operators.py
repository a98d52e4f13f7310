"""The operators of one run, for the report's chart, its table and its close-up."""

from dataclasses import asdict
from typing import Any

import pandas as pd

from inspector.accuracy.closeup import RunCloseups
from inspector.accuracy.tensor_summary import TensorSummary
from inspector.ir.trace import Trace
from inspector.ir.words import Words, words_of
from inspector.numerics.names import COMPARED
from inspector.render.closeup import worst_cells
from inspector.render.errors import as_delegates, empty_outputs
from inspector.render.html.tables import plotted, table_columns, without_lone_values


def operators(errors: pd.DataFrame, trace: Trace, closeups: RunCloseups) -> dict[str, Any] | None:
    """`errors` has a row for each of the trace's observations. The result names its table's rows by position."""
    keys = [one.key if trace.observed.get(one.key) is one else None for one in trace.observations]
    is_empty = empty_outputs(errors)
    errors = errors.assign(key=pd.Series(keys, dtype=object))[~is_empty].reset_index(drop=True)
    if errors.empty:
        return None
    rows = {key: row for row, key in enumerate(errors["key"]) if isinstance(key, tuple)}
    words = words_of(trace.graph)
    return {
        "words": asdict(words),
        "run": trace.run,
        "method": trace.method,
        "empty": int(is_empty.sum()),
        "first": next((rows[key] for key in closeups.summaries), 0),
        "table": table_columns(_table(as_delegates(errors), words)),
        **{name: plotted(errors[name]) for name in ("introduced", "allowed", "rel_l2")},
        **{name: errors[name].astype(float).fillna(0).astype(int).tolist() for name in ("faulty", "nonfinite")},
        "sources": {
            rows[key]: [rows.get(read, read[0]) if isinstance(read, tuple) else read for read in reads]
            for key, reads in closeups.sources.items()
            if key in rows
        },
        "summaries": {rows[key]: _summary(summary) for key, summary in closeups.summaries.items()},
    }


def _summary(summary: TensorSummary) -> dict[str, Any]:
    worst, key = worst_cells(summary.worst)
    broken = None if summary.first_nonfinite is None else table_columns(worst_cells(summary.first_nonfinite)[0])
    numbers = ("count", "differing", "wrong", "nonfinite", "maps", "errors", "values")
    return {name: getattr(summary, name) for name in numbers} | {
        "worst": table_columns(worst),
        "broken": broken,
        "key": key,
    }


def _table(errors: pd.DataFrame, words: Words) -> pd.DataFrame:
    verdict = errors["faulty"].map({True: "faulty", False: "sound"}).astype(object)
    verdict = verdict.fillna(errors["status"].mask(errors["status"] == COMPARED, "not judged"))
    names = ["instruction", "op", "output", "iteration", "module", "source", "introduced", "allowed", "rel_l2"]
    names += ["snr_db", "max_abs", "nonfinite", "shape", "node", "backend"]
    idle = [name for name in ("output", "iteration", "nonfinite") if not errors[name].fillna(0).any()]
    if errors["backend"].nunique() < 2:
        idle.append("backend")
    table = without_lone_values(errors[names]).drop(columns=idle)
    table.insert(1, "verdict", verdict)
    return table.rename(columns={"instruction": words.heading, "iteration": "pass", "rel_l2": "accumulated"})
