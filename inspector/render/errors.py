"""An error table in words: the rows that matter most first, and a line on what is left out."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from inspector.ir.graph import MOST_LAYERS, common_module
from inspector.ir.words import DELEGATE_KINDS, Words
from inspector.numerics.names import COMPARED, LIKENESSES
from inspector.render.quantization import float_model_name
from inspector.render.text import counted, paragraph, short_op, top_rows

_OVERALL = ("rel_l2", "introduced")


def errors_text(errors: pd.DataFrame, words: Words, sort: str, top: int, against: str = "reference") -> str:
    is_compared, is_at_fault = errors["status"] == COMPARED, at_fault(errors)
    compared = errors[is_compared]
    lines = [f"Run {errors['run'].iloc[0]}: {len(compared):,} of {counted(len(errors), 'operator output')} compared."]
    for status, count in errors["status"][~is_compared].value_counts().items():
        remedy = "; give the inputs that the device ran with --inputs" if status == "input unknown" else ""
        lines.append(paragraph(f"{count:,} not compared: {status}{remedy}"))
    if nonfinite := int((compared["nonfinite"] > 0).sum()):
        lines.append(f"{counted(nonfinite, 'output')} with NaN or Inf; metrics cover the finite pairs.")
    if faulty := int(errors["faulty"].sum()):
        lines.append(f"{counted(faulty, 'output')}, marked !, added more error than allowed; diagnose explains.")
    for stage, count in errors["finding"].value_counts().items():
        lines.append(f"{counted(count, 'output')}, marked !, with a finding of stage {stage}; diagnose explains.")
    is_empty = is_compared & ~is_at_fault & empty_outputs(errors)
    if is_empty.any():
        lines[0] += f" The {is_empty.sum():,} with no elements are not listed."
    listed = errors[(is_compared & ~is_empty) | is_at_fault]
    if listed.empty:
        return "\n".join(lines)
    firsts = ["faults"] if is_at_fault.any() and sort in _OVERALL else []
    if suspect(compared).any():
        firsts.append("NaN or Inf with mismatches")
    order = "in the order they ran" if sort == "instruction" else ", then ".join([*firsts, f"worst {sort} first"])
    rows = as_delegates(worst_first(listed, sort))
    metrics = list(
        dict.fromkeys(["introduced", "rel_l2", "snr_db" if sort in ("instruction", "rel_l2", "introduced") else sort])
    )
    metrics += ["nonfinite"] if nonfinite and sort != "nonfinite" else []
    if rows["iteration"].any():
        metrics.insert(0, "iteration")
    marks = at_fault(rows).map({True: "! ", False: ""})
    op = marks + rows["op"].map(short_op) + rows["output"].map(lambda index: f"[{index}]" if index else "")
    shown = pd.concat(
        [
            rows["instruction"].rename(words.heading),
            op.rename("op"),
            rows[["module", "source", *metrics]].rename(columns={"iteration": "pass"}),
        ],
        axis=1,
    )
    if "float_model" in errors:
        against = float_model_name(errors["float_model"].iloc[0])
    return "\n".join([*lines, "", paragraph(f"Device against {against}, {order}:"), top_rows(shown, top)])


def empty_outputs(errors: pd.DataFrame) -> NDArray[np.bool_]:
    """The rows of tensors with no elements, such as two of batch norm's three outputs."""
    shapes = errors.get("shape", [None] * len(errors))
    return np.array([isinstance(shape, tuple) and 0 in shape for shape in shapes], bool)


def as_delegates(errors: pd.DataFrame) -> pd.DataFrame:
    """A row that covers many layers goes by its delegate and the module that holds them, and has no one line."""
    if not {"kind", "modules", "op", "module", "source"} <= set(errors):
        return errors  # another table, or only some of its columns
    is_wide = errors["kind"].isin(DELEGATE_KINDS) & (errors["modules"].map(len) > MOST_LAYERS)
    names = errors["kind"].astype(str) + " of " + errors["modules"].map(len).astype(str) + " layers"
    return errors.assign(
        op=errors["op"].mask(is_wide, names),
        module=errors["module"].mask(is_wide, errors["modules"].map(common_module)),
        source=errors["source"].mask(is_wide),
    )


def outputs_text(outputs: pd.DataFrame, top: int) -> str:
    return f"{outputs_title(outputs)}:\n{top_rows(output_columns(outputs), top)}"


def outputs_title(outputs: pd.DataFrame) -> str:
    references = {"bundled": "the stored ones"}  # a bundled test case's, or for a capture those of the model itself
    if "float_model" in outputs:
        references["float"] = float_model_name(outputs["float_model"][0])
    return f"The model's outputs against {references.get(outputs['reference'][0], 'the reference')}"


def output_columns(outputs: pd.DataFrame) -> pd.DataFrame:
    columns = ["output", "shape", "rel_l2", "snr_db", "max_abs", "mismatches", "nonfinite"]
    return outputs[columns if (outputs["status"] == COMPARED).all() else [*columns, "status"]]


def at_fault(errors: pd.DataFrame) -> "pd.Series[bool]":
    return is_marked(errors, "faulty") | is_marked(errors, "finding")


def is_marked(errors: pd.DataFrame, column: str) -> "pd.Series[bool]":
    """A user may have left the column out, filled its gaps, or made counts of it."""
    marks = errors[column] if column in errors else [None] * len(errors)
    return pd.Series([not pd.isna(mark) and bool(mark) for mark in marks], errors.index, bool)


def suspect(errors: pd.DataFrame) -> "pd.Series[bool]":
    """The rows that may have a NaN or Inf on one side only. That leaves no trace in the other metrics."""
    return ((errors["nonfinite"] > 0) & (errors["mismatches"] > 0)).fillna(False)


def worst_first(errors: pd.DataFrame, metric: str) -> pd.DataFrame:
    if metric == "instruction":
        return errors
    urgency = suspect(errors).astype(int)
    if metric in _OVERALL:
        urgency += 2 * at_fault(errors).astype(int)
    ranked = errors.assign(urgency=urgency).sort_values(["urgency", metric], ascending=[False, metric in LIKENESSES])
    return ranked.drop(columns="urgency")
