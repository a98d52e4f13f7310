"""What quantization costs, in words."""

import pandas as pd

from inspector.render.text import Card, Entry, cell, counted, module_name, number, paragraph, percent, table, top_rows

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
