"""The one look of all plots. Text and backgrounds take their colours from matplotlib's current style."""

import io
from functools import partial
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from inspector.render import palette
from inspector.render.text import printable, shortened

GRID: dict[str, Any] = {"color": palette.GREY, "alpha": 0.25}


class InlineFigure(Figure):
    """Shows itself in a notebook whichever backend pyplot has."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def axes_for(ax: Axes | None, width: float, height: float) -> tuple[Figure, Axes]:
    if ax is None:
        ax = pyplot.figure(figsize=(width, height), dpi=110, layout="constrained", FigureClass=InlineFigure).gca()
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    figure = ax.figure.figure
    vars(figure)["_repr_mimebundle_"] = partial(_close_once_shown, figure)
    return figure, ax


def _close_once_shown(figure: Figure, **_: object) -> None:
    """A notebook shows a cell's result, and then every open figure, so one that is both would appear twice."""
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)


def label(text: object, width: int = 48) -> str:
    """Text from a file, kept from being read as mathematics."""
    return shortened(printable(text), width, keep_end=True).replace("$", r"\$")
