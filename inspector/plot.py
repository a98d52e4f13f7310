"""Plots. Each returns a matplotlib Figure and takes `ax=`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inspector.dump import Dump, session_of
from inspector.exceptions import InspectorError
from inspector.ir.names import completed
from inspector.profiling import memory as memory_tables
from inspector.render.diff import compared_figures
from inspector.render.figures.bars import bars
from inspector.render.figures.builds import builds_figure
from inspector.render.figures.memory import arena_figure
from inspector.render.figures.times import breakdown_figure, timeline_figure
from inspector.render.figures.tokens import tokens_figure

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from inspector.comparing.comparison import Comparison
    from inspector.quantization.analysis import FloatSource
    from inspector.regression import Diff

__all__ = [
    "bars",
    "breakdown",
    "diff",
    "error_map",
    "headroom",
    "histogram",
    "impact",
    "memory",
    "suggestions",
    "timeline",
    "tokens",
]


def timeline(dump: Dump, run: int = 0, *, unit: str | None = None, ax: Axes | None = None) -> Figure:
    """One run's instructions along its clock, and below them what its delegates did."""
    session = session_of(dump)
    if (slices := next(session.timeline([session.recording.checked_number(run)]), None)) is None:
        raise InspectorError(f"run {run} has no timings to draw; choose another")
    return timeline_figure(slices, *session.recording.clock.conversion(unit), ax)


def breakdown(profile: pd.DataFrame, *, depth: int | None = None, top: int = 20, ax: Axes | None = None) -> Figure:
    """The time of the `top` modules, down to `depth`, on the CPU and in delegates, from `Dump.profile()`."""
    return breakdown_figure(profile, depth, top, ax)


def error_map(comparison: Comparison, *, ax: Axes | None = None) -> Figure:
    """Where the mismatches lie, in the first tensor of a comparison that has any."""
    from inspector.comparing.comparison import outcomes_of
    from inspector.comparing.outcome import first_mismatches
    from inspector.render.figures.heat_map import heat_map

    return heat_map(*first_mismatches(outcomes_of(comparison)), ax)


def impact(quantizers: pd.DataFrame, *, top: int = 20, ax: Axes | None = None) -> Figure:
    """What the weights and the activations of the `top` layers cost, from the table of `Dump.quantization`."""
    from inspector.render.figures.quantizers import impact_by_layer

    return impact_by_layer(quantizers, top, ax)


def histogram(dump: Dump, node: str, *, float_model: FloatSource = None, ax: Axes | None = None) -> Figure:
    """The values that reach a quantizer on the first input, against its range. A layer means its costliest."""
    from inspector.render.figures.quantizers import histogram_against_range

    with session_of(dump).quantization(float_model) as analysis:
        quantizer, tensor, qparams = analysis.arrival(node)
    return histogram_against_range(tensor, qparams, f"{quantizer.layer}: {quantizer.kind}", ax)


def suggestions(changes: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    """The error that each change to the recipe would leave, from the table of `Dump.suggest_quantization`."""
    from inspector.render.figures.quantizers import changes_figure

    return changes_figure(changes, ax)


def headroom(layers: pd.DataFrame, *, top: int = 20, ax: Axes | None = None) -> Figure:
    """The `top` layers' largest values against float16's, from the table of `Dump.headroom`."""
    from inspector.render.figures.quantizers import headroom_figure

    return headroom_figure(layers, top, ax)


def tokens(
    dump: Dump, *, reference: str | None = None, float_model: FloatSource = None, ax: Axes | None = None
) -> Figure:
    """A language model's error by run and layer or, if it logged no tensors, each run's time."""
    return tokens_figure(session_of(dump).generation(reference, float_model), ax)


def memory(dump: Dump, method: str | None = None, *, ax: Axes | None = None) -> Figure:
    """A method's arena over its instructions; by default, the largest arena."""
    found = memory_tables.memory(session_of(dump).recording)
    largest = max(found.arenas, key=lambda name: sum(found.arenas[name].values()))
    return arena_figure(found, completed(method, found.arenas, "the program has no method") if method else largest, ax)


def diff(changes: Diff, *, ax: Axes | None = None) -> Figure:
    """The baseline beside the candidate, in time, in error against the float model, and in memory."""
    return builds_figure(compared_figures(changes.latency, changes.accuracy, changes.memory), ax)
