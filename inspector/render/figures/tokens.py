"""A language model's errors by token and layer or, with no tensors, its speed."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from inspector.profiling.phases import DECODE, PREFILL
from inspector.render import palette
from inspector.render.figures import style
from inspector.render.tokens import REFERENCES, colour_range, error_grid
from inspector.tokens.generation import Generation


def tokens_figure(found: Generation, ax: Axes | None) -> Figure:
    grid, runs = error_grid(found), found.runs
    if grid.isna().all(axis=None):
        return _speed(found, ax)
    figure, ax = style.axes_for(ax, 10, 1.8 + 0.19 * len(grid))
    low, high = colour_range(grid)
    colours = colormaps["Oranges"].with_extremes(bad=palette.GREY)
    image = ax.imshow(
        grid.clip(low, high), cmap=colours, norm=LogNorm(low, high), aspect="auto", interpolation="nearest"
    )
    figure.colorbar(image, ax=ax, label="accumulated relative L2 error", fraction=0.04)
    ax.set_yticks(range(len(grid)), [style.label(name) for name in grid.index], fontsize=7)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    numbers = dict(enumerate(runs["run"]))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda place, _: str(numbers.get(place, ""))))
    ax.set_xlabel("run")
    if len(differing := np.flatnonzero(~runs["top1_agrees"].fillna(True))):
        ax.plot(
            differing,
            [len(grid) - 1] * len(differing),
            "o",
            color="black",
            mec="white",
            ms=6,
            label="another token is chosen",
        )
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, fontsize=8, borderaxespad=0.2)
    ax.set_title(f"The device against {REFERENCES[found.reference]}", loc="left", fontsize=10)
    return figure


def _speed(found: Generation, ax: Axes | None) -> Figure:
    figure, ax = style.axes_for(ax, 9, 3.5)
    for phase, colour in ((PREFILL, palette.ORANGE), (DECODE, palette.BLUE)):
        if len(runs := found.runs[found.runs["phase"] == phase]):
            ax.bar(runs["run"], runs["duration"], color=colour, label=phase)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="run", ylabel=found.runs["unit"].iloc[0])
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize=8)
    return figure
