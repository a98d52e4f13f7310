"""What recurs in a farm of dumps, as text."""

from collections import Counter

import pandas as pd

from inspector.render.text import counted, paragraph, top_rows

_MOST_ERRORS = 5


def batch_text(summary: dict[str, pd.DataFrame], analysed: int, slowest: int, top: int) -> str:
    dumps = summary["dumps"]
    failed = dumps[dumps["error"].notna()]
    states = dumps["verdict"].fillna("with timings only").mask(dumps["error"].notna(), "with an error").value_counts()
    scope = (
        f"{counted(len(dumps), 'dump')} of {counted(dumps['device'].nunique(), 'device')}, {analysed:,} analysed now"
    )
    sections = [paragraph(f"{scope}: {', '.join(f'{count:,} {state}' for state, count in states.items())}.")]
    if broken := int(dumps["nan_in_output"].eq(True).sum()):
        sections[0] += f"\nAn output has NaN in {counted(broken, 'dump')}."
    others = summary["findings"].query("stage != 'kernel'")
    if len(others):
        groups = others.groupby(["stage", "cause", "op", "module"], dropna=False).agg(
            dumps=("dump", "nunique"), devices=("device", lambda names: ", ".join(dict.fromkeys(names)))
        )
        rows = groups.reset_index().sort_values("dumps", ascending=False, kind="stable")
        sections.append(f"Findings outside the kernels:\n{top_rows(rows, top)}")
    for name, keys, title in (
        ("recurring_culprits", ["op", "module", "cause"], "Culprits"),
        ("recurring_slow", ["op", "module"], f"Among a dump's {slowest} slowest operators"),
    ):
        if len(rows := summary[name]):
            places = rows.assign(
                devices=rows["device"] + " " + rows["dumps"].astype(str) + "/" + rows["of"].astype(str)
            )
            groups = places.groupby(keys, dropna=False, sort=False).agg(
                dumps=("dumps", "sum"), devices=("devices", ", ".join)
            )
            sections.append(
                f"{title}:\n{top_rows(groups.reset_index().sort_values('dumps', ascending=False, kind='stable'), top)}"
            )
    notes = Counter(note for notes in dumps["notes"].dropna() for note in notes)
    if notes:
        lines = [
            paragraph(f"{counted(count, 'dump')}: {note}", "   - ") for note, count in notes.most_common(_MOST_ERRORS)
        ]
        if len(notes) > len(lines):
            lines.append(f"… and {len(notes) - len(lines):,} more, in dumps.parquet")
        sections.append("\n".join(["Notes:", *lines]))
    if len(failed):
        lines = [paragraph(f"{row.dump}: {row.error}", "   - ") for row in failed.head(_MOST_ERRORS).itertuples()]
        if len(failed) > len(lines):
            lines.append(f"… and {len(failed) - len(lines):,} more, in dumps.parquet")
        sections.append("\n".join(["Errors:", *lines]))
    return "\n\n".join(sections)
