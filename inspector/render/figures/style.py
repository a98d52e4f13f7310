"""The one look of all plots."""

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from inspector.render.text import printable, shortened


class InlineFigure(Figure):
    """Shows itself in a notebook without pyplot, which would keep it alive and draw it twice."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def axes_for(ax: Axes | None, width: float, height: float) -> tuple[Figure, Axes]:
    if ax is None:
        ax = InlineFigure(figsize=(width, height), dpi=110, layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax.figure.figure, ax


def label(text: object, width: int = 48) -> str:
    """Text from a file, kept from being read as mathematics."""
    return shortened(printable(text), width, keep_end=True).replace("$", r"\$")
