"""A diff as checks, and in words."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from inspector.diffing.aligning import ADDED, REMOVED, REWRITTEN
from inspector.diffing.changes import Changes
from inspector.diffing.drift import BURST_DRIFT, FASTER, SLOWER, UNCLEAR, UNSURE
from inspector.diffing.finishing import Finishing
from inspector.diffing.intervals import CONFIDENCE, FEWEST_RUNS
from inspector.diffing.latency import TOO_FEW, TOO_FEW_WARM
from inspector.diffing.tolerances import AS_CLOSE, CLOSER, FURTHER, OTHER_INPUTS
from inspector.exceptions import InspectorError
from inspector.ir.memory import ARENA, WEIGHTS
from inspector.numerics.names import COMPARED
from inspector.render.checks import GateCheck
from inspector.render.text import (
    Card,
    Entry,
    byte_size,
    counted,
    digits,
    layer_list,
    module_name,
    number,
    paragraph,
    short_op,
    top_rows,
)


def diff_checks(changes: Changes) -> list[GateCheck]:
    times = zip(changes.latency.to_dict("records"), changes.time_results, strict=True)
    runs = _runs(changes)
    return [
        *([GateCheck("runs", changes.runs_result, runs)] if runs else []),
        *(GateCheck(_time_name(row, changes), result, _latency(row, changes)) for row, result in times),
        GateCheck("values", changes.values_result, _values(changes)),
        GateCheck("operators", changes.operators_result, _structure(changes)),
        *([GateCheck("memory", changes.memory_result, memory)] if (memory := _memory(changes)) else []),
    ]


def diff_card(changes: Changes) -> Card:
    checks = diff_checks(changes)
    entries = [Entry("", [(check.result, f"{check.name}: {check.message}") for check in checks])]
    skipped = [check.name for check in checks if check.result == "skipped"]
    gaps = f"; not checked: {', '.join(skipped)}" if skipped else ""
    tables = [(title, rows) for title, rows in _tables(changes) if len(rows)]
    level = changes.words.instruction if changes.level == "instruction" else changes.level
    return Card(changes.verdict, f"lined up by {level}{gaps}.", entries, tables, changes.notes)


def diff_text(changes: Changes, top: int = 8) -> str:
    card = diff_card(changes)
    lines = [f"{str(card.verdict).upper()}, {card.headline}"]
    lines += [paragraph(text, f"   {result:<13}") for result, text in card.entries[0].facts]
    tables = [f"{title}:\n{top_rows(rows, top, _RIGHT)}" for title, rows in card.tables]
    notes = "\n".join(paragraph(note, "Note: ") for note in card.notes)
    return "\n\n".join(filter(None, ["\n".join(lines), *tables, notes]))


def compared_figures(latency: pd.DataFrame, accuracy: pd.DataFrame, memory: pd.DataFrame) -> pd.DataFrame:
    """What is known of both builds: each figure's `name`, and each side's value as a number and as text."""
    rows: list[tuple[Any, str, Any]] = [
        (row, ", ".join(["median time", *_workload(row), str(row["unit"])]), number)
        for row in latency.to_dict("records")
    ]
    rows += [(row, "error against float", number) for row in accuracy.to_dict("records")]
    rows += [(row, row["kind"], byte_size) for row in memory.to_dict("records") if row["kind"] in (WEIGHTS, ARENA)]
    several = len({row["method"] for row, *_ in rows}) > 1
    found = [
        {"name": f"{row['method']}: {name}" if several else name}
        | {side: float(row[side]) for side in _SIDES}
        | {f"{side}_text": form(row[side]) for side in _SIDES}
        for row, name, form in rows
        if not any(pd.isna(row[side]) for side in _SIDES)
    ]
    if not found:
        raise InspectorError("the diff has no times, errors against float or memory to draw; its notes say why")
    return pd.DataFrame(found)


_SIDES = ("baseline", "candidate")
_RIGHT = ("change", "interval")


def _tables(changes: Changes) -> Iterator[tuple[str, pd.DataFrame]]:
    """The rows worth reading, each under its title."""
    operators, errors = changes.operators, changes.errors
    method = ["method"] if _has_several_methods(changes) else []
    names = [*method, *(name for name in ("op", "module", "source") if operators[name].notna().any())]
    if changes.level == "instruction":
        names.append("node")
    by_module = changes.level == "node" and operators["moved"].any()  # a delegate hides its operators' times
    times, labels = (changes.modules, [*method, "module"]) if by_module else (operators, names[: len(method) + 2])
    times = times[times["status"].isin([SLOWER, FASTER]) | (changes.level == "operator type")]
    times = times.iloc[(-(times["candidate"] - times["baseline"]).abs()).to_numpy().argsort(kind="stable")]
    shown = times[[*labels, "baseline", "candidate"]].assign(change=times["change"].map(_signed))
    if times["low"].notna().any():
        shown["interval"] = times["low"].map(_signed) + " to " + times["high"].map(_signed)
    if len(times):
        of = dict.fromkeys(", ".join(_workload(row)) for row in times.to_dict("records"))
        which = f" ({'; '.join(filter(None, of))})" if any(of) else ""
        yield f"Changes in self time{which}, in {times['unit'].iloc[0]}", shown
    worst = errors[(errors["rel_l2"] > 0) | errors["differs"].fillna(False)]
    if changes.first_difference is not None or (worst["rel_l2"] > 1e-4).any():
        size = worst["rel_l2"].mask(worst["differs"].fillna(False) & ~(worst["rel_l2"] > worst["allowed"]))
        worst = worst.assign(size=size).sort_values(["differs", "size"], ascending=False, na_position="first")
        worst = worst.drop_duplicates(["method", "node", "output"])
        nonfinite = ["nonfinite"] if worst["nonfinite"].fillna(0).any() else []
        region = ["region_rel_l2"] if worst["region"].notna().any() else []
        yield "Largest differences in values", worst[[*names, "rel_l2", *region, "snr_db", "max_abs", *nonfinite]]
    yield "Added and removed", operators.loc[operators["presence"].isin([ADDED, REMOVED]), ["presence", *names]]
    moved = operators.loc[operators["moved"], [*names, "baseline_backend", "candidate_backend"]]
    yield "Moved", moved.rename(columns={"baseline_backend": "from", "candidate_backend": "to"})


def _signed(change: float) -> str:
    return "-" if pd.isna(change) else f"{change:+,.1%}"


def _has_several_methods(changes: Changes) -> bool:
    return len(changes.finishing) > 1


def _runs(changes: Changes) -> str:
    """Empty if both finished all their runs, and the candidate no fewer."""
    worth_telling = (method for method in changes.finishing if method.is_worse or method.shared_crashes)
    return "; ".join(_finished(method, _has_several_methods(changes)) for method in worth_telling)


def _finished(method: Finishing, is_named: bool) -> str:
    of = f" of {method.method}" if is_named and method.method else ""
    counts = f"the candidate finished {counted(method.candidate, 'run')}{of}, and the baseline {method.baseline:,}"
    if method.crashes:
        more = f" and in {len(method.crashes) - 1:,} more" if len(method.crashes) > 1 else ""
        return f"{counts}. It failed in run {method.crashes[0]}{more}; `inspector diagnose` says why"
    if method.is_worse:
        return f"{counts}. If it did not crash, capture both with the same runs"
    return f"{counts}. Both failed in {counted(method.shared_crashes, 'run')}"


def _workload(row: dict[Any, Any]) -> list[str]:
    return [row[name] for name in ("phase", "inputs") if isinstance(row[name], str)]


def _time_name(row: dict[Any, Any], changes: Changes) -> str:
    method = [str(row["method"])] if _has_several_methods(changes) and row["method"] != row["phase"] else []
    names = [*method, *_workload(row)]
    return f"time of {', '.join(names)}" if names else "time"


def _latency(row: dict[Any, Any], changes: Changes) -> str:
    status, allowed = str(row["status"]), changes.limits.slowdown
    times = f"{number(row['baseline'])} to {number(row['candidate'])} {row['unit']}, {_signed(row['change'])}"
    if pd.isna(row["low"]):
        return _untimed(row) + ("" if pd.isna(row["change"]) else f". As measured, {times}")
    if status == UNCLEAR and not row["low"] <= 0 <= row["high"]:
        status = "within the allowance"
    interval = f"{CONFIDENCE:.0%} interval {_signed(row['low'])} to {_signed(row['high'])}"
    message = f"{status}: {times} ({interval}), where {_signed(allowed)} is allowed"
    if status == UNSURE or row["high"] > allowed >= row["change"]:
        message += f". The best time changed by {_signed(row['best_change'])}"
    return f"{message}, and {_doubt(row, allowed)}" if status == UNSURE else message


def _untimed(row: dict[Any, Any]) -> str:
    status = str(row["status"])
    if status not in (TOO_FEW, TOO_FEW_WARM, UNSURE):
        return status
    runs = "none" if pd.isna(row["baseline_runs"]) else f"{row['baseline_runs']} and {row['candidate_runs']}"
    lead = f"{UNSURE}, but there are {TOO_FEW}" if status == UNSURE else status
    return f"{lead} to tell a change from noise: {runs}, where each side needs {FEWEST_RUNS}"


def _doubt(row: dict[Any, Any], allowed: float) -> str:
    """Why the runs cannot tell, and what would."""
    if row["low"] > allowed:
        reason = f"a busy device can add {row['drift']:.0%} or more"
    else:
        reason = "the runs vary too much to tell"
    if row["drift"] == BURST_DRIFT:
        return f"{reason}. Capture both again, with 30 runs each, 0.1 s apart"
    return f"{reason}. Capture both again while the device is idle"


def _values(changes: Changes) -> str:
    if changes.lacks_buffer:
        return "both logged tensors, but a debug buffer is missing; give each dump's folder, with its buffer"
    parts = []
    for status, rows in changes.uncompared_outputs.groupby("status"):
        runs = counted(rows["run"].nunique(), "run")
        if status == OTHER_INPUTS:
            parts.append(f"{runs} had other inputs than in the baseline; give both the same inputs, in the same order")
        else:
            parts.append(f"in {runs}, {status} as an output")
    if changes.outputs["differs"].notna().any() or changes.errors["differs"].notna().any():
        return "; ".join([_compared_values(changes), *parts])
    if parts:
        return "; ".join(parts)
    if changes.runs_result != "passed":
        return "no run has tensors in both"
    if len(changes.outputs) or len(changes.errors):
        return "none of the logged tensors could be paired"
    return "both dumps need tensors" + (", and their debug buffers" if changes.lacks_buffer else "")


def _compared_values(changes: Changes) -> str:
    outputs, errors, first = changes.outputs, changes.errors, changes.first_difference
    parts = [_accuracy(row, changes) for row in changes.accuracy.to_dict("records")]
    if changes.accuracy["decides"].any() and changes.accuracy["decides"].sum() == outputs["method"].nunique():
        return ". ".join(parts)  # how far apart the two are says nothing then
    differing = outputs[outputs["differs"].fillna(False)]
    worst = (differing if len(differing) else outputs).sort_values("rel_l2", ascending=False)
    if len(differing) or first is None:
        parts[:0] = [f"output {row['output']} {_distance(row)}" for row in worst.head(1).to_dict("records")]
    else:
        parts[:0] = ["the outputs agree, but a tensor on the way does not" if len(outputs) else "a tensor differs"]
    if first is not None:
        parts.append(f"They first differ at {_place(first, changes)}, which {_distance(first.to_dict())}")
        if len(changes.layers) > 1:
            parts.append(
                f"Not all that leads there is logged by both, so the cause is in one of {layer_list(changes.layers)}"
            )
    elif compared := int(errors["differs"].count()):
        parts.append(f"{counted(compared, 'tensor')} on the way agree")
    return ". ".join(parts)


def _distance(row: dict[Any, Any]) -> str:
    if row["status"] != COMPARED:
        return f"is not comparable ({row['status']})"
    if isinstance(row["region"], str):
        error, allowed = number(row["region_rel_l2"]), number(row["region_allowed"])
        return f"is off by {error} (relative L2) in {row['region']}, where {allowed} is allowed"
    if row["differs"] and not row["rel_l2"] > row["allowed"]:
        return "has NaN or Inf on one side only"
    if pd.isna(row["rel_l2"]):
        return "is the same NaN or Inf in both" if row["nonfinite"] else "has no elements"
    is_near = row["differs"] and number(row["rel_l2"]) == number(row["allowed"])
    error = digits(row["rel_l2"]) if is_near else number(row["rel_l2"])
    return f"is off by {error} (relative L2), where {number(row['allowed'])} is allowed"


def _accuracy(row: dict[Any, Any], changes: Changes) -> str:
    which = f"The candidate's {row['method']}" if _has_several_methods(changes) else "The candidate"
    relation = {CLOSER: "closer to", FURTHER: "further from", AS_CLOSE: "about as close to"}[row["status"]]
    errors = f"off by {number(row['candidate'])} (relative L2), where the baseline is off by {number(row['baseline'])}"
    if isinstance(row["region"], str):
        return f"{which} is {relation} the float model: {row['region']}"
    return f"{which} is {relation} the float model: it is {errors}"


def _memory(changes: Changes) -> str | None:
    limit, rows = changes.limits.max_memory_growth, changes.gated_memory
    if rows.empty:
        return None if limit is None else "both need their programs; put each .pte file beside its dump"
    parts = []
    for row in rows.to_dict("records"):
        name = f"{row['kind']} of {row['method']}" if rows["method"].nunique() > 1 else row["kind"]
        share = "" if row["change"] == math.inf else f" ({_signed(row['change'])})"
        change = f"to {byte_size(row['candidate'])}{share}" if row["change"] else "in both"
        parts.append(f"{name} {byte_size(row['baseline'])} {change}")
    return ", ".join(parts) + ("" if limit is None else f", where {_signed(limit)} is allowed")


def _place(row: "pd.Series[Any]", changes: Changes) -> str:
    op, module, source = (row[name] if isinstance(row[name], str) else None for name in ("op", "module", "source"))
    where = " in ".join(filter(None, [short_op(op), module_name(module)]))
    name = {"node": row["node"], "instruction": changes.words.numbered(row["node"])}.get(changes.level)
    details = ", ".join(filter(None, [name, source, f"run {row['run']}"]))
    return f"{where} ({details})"


def _structure(changes: Changes) -> str:
    operators, most, fallen = changes.operators, changes.limits.max_fallbacks, len(changes.fallbacks)
    added, removed = (int((operators["presence"] == presence).sum()) for presence in (ADDED, REMOVED))
    message = f"{added:,} added, {removed:,} removed, {operators['moved'].sum():,} moved to another backend"
    if fallen:
        message += f", {fallen:,} of them to the CPU"
    if rewritten := int((operators["presence"] == REWRITTEN).sum()):
        message += f"; {counted(rewritten, 'node')} stand for the same operators in another form"
    if changes.operators_result == "inconclusive":
        if changes.expects_graph:
            return f"{message}; both have records, but one does not fit all its runs. `inspector diagnose` says why"
        return f"{message}; fallbacks can be counted only with both records"
    return f"{message}. At most {most} may fall back" if changes.operators_result == "failed" else message
