"""What changed between two dumps."""

from inspector.analysis.diffing.changes import Limits, find_changes
from inspector.analysis.diffing.totals import changes_in_totals
from inspector.dump import Dump
from inspector.exceptions import InspectorError
from inspector.formats.source import Location
from inspector.loading import load
from inspector.op_statistics import OpStatistics
from inspector.results.diff import Diff


def diff(
    baseline: Dump | Location,
    candidate: Dump | Location,
    *,
    max_slowdown: float | None = None,
    max_error: float | None = None,
    max_fallbacks: int | None = None,
    warmup: int = 0,
) -> Diff:
    """Lines up two dumps, or what `load` makes of two paths, by graph node or by module.

    Args:
        max_slowdown: a run is a regression if it is surely slower by more than this share; 0.1 by default.
        max_error: the relative L2 distance allowed between tensors; by default, it goes by their narrowest type.
        max_fallbacks: how many operators may move from a delegate to the CPU; any number by default.
        warmup: how many of each method's first runs to leave out of the times.
    """
    limits = Limits(max_slowdown, max_error, max_fallbacks, warmup)
    old, new = (side if isinstance(side, Dump) else load(side) for side in (baseline, candidate))
    if isinstance(old, OpStatistics) != isinstance(new, OpStatistics):
        raise InspectorError("a table of operator times cannot be lined up with a dump; give two of a kind")
    if isinstance(old, OpStatistics):
        return Diff(changes_in_totals(old.profile(), new.profile(), limits))
    return Diff(find_changes(old._build, new._build, limits))
