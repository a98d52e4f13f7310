"""A method's arena over time."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from inspector.profiling.memory import Memory
from inspector.render import palette
from inspector.render.figures import style
from inspector.render.memory import arena_rectangles
from inspector.render.text import byte_size


def arena_figure(found: Memory, method: str, ax: Axes | None) -> Figure:
    """Each tensor is a rectangle: as wide as its life, at its place in the arena."""
    rows, height = arena_rectangles(found, method)
    figure, ax = style.axes_for(ax, 11, 5.5)
    left, right = rows["first_instruction"].to_numpy(float) - 0.5, rows["last_instruction"].to_numpy(float) + 0.5
    bottom, top = rows["bottom"].to_numpy(), rows["bottom"].to_numpy() + rows["bytes"].to_numpy(float)
    corners = np.stack([[left, bottom], [right, bottom], [right, top], [left, top]]).transpose(2, 0, 1)
    width = right.max(initial=0.5) + 0.5
    # An outline would hide a rectangle that is no larger than it.
    outlines = np.where((right - left > width / 200) & (top - bottom > height / 100), 0.5, 0)
    for look, (name, colour) in palette.MEMORY.items():
        if (chosen := (rows["look"] == look).to_numpy()).any():
            ax.add_collection(
                PolyCollection(
                    list(corners[chosen]),
                    facecolor=colour,
                    edgecolor=ax.get_facecolor(),
                    linewidth=outlines[chosen],
                    label=name,
                )
            )
    for index in np.flatnonzero((right - left > width / 12) & (top - bottom > height / 30)):
        text = style.label(rows["label"].iloc[index], int((right[index] - left[index]) / width * 150))
        colour = "white" if rows["look"].iloc[index] == "state" else "black"
        x, y = corners[index].mean(0)
        ax.text(x, y, text, ha="center", va="center", fontsize=7, color=colour)
    peak = found.peaks[method]
    ax.axvline(
        peak.instruction,
        color=palette.VERMILION,
        linewidth=1,
        linestyle=":",
        label=f"the peak: {byte_size(peak.bytes)} of activations",
    )
    ax.set(xlim=(-0.5, width - 0.5), ylim=(0, height or 1), xlabel="instruction", ylabel="place in the arena")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(EngFormatter("B"))
    ax.set_title(style.label(f"The arena of {method}: {byte_size(height)}", 80), loc="left", fontsize=10, pad=22)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize=8, borderaxespad=0.2)
    return figure
