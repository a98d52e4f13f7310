"""A diagnosis in words."""

import math
from itertools import starmap
from typing import Any

import pandas as pd

from inspector.accuracy.diagnosis.findings import FAULTY, HEALTHY, Findings
from inspector.render.checks import GateCheck
from inspector.render.text import (
    CODE,
    WIDTH,
    Card,
    Entry,
    counted,
    layer_list,
    module_name,
    number,
    paragraph,
    short_op,
    shortened,
)

_MOST_CULPRITS = 8
_REMEDIES = {
    "input unknown": "give the inputs that the device ran with --inputs",
    "it logged no tensors": "capture with a debug buffer",
    "no reference for": "inspector.extend.register_operator supplies one",
}


def diagnosis_card(findings: Findings, top: int = _MOST_CULPRITS) -> Card:
    """`top` 0 describes every culprit."""
    groups = findings.by_culprit
    entries = [_culprit(index, rows, findings.runs) for index, rows in enumerate(groups[: top or None], 1)]
    if top and len(groups) > top:
        entries.append(Entry(f"… and {len(groups) - top:,} more; diagnose --top 0 describes all"))
    if findings.first_nonfinite is not None:
        entries.append(_nonfinite(findings.first_nonfinite))
    entries += [_unstable(rows) for _, rows in findings.unstable.groupby(["same_as", "node"], sort=False)][:3]
    unchecked = [_unchecked(str(reason), rows) for reason, rows in findings.unchecked.groupby("reason", sort=False)]
    return Card(findings.verdict, _headline(findings), entries, notes=findings.notes, unchecked=unchecked)


def diagnosis_text(findings: Findings, top: int = _MOST_CULPRITS) -> str:
    card = diagnosis_card(findings, top)
    sections = [paragraph(text) for text in (f"{findings.verdict.upper()}: {card.headline}", *card.notes)]
    sections += ["\n".join([paragraph(entry.title), *starmap(_fact, entry.facts)]) for entry in card.entries]
    if card.unchecked:
        sections.append("\n".join(["Not checked:", *(paragraph(text, "   - ") for text in card.unchecked)]))
    return "\n\n".join(sections)


def _fact(label: str, text: str) -> str:
    if label == CODE:
        label, text = "", shortened(text, WIDTH - 11, keep_end=False)
    return paragraph(text, f"   {label:<7} ")


def diagnosis_checks(findings: Findings) -> list[GateCheck]:
    checks = [
        GateCheck(
            place(row),
            "failed",
            f"{row['cause']}: {row['evidence']}"
            + (f"; from {row['source']}" if isinstance(row["source"], str) else ""),
        )
        for row in (rows.iloc[0] for rows in findings.by_culprit)
    ] or [GateCheck("operators", "passed" if findings.verdict == HEALTHY else "inconclusive", _headline(findings))]
    if findings.nan_in_output:
        start = findings.first_nonfinite
        checks.append(
            GateCheck("NaN in an output", "failed", "its start is unknown" if start is None else f"from {place(start)}")
        )
    if len(findings.unchecked):
        checks.append(GateCheck("not checked", "skipped", "; ".join(dict.fromkeys(findings.unchecked["reason"]))))
    return checks


def _headline(findings: Findings) -> str:
    scope = f"{counted(findings.checked, 'output')} checked in {counted(findings.runs, 'run')}"
    if findings.verdict == FAULTY:
        return f"{counted(len(findings.by_culprit), 'culprit')}; {scope}."
    if findings.verdict == HEALTHY:
        rest = " Others were not checked." if len(findings.unchecked) else ""
        return f"the device agrees with the reference; {scope}.{rest}"
    return "nothing could be checked."


def place(row: Any) -> str:
    """An operator, its module and its instruction, in words."""
    what = (
        f"{row['backend'] if isinstance(row['backend'], str) else 'a'} delegate, ending in"
        if row.get("kind") == "delegate"
        else ""
    )
    module = f"in {module_name(row['module'])}" if isinstance(row["module"], str) else ""
    op = short_op(row["op"]) if isinstance(row["op"], str) else "an unknown operator"
    output = f", output {row['output']}" if row["output"] else ""
    return " ".join(filter(None, [what, op, module, f"(instruction {row['instruction']}{output})"]))


def _runs(numbers: "pd.Series[int]") -> str:
    runs = list(dict.fromkeys(numbers))
    listed = ", ".join(map(str, runs[:6])) + (f" and {len(runs) - 6:,} more" if len(runs) > 6 else "")
    return f"runs {listed}" if len(runs) > 1 else f"run {listed}"


def _culprit(index: int, rows: pd.DataFrame, run_count: int) -> Entry:
    row = rows.iloc[int(rows["introduced"].fillna(math.inf).argmax())]
    facts = [(label, row[label]) for label in ("source", CODE) if isinstance(row[label], str)]
    if row["kind"] == "delegate" or len(row["layers"]) > 1:
        facts.append(("layers", layer_list(row["layers"])))
    error = f"adds a relative error of {number(row['introduced'])}, where {number(row['allowed'])} is allowed"
    if not row["introduced"] > row["allowed"]:
        error = "some elements are wrong" + ("" if pd.isna(row["introduced"]) else f", though overall it only {error}")
    facts.append(("error", error + (f", in {_runs(rows['run'])}" if run_count > 1 else "")))
    facts.append(("cause", f"{row['cause']}: {row['evidence']}"))
    share = row["impact"]
    if pd.isna(share):
        impact = "not measured"
    else:
        amount = "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"
        impact = f"alone, it makes {amount} of the error in the model's outputs"
    return Entry(f"{index}. {place(row)}", [*facts, ("impact", impact), ("node", row["node"])])


def _nonfinite(row: "pd.Series[Any]") -> Entry:
    title = f"NaN or Inf reaches an output of run {row['run']}. It starts as {row['nonfinite_kind']} at {place(row)}."
    facts = []
    if row["comes_from"]:
        facts.append(("from", f"{row['comes_from']}, which the operator reads, has it already"))
    elif row["first_node"] != row["node"]:
        inside = f" in {module_name(row['first_module'])}" if isinstance(row["first_module"], str) else ""
        facts.append(("inside", f"replayed, it is first made by {row['first_node']}{inside}"))
    if isinstance(row["first_source"], str):
        facts.append(("source", row["first_source"]))
    blame = {
        True: "the reference has it too, so look at the model and its inputs, not at the device",
        False: "the reference does not have it",
        None: "whether the reference has it too is not known",
    }
    return Entry(title, [*facts, ("blame", blame[row["in_reference"]]), ("node", row["node"])])


def _unstable(rows: pd.DataFrame) -> Entry:
    row = rows.iloc[0]
    return Entry(
        f"Not repeatable: {_runs(rows['run'])} had the inputs and state of run {row['same_as']}, and gave other "
        f"values. They first part at {place(row)}, by up to {number(rows['max_abs'].max())}."
    )


def _unchecked(reason: str, rows: pd.DataFrame) -> str:
    remedy = next((f"; {text}" for start, text in _REMEDIES.items() if reason.startswith(start)), "")
    if rows["instruction"].isna().all():
        return f"{_runs(rows['run'])}: {reason}{remedy}"
    return f"{counted(len(rows), 'output')}, first {place(rows.iloc[0])} of run {rows['run'].iloc[0]}: {reason}{remedy}"
