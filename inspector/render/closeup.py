"""One output up close, as text."""

from dataclasses import asdict

import pandas as pd

from inspector.accuracy.closeup import OutputDetail
from inspector.exceptions import worded
from inspector.render.diagnosis import place
from inspector.render.error_map import error_map
from inspector.render.errors import as_delegates
from inspector.render.text import cell, digits, number, paragraph, table


def closeup_text(closeup: OutputDetail, top: int) -> str:
    row, contrast = closeup.row, closeup.contrast
    source = as_delegates(row.to_frame().T)["source"].iloc[0]
    lines = [paragraph(f"{row['node']}: {place(row, closeup.words)}, run {row['run']}")]
    lines.append(
        paragraph(f"{row['dtype']} {cell(row['shape'])}" + (f", from {source}" if isinstance(source, str) else ""))
    )
    lines += map(paragraph, _verdict(closeup))
    if not closeup.accumulated and not pd.isna(row["rel_l2"]):
        remedy = worded("accumulated=True", "--accumulated")
        lines.append(f"With the errors before it, it is off by {number(row['rel_l2'])}; {remedy} shows those.")
    origin = "the model's inputs" if closeup.accumulated else "the device's own inputs to it"
    metrics = table(pd.DataFrame([asdict(closeup.metrics)]))
    sections = ["\n".join(lines), f"Against the reference, computed from {origin}:\n{metrics}"]
    if len(worst := contrast.worst(top)):
        sections.append(f"The worst elements:\n{_worst_table(worst)}")
    if closeup.metrics.nonfinite and len(broken := contrast.nonfinite(top)):
        sections.append(f"The first with NaN or Inf on the device:\n{_worst_table(broken)}")
    mapped = [contrast.actual, contrast.expected, contrast.wrong]
    if closeup.is_channels_last and contrast.actual.ndim > 3:
        mapped = [tensor.movedim(-1, 1) for tensor in mapped]
    sections.append(error_map(*mapped).lstrip("\n"))
    return "\n\n".join(sections)


def _verdict(closeup: OutputDetail) -> list[str]:
    """It calls an output sound only if the diagnosis of its run has nothing against it."""
    row = closeup.row
    sentences = [f"Note: {closeup.doubt}"] if closeup.doubt else []
    for finding in closeup.findings:
        sentences.append(f"{finding.stage.upper()} FINDING: {finding.cause}: {finding.evidence}.")
        sentences.append(f"Remedy: {finding.remedy}.")
    if closeup.starts_nonfinite:
        sentences.append("The NaN or Inf in this run's outputs starts here.")
    if not pd.isna(row["faulty"]):
        sentences.append(_judgement(closeup))
    if closeup.cause:
        sentences.append(f"Cause: {closeup.cause.name}: {closeup.cause.evidence}.")
    if closeup.faulty_beside:
        node, arguments = closeup.faulty_beside[0]
        sentences.append(
            f"Another output or pass of this {closeup.words.instruction} is FAULTY, that of {node}: "
            f"inspector show PATH {arguments}"
        )
    return sentences


def _judgement(closeup: OutputDetail) -> str:
    row = closeup.row
    judged = f"adds a relative error of {number(row['introduced'])}, where {number(row['allowed'])} is allowed"
    if row["faulty"]:
        return f"FAULTY: it {judged}." if row["introduced"] > row["allowed"] else "FAULTY: some elements are wrong."
    if pd.isna(row["introduced"]) and closeup.metrics.nonfinite:
        return "No element is finite. On the same inputs and in the same type, none of the reference's is either."
    if pd.isna(row["introduced"]):
        return "It has no finite element to measure."
    if closeup.findings or closeup.starts_nonfinite:
        return f"The kernel is not to blame: on what it was given, it {judged}."
    if closeup.run_count > 1:
        return f"Sound in this run: it {judged}. There are {closeup.run_count:,}; diagnose checks all."
    return f"Sound: it {judged}."


def worst_cells(worst: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Inputs are numbered, since their names are long. The text says which is which."""
    inputs = {name: f"input {index}" for index, name in enumerate(worst.columns[5:])}
    values = {name: worst[name].map(digits) for name in ("device", "reference", *inputs)}
    shown = worst.assign(**values, index=worst["index"].map(str)).rename(columns=inputs)
    return shown, "; ".join(f"{label} is {name}" for name, label in inputs.items())


def _worst_table(worst: pd.DataFrame) -> str:
    shown, key = worst_cells(worst)
    return "\n".join(filter(None, [table(shown, right=["device", "reference", *shown.columns[5:]]), paragraph(key)]))
