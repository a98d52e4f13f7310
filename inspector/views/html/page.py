"""What a report holds, from the top down."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from inspector.views.card import Card


@dataclass(frozen=True)
class Times:
    card: Card
    bars: dict[str, Any] | None
    table: pd.DataFrame
    unit: str
    timeline: tuple[str, dict[str, Any]] | None = None  # under its title


@dataclass(frozen=True)
class Quantization:
    cards: list[Card]
    bars: dict[str, Any]


@dataclass(frozen=True)
class Page:
    """A part that could not be made is None, and `unchecked` says why."""

    title: str
    info: Card
    diagnosis: Card | None = None
    diff: Card | None = None
    baseline: str | None = None
    operators: dict[str, Any] | None = None
    outputs: tuple[str, pd.DataFrame] | None = None  # under its title
    times: Times | None = None
    quantization: Quantization | None = None
    warnings: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
