"""Two builds side by side."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from inspector.render import palette
from inspector.render.figures import style


def builds_figure(rows: pd.DataFrame, ax: Axes | None) -> Figure:
    """`rows` are from `compared_figures`. Their units differ, so each pair is drawn against its larger side."""
    figure, ax = style.axes_for(ax, 9, 1.2 + 0.55 * len(rows))
    places, larger = np.arange(len(rows)), rows[["baseline", "candidate"]].max(axis=1)
    for side, colour, shift in (("baseline", palette.GREY, -0.2), ("candidate", palette.BLUE, 0.2)):
        bars = ax.barh(places + shift, (rows[side] / larger).fillna(0), 0.38, color=colour, label=side)
        ax.bar_label(bars, rows[f"{side}_text"], padding=4, fontsize=8)
    ax.set_yticks(places, [style.label(name) for name in rows["name"]], fontsize=9)
    ax.set(ylim=(len(rows) - 0.4, -0.6), xlim=(0, 1.15), xticks=[], xlabel="less is better")
    ax.spines["bottom"].set_visible(False)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize=8)
    return figure
