"""Fills the templates. They escape all text, and the page's policy forbids it any request."""

from base64 import b64encode
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import TYPE_CHECKING

from inspector.views import palette
from inspector.views.card import CODE, Card
from inspector.views.html.page import Page
from inspector.views.html.tables import table_columns
from inspector.views.text import printable

if TYPE_CHECKING:
    from jinja2 import Environment


def summary_html(card: Card) -> str:
    """For a notebook: no script, and the colours of its theme."""
    return _templates().get_template("summary.html").render(card=card)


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
    environment.globals.update(CODE=CODE, palette=palette)
    environment.filters.update(columns=table_columns, printable=printable)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment
