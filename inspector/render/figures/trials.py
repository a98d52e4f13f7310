"""A repair's trials: what each leaves of the error, against what it costs."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from inspector.exceptions import InspectorError
from inspector.render import palette
from inspector.render.figures import style
from inspector.render.repair import Outcome

_COSTS = {"bytes": "size, MB", "time": "time of a run, ms"}


def trials_figure(outcome: Outcome, cost: str | None, ax: Axes | None) -> Figure:
    trials = outcome.trials.assign(bytes=outcome.trials["bytes"] / 1e6)
    if cost is None:  # the one in which they differ more
        spreads = {name: trials[name].max() / trials[name].min() for name in _COSTS if trials[name].gt(0).any()}
        cost = max(spreads, key=spreads.__getitem__, default="time")
    if cost not in _COSTS:
        raise InspectorError(f"{cost!r} is not a cost; choose {' or '.join(_COSTS)}")
    figure, ax = style.axes_for(ax, 9, 4.5)
    is_drawn = np.isfinite(trials["error"]) & trials[cost].notna()
    for position, row in enumerate(trials.to_dict("records")):
        colour = palette.BLUE if row["chosen"] else palette.GREY if position == 0 else palette.ORANGE
        name = style.label("no change" if position == 0 else row["change"], 60) + " (chosen)" * row["chosen"]
        if is_drawn[position]:
            ax.scatter(row[cost], row["error"], 70, colour, label=f"{position}  {name}", zorder=3)
            ax.annotate(str(position), (row[cost], row["error"]), (6, 4), textcoords="offset points", fontsize=9)
        else:
            reason = "not finite" if np.isinf(row["error"]) else "not measured"
            ax.scatter([], [], 40, colour, marker="x", label=f"{position}  {name}: {reason}")
    ax.axhline(outcome.goal, color=palette.VERMILION, linestyle="--", linewidth=1, label=f"goal, {outcome.goal:.6g}")
    figures = [*trials["error"][is_drawn], outcome.goal]
    if min(figures) > 0 and max(figures) > 20 * min(figures):
        ax.set_yscale("log")
    ax.set(xlabel=_COSTS[cost], ylabel=outcome.measure, xlim=(0, 1.1 * max(trials[cost][is_drawn], default=1)))
    ax.set_title(f"Each change that was run on the target: {outcome.verdict}", loc="left", fontsize=10)
    ax.grid(**style.GRID)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    return figure
