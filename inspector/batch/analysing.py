"""A worker's task: one dump in, rows out."""

import os
import threading
import warnings
from functools import lru_cache
from typing import Any

import pandas as pd

from inspector.batch.jobs import Job
from inspector.batch.tables import COLUMNS
from inspector.dump import load, session_of
from inspector.exceptions import InspectorError, InspectorWarning, as_command, warn
from inspector.io.source import Source
from inspector.runtimes.captures.layout import is_capture
from inspector.runtimes.executorch.etrecord.record import Record

Options = dict[str, dict[str, Any]]  # the keywords of "load", "profile" and "diagnose"
Rows = dict[str, list[dict[str, Any]]]  # by table

# Warnings are caught for the whole process, and a Dask worker may have several threads.
_ALONE = threading.Lock()


def analyse(job: Job, options: Options) -> tuple[str | None, Rows]:
    """The stamp of the files as they were read, or None if the work should be tried again; and the rows."""
    stamp: str | None = job.stamp()
    summary: dict[str, Any] = {}
    rows: Rows = {"dumps": [summary]}
    with _ALONE, as_command(), warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.simplefilter("always", InspectorWarning)
        try:
            _fill(rows, job, options)
        except InspectorError as error:
            summary["error"] = str(error)
        except Exception as error:  # one dump must not end the batch
            summary["error"], stamp = f"{type(error).__name__}: {error}", None
    summary["warnings"] = list(dict.fromkeys(str(warning.message) for warning in caught or ()))
    return stamp, rows


def _fill(rows: Rows, job: Job, options: Options) -> None:
    if job.problem:
        raise InspectorError(job.problem)
    record: Any = job.record and _record(job.record, os.stat(job.record).st_ctime_ns)
    dump, (summary,) = (
        load(job.path, record=record, inputs=job.inputs, program=job.program, **options["load"]),
        rows["dumps"],
    )
    session, runs = session_of(dump), dump.runs()
    recording = session.recording
    rows["runs"] = _rows(runs, "runs")
    summary |= {"runs": len(runs), "unit": recording.clock.unit(None)}
    if runs.empty and recording.has_failure:
        warn(f"{recording.name}: no method ran, so it has no times")
    elif len(runs) and runs["method"].value_counts(dropna=False).max() <= options["profile"].get("warmup", 0):
        warn(f"{recording.name}: no run is left after the warm-up, so it has no times")
    else:
        timed = session.timed_runs(**options["profile"])
        summary["duration"] = timed["duration"].median() if runs["method"].nunique() < 2 else None
        profile = dump.profile(**options["profile"])
        operators = profile["self_p50"].where(profile["kind"] != "framework")
        ranks = operators.rank(method="first", ascending=False).astype("Int64")
        rows["profile"] = _rows(profile.assign(rank=ranks), "profile")
    if recording.expects_graph:
        recording.require_graph()  # one that is of no use is the row's error, though the times stand
    if recording.expects_graph and (runs["tensors"].any() or recording.has_failure):
        import torch

        torch.set_num_threads(1)  # so that results do not depend on how many workers share a machine
        findings = session.findings(**options["diagnose"])
        rows["culprits"] = _rows(findings.culprits, "culprits")
        rows["findings"] = _rows(findings.table, "findings")
        summary |= {
            "verdict": findings.verdict,
            "findings": len(findings.table),
            "notes": findings.notes,
            "culprits": len(findings.culprits),
            "unchecked": len(findings.unchecked),
        }
        summary["nan_in_output"] = findings.nan_in_output


@lru_cache(maxsize=2)
def _record(path: str, changed: int) -> Record | str:
    """Jobs come sorted by their records, so each is read once. A capture's, or a damaged one, is left to `load`."""
    try:
        source = Source.at(path, "record")
        return path if is_capture(source) else Record(source)
    except InspectorError:
        return path


def _rows(frame: pd.DataFrame, table: str) -> list[dict[str, Any]]:
    columns = frame[[name for name in COLUMNS[table] if name in frame]].astype(object)
    return [
        {str(key): value for key, value in row.items()}
        for row in columns.where(columns.notna(), None).to_dict("records")
    ]
