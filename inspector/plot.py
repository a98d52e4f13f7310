"""Plots. Each returns a matplotlib Figure and takes `ax=`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inspector.views.bars import bars

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from inspector.analysis.quantization.workshop import FloatSource
    from inspector.dump import Dump
    from inspector.results.comparison import Comparison

__all__ = ["bars", "error_map", "histogram", "impact"]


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
