"""What quantization costs, in words."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from inspector.exceptions import option
from inspector.render.text import (
    SNIPPET,
    Card,
    Entry,
    byte_size,
    cell,
    counted,
    layer_list,
    module_name,
    number,
    paragraph,
    percent,
    short_op,
    table,
    top_rows,
)

if TYPE_CHECKING:
    from inspector.accuracy.diagnosis.float_loss import FloatLoss

_MOST_TROUBLES = 5
_NOT_PREDICTED = "the rebuilt float model is not the real one, so no change can be predicted"


def float_model_name(source: str) -> str:
    """For a value of the column `float_model`."""
    if source == "rebuilt":
        return "the rebuilt float model"
    return f"the real float model ({source})" if source.startswith("stored") else "the real float model"


def loss_sentence(loss: FloatLoss | None) -> str:
    """For a diagnosis, where it follows another sentence."""
    if loss is None:
        return ""
    if loss.error is None:
        return " The model is quantized, and how far it is from the real float model is not known."
    return f" The model is quantized, and its outputs are off the real float model by up to {number(loss.error)}."


def _headline(row: pd.Series[Any], kept: list[str]) -> str:
    method, reference, error = row["method"], float_model_name(row["float_model"]), number(row["output_error"])
    if kept and pd.isna(row["output_error"]):
        sentences = [f"With {', '.join(kept)} in float, the error of {method} is not known."]
    elif kept:
        sentences = [f"With {', '.join(kept)} in float, {method} would be off {reference} by {error} (relative L2)."]
    else:
        sentences = [f"Quantized, {method} is off {reference} by {error} (relative L2) when replayed."]

    if pd.notna(row["device_error"]):
        device = f"On the device, {method} is off the real float model by up to {number(row['device_error'])}."
        sentences.insert(len(sentences) if kept else 0, device)
    elif row["float_model"] == "rebuilt":
        sentences.append(f"How far it is from the real one is not known; give that model with {option('float_model')}.")
    if pd.notna(row["rebuilt_error"]):
        gap = number(row["rebuilt_error"])
        sentences.append(f"The rebuilt float model is off the real one by {gap}, so no quantizer's impact is known.")
    return " ".join(sentences)


def quantization_cards(frame: pd.DataFrame, suggestion: pd.DataFrame | None, kept: list[str]) -> list[Card]:
    """One for each method. Its first table ranks the quantizers."""
    cards = []
    for method, rows in frame.groupby("method", sort=False):
        headline, is_ranked = _headline(rows.iloc[0], kept), rows["rebuilt_error"].isna().all()
        unit = "layer" if "granularity" in rows and rows["granularity"].isna().all() else "quantizer"
        count = counted(int(rows["quantizers"].sum()) if "quantizers" in rows else len(rows), unit)
        tables = [(f"{count}, by the output error that each causes alone" if is_ranked else count, _columns(rows))]
        entries, notes = [], []
        if "evidence" in rows and len(troubled := rows[rows["trouble"].notna() & rows["twin_of"].isna()]):
            first = troubled.head(_MOST_TROUBLES).itertuples()
            entries = [Entry("Trouble:", [("", f"{r.layer}, {r.kind}: {r.trouble}: {r.evidence}") for r in first])]
        if suggestion is not None and len(layers := suggestion[suggestion["method"] == method]):
            tables.append(_suggested(layers))
        elif suggestion is not None and not is_ranked:
            notes.append(f"No layers to suggest: {_NOT_PREDICTED}.")
        elif suggestion is not None:
            notes.append("No layers to suggest: none is needed, or none within the limit helps.")
        cards.append(Card(None, headline, entries, tables, notes))
    return cards


def quantization_text(frame: pd.DataFrame, suggestion: pd.DataFrame | None, kept: list[str], top: int) -> str:
    sections = []
    for card in quantization_cards(frame, suggestion, kept):
        (title, ranked), *suggested = card.tables
        sections += [paragraph(card.headline), f"{title}:\n{top_rows(ranked, top, ('clipped',))}"]
        for entry in card.entries:
            sections.append("\n".join([entry.title, *(paragraph(text, "   - ") for _, text in entry.facts)]))
        sections += [*(f"{title}:\n{table(rows, right=['added bytes'])}" for title, rows in suggested), *card.notes]
    return "\n\n".join(sections)


def changes_card(changes: pd.DataFrame, most_code: int | None = None) -> Card:
    """From `suggest_quantization`. Only the first `most_code` rows get their code."""
    if changes.empty:
        return Card(None, "No change to the recipe that we can simulate lowers the error by 5% or more.")
    if changes["output_error"].isna().all():
        return Card(None, f"No advice: {_NOT_PREDICTED}.")
    entries = []
    for rank, row in enumerate(changes.to_dict("records"), 1):
        method = f" in {row['method']}" if changes["method"].nunique() > 1 else ""
        if pd.isna(row["output_error"]):
            entries.append(Entry(f"{rank}. No advice{method}: {_NOT_PREDICTED}"))
            continue
        cost = f"{byte_size(row['added_bytes'])} more" if row["added_bytes"] else "no more bytes"
        errors = f"from {number(row['error_now'])} to {number(row['output_error'])}"
        title = f"{rank}. {row['change']}{method}: {errors}, for {cost}"
        has_code = most_code is None or rank <= most_code
        facts = [(SNIPPET, row["code"])] if has_code else [("layers", layer_list(row["layers"]))]
        entries.append(Entry(title, facts))
    return Card(
        None,
        "What to change, best first. Each is predicted on its own, and its code goes before the model is quantized.",
        entries,
    )


def headroom_card(headroom: pd.DataFrame) -> Card:
    least = headroom.iloc[0]
    place = f"{short_op(least['op'])} in {module_name(least['module'])} reaches {number(least['largest'])}"
    over = int((headroom["headroom"] < 1).sum())
    if over:
        headline = f"{counted(over, 'layer')} would overflow float16, whose largest value is 65,504: {place}."
    else:
        factor = number(least["headroom"])
        headline = f"No layer overflows float16 on these inputs. The least headroom is a factor of {factor}: {place}."
    columns = ["method"] if headroom["method"].nunique() > 1 else []
    notes = (
        [f"{counted(unknown, 'layer')} could not be replayed."]
        if (unknown := int(headroom["largest"].isna().sum()))
        else []
    )
    table = headroom[[*columns, "module", "op", "source", "largest", "headroom"]]
    return Card(
        None, headline, tables=[("Each layer's largest value, and the factor by which it may grow", table)], notes=notes
    )


def _columns(rows: pd.DataFrame) -> pd.DataFrame:
    figures = rows[["impact", "sqnr_db"]].assign(clipped=rows["clipped"].map(percent))
    if "kind" not in rows:
        return pd.concat([rows.iloc[:, 1].map(module_name), rows["quantizers"], figures, rows["trouble"]], axis=1)
    remarks = rows["status"].mask(rows["status"] == "measured").mask(rows["twin_of"].notna(), "twin")
    if rows["granularity"].isna().all():  # the rows are whole layers
        shown = rows[["layer", "kind", "bits", "impact", "sqnr_db"]]
        return shown.assign(note=remarks.fillna("")) if remarks.notna().any() else shown
    labels = rows[["layer", "kind"]].assign(grid=rows["bits"].map(cell) + " bits by " + rows["granularity"].map(cell))
    shown = pd.concat([labels, figures, rows["rmse_over_scale"].rename("rmse/scale")], axis=1)
    return shown.assign(note=remarks.fillna("")) if remarks.notna().any() else shown


def _suggested(rows: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    shown = rows[["layer", "output_error"]].assign(
        **{"1 - cosine": 1 - rows["cosine"], "added bytes": rows["added_bytes"].map("{:,}".format)},
        **{f"{rows['unit'].iloc[0]} now": rows["time"]},
    )
    return f"Keep these in float, for {rows['added_bytes'].sum():,} more bytes. Each row includes those above it", shown
