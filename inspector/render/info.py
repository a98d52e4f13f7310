"""A dump's files and runs."""

import pandas as pd

from inspector.ir.words import Words
from inspector.render.text import Card, Entry, counted, printable, top_rows

_NO_RUNS = "No runs: no method was executed."


def info_card(files: dict[str, str | None], runs: pd.DataFrame | None, words: Words) -> Card:
    """A table of operator times has no `runs`."""
    entries = [Entry("", [(role, name or "(none)") for role, name in files.items()])]
    if runs is None or runs.empty:
        return Card(None, "Operator times, with no runs." if runs is None else _NO_RUNS, entries)
    columns = ["run", "method", "duration", "load_time", "instructions", "tensors"]
    if not runs["complete"].all():
        columns.append("complete")
    if runs["bundled_input"].notna().any():
        columns.append("bundled_input")
    shown = runs[columns].rename(columns={"instructions": f"{words.instruction}s"})
    return Card(None, f"{counted(len(runs), 'run')}, times in {runs['unit'].iloc[0]}", entries, [("", shown)])


def info_text(files: dict[str, str | None], runs: pd.DataFrame, words: Words, top: int) -> str:
    card = info_card(files, runs, words)
    lines = [f"{role:<7} {printable(name)}" for role, name in card.entries[0].facts]
    return "\n".join([*lines, "", card.headline, *(top_rows(rows, top) for _, rows in card.tables)])
