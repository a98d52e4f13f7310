"""What quantization costs, as text."""

import pandas as pd

from inspector.views.summaries import top_rows
from inspector.views.text import cell, counted, module_name, number, paragraph, percent, table

_MOST_TROUBLES = 5


def quantization_text(frame: pd.DataFrame, suggestion: pd.DataFrame | None, kept: list[str], top: int) -> str:
    sections = []
    for method, rows in frame.groupby("method", sort=False):
        model = f"With {', '.join(kept)} in float, {method!s} would be" if kept else f"Quantized, {method!s} is"
        sections.append(
            paragraph(f"{model} off the float model by {number(rows['output_error'].iloc[0])} (relative L2).")
        )
        count = counted(int(rows["quantizers"].sum()) if "quantizers" in rows else len(rows), "quantizer")
        sections.append(
            f"{count}, by the output error that each causes alone:\n{top_rows(_columns(rows), top, ('clipped',))}"
        )
        if "evidence" in rows and len(troubled := rows[rows["trouble"].notna() & rows["twin_of"].isna()]):
            lines = [
                paragraph(f"{row.layer}, {row.kind}: {row.trouble}: {row.evidence}", "   - ")
                for row in troubled.head(_MOST_TROUBLES).itertuples()
            ]
            sections.append("\n".join(["Trouble:", *lines]))
        if suggestion is not None:
            sections.append(_suggestion_text(suggestion[suggestion["method"] == method]))
    return "\n\n".join(sections)


def _columns(rows: pd.DataFrame) -> pd.DataFrame:
    figures = rows[["impact", "sqnr_db"]].assign(clipped=rows["clipped"].map(percent))
    if "kind" not in rows:
        return pd.concat([rows.iloc[:, 1].map(module_name), rows["quantizers"], figures, rows["trouble"]], axis=1)
    remarks = rows["status"].mask(rows["status"] == "measured").mask(rows["twin_of"].notna(), "twin")
    labels = rows[["layer", "kind"]].assign(grid=rows["bits"].map(cell) + " bits by " + rows["granularity"].map(cell))
    shown = pd.concat([labels, figures, rows["rmse_over_scale"].rename("rmse/scale")], axis=1)
    return shown.assign(note=remarks.fillna("")) if remarks.notna().any() else shown


def _suggestion_text(rows: pd.DataFrame) -> str:
    if rows.empty:
        return "No layers to suggest: none is needed, or none within the limit helps."
    shown = rows[["layer", "output_error"]].assign(
        **{"1 - cosine": 1 - rows["cosine"], "added bytes": rows["added_bytes"].map("{:,}".format)},
        **{f"{rows['unit'].iloc[0]} now": rows["time"]},
    )
    title = f"Keep these in float, for {rows['added_bytes'].sum():,} more bytes. Each row includes those above it:"
    return f"{title}\n{table(shown, right=['added bytes'])}"
