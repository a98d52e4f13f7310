"""The operators of one run, for the report's chart, its table and its close-up."""

from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from inspector.accuracy.closeup import RunCloseups
from inspector.accuracy.diagnosis.by_output import findings_by_output
from inspector.accuracy.diagnosis.explanation import Explanation
from inspector.accuracy.diagnosis.findings import Findings
from inspector.accuracy.tensor_summary import TensorSummary
from inspector.ir.finding import INPUT, KERNEL, Finding
from inspector.ir.trace import Observation, Trace, ValueKey
from inspector.ir.words import Words, words_of
from inspector.numerics.names import COMPARED
from inspector.render.closeup import worst_cells
from inspector.render.diagnosis import in_order_shown
from inspector.render.errors import as_delegates, empty_outputs
from inspector.render.html.tables import plotted, table_columns, without_lone_values

_NONFINITE = "NaN or Inf starts"


@dataclass(frozen=True)
class Mark:
    """Ties an output to what the verdict says of it."""

    observation: Observation
    label: str  # for the table's column of verdicts
    entry: int | None  # counts the entries of the verdict, if that has one for it


def marks(findings: Findings, described: int, trace: Trace, explanation: Explanation) -> list[Mark]:
    """Those of one run, in the verdict's order. The verdict describes only its first `described` findings."""
    groups, found = in_order_shown(findings), []
    at_outputs = findings_by_output(trace, explanation)
    culprits = [trace.observed[key] for key in explanation.causes if key in trace.observed]
    by_place = {(one.instruction, one.iteration, one.output, one.node and one.node.name): one for one in culprits}
    for index, rows in enumerate(groups):
        entry = index if index < described else None
        for row in rows[rows["run"].isin([trace.run])].to_dict("records"):
            if row["stage"] == KERNEL:
                place = tuple(findings.culprits.iloc[row["culprit"]][["instruction", "iteration", "output", "node"]])
                found += [Mark(by_place[place], "faulty", entry)] if place in by_place else []
            else:
                shown_at = [one for one, own in at_outputs.items() if any(_is_of(row, finding) for finding in own)]
                found += [Mark(one, f"{row['stage']} finding", entry) for one in shown_at]
    start = findings.first_nonfinite
    if explanation.nonfinite_start and start is not None and start["run"] == trace.run:
        entry = min(len(groups), described + 1)  # one entry counts the findings that are not described
        found.append(Mark(trace.observed[explanation.nonfinite_start.observation.key], _NONFINITE, entry))
    return found


def _is_of(row: dict[Any, Any], finding: Finding) -> bool:
    """One mistake in the inputs has one row, though each of their readers shows it."""
    is_alike = (row["stage"], row["cause"]) == (finding.stage, finding.cause)
    return is_alike and (finding.stage == INPUT or row["evidence"] == finding.evidence)


def operators(
    errors: pd.DataFrame, trace: Trace, closeups: RunCloseups, marked: list[Mark], arguments: dict[ValueKey, str]
) -> dict[str, Any] | None:
    """`errors` has a row for each of the trace's observations. The result names its table's rows by position."""
    keys = [one.key if trace.observed.get(one.key) is one else None for one in trace.observations]
    is_empty = empty_outputs(errors)
    errors = errors.assign(key=pd.Series(keys, dtype=object))[~is_empty].reset_index(drop=True)
    if errors.empty:
        return None
    rows = {key: row for row, key in enumerate(errors["key"]) if isinstance(key, tuple)}
    listed = [one for one, is_left_out in zip(trace.observations, is_empty, strict=True) if not is_left_out]
    row_of = {one: row for row, one in enumerate(listed)}
    placed = [(row_of[mark.observation], mark) for mark in marked if mark.observation in row_of]
    labels = {row: mark.label for row, mark in reversed(placed)}
    words = words_of(trace.graph)
    return {
        "words": asdict(words),
        "run": trace.run,
        "method": trace.method,
        "empty": int(is_empty.sum()),
        "first": placed[0][0] if placed else next((rows[key] for key in closeups.summaries), 0),
        "marks": [{"row": row, "entry": mark.entry} for row, mark in placed],
        "table": table_columns(_table(as_delegates(errors), words, labels)),
        "arguments": [arguments.get(key) for key in errors["key"]],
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


def _table(errors: pd.DataFrame, words: Words, labels: dict[int, str]) -> pd.DataFrame:
    """A row with one of the `labels` is not called sound, even if its kernel is."""
    verdict = errors["faulty"].map({True: "faulty", False: "sound"}).astype(object)
    verdict = verdict.fillna(errors["status"].mask(errors["status"] == COMPARED, "not judged"))
    verdict[(verdict == "sound") & errors["introduced"].isna() & (errors["nonfinite"].fillna(0) > 0)] = "all NaN or Inf"
    verdict.update(pd.Series(labels, dtype=object))
    names = ["instruction", "op", "output", "iteration", "module", "source", "introduced", "allowed", "rel_l2"]
    names += ["snr_db", "max_abs", "nonfinite", "shape", "node", "backend"]
    idle = [name for name in ("output", "iteration", "nonfinite") if not errors[name].fillna(0).any()]
    if errors["source"].isna().all():
        idle.append("source")
    if errors["backend"].nunique() < 2:
        idle.append("backend")
    table = without_lone_values(errors[names]).drop(columns=idle)
    table.insert(1, "verdict", verdict)
    return table.rename(columns={"instruction": words.heading, "iteration": "pass", "rel_l2": "accumulated"})
