"""What changed between two dumps."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from inspector.diffing.changes import Changes
from inspector.diffing.limits import Limits, Share
from inspector.dump import Dump, session_of
from inspector.exceptions import public
from inspector.io.source import Location
from inspector.render import frames
from inspector.render.diff import diff_card, diff_text
from inspector.render.html.page import summary_html

if TYPE_CHECKING:
    from inspector.quantization.analysis import FloatSource


@public
def diff(
    baseline: Dump | Location,
    candidate: Dump | Location,
    *,
    max_slowdown: Share | None = None,
    max_error: Share | None = None,
    max_fallbacks: int | None = None,
    warmup: int = 0,
    max_memory_growth: Share | None = None,
    float_model: "FloatSource" = None,
) -> "Diff":
    """Lines up two dumps, or what `load` makes of two paths, by graph node or by module.

    Write a share as 0.05 or "5%". A bare 5 is refused.

    Args:
        max_slowdown: a run is a regression if it is surely slower by more than this share; 0.1 by default.
        max_error: the relative L2 distance allowed between tensors; by default, it goes by their narrowest type.
            Without it, a new quantization recipe is judged by its distance from the float model.
        max_fallbacks: how many operators may move from a delegate to the CPU; any number by default.
        warmup: how many of each method's first runs to leave out of the times.
        max_memory_growth: the share by which a method's weights or its arena may grow; any by default.
        float_model: as for `Dump.errors`, where the records lack the float weights.
    """
    limits = Limits.stated(max_slowdown, max_error, max_fallbacks, warmup, max_memory_growth)
    old = session_of(baseline)
    return Diff(session_of(candidate).changes_from(old, limits, float_model))


class Diff:
    """What changed from a baseline to a candidate. It prints as a short report; docs/regression.md has the columns."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    def __repr__(self) -> str:
        return diff_text(self._changes)

    def _repr_html_(self) -> str:
        return summary_html(diff_card(self._changes))

    @property
    def verdict(self) -> str:
        """One of "passed", "regressed" and "inconclusive"."""
        return self._changes.verdict

    @property
    def latency(self) -> pd.DataFrame:
        """The run time of each method, phase and size of inputs, and its change with a 99% confidence interval."""
        return self._changes.latency

    @property
    def modules(self) -> pd.DataFrame:
        """The same for each module's self time."""
        return self._changes.modules

    @property
    def operators(self) -> pd.DataFrame:
        """Every node or module of either side: whether both have it, where it ran, and its time."""
        return frames.shown(self._changes.operators, frames.CHANGED_OPERATORS)

    @property
    def outputs(self) -> pd.DataFrame:
        """The candidate's outputs against the baseline's."""
        return frames.shown(self._changes.outputs, frames.CHANGED_VALUES)

    @property
    def errors(self) -> pd.DataFrame:
        """The same for every logged tensor, in the order that the candidate made them."""
        return frames.shown(self._changes.errors, frames.CHANGED_VALUES)

    @property
    def accuracy(self) -> pd.DataFrame:
        """Each side's error against the float model, where both are quantized or narrow forms of one."""
        return self._changes.accuracy

    @property
    def memory(self) -> pd.DataFrame:
        """Each side's bytes by kind, where both have their programs."""
        return self._changes.memory

    @property
    def first_difference(self) -> "pd.Series[Any] | None":
        """The first row of `errors` that `differs`, with the `layers` between it and the tensors that agree."""
        return self._changes.first_difference

    @property
    def notes(self) -> list[str]:
        """What was assumed or left out."""
        return self._changes.notes
