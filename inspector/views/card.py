"""An answer in brief, decided once for the terminal, the notebook and the report."""

from dataclasses import dataclass, field

import pandas as pd

CODE = "code"  # the label of a fact that is a line of the model's source


@dataclass(frozen=True)
class Entry:
    """Each fact is a label, which may be empty, and a text."""

    title: str
    facts: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Card:
    verdict: str | None
    headline: str
    entries: list[Entry] = field(default_factory=list)
    tables: list[tuple[str, pd.DataFrame]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
