"""A diff as checks, and in words."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from inspector.diffing.aligning import ADDED, REMOVED, REWRITTEN
from inspector.diffing.changes import Changes
from inspector.diffing.latency import CONFIDENCE, ENOUGH_RUNS, FASTER, FEWEST_RUNS, JUDGED, SLOWER, TOO_FEW, UNCLEAR
from inspector.diffing.tolerances import AS_CLOSE, CLOSER, FURTHER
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
    return [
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
    return Card(changes.verdict, f"lined up by {changes.level}{gaps}.", entries, tables, changes.notes)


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
        (row, f"median time, {row['unit']}", number) for row in latency.to_dict("records")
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
    method = ["method"] if len(changes.latency) > 1 else []
    names = [*method, *(name for name in ("op", "module", "source") if operators[name].notna().any())]
    if changes.level == "instruction":
        names.append("node")
    by_module = changes.level == "node" and operators["moved"].any()  # a delegate hides its operators' times
    times, labels = (changes.modules, [*method, "module"]) if by_module else (operators, names[: len(method) + 2])
    times = times[times["status"].isin(JUDGED[:2]) | (changes.level == "operator type")]
    times = times.iloc[(-(times["candidate"] - times["baseline"]).abs()).to_numpy().argsort(kind="stable")]
    shown = times[[*labels, "baseline", "candidate"]].assign(change=times["change"].map(_signed))
    if times["low"].notna().any():
        shown["interval"] = times["low"].map(_signed) + " to " + times["high"].map(_signed)
    yield f"Changes in self time, in {changes.latency['unit'].iloc[0]}", shown
    worst = errors[(errors["rel_l2"] > 0) | errors["differs"].fillna(False)]
    if changes.first_difference is not None or (worst["rel_l2"] > 1e-4).any():
        size = worst["rel_l2"].mask(worst["differs"].fillna(False) & ~(worst["rel_l2"] > worst["allowed"]))
        worst = worst.assign(size=size).sort_values(["differs", "size"], ascending=False, na_position="first")
        worst = worst.drop_duplicates(["method", "node", "output"])
        nonfinite = ["nonfinite"] if worst["nonfinite"].fillna(0).any() else []
        yield "Largest differences in values", worst[[*names, "rel_l2", "snr_db", "max_abs", *nonfinite]]
    yield "Added and removed", operators.loc[operators["presence"].isin([ADDED, REMOVED]), ["presence", *names]]
    moved = operators.loc[operators["moved"], [*names, "baseline_backend", "candidate_backend"]]
    yield "Moved", moved.rename(columns={"baseline_backend": "from", "candidate_backend": "to"})


def _signed(change: float) -> str:
    return "-" if pd.isna(change) else f"{change:+,.1%}"


def _time_name(row: dict[Any, Any], changes: Changes) -> str:
    return f"time of {row['method']}" if len(changes.latency) > 1 else "time"


def _latency(row: dict[Any, Any], changes: Changes) -> str:
    times = f"{number(row['baseline'])} to {number(row['candidate'])} {row['unit']}, {_signed(row['change'])}"
    if row["status"] in JUDGED:
        interval = f"{CONFIDENCE:.0%} interval {_signed(row['low'])} to {_signed(row['high'])}"
        status = row["status"]
        if status == UNCLEAR and not row["low"] <= 0 <= row["high"]:
            status = f"{SLOWER if row['low'] > 0 else FASTER}, but not clearly beyond the allowance"
        message = f"{status}: {times} ({interval}), where {_signed(changes.limits.slowdown)} is allowed"
        if status == SLOWER and row["unit"] == "ms" and row["candidate"] * row["candidate_runs"] < 1000:
            message += ". Runs this short must be spread over seconds, or a busy moment looks the same"
        return message
    reason = str(row["status"])
    if reason == TOO_FEW:
        runs = "none" if pd.isna(row["baseline_runs"]) else f"{row['baseline_runs']} and {row['candidate_runs']}"
        needed = FEWEST_RUNS if pd.isna(row["low"]) else ENOUGH_RUNS
        reason += f" to tell a change from noise: {runs}, where each side needs {needed}"
    return reason + ("" if pd.isna(row["change"]) else f". As measured, {times}")


def _values(changes: Changes) -> str:
    outputs, errors, first = changes.outputs, changes.errors, changes.first_difference
    if outputs["differs"].isna().all() and errors["differs"].isna().all():
        return "the runs had other inputs" if len(outputs) else "both dumps need tensors, and their debug buffers"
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
        parts.append(f"They first part at {_place(first, changes.level)}, which {_distance(first.to_dict())}")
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
    if row["differs"] and not row["rel_l2"] > row["allowed"]:
        return "has NaN or Inf on one side only"
    if pd.isna(row["rel_l2"]):
        return "is the same NaN or Inf in both" if row["nonfinite"] else "has no elements"
    is_near = row["differs"] and number(row["rel_l2"]) == number(row["allowed"])
    error = digits(row["rel_l2"]) if is_near else number(row["rel_l2"])
    return f"is off by {error} (relative L2), where {number(row['allowed'])} is allowed"


def _accuracy(row: dict[Any, Any], changes: Changes) -> str:
    which = f"The candidate's {row['method']}" if len(changes.latency) > 1 else "The candidate"
    relation = {CLOSER: "closer to", FURTHER: "further from", AS_CLOSE: "about as close to"}[row["status"]]
    errors = f"off by {number(row['candidate'])} (relative L2), where the baseline is off by {number(row['baseline'])}"
    return f"{which} is {relation} the float model: it is {errors}"


def _memory(changes: Changes) -> str | None:
    limit, rows = changes.limits.max_memory_growth, changes.gated_memory
    if rows.empty:
        return None if limit is None else "both need their programs; put each .pte file beside its dump"
    parts = []
    for row in rows.to_dict("records"):
        name = f"{row['kind']} of {row['method']}" if rows["method"].nunique() > 1 else row["kind"]
        change = f"to {byte_size(row['candidate'])} ({_signed(row['change'])})" if row["change"] else "in both"
        parts.append(f"{name} {byte_size(row['baseline'])} {change}")
    return ", ".join(parts) + ("" if limit is None else f", where {_signed(limit)} is allowed")


def _place(row: "pd.Series[Any]", level: str) -> str:
    op, module, source = (row[name] if isinstance(row[name], str) else None for name in ("op", "module", "source"))
    where = " in ".join(filter(None, [short_op(op), module_name(module)]))
    name = {"node": row["node"], "instruction": f"instruction {row['node']}"}.get(level)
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
        return f"{message}; fallbacks can be counted only with both records"
    return f"{message}. At most {most} may fall back" if changes.operators_result == "failed" else message
