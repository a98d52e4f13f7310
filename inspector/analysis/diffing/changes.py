"""Gathers the changes of every method, and judges them."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from inspector.analysis.diffing import latency
from inspector.analysis.diffing.aligning import Pair, align
from inspector.analysis.diffing.build import Build, Level, MethodRuns, shared_level
from inspector.exceptions import InspectorError
from inspector.mapping.links import CPU
from inspector.numerics.names import METRIC_TYPES, METRICS

MAX_SLOWDOWN = 0.1
_MEASURED = ("shape", "dtype", "status", *METRICS, "allowed", "differs")
_PART = ("node", "op", "module", "source")
_COLUMNS = {
    "operators": ("method", *_PART, "presence", "baseline_backend", "candidate_backend", "moved", *latency.COLUMNS),
    "latency": ("method", "baseline_runs", "candidate_runs", *latency.COLUMNS),
    "modules": ("method", "module", *latency.COLUMNS),
    "errors": ("method", "run", *_PART, "iteration", "output", *_MEASURED),
    "outputs": ("method", "run", "output", *_MEASURED),
}
_TYPES = {**METRIC_TYPES, "output": "Int64", "allowed": "float64", "differs": "boolean", "moved": "bool"}


@dataclass(frozen=True)
class Limits:
    """None leaves the default, and lets a check that cannot be made be skipped."""

    max_slowdown: float | None = None
    max_error: float | None = None
    max_fallbacks: int | None = None
    warmup: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0):
                raise InspectorError(f"{name} is {value!r}; give a number from 0 up")

    @property
    def slowdown(self) -> float:
        return MAX_SLOWDOWN if self.max_slowdown is None else self.max_slowdown


@dataclass(frozen=True)
class Changes:
    limits: Limits
    level: str
    operators: pd.DataFrame
    latency: pd.DataFrame
    modules: pd.DataFrame
    errors: pd.DataFrame
    outputs: pd.DataFrame
    notes: list[str]
    layers: list[str]

    @property
    def first_difference(self) -> "pd.Series[Any] | None":
        differing = self.errors[self.errors["differs"].fillna(False)]
        return pd.Series(differing.iloc[0].to_dict() | {"layers": self.layers}) if len(differing) else None

    @property
    def fallbacks(self) -> pd.DataFrame:
        """The operators that have left a delegate for the CPU."""
        return self.operators[self.operators["moved"] & (self.operators["candidate_backend"] == CPU)]


@dataclass
class Gatherer:
    limits: Limits
    level: str = "node"
    frames: dict[str, list[pd.DataFrame]] = field(default_factory=lambda: {name: [] for name in _COLUMNS})
    notes: dict[str, None] = field(default_factory=dict)
    layers: list[str] | None = None

    def add(self, old: MethodRuns, new: MethodRuns) -> None:
        self.level = level = shared_level(old, new)
        pairs = align(old.parts(level), new.parts(level), level)
        watch = latency.Stopwatch((old, new), self.limits.warmup, self.limits.slowdown)
        sides = [pair.old for pair in pairs], [pair.new for pair in pairs]
        times = watch.parts(level, [[part.name if part else None for part in side] for side in sides])
        found = {
            "operators": pd.concat([pd.DataFrame(map(_operator, pairs)), times], axis=1),
            "latency": watch.whole().assign(baseline_runs=watch.counts[0], candidate_runs=watch.counts[1]),
            "modules": watch.modules().rename_axis("module").reset_index(),
            **self._values((old, new), level, pairs),
        }
        for name, frame in found.items():
            self.frames[name].append(frame.assign(method=new.name or old.name))

    def changes(self) -> Changes:
        tables = {
            name: pd.concat([frame for frame in self.frames[name] if len(frame)] or [pd.DataFrame()], ignore_index=True)
            .reindex(columns=list(columns))
            .astype({column: kind for column, kind in _TYPES.items() if column in columns})
            for name, columns in _COLUMNS.items()
        }
        return Changes(self.limits, self.level, notes=list(self.notes), layers=self.layers or [], **tables)

    def _values(self, sides: tuple[MethodRuns, MethodRuns], level: Level, pairs: list[Pair]) -> dict[str, pd.DataFrame]:
        if not all(side.build.has_buffer and len(side.build.events.values.position) for side in sides):
            return {}
        from inspector.analysis.diffing.values import Comparer  # imports torch

        comparer = Comparer(sides, level, pairs, self.limits.max_error)
        comparer.compare_runs()
        self.notes |= comparer.notes
        self.layers = comparer.layers if self.layers is None else self.layers
        return {"errors": pd.DataFrame(comparer.tensors), "outputs": pd.DataFrame(comparer.outputs)}


def find_changes(baseline: Build, candidate: Build, limits: Limits) -> Changes:
    old, new = baseline.methods, candidate.methods
    twins = [(old[name], new[name]) for name in new if name in old]
    if len(old) == len(new) == 1:
        twins = [(*old.values(), *new.values())]  # type: ignore[list-item]
    if not twins:
        raise InspectorError(
            f"{candidate.events.name}: ran no method that {baseline.events.name} ran; give two dumps of one model, "
            "each with its record"
        )
    gatherer = Gatherer(limits)
    for side, methods, build in (("baseline", old, baseline), ("candidate", new, candidate)):
        lone = [name for name, method in methods.items() if not any(method in pair for pair in twins)]
        gatherer.notes |= {f"Only the {side} ran {name}.": None for name in lone}
        gatherer.notes |= {f"{build.events.salvage}.": None} if build.events.salvage else {}
    for pair in twins:
        gatherer.add(*pair)
    return gatherer.changes()


def _operator(pair: Pair) -> dict[str, Any]:
    old, new = (part and part.backend for part in (pair.old, pair.new))
    moved = bool(old and new and old != new)
    return pair.labels | {"presence": pair.presence, "baseline_backend": old, "candidate_backend": new, "moved": moved}
