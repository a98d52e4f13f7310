"""Sorts a method's runs by the work that they did, so that many quick runs cannot hide a few slow ones."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from inspector.diffing.intervals import FEWEST_RUNS
from inspector.diffing.parts import MethodRuns
from inspector.exceptions import InspectorError
from inspector.ir.graph import Graph
from inspector.ir.recording import Recording, Run
from inspector.profiling.phases import phases

Shapes = tuple[tuple[int, ...], ...]  # of a run's inputs

_APART = 2  # times the median. A run that is so far from it in both dumps did other work, and did not just stall.


@dataclass(frozen=True)
class Workload:
    """Finished runs that did the same work, on the baseline and on the candidate."""

    runs: tuple[list[Run], list[Run]]
    phase: str | None = None
    inputs: str | None = None  # which of the phase's runs these are, in words; None if they are all
    shapes: list[dict[int, Shapes]] | None = None  # by side and run, if it pools several sizes


def workloads(sides: tuple[MethodRuns, MethodRuns]) -> list[Workload]:
    """By phase, then by the inputs' shapes, and then by length. One side may have no runs of a workload."""
    finished = [[run for run in side.runs if run.complete] for side in sides]
    phase_of = [phases(side.recording) for side in sides]
    if not all(side.runs[0].number in known for side, known in zip(sides, phase_of, strict=True)):
        phase_of = [{}, {}]
    names = dict.fromkeys(known.get(run.number) for runs, known in zip(finished, phase_of, strict=True) for run in runs)
    found: list[Workload] = []
    for phase in names or [None]:
        old, new = (
            [run for run in runs if known.get(run.number) == phase]
            for runs, known in zip(finished, phase_of, strict=True)
        )
        for sized in _by_shapes(Workload((old, new), phase), sides):
            found.extend(_by_length(sized))
    return found


def _by_shapes(whole: Workload, sides: tuple[MethodRuns, MethodRuns]) -> Iterator[Workload]:
    """Sizes with too few runs of their own are pooled, as those of a growing cache must be."""
    old, new = (_input_shapes(side, runs) for side, runs in zip(sides, whole.runs, strict=True))
    if old is None or new is None or max(len(set(old.values())), len(set(new.values()))) <= 1:
        yield whole
        return
    counts = Counter(old.values()), Counter(new.values())
    pools: dict[object, set[Shapes]] = {}
    for shapes in counts[0] | counts[1]:
        fewest = min(count[shapes] for count in counts)
        if fewest >= FEWEST_RUNS:
            key: object = shapes
        elif fewest:  # a prompt is not pooled with single tokens
            key = "few", tuple(size == 1 for shape in shapes for size in shape)
        else:
            key = "lone", shapes in counts[0]
        pools.setdefault(key, set()).add(shapes)
    for pool in pools.values():
        baseline = [run for run in whole.runs[0] if old[run.number] in pool]
        candidate = [run for run in whole.runs[1] if new[run.number] in pool]
        inputs = _described(pool) if len(pools) > 1 else None
        yield Workload((baseline, candidate), whole.phase, inputs, [old, new] if len(pool) > 1 else None)


def _by_length(whole: Workload) -> Iterator[Workload]:
    """For work that no shape shows: a dump with no inputs, or a branch that only some inputs take."""
    old, new = whole.runs
    if whole.shapes or min(len(old), len(new)) < 2 * FEWEST_RUNS:
        yield whole
        return
    count = min(len(old), len(new))
    ticks = np.array([[run.ticks for run in runs[:count]] for runs in (old, new)])
    median = np.quantile(ticks, 0.5, axis=1, keepdims=True, method="lower")
    kinds = {"long runs": (ticks > _APART * median).all(axis=0), "short runs": (ticks < median / _APART).all(axis=0)}
    kinds = {name: chosen for name, chosen in kinds.items() if chosen.sum() >= FEWEST_RUNS}
    if not kinds:
        yield whole
        return
    kinds["other runs"] = ~np.any(list(kinds.values()), axis=0)
    for name, chosen in kinds.items():
        places = np.flatnonzero(chosen)
        runs = [old[place] for place in places], [new[place] for place in places]
        yield Workload(runs, whole.phase, ", ".join(filter(None, [whole.inputs, name])))


def _input_shapes(side: MethodRuns, runs: list[Run]) -> dict[int, Shapes] | None:
    """By run, or None if they are not known. Each run's are sorted, since keywords come in any order."""
    found = {}
    for run in runs:
        shapes = _shapes_in_graph(side.recording, side.graph, run) if side.graph else _given_shapes(side.recording, run)
        if shapes is None:
            return None
        found[run.number] = tuple(sorted(shapes, reverse=True))
    return found


def _shapes_in_graph(recording: Recording, graph: Graph, run: Run) -> list[tuple[int, ...]] | None:
    specs = [graph.specs[name].shape for name in graph.inputs if name in graph.specs]
    dynamic = {size for shape in specs for size in shape if isinstance(size, str)}
    known = recording.sizes(run.number) if dynamic else {}
    if dynamic - known.keys():
        return _given_shapes(recording, run)
    return [tuple(known[size] if isinstance(size, str) else size for size in shape) for shape in specs]


def _given_shapes(recording: Recording, run: Run) -> list[tuple[int, ...]] | None:
    try:
        given = recording.inputs
    except InspectorError:  # inputs that do not fit must not stop a comparison of times
        return None
    if given is None:
        return None
    return [tuple(leaf.shape) for _, leaf in given.keyed(run.number) if hasattr(leaf, "shape")]


def _described(pool: set[Shapes]) -> str:
    first, last = (" ".join(str(list(shape)) for shape in shapes) for shapes in (min(pool), max(pool)))
    return first if len(pool) == 1 else f"{first} to {last}"
