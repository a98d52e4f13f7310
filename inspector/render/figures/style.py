"""The one look of all plots. Text and backgrounds take their colours from matplotlib's current style."""

import io
import sys
from functools import partial
from typing import Any

import numpy as np
from matplotlib import pyplot, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubplotParams
from matplotlib.gridspec import GridSpec

from inspector.exceptions import InspectorError
from inspector.render import palette
from inspector.render.text import printable, short_path

GRID: dict[str, Any] = {"color": palette.GREY, "alpha": 0.25}

_WINDOWLESS = ("agg", "cairo", "pdf", "pgf", "ps", "svg")  # backends
_PANEL_WIDTH = 6.5  # inches, for each of several plots side by side


class InlineFigure(Figure):
    """Shows itself in a notebook whichever backend pyplot has."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def axes_for(ax: Axes | None, width: float, height: float) -> tuple[Figure, Axes]:
    """Axes for a plot that looks best at this size, in inches."""
    if ax is None:
        _close_oldest()
        ax = pyplot.figure(figsize=(width, height), dpi=110, layout="constrained", FigureClass=InlineFigure).gca()
    elif isinstance(ax, Axes):
        _make_room(ax, width, height)
    else:
        raise InspectorError(
            f"ax= takes one matplotlib Axes, and was given a {type(ax).__name__}; "
            "after figure, axes = plt.subplots(1, 2), give axes[0]"
        )
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    figure = ax.figure.figure
    vars(figure)["_repr_mimebundle_"] = partial(_close_once_shown, figure)
    return figure, ax


def room_of(ax: Axes) -> tuple[float, float]:
    """The width and height, in inches, that axes have for themselves and their labels."""
    width, height = np.array(ax.figure.bbox.size) / ax.figure.dpi
    place = ax.get_subplotspec()
    if place is None:
        return width * ax.get_position().width, height * ax.get_position().height
    grid = place.get_gridspec()
    across = np.array(grid.get_width_ratios(), float)
    down = np.array(grid.get_height_ratios(), float)
    return width * across[place.colspan].sum() / across.sum(), height * down[place.rowspan].sum() / down.sum()


def _make_room(ax: Axes, width: float, height: float) -> None:
    """By default, a figure has no room for names beside its axes. A size or a layout that the user chose stays."""
    figure, place = ax.figure, ax.get_subplotspec()
    if place is None or not isinstance(figure, Figure):
        return
    grid = place.get_gridspec()
    size = figure.get_size_inches()
    if list(size) == list(rcParams["figure.figsize"]):
        needed = max(width, _PANEL_WIDTH * grid.ncols / len(place.colspan)), height * grid.nrows / len(place.rowspan)
        figure.set_size_inches(*np.maximum(size, needed))
    is_adjusted = vars(figure.subplotpars) != vars(SubplotParams())
    if figure.get_layout_engine() is None and not is_adjusted and all(map(_is_in_plain_grid, figure.axes)):
        figure.set_layout_engine("tight")  # unlike "constrained", it lets the user go on to call tight_layout()


def _is_in_plain_grid(ax: Axes) -> bool:
    place = ax.get_subplotspec()
    grid = place.get_topmost_subplotspec().get_gridspec() if place else None
    return isinstance(grid, GridSpec) and not grid.locally_modified_subplot_params()


def _close_oldest() -> None:
    """Keeps a loop of plots within the number of open figures that pyplot allows. A closed one can still be saved.

    A notebook shows it first, as it would have at the end of the cell. A window is left for the user to close.
    """
    numbers, most = pyplot.get_fignums(), rcParams["figure.max_open_warning"]
    if not 0 < most <= len(numbers) or not (_is_inline() or pyplot.get_backend().lower() in _WINDOWLESS):
        return
    ours = [figure for figure in map(pyplot.figure, numbers) if isinstance(figure, InlineFigure)]
    for figure in ours[: len(numbers) - most + 1]:
        if _is_inline():
            sys.modules["IPython.display"].display(figure)
        pyplot.close(figure)


def _is_inline() -> bool:
    return "inline" in pyplot.get_backend()


def _close_once_shown(figure: Figure, **_: object) -> None:
    """A notebook shows a cell's result, and then every open figure, so one that is both would appear twice."""
    if _is_inline():
        pyplot.close(figure)


def label(text: object, width: int = 48) -> str:
    """Text from a file, kept from being read as mathematics."""
    return short_path(printable(text), width).replace("$", r"\$")
