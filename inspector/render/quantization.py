"""What quantization costs, in words."""

import pandas as pd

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

_MOST_TROUBLES = 5


def quantization_cards(frame: pd.DataFrame, suggestion: pd.DataFrame | None, kept: list[str]) -> list[Card]:
    """One for each method. Its first table ranks the quantizers."""
    cards = []
    for method, rows in frame.groupby("method", sort=False):
        model = f"With {', '.join(kept)} in float, {method!s} would be" if kept else f"Quantized, {method!s} is"
        headline = f"{model} off the float model by {number(rows['output_error'].iloc[0])} (relative L2)."
        count = counted(int(rows["quantizers"].sum()) if "quantizers" in rows else len(rows), "quantizer")
        tables = [(f"{count}, by the output error that each causes alone", _columns(rows))]
        entries, notes = [], []
        if "evidence" in rows and len(troubled := rows[rows["trouble"].notna() & rows["twin_of"].isna()]):
            first = troubled.head(_MOST_TROUBLES).itertuples()
            entries = [Entry("Trouble:", [("", f"{r.layer}, {r.kind}: {r.trouble}: {r.evidence}") for r in first])]
        if suggestion is not None and len(layers := suggestion[suggestion["method"] == method]):
            tables.append(_suggested(layers))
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
    entries = []
    for rank, row in enumerate(changes.to_dict("records"), 1):
        method = f" in {row['method']}" if changes["method"].nunique() > 1 else ""
        cost = f"{byte_size(row['added_bytes'])} more" if row["added_bytes"] else "no more bytes"
        errors = f"from {number(row['error_now'])} to {number(row['output_error'])}"
        title = f"{rank}. {row['change']}{method}: {errors}, for {cost}"
        has_code = most_code is None or rank <= most_code
        facts = [(SNIPPET, row["code"])] if has_code else [("layers", layer_list(row["layers"]))]
        entries.append(Entry(title, facts))
    return Card(
        None,
        "What to change, best first. Each is predicted on its own, and its code goes before prepare_pt2e.",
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
    labels = rows[["layer", "kind"]].assign(grid=rows["bits"].map(cell) + " bits by " + rows["granularity"].map(cell))
    shown = pd.concat([labels, figures, rows["rmse_over_scale"].rename("rmse/scale")], axis=1)
    return shown.assign(note=remarks.fillna("")) if remarks.notna().any() else shown


def _suggested(rows: pd.DataFrame) -> tuple[str, pd.DataFrame]:
    shown = rows[["layer", "output_error"]].assign(
        **{"1 - cosine": 1 - rows["cosine"], "added bytes": rows["added_bytes"].map("{:,}".format)},
        **{f"{rows['unit'].iloc[0]} now": rows["time"]},
    )
    return f"Keep these in float, for {rows['added_bytes'].sum():,} more bytes. Each row includes those above it", shown
