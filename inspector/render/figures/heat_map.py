"""An error map as a picture."""

import math

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from inspector.render.error_planes import Plane, lay_out
from inspector.render.figures import style

_MOST_CELLS, _ACROSS = 128, 4


def heat_map(actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor, ax: Axes | None) -> Figure:
    layout = lay_out(actual, expected, wrong)
    across = min(len(layout.planes), _ACROSS) or 1
    down = math.ceil(len(layout.planes) / across) or 1
    figure, ax = style.axes_for(ax, max(8, 3 * across), 1.2 + 2.8 * down)
    ax.set_axis_off()
    hit = layout.items_hit
    title = f"{sum(hit)} of {len(hit)} batch items have errors" if len(hit) > 1 else "Where the errors lie"
    ax.set_title(title if layout.planes else "No element is wrong", loc="left", fontsize=11)
    notes = [layout.foot, *(f"Not shown: {text}" for text in layout.left_out)]
    ax.text(0, 0, "\n".join(notes), transform=ax.transAxes, va="top", fontsize=8)
    for index, plane in enumerate(layout.planes):
        row, column = divmod(index, across)
        _draw(ax.inset_axes(((column + 0.1) / across, 1 - (row + 0.88) / down, 0.66 / across, 0.76 / down)), plane)
    return figure


def _draw(ax: Axes, plane: Plane) -> None:
    """White is right. NaN and Inf are black."""
    cells, block = plane.pooled(_MOST_CELLS, _MOST_CELLS)
    is_count, peak = plane.kind == "counts", plane.peak or 1
    image = ax.imshow(
        np.ma.masked_invalid(cells.numpy()),
        cmap=colormaps["Oranges" if is_count else "RdBu_r"].with_extremes(bad="black"),
        vmin=0 if is_count else -peak,
        vmax=peak,
        extent=(-0.5, cells.shape[1] * block[1] - 0.5, cells.shape[0] * block[0] - 0.5, -0.5),
        aspect="auto",
        interpolation="nearest",
    )
    what = {"counts": "wrong channels", "differences": "actual - expected", "flips": "flips"}[plane.kind]
    ax.set_title(": ".join(filter(None, [plane.title, what])), loc="left", fontsize=8)
    scale = ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    for axes in (ax, scale.ax):
        axes.tick_params(labelsize=7)
