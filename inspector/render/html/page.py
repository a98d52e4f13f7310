"""What a report holds, from the top down."""

from base64 import b64encode
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import pandas as pd

from inspector.render import palette
from inspector.render.html.tables import table_columns
from inspector.render.text import CODE, SNIPPET, Card, printable

if TYPE_CHECKING:
    from jinja2 import Environment


@dataclass(frozen=True)
class ShownRun:
    operators: dict[str, Any] | None
    outputs: tuple[str, pd.DataFrame] | None  # under its title


@dataclass(frozen=True)
class Times:
    card: Card
    bars: dict[str, Any] | None
    table: pd.DataFrame
    unit: str
    timelines: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # each under its title


@dataclass(frozen=True)
class Quantization:
    cards: list[Card]
    bars: dict[str, Any]


@dataclass(frozen=True)
class Tokens:
    card: Card
    grid: dict[str, Any] | None


@dataclass(frozen=True)
class MemoryPart:
    cards: list[Card]  # each of these has one for each method
    arenas: list[dict[str, Any]]


@dataclass(frozen=True)
class Page:
    """A part that could not be made is None, and `unchecked` says why."""

    title: str
    info: Card
    diagnosis: Card | None = None
    diff: Card | None = None
    baseline: str | None = None
    runs: list[ShownRun] = field(default_factory=list)
    times: Times | None = None
    quantization: Quantization | None = None
    headroom: Card | None = None
    tokens: Tokens | None = None
    memory: MemoryPart | None = None
    warnings: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    unshown: list[str] = field(default_factory=list)  # what was checked, and has no room on the page


def summary_html(card: Card) -> str:
    """For a notebook: no script, and the colours of its theme."""
    return _for_notebook("summary", card)


def frame_html(cells: pd.DataFrame, faulty: list[bool], numbers: Collection[object], caption: str) -> str:
    """For a notebook. The cells are text already, and `numbers` names the columns to set to the right."""
    columns = [(name, cells[name].tolist(), name in numbers) for name in cells]
    return _for_notebook("frame", columns, faulty, caption)


def inline_html(cards: list[Card], page: str) -> str:
    """A whole page for a notebook, with the cards to show where it may not run."""
    return _for_notebook("report", cards, page)


def _for_notebook(macro: str, *arguments: Any) -> str:
    return str(getattr(_templates().get_template("notebook.html").module, macro)(*arguments))


def _cells(frame: pd.DataFrame) -> list[tuple[str, list[str], bool]]:
    return [(column["title"], column["texts"], bool(column["ranks"])) for column in table_columns(frame)]


def page_html(page: Page) -> str:
    from plotly.offline import get_plotlyjs

    tables = files("itables") / "html"  # DataTables, as one module
    modules = {path.name.removesuffix(".js"): path for path in (files(__package__) / "scripts").iterdir()}
    imports = {
        name: f"data:text/javascript;base64,{b64encode(path.read_bytes()).decode()}"
        for name, path in (modules | {"datatables": tables / "dt_bundle.js"}).items()
    }
    return (
        _templates()
        .get_template("report.html")
        .render(
            page=page,
            imports=imports,
            plotly=get_plotlyjs(),
            table_style=(tables / "dt_bundle.css").read_text(encoding="utf-8"),
            version=version("dump-inspector"),
        )
    )


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(CODE=CODE, SNIPPET=SNIPPET, palette=palette)
    environment.filters.update(cells=_cells, columns=table_columns, printable=printable)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment
