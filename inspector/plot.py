"""Plots. Each returns a matplotlib Figure and takes `ax=`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inspector.exceptions import InspectorError
from inspector.views.bars import bars
from inspector.views.time_plots import breakdown_figure, timeline_figure

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from inspector.analysis.quantization.workshop import FloatSource
    from inspector.dump import Dump
    from inspector.results.comparison import Comparison

__all__ = ["bars", "breakdown", "error_map", "histogram", "impact", "timeline"]


def timeline(dump: Dump, run: int = 0, *, unit: str | None = None, ax: Axes | None = None) -> Figure:
    """One run's instructions along its clock, and below them what its delegates did."""
    if (slices := next(dump._timeline([dump._run(run).number]), None)) is None:
        raise InspectorError(f"run {run} has no timings to draw; choose another")
    return timeline_figure(slices, *dump._clock.conversion(unit), ax)


def breakdown(profile: pd.DataFrame, *, depth: int | None = None, top: int = 20, ax: Axes | None = None) -> Figure:
    """The time of the `top` modules, down to `depth`, on the CPU and in delegates, from `Dump.profile()`."""
    return breakdown_figure(profile, depth, top, ax)


def error_map(comparison: Comparison, *, ax: Axes | None = None) -> Figure:
    """Where the mismatches lie, in the first tensor of a comparison that has any."""
    from inspector.views.heat_map import heat_map

    return heat_map(*comparison._mapped(), ax)


def impact(quantizers: pd.DataFrame, *, top: int = 20, ax: Axes | None = None) -> Figure:
    """What the weights and the activations of the `top` layers cost, from the table of `Dump.quantization`."""
    from inspector.views.quantizer_plots import impact_by_layer

    return impact_by_layer(quantizers, top, ax)


def histogram(dump: Dump, node: str, *, float_model: FloatSource = None, ax: Axes | None = None) -> Figure:
    """The values that reach a quantizer on the first input, against its range. A layer means its costliest."""
    from inspector.views.quantizer_plots import histogram_against_range

    quantizer, tensor, grid = dump._workshop(float_model).arrival(node)
    return histogram_against_range(tensor, grid, f"{quantizer.layer}: {quantizer.kind}", ax)
