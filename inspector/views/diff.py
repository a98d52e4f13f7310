"""A diff as checks, and in words."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from inspector.analysis.diffing.aligning import ADDED, REMOVED, REWRITTEN
from inspector.analysis.diffing.changes import Changes
from inspector.analysis.diffing.intervals import CONFIDENCE, FEWEST_RUNS
from inspector.analysis.diffing.latency import ENOUGH_RUNS, FASTER, JUDGED, SLOWER, TOO_FEW, UNCLEAR
from inspector.numerics.names import COMPARED
from inspector.views.card import Card, Entry
from inspector.views.checks import Check
from inspector.views.text import counted, layer_list, module_name, number, paragraph, short_op, top_rows

PASSED, REGRESSED, INCONCLUSIVE = "passed", "regressed", "inconclusive"


def diff_checks(changes: Changes) -> list[Check]:
    checks = [*(_latency(row, changes) for row in changes.latency.to_dict("records")), _values(changes)]
    if all(check.result == "skipped" for check in checks) and changes.limits.max_fallbacks is None:
        checks = [Check(check.name, "inconclusive", check.message) for check in checks]
    return [*checks, _structure(changes)]


def verdict_of(checks: list[Check]) -> str:
    results = {check.result for check in checks}
    return REGRESSED if "failed" in results else INCONCLUSIVE if "inconclusive" in results else PASSED


def diff_card(changes: Changes) -> Card:
    checks = diff_checks(changes)
    entries = [Entry("", [(check.result, f"{check.name}: {check.message}") for check in checks])]
    skipped = [check.name for check in checks if check.result == "skipped"]
    gaps = f"; not checked: {', '.join(skipped)}" if skipped else ""
    tables = [(title, rows) for title, rows in _tables(changes) if len(rows)]
    return Card(verdict_of(checks), f"lined up by {changes.level}{gaps}.", entries, tables, changes.notes)


def diff_text(changes: Changes, top: int = 8) -> str:
    card = diff_card(changes)
    lines = [f"{str(card.verdict).upper()}, {card.headline}"]
    lines += [paragraph(text, f"   {result:<13}") for result, text in card.entries[0].facts]
    tables = [f"{title}:\n{top_rows(rows, top, _RIGHT)}" for title, rows in card.tables]
    notes = "\n".join(paragraph(note, "Note: ") for note in card.notes)
    return "\n\n".join(filter(None, ["\n".join(lines), *tables, notes]))


_RIGHT = ("change", "interval")


def _tables(changes: Changes) -> Iterator[tuple[str, pd.DataFrame]]:
    """The rows worth reading, each under its title."""
    operators, errors = changes.operators, changes.errors
    method = ["method"] * (len(changes.latency) > 1)
    names = [*method, *(name for name in ("op", "module", "source") if operators[name].notna().any())]
    names += ["node"] * (changes.level == "instruction")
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
        nonfinite = ["nonfinite"] * bool(worst["nonfinite"].fillna(0).any())
        yield "Largest differences in values", worst[[*names, "rel_l2", "snr_db", "max_abs", *nonfinite]]
    yield "Added and removed", operators.loc[operators["presence"].isin([ADDED, REMOVED]), ["presence", *names]]
    moved = operators.loc[operators["moved"], [*names, "baseline_backend", "candidate_backend"]]
    yield "Moved", moved.rename(columns={"baseline_backend": "from", "candidate_backend": "to"})


def _signed(change: float) -> str:
    return "-" if pd.isna(change) else f"{change:+,.1%}"


def _latency(row: dict[Any, Any], changes: Changes) -> Check:
    name = f"time of {row['method']}" if len(changes.latency) > 1 else "time"
    times = f"{number(row['baseline'])} to {number(row['candidate'])} {row['unit']}, {_signed(row['change'])}"
    if row["status"] in JUDGED:
        interval = f"{CONFIDENCE:.0%} interval {_signed(row['low'])} to {_signed(row['high'])}"
        status = row["status"]
        if status == UNCLEAR and not row["low"] <= 0 <= row["high"]:
            status = f"{SLOWER if row['low'] > 0 else FASTER}, but not clearly beyond the allowance"
        message = f"{status}: {times} ({interval}), where {_signed(changes.limits.slowdown)} is allowed"
        if status == SLOWER and row["unit"] == "ms" and row["candidate"] * row["candidate_runs"] < 1000:
            message += ". Runs this short must be spread over seconds, or a busy moment looks the same"
        return Check(name, "failed" if row["status"] == SLOWER else "passed", message)
    reason = row["status"]
    if reason == TOO_FEW:
        runs = "none" if pd.isna(row["baseline_runs"]) else f"{row['baseline_runs']} and {row['candidate_runs']}"
        needed = FEWEST_RUNS if pd.isna(row["low"]) else ENOUGH_RUNS
        reason += f" to tell a change from noise: {runs}, where each side needs {needed}"
    message = reason + ("" if pd.isna(row["change"]) else f". As measured, {times}")
    return Check(name, "skipped" if changes.limits.max_slowdown is None else "inconclusive", message)


def _values(changes: Changes) -> Check:
    outputs, errors, first = changes.outputs, changes.errors, changes.first_difference
    if outputs["differs"].isna().all() and errors["differs"].isna().all():
        reason = "the runs had other inputs" if len(outputs) else "both dumps need tensors, and their debug buffers"
        return Check("values", "skipped" if changes.limits.max_error is None else "inconclusive", reason)
    differing = outputs[outputs["differs"].fillna(False)]
    worst = (differing if len(differing) else outputs).sort_values("rel_l2", ascending=False)
    parts = [f"output {row['output']} {_distance(row)}" for row in worst.head(1).to_dict("records")]
    if first is not None:
        parts.append(f"They first part at {_place(first, changes.level)}, which {_distance(first.to_dict())}")
        if len(changes.layers) > 1:
            parts.append(
                f"Not all that leads there is logged by both, so the cause is in one of {layer_list(changes.layers)}"
            )
    elif compared := int(errors["differs"].count()):
        parts.append(f"{counted(compared, 'tensor')} on the way agree")
    return Check("values", "failed" if len(differing) or first is not None else "passed", ". ".join(parts))


def _distance(row: dict[Any, Any]) -> str:
    if row["status"] != COMPARED:
        return f"is not comparable ({row['status']})"
    if row["differs"] and not row["rel_l2"] > row["allowed"]:
        return "has NaN or Inf on one side only"
    if pd.isna(row["rel_l2"]):
        return "is the same NaN or Inf in both" if row["nonfinite"] else "has no elements"
    return f"is off by {number(row['rel_l2'])} (relative L2), where {number(row['allowed'])} is allowed"


def _place(row: "pd.Series[Any]", level: str) -> str:
    op, module, source = (row[name] if isinstance(row[name], str) else None for name in ("op", "module", "source"))
    where = " in ".join(filter(None, [short_op(op), module_name(module)]))
    details = [row["node"] * (level == "node"), f"instruction {row['node']}" * (level == "instruction"), source]
    return f"{where} ({', '.join(filter(None, [*details, 'run ' + str(row['run'])]))})"


def _structure(changes: Changes) -> Check:
    operators, most, fallen = changes.operators, changes.limits.max_fallbacks, len(changes.fallbacks)
    added, removed = (int((operators["presence"] == presence).sum()) for presence in (ADDED, REMOVED))
    message = f"{added:,} added, {removed:,} removed, {operators['moved'].sum():,} moved to another backend"
    message += f", {fallen:,} of them to the CPU" * bool(fallen)
    if rewritten := int((operators["presence"] == REWRITTEN).sum()):
        message += f"; {counted(rewritten, 'node')} stand for the same operators in another form"
    if most is not None and changes.level != "node":
        return Check("operators", "inconclusive", f"{message}; fallbacks can be counted only with both records")
    failed = most is not None and fallen > most
    return Check("operators", "failed" if failed else "passed", message + f". At most {most} may fall back" * failed)
