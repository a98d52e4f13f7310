"""Tables and numbers for a terminal. Text from a file never reaches it as a control sequence."""

import math
import re
import textwrap
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from tabulate import tabulate

from inspector.exceptions import worded

WIDTH = 100

_NARROWEST, _MOST_LAYERS = 8, 12
_PATHS = ("module", "layer", "name", "caller", "node", "source")
_LAYER_NUMBER = re.compile(r"\d+(?=\.(?!py\b))")  # as in layers.17.mlp and layer2.conv, but not in qwen2.py


class Text(str):
    """A string that a notebook or a prompt shows as it would be printed."""

    def __repr__(self) -> str:
        return str(self)


def printable(text: object) -> str:
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))


def first_line(error: BaseException) -> str:
    """Of another library's error, for a message of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    return f"{type(error).__name__}: {textwrap.shorten(lines[0], 300, placeholder=' …').rstrip('.')}"


def reason(error: BaseException) -> str:
    """Says why another library failed. A compiler wraps its reason in errors that only name its stages."""
    while inner := error.__cause__ or getattr(error, "inner_exception", None):
        error = inner
    return re.sub(r"\x1b\[[\d;]*m", "", first_line(error))


def paragraph(text: str, lead: str = "") -> str:
    """Wrapped to `WIDTH`, hanging from `lead`."""
    hanging = " " * len(lead)
    return textwrap.fill(printable(text), WIDTH, initial_indent=lead, subsequent_indent=hanging, break_on_hyphens=False)


def number(value: float) -> str:
    if math.isnan(value):
        return "-"
    if math.isinf(value) or value == 0 or 1e-3 <= abs(value) < 1e3:
        return f"{value:.3g}" if abs(value) < 999.5 else f"{value:,.0f}"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.1e}"


def digits(value: object) -> str:
    """Enough to tell two float32 numbers apart."""
    return f"{value:.8g}" if isinstance(value, float) else str(value)


def percent(share: float) -> str:
    return "-" if math.isnan(share) else "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def byte_size(count: Any) -> str:
    """In decimal units."""
    if pd.isna(count):
        return "unknown"
    power = min((len(str(abs(int(count)))) - 1) // 3, 3)
    return f"{number(count / 1000**power)} {('B', 'kB', 'MB', 'GB')[power]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short_op(op: Any) -> Any:
    """An operator's name without namespace and overload, where it has both."""
    match = re.fullmatch(r"\w+\._?(?:native_)?(\w+?)(?:_legit_no_training)?\.\w+", op) if isinstance(op, str) else None
    return match[1] if match else op


def short_source(source: Any) -> Any:
    return re.split(r"[/\\]", source)[-1] if isinstance(source, str) else source


def module_name(module: Any) -> Any:
    return "(model)" if isinstance(module, str) and not module else module


def layer_list(modules: list[str]) -> str:
    if len(modules) <= _MOST_LAYERS:
        return ", ".join(map(module_name, modules))
    first, last = (", ".join(map(module_name, part)) for part in (modules[:3], modules[-3:]))
    return f"{first}, {len(modules) - 6:,} more, {last}"


def cell(value: Any) -> str:
    if isinstance(value, tuple):
        return "x".join(map(str, value)) or "scalar"
    if isinstance(value, list):
        return ", ".join(map(cell, value))
    if pd.isna(value):
        return "-"
    return number(value) if isinstance(value, float) else printable(value)


def shortened(text: str, width: int, keep_end: bool) -> str:
    """Unless it keeps its end, a name keeps its start and its last few characters, which may be a number."""
    if len(text) <= width:
        return text
    tail = width - 1 if keep_end else 3
    return text[: width - 1 - tail] + "…" + text[-tail:]


def short_path(path: str, width: int) -> str:
    """Keeps a path's end and, as far as they fit, the numbers of the layers before that: "…17…attn.q_proj"."""
    if len(path) <= width:
        return path
    numbers = list(_LAYER_NUMBER.finditer(path))
    for cut in range(len(path) - width + 1, len(path)):
        splits_a_number = any(match.start() < cut < match.end() for match in numbers)
        text = "…".join(["", *(match[0] for match in numbers if match.start() < cut), path[cut:].lstrip(".")])
        if len(text) <= width and not splits_a_number:
            return text
    return shortened(path, width, keep_end=True)


def fitted(text: str, column: object, width: int) -> str:
    """A cell of that column, cut where it loses least."""
    return short_path(text, width) if column in _PATHS else shortened(text, width, keep_end=False)


def table(frame: pd.DataFrame, right: Collection[str] = ()) -> str:
    """Fits `WIDTH` by cutting the widest text columns. Numbers, and the columns named, are set to the `right`."""
    cells = {str(name): [cell(value) for value in frame[name].tolist()] for name in frame}
    right = {*right, *frame.select_dtypes("number")}
    widths = {name: max([len(name), *map(len, column)]) for name, column in cells.items()}
    for _ in range(sum(widths.values()) + 2 * (len(widths) - 1) - WIDTH):
        if cuttable := [name for name in cells if name not in right and widths[name] > max(_NARROWEST, len(name))]:
            widths[max(cuttable, key=widths.__getitem__)] -= 1
    # The heading goes in as rows, because tabulate pads real headers.
    columns = [
        [name, "-" * widths[name], *(fitted(text, name, widths[name]) for text in column)]
        for name, column in cells.items()
    ]
    alignment = ["right" if name in right else "left" for name in cells]
    return tabulate(zip(*columns, strict=True), tablefmt="plain", disable_numparse=True, colalign=alignment)


def readable(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with its labels in their short forms."""
    forms = {"op": short_op, "source": short_source, "module": module_name, "share": percent}
    return frame.assign(**{name: frame[name].map(form) for name, form in forms.items() if name in frame})


def top_rows(frame: pd.DataFrame, top: int, right: tuple[str, ...] = ("share",)) -> str:
    """`top` 0 shows every row."""
    shown = frame.head(top or len(frame))
    hidden = len(frame) - len(shown)
    rest = f"\n… and {hidden:,} more{worded('', '; --top 0 shows all')}" if hidden else ""
    return table(readable(shown), right=right) + rest


CODE = "code"  # the label of a fact that is a line of the model's source
SNIPPET = "snippet"  # and of one that is lines to paste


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


def card_text(card: Card, top: int, right: tuple[str, ...] = ()) -> str:
    """A card with no verdict. Code is printed as it is, to be pasted."""
    sections = [paragraph(card.headline)] if card.headline else []
    for entry in card.entries:
        lines = [paragraph(entry.title)] if entry.title else []
        for label, text in entry.facts:
            is_code = label == SNIPPET
            lines += (
                ["", *map(printable, text.split("\n"))]
                if is_code
                else [paragraph(text, f"   {label}: " if label else "   ")]
            )
        sections.append("\n".join(lines))
    sections += [f"{paragraph(title)}:\n{top_rows(rows, top, right)}" for title, rows in card.tables]
    return "\n\n".join(filter(None, [*sections, "\n".join(paragraph(note, "Note: ") for note in card.notes)]))
