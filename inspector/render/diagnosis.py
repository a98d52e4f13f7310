"""A diagnosis in words."""

import math
from collections import Counter
from itertools import compress, starmap
from typing import Any, Literal

import pandas as pd

from inspector.accuracy.diagnosis.findings import FAULTY, HEALTHY, Findings
from inspector.backends.registry import target_for
from inspector.exceptions import option, worded
from inspector.ir.finding import KERNEL
from inspector.ir.graph import MOST_LAYERS
from inspector.ir.names import MODULE
from inspector.ir.unknown import Need
from inspector.ir.words import Words
from inspector.render.checks import GateCheck
from inspector.render.quantization import loss_sentence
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

_MOST_FINDINGS = 8
_REMEDIES = {
    Need.INPUTS: "give the inputs that the device ran with {inputs}",
    Need.TENSORS: "capture with a debug buffer",
    Need.OUTPUTS: "capture with a debug level that has the program's outputs",
    Need.MATCHING_TENSORS: "copy the dump and the buffer again, together",
    Need.GRAPH: "give the record of this program, from ExecuTorch 1.2 or later, or name the method",
    Need.REFERENCE: "inspector.extend.register_operator supplies one, or name it in {allowed} to trust it",
    Need.WORKING_REFERENCE: "inspector.extend.register_operator replaces it, or name it in {allowed} to trust it",
    Need.PRECISION: "state the type that it computes in with {precision}",
    Need.TAPS: "inspector.locate(model, inputs, on={target}) settles it, layer by layer",
}


def diagnosis_card(findings: Findings, top: int = _MOST_FINDINGS) -> Card:
    """`top` 0 describes every finding."""
    groups = in_order_shown(findings)
    entries = [_entry(index, rows, findings) for index, rows in enumerate(groups[: top or None], 1)]
    if top and len(groups) > top:
        remedy = worded("the table `findings` has all", "diagnose --top 0 describes all")
        entries.append(Entry(f"… and {len(groups) - top:,} more; {remedy}"))
    if findings.first_nonfinite is not None:
        entries.append(_nonfinite(findings.first_nonfinite, findings.words))
    unstable = findings.unstable.groupby(["same_as", "node"], sort=False)
    entries += [_unstable(rows, findings.words) for _, rows in unstable][:3]
    by_reason = findings.unchecked.groupby("reason", sort=False)
    unchecked = [_unchecked(str(reason), findings, rows) for reason, rows in by_reason]
    return Card(verdict_label(findings), _headline(findings), entries, notes=findings.notes, unchecked=unchecked)


def in_order_shown(findings: Findings) -> list[pd.DataFrame]:
    """Each fault's rows. The culprits change places, so that the one that makes most of the error comes first."""

    def impact(rows: pd.DataFrame) -> float:
        """In whole percent, so that culprits that are as bad as each other stay in the order that they ran."""
        return round(float(findings.culprits["impact"].iloc[rows["culprit"].tolist()].fillna(0).max()), 2)

    is_culprit = [rows["stage"].iloc[0] == KERNEL for rows in findings.grouped]
    culprits = iter(sorted(compress(findings.grouped, is_culprit), key=impact, reverse=True))
    return [next(culprits) if moves else rows for rows, moves in zip(findings.grouped, is_culprit, strict=True)]


def verdict_label(findings: Findings) -> str:
    """A sound device that faithfully returns the model's NaN is not what a reader takes "healthy" for."""
    return "NaN in the output" if findings.verdict == HEALTHY and findings.nan_in_output else findings.verdict


def diagnosis_text(findings: Findings, top: int = _MOST_FINDINGS) -> str:
    card = diagnosis_card(findings, top)
    sections = [paragraph(text) for text in (f"{verdict_label(findings).upper()}: {card.headline}", *card.notes)]
    sections += ["\n".join([paragraph(entry.title), *starmap(_fact, entry.facts)]) for entry in card.entries]
    if card.unchecked:
        sections.append("\n".join(["Not checked:", *(paragraph(text, "   - ") for text in card.unchecked)]))
    return "\n\n".join(sections)


def _fact(label: str, text: str) -> str:
    if label == CODE:
        label, text = "", shortened(text, WIDTH - 11, keep_end=False)
    return paragraph(text, f"   {label:<7} ")


def diagnosis_checks(findings: Findings) -> list[GateCheck]:
    checks = []
    for rows in findings.grouped:
        row = rows.iloc[0]
        source = f"; from {row['source']}" if isinstance(row["source"], str) else ""
        message = f"{row['cause']}: {row['evidence']}{source}. To fix it, {row['remedy']}"
        checks.append(GateCheck(_title(row, findings), "failed", message))
    result: Literal["passed", "inconclusive"] = "passed" if findings.verdict == HEALTHY else "inconclusive"
    checks = checks or [GateCheck("operators", result, _headline(findings))]
    if findings.nan_in_output:
        start = findings.first_nonfinite
        message = "its start is unknown" if start is None else f"from {place(start, findings.words)}"
        checks.append(GateCheck("NaN in an output", "failed", message))
    if len(findings.unchecked):
        checks.append(GateCheck("not checked", "skipped", "; ".join(dict.fromkeys(findings.unchecked["reason"]))))
    return checks + [GateCheck(f"note {index}", "skipped", note) for index, note in enumerate(findings.notes, 1)]


def _headline(findings: Findings) -> str:
    scope = f"{counted(findings.checked, 'output')} checked in {counted(findings.runs, 'run')}"
    loss = loss_sentence(findings.float_loss)
    if findings.verdict == FAULTY:
        stages = Counter(rows["stage"].iloc[0] for rows in findings.grouped)
        counts = [
            counted(count, "culprit" if stage == KERNEL else f"{stage} finding") for stage, count in stages.items()
        ]
        return f"{', '.join(counts)}; {scope}.{loss}"
    if findings.verdict == HEALTHY:
        return f"the device agrees with the reference; {scope}.{_left_out(findings)}{loss}{_blind_spot(findings)}"
    if findings.checked:
        return f"no fault was found, but the outputs depend on what is listed as not checked; {scope}.{loss}"
    return "nothing could be checked."


def _left_out(findings: Findings) -> str:
    """What a healthy verdict does not cover."""
    text = ""
    if findings.draws:
        text = (
            f" The values of {counted(findings.draws, 'random output')} were NOT checked, since any draw may be right;"
            " the verdict says nothing of how they were drawn."
        )
    if len(findings.unchecked) > findings.draws:
        text += " The others that are listed need no check, or were checked with what reads them."
    return text


def _blind_spot(findings: Findings) -> str:
    row = findings.widest_bound
    if row is None or not row["allowed"]:
        return ""
    most = f"a relative error of {number(row['allowed'])}, at {place(row, findings.words)}"
    return f" A fault no larger than rounding would have gone unseen: the most that was allowed is {most}."


def place(row: Any, words: Words) -> str:
    """An operator, its module and its instruction, in words."""
    if row.get("kind") == words.delegate and len(row["modules"]) > MOST_LAYERS:
        backend = row["backend"] if isinstance(row["backend"], str) else "a"
        return f"{backend} {words.delegate} of {len(row['modules']):,} layers ({words.numbered(row['instruction'])})"
    module = f"in {_spelled(row['module'])}" if isinstance(row["module"], str) else ""
    op = short_op(row["op"]) if isinstance(row["op"], str) else "an unknown operator"
    output = f", output {row['output']}" if row.get("output") else ""
    instruction = "" if pd.isna(row["instruction"]) else f"({words.numbered(row['instruction'])}{output})"
    return " ".join(filter(None, [op, module, instruction]))


def _spelled(module: str) -> str:
    """As show takes it. The children of an nn.Sequential have numbers for names, as instructions do."""
    return f"{MODULE}{module}" if module.isdecimal() else str(module_name(module))


def _runs(numbers: "pd.Series[int]") -> str:
    runs = list(dict.fromkeys(numbers))
    listed = ", ".join(map(str, runs[:6])) + (f" and {len(runs) - 6:,} more" if len(runs) > 6 else "")
    return f"runs {listed}" if len(runs) > 1 else f"run {listed}"


def _title(row: "pd.Series[Any]", findings: Findings) -> str:
    words = findings.words
    if row["stage"] == KERNEL:
        culprit = findings.culprits.iloc[row["culprit"]]
        if culprit["kind"] != words.delegate:
            return place(culprit, words)
        if not row["is_narrowed"]:
            suspects = counted(len(culprit["layers"]), "suspect layer")
            return f"{row['op']}{_in_module(row)} ({words.numbered(row['instruction'])}), with {suspects}"
        return f"{place(row, words)}, on {culprit['backend']}"
    if isinstance(row["op"], str):
        return f"{row['stage']}, at {place(row, words)}"
    return f"{row['stage']},{_in_module(row)}".removesuffix(",")


def _in_module(row: "pd.Series[Any]") -> str:
    """Nothing for the whole model."""
    return f" in {_spelled(row['module'])}" if isinstance(row["module"], str) and row["module"] else ""


def _entry(index: int, rows: pd.DataFrame, findings: Findings) -> Entry:
    row = rows.iloc[0]
    facts = [(label, row[label]) for label in ("source", CODE) if isinstance(row[label], str)]
    if row["stage"] == KERNEL:
        facts += _culprit_facts(findings.culprits.iloc[rows["culprit"].tolist()], findings.runs)
    else:
        if rows["run"].notna().all() and (findings.runs > 1 or row["run"]):
            facts.append(("in", _runs(rows["run"])))
        facts.append(("cause", f"{row['cause']}: {row['evidence']}"))
    if row["step"]:
        facts.append(("step", row["step"]))
    facts.append(("remedy", row["remedy"]))
    if isinstance(row["node"], str):
        facts.append(("node", row["node"]))
    return Entry(f"{index}. {_title(row, findings)}", facts)


def _culprit_facts(rows: pd.DataFrame, run_count: int) -> list[tuple[str, str]]:
    row = rows.iloc[int(rows["introduced"].fillna(math.inf).argmax())]
    facts = [("layers", layer_list(row["layers"]))] if len(row["layers"]) > 1 else []
    error = f"adds a relative error of {number(row['introduced'])}, where {number(row['allowed'])} is allowed"
    if not row["introduced"] > row["allowed"]:
        error = "some elements are wrong, though its finite ones are within the bound as a whole"
        error = error if row["introduced"] > 0 else "some elements are wrong"
    facts.append(("error", error + (f", in {_runs(rows['run'])}" if run_count > 1 else "")))
    facts.append(("cause", f"{row['cause']}: {row['evidence']}"))
    share = row["impact"]
    if pd.isna(share):
        impact = "not measured"
    else:
        amount = "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"
        impact = f"alone, it makes {amount} of the error in the model's outputs"
    return [*facts, ("impact", impact)]


def _nonfinite(row: "pd.Series[Any]", words: Words) -> Entry:
    start = f"It starts as {row['nonfinite_kind']} at {place(row, words)}."
    title = f"NaN or Inf reaches an output of run {row['run']}. {start}"
    facts = []
    if row["comes_from"]:
        facts.append(("from", f"{row['comes_from']}, which the operator reads, has it already"))
    elif row["first_node"] != row["node"]:
        inside = f" in {_spelled(row['first_module'])}" if isinstance(row["first_module"], str) else ""
        facts.append(("inside", f"replayed, it is first made by {row['first_node']}{inside}"))
    if isinstance(row["first_source"], str):
        facts.append(("source", row["first_source"]))
    blame = {
        True: "the reference has it too, so look at the model and its inputs, not at the device",
        False: "the reference does not have it",
        None: "whether the reference has it too is not known",
    }
    return Entry(title, [*facts, ("blame", blame[row["in_reference"]]), ("node", row["node"])])


def _unstable(rows: pd.DataFrame, words: Words) -> Entry:
    row = rows.iloc[0]
    return Entry(
        f"Not repeatable: {_runs(rows['run'])} had the inputs and state of run {row['same_as']}, and gave other "
        f"values. They first differ at {place(row, words)}, by up to {number(rows['max_abs'].max())}."
    )


def _unchecked(reason: str, findings: Findings, rows: pd.DataFrame) -> str:
    need = findings.needs.get(reason)
    remedy = f"; {_REMEDIES[need]}" if need else ""
    if need is Need.TAPS and findings.searched:
        remedy = "; taps do not settle it, so locate in its submodules, or bound its error with {allowed}"
    options = {name: option(name) for name in ("inputs", "allowed", "precision")}
    backend = rows["backend"].iloc[0]
    remedy = remedy.format(**options, target=target_for(backend if isinstance(backend, str) else None))
    if rows["instruction"].isna().all():
        return f"{_runs(rows['run'])}: {reason}{remedy}"
    first = place(rows.iloc[0], findings.words)
    return f"{counted(len(rows), 'output')}, first {first} of run {rows['run'].iloc[0]}: {reason}{remedy}"
