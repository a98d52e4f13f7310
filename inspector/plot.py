"""Plots. Each returns a matplotlib Figure, which is pyplot's unless you give `ax=`.

Those that draw a table also take the Dump, and then ask it for that table.
"""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

import pandas as pd

from inspector.dump import Dump, session_of
from inspector.exceptions import InspectorError, public
from inspector.ir.names import completed
from inspector.numerics.names import METRICS
from inspector.profiling import memory as memory_tables
from inspector.profiling.profile import TIMES
from inspector.regression import Diff
from inspector.render.diff import compared_figures
from inspector.render.figures.bars import bars_figure
from inspector.render.figures.builds import builds_figure
from inspector.render.figures.memory import arena_figure
from inspector.render.figures.times import breakdown_figure, timeline_figure
from inspector.render.figures.tokens import tokens_figure
from inspector.session import Session

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from inspector.comparing.comparison import Comparison
    from inspector.quantization.analysis import FloatSource
    from inspector.repairing.result import Repair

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
    "trials",
]

_ERROR_COLUMNS = (*METRICS, "introduced", "allowed")
_PROFILE_COLUMNS = (*TIMES, "share", "count")
_COLUMNS_OF = {
    "errors": _ERROR_COLUMNS,
    "profile": _PROFILE_COLUMNS,
    "quantization": ("impact", "sqnr_db", "clipped"),
    "memory": ("bytes",),
}


@public
def bars(frame: pd.DataFrame | Dump, metric: str, *, ax: Axes | None = None, log: bool | None = None) -> Figure:
    """Draws a numeric column of an error table or a profile, in the table's order.

    Up to 60 rows are all named, if `ax` has the room. Of more, the faulty ones are named or, if there are none, the
    worst. Cosine and PCC are drawn as their distance from 1. The axis is logarithmic where errors span decades, unless
    `log` says otherwise.
    """
    if isinstance(frame, pd.DataFrame) and metric in list(frame.columns):
        return bars_figure(frame, metric, ax, log)
    if isinstance(frame, Dump) and metric in (*_ERROR_COLUMNS, *_PROFILE_COLUMNS):
        return bars_figure(frame.errors() if metric in _ERROR_COLUMNS else frame.profile(), metric, ax, log)
    if not isinstance(frame, Dump | pd.DataFrame):
        raise _needs("a Dump, or one of its tables", frame)
    raise _no_column(frame, metric)


@public
def timeline(dump: Dump, run: int = 0, *, unit: str | None = None, ax: Axes | None = None) -> Figure:
    """One run's instructions along its clock, and below them what its delegates did."""
    session = _session(dump)
    if (slices := next(session.timeline([session.recording.checked_number(run)]), None)) is None:
        raise InspectorError(f"run {run} has no timings to draw; choose another")
    return timeline_figure(slices, *session.recording.clock.conversion(unit), ax)


@public
def breakdown(
    profile: pd.DataFrame | Dump, *, depth: int | None = None, top: int = 20, ax: Axes | None = None
) -> Figure:
    """The time of the `top` modules, down to `depth`, on the CPU and in delegates, from `Dump.profile()`."""
    return breakdown_figure(_table(profile, Dump.profile), depth, top, ax)


@public
def error_map(comparison: Comparison, *, ax: Axes | None = None) -> Figure:
    """Where the mismatches lie, in the first tensor of a comparison that has any."""
    from inspector.comparing.comparison import Comparison, outcomes_of
    from inspector.comparing.outcome import first_mismatches
    from inspector.render.figures.heat_map import heat_map

    if not isinstance(comparison, Comparison):
        raise _needs("what compare() returns", comparison)
    return heat_map(*first_mismatches(outcomes_of(comparison)), ax)


@public
def impact(quantizers: pd.DataFrame | Dump, *, top: int = 20, ax: Axes | None = None) -> Figure:
    """What the weights and the activations of the `top` layers cost, from the table of `Dump.quantization`."""
    from inspector.render.figures.quantizers import impact_by_layer

    return impact_by_layer(_table(quantizers, Dump.quantization), top, ax)


@public
def histogram(dump: Dump, node: str, *, float_model: FloatSource = None, ax: Axes | None = None) -> Figure:
    """The values that reach a quantizer on the first input, against its range. A layer means its costliest."""
    from inspector.render.figures.quantizers import histogram_against_range

    with _session(dump).quantization(float_model) as analysis:
        quantizer, tensor, qparams = analysis.arrival(node)
    return histogram_against_range(tensor, qparams, f"{quantizer.layer}: {quantizer.kind}", ax)


@public
def suggestions(changes: pd.DataFrame | Dump, *, ax: Axes | None = None) -> Figure:
    """The error that each change to the recipe would leave, from the table of `Dump.suggest_quantization`."""
    from inspector.render.figures.quantizers import changes_figure

    return changes_figure(_table(changes, Dump.suggest_quantization), ax)


@public
def headroom(layers: pd.DataFrame | Dump, *, top: int = 20, ax: Axes | None = None) -> Figure:
    """The `top` layers' largest values against float16's, from the table of `Dump.headroom`."""
    from inspector.render.figures.quantizers import headroom_figure

    return headroom_figure(_table(layers, Dump.headroom), top, ax)


@public
def tokens(
    dump: Dump, *, reference: str | None = None, float_model: FloatSource = None, ax: Axes | None = None
) -> Figure:
    """A language model's error by run and layer or, if it logged no tensors, each run's time."""
    return tokens_figure(_session(dump).generation(reference, float_model), ax)


@public
def memory(dump: Dump, method: str | None = None, *, ax: Axes | None = None) -> Figure:
    """A method's arena over its instructions; by default, the largest arena."""
    found = memory_tables.memory(_session(dump).recording)
    largest = max(found.arenas, key=lambda name: sum(found.arenas[name].values()))
    return arena_figure(found, completed(method, found.arenas, "the program has no method") if method else largest, ax)


@public
def diff(changes: Diff, *, ax: Axes | None = None) -> Figure:
    """The baseline beside the candidate, in time, in error against the float model, and in memory."""
    if not isinstance(changes, Diff):
        raise _needs("what diff() returns", changes)
    return builds_figure(compared_figures(changes.latency, changes.accuracy, changes.memory), ax)


@public
def trials(repair: Repair, *, cost: str | None = None, ax: Axes | None = None) -> Figure:
    """Each trial's error against its `cost`: "bytes" or "time", and by default the one in which they differ more."""
    from inspector.render.figures.trials import trials_figure
    from inspector.repairing.result import Repair, outcome_of

    if not isinstance(repair, Repair):
        raise _needs("what repair() returns", repair)
    return trials_figure(outcome_of(repair), cost, ax)


def _no_column(given: pd.DataFrame | Dump, metric: object) -> InspectorError:
    if isinstance(given, Dump):
        known = [*_ERROR_COLUMNS, *_PROFILE_COLUMNS]
        problem = f"a dump has no metric {metric!r}"
        choices = f"its errors have {', '.join(_ERROR_COLUMNS)}, and its times {', '.join(_PROFILE_COLUMNS)}"
    else:
        known = [str(name) for name in given.select_dtypes("number")]
        problem = f"the table has no numeric column {metric!r}"
        choices = f"choose from {', '.join(known)}"
    for question, columns in _COLUMNS_OF.items():
        if metric in columns:
            return InspectorError(f"{problem}; plot the table from {question}(), which has it")
    near = difflib.get_close_matches(str(metric).lower(), known, n=1)
    return InspectorError(f"{problem}{f' (did you mean {near[0]}?)' if near else ''}; {choices}")


def _table(given: object, question: Callable[[Dump], pd.DataFrame]) -> pd.DataFrame:
    if isinstance(given, Dump):
        return question(given)
    if not isinstance(given, pd.DataFrame):
        raise _needs(f"a Dump, or its table from {question.__name__}()", given)
    return given


def _session(given: object) -> Session:
    if not isinstance(given, Dump | str | os.PathLike | bytes):
        raise _needs("the Dump itself, as load() returns it", given)
    return session_of(given)


def _needs(what: str, given: object) -> InspectorError:
    kind = "DataFrame" if isinstance(given, pd.DataFrame) else type(given).__name__
    return InspectorError(f"this plot needs {what}, and was given a {kind}")
