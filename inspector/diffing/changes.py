"""Gathers the changes of every method, and judges them."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from inspector.diffing import latency
from inspector.diffing.aligning import ADDED, BOTH, REMOVED, Match, align
from inspector.diffing.drift import FASTER, SLOWER, UNCLEAR, UNSURE
from inspector.diffing.finishing import Finishing, finishing
from inspector.diffing.latency import TOO_FEW
from inspector.diffing.limits import Limits
from inspector.diffing.parts import Build, Level, MethodRuns, methods_of, shared_level
from inspector.diffing.tolerances import FURTHER, NO_TENSOR, OTHER_INPUTS
from inspector.diffing.workloads import workloads
from inspector.exceptions import InspectorError
from inspector.ir.memory import ARENA, STATE, WEIGHTS
from inspector.ir.recording import Recording
from inspector.ir.trace import CPUS
from inspector.ir.words import EXECUTORCH_WORDS, Words
from inspector.numerics.names import METRIC_TYPES, METRICS
from inspector.profiling.memory import memory
from inspector.profiling.profile import Query, profile

PASSED, REGRESSED, INCONCLUSIVE = "passed", "regressed", "inconclusive"

Result = Literal["passed", "failed", "inconclusive", "skipped"]
_MEASURED = ("shape", "dtype", "status", *METRICS, "allowed", "differs", "region", "region_rel_l2", "region_allowed")
_PART = ("node", "op", "module", "source")
_COLUMNS = {
    "operators": ("method", *_PART, "presence", "baseline_backend", "candidate_backend", "moved", *latency.COLUMNS),
    "latency": ("method", "baseline_runs", "candidate_runs", *latency.COLUMNS, "best_change", "drift"),
    "modules": ("method", "module", *latency.COLUMNS),
    "errors": ("method", "run", *_PART, "iteration", "output", *_MEASURED),
    "outputs": ("method", "run", "output", *_MEASURED),
    "accuracy": ("method", "baseline", "candidate", "status", "decides", "region"),
    "memory": ("method", "kind", "baseline", "candidate", "change"),
}
_TYPES = {**METRIC_TYPES, "output": "Int64", "allowed": "float64", "differs": "boolean", "moved": "bool"}
_TYPES |= {"decides": "bool", "region": "object", "region_rel_l2": "float64", "region_allowed": "float64"}


@dataclass(frozen=True)
class Changes:
    limits: Limits
    words: Words
    level: str
    operators: pd.DataFrame
    latency: pd.DataFrame
    modules: pd.DataFrame
    errors: pd.DataFrame
    outputs: pd.DataFrame
    accuracy: pd.DataFrame
    memory: pd.DataFrame
    notes: list[str]
    layers: list[str]
    finishing: list[Finishing]
    lacks_buffer: bool  # both logged tensors, and one cannot read them
    lacks_graph: bool  # some runs are not lined up by node
    expects_graph: bool  # both came with a record

    @property
    def first_difference(self) -> "pd.Series[Any] | None":
        differing = self.errors[self.errors["differs"].fillna(False)]
        return pd.Series(differing.iloc[0].to_dict() | {"layers": self.layers}) if len(differing) else None

    @property
    def fallbacks(self) -> pd.DataFrame:
        """The operators that have left a delegate for the CPU."""
        return self.operators[self.operators["moved"] & self.operators["candidate_backend"].isin(CPUS)]

    # A check that cannot be made is skipped only if the dumps were not made for it, and the user set no limit for it.

    @property
    def runs_result(self) -> Result:
        if any(method.is_worse for method in self.finishing):
            return "failed"
        never_ran = any(method.shared_crashes and not method.baseline for method in self.finishing)
        return "inconclusive" if never_ran else "passed"

    @property
    def time_results(self) -> list[Result]:
        """One for each row of `latency`."""
        results: dict[str, Result] = {
            SLOWER: "failed",
            FASTER: "passed",
            UNCLEAR: "passed",
            TOO_FEW: self._unmade(self.limits.max_slowdown),
        }
        return [results.get(status, "inconclusive") for status in self.latency["status"]]

    @property
    def uncompared_outputs(self) -> pd.DataFrame:
        """Those that should have been comparable."""
        return self.outputs[self.outputs["status"].isin([OTHER_INPUTS, NO_TENSOR])]

    @property
    def values_result(self) -> Result:
        rows = pd.concat([table[["method", "differs"]] for table in (self.outputs, self.errors)])
        deciding = self.accuracy[self.accuracy["decides"]]
        is_further = (deciding["status"] == FURTHER).any()
        if is_further or rows["differs"][~rows["method"].isin(deciding["method"])].any():
            return "failed"
        if self.lacks_buffer or len(self.uncompared_outputs):
            return "inconclusive"
        if rows["differs"].isna().all():
            return "inconclusive" if len(rows) else self._unmade(self.limits.max_error)
        return "passed"

    @property
    def gated_memory(self) -> pd.DataFrame:
        """State is gated apart, since it need not lie in the arena."""
        kinds, sizes = self.memory["kind"], self.memory[["baseline", "candidate"]]
        has_state = (kinds == STATE) & (sizes.fillna(1) > 0).any(axis=1)
        return self.memory[kinds.isin([WEIGHTS, ARENA]) | has_state]

    @property
    def memory_result(self) -> Result:
        limit, changes = self.limits.max_memory_growth, self.gated_memory["change"]
        if limit is None:
            return "passed"
        if (changes > limit).any():
            return "failed"
        return "inconclusive" if changes.empty or changes.isna().any() else "passed"

    @property
    def operators_result(self) -> Result:
        most = self.limits.max_fallbacks
        if most is not None and self.level == "node" and len(self.fallbacks) > most:
            return "failed"
        needs_graph = most is not None or self.expects_graph
        return "inconclusive" if needs_graph and self.lacks_graph else "passed"

    @property
    def verdict(self) -> str:
        results = {self.runs_result, *self.time_results, self.values_result, self.operators_result, self.memory_result}
        if "failed" in results:
            return REGRESSED
        return INCONCLUSIVE if "inconclusive" in results else PASSED

    def _unmade(self, limit: float | None) -> Result:
        """A diff that could check nothing at all must not pass."""
        times_checked = self.latency["low"].notna().any()
        values_checked = self.outputs["differs"].notna().any() or self.errors["differs"].notna().any()
        any_limit = replace(self.limits, warmup=0) != Limits()
        return "skipped" if limit is None and (times_checked or values_checked or any_limit) else "inconclusive"


@dataclass
class _ChangeTables:
    limits: Limits
    words: Words
    level: str = "node"
    frames: dict[str, list[pd.DataFrame]] = field(default_factory=lambda: {name: [] for name in _COLUMNS})
    notes: dict[str, None] = field(default_factory=dict)
    layers: list[str] | None = None
    finishing: list[Finishing] = field(default_factory=list)
    lacks_buffer: bool = False
    lacks_graph: bool = False
    expects_graph: bool = False

    def add(self, old: MethodRuns, new: MethodRuns) -> None:
        self.level = level = shared_level(old, new)
        pairs = align(old.parts(level), new.parts(level), level)
        self.lacks_graph |= level != "node"
        self.finishing.append(finishing(new.name or old.name, old.runs, new.runs))
        timed = [
            latency.TimeComparison((old, new), workload, self.limits.warmup, self.limits.slowdown)
            for workload in workloads((old, new))
        ]
        times_of = max(timed, key=_interest)  # an operator has one row, so it has the times of one workload
        sides = [pair.old for pair in pairs], [pair.new for pair in pairs]
        times = times_of.parts(level, [[part.name if part else None for part in side] for side in sides])
        found = {
            "operators": pd.concat([pd.DataFrame(map(_operator, pairs)), times], axis=1),
            "latency": pd.DataFrame([one.whole for one in timed]),
            "modules": times_of.modules().rename_axis("module").reset_index(),
            **self._values((old, new), level, pairs),
        }
        for name, frame in found.items():
            self.frames[name].append(frame.assign(method=new.name or old.name))

    def changes(self) -> Changes:
        frames = {
            name: pd.concat([frame for frame in self.frames[name] if len(frame)] or [pd.DataFrame()], ignore_index=True)
            .reindex(columns=list(columns))
            .astype({column: kind for column, kind in _TYPES.items() if column in columns})
            for name, columns in _COLUMNS.items()
        }
        return Changes(
            self.limits,
            self.words,
            self.level,
            notes=list(self.notes),
            layers=self.layers or [],
            finishing=self.finishing,
            lacks_buffer=self.lacks_buffer,
            lacks_graph=self.lacks_graph,
            expects_graph=self.expects_graph,
            **frames,
        )

    def _values(
        self, sides: tuple[MethodRuns, MethodRuns], level: Level, pairs: list[Match]
    ) -> dict[str, pd.DataFrame]:
        if not all(any(run.has_values for run in side.runs) for side in sides):
            return {}
        if not all(side.recording.has_tensors for side in sides):
            self.lacks_buffer = True
            return {}
        from inspector.diffing.values import ValueComparison

        values = ValueComparison(sides, level, pairs, self.limits.max_error)
        values.compare_runs()
        self.notes |= values.notes
        self.layers = values.layers if self.layers is None else self.layers
        found = {"errors": pd.DataFrame(values.tensors), "outputs": pd.DataFrame(values.outputs)}
        if values.accuracy and values.accuracy.problem:
            self.notes[f"Which is closer to float cannot be said, as {values.accuracy.problem}."] = None
        elif values.accuracy and (row := values.accuracy.row()):
            found["accuracy"] = pd.DataFrame([row | {"decides": row["decides"] and self.limits.max_error is None}])
        return found

    def add_memory(self, baseline: Recording, candidate: Recording) -> None:
        """Of the methods that both programs have, whether or not they ran."""
        if not (baseline.has_program and candidate.has_program):
            return
        try:
            old, new = (memory(side).table("kind") for side in (baseline, candidate))
        except InspectorError as error:
            self.notes[f"Memory is not compared: {error}."] = None
            return
        if old["method"].nunique() == new["method"].nunique() == 1:
            old["method"] = new["method"]
        table = old.rename(columns={"bytes": "baseline"}).merge(new.rename(columns={"bytes": "candidate"}))
        before, after = table["baseline"].astype(float), table["candidate"].astype(float)
        self.frames["memory"].append(table.assign(change=(after / before - 1).mask(after == before, 0)))


def find_changes(old_build: Build, new_build: Build, limits: Limits) -> Changes:
    baseline, candidate = old_build.recording, new_build.recording
    if (baseline.totals is None) != (candidate.totals is None):
        raise InspectorError("a table of operator times cannot be lined up with a dump; give two of a kind")
    if baseline.totals is not None:
        return _changes_in_totals(profile(baseline, Query()), profile(candidate, Query()), limits)
    old, new = methods_of(old_build), methods_of(new_build)
    twins = [(old[name], new[name]) for name in new if name in old]
    if len(old) == len(new) == 1:
        twins = [(*old.values(), *new.values())]  # type: ignore[list-item]
    if not twins and new and not candidate.has_failure:
        raise InspectorError(
            f"{candidate.name}: ran no method that {baseline.name} ran; give two dumps of one model, "
            "each with its record"
        )
    if not old:
        raise InspectorError(f"{baseline.name}: has no run; give a baseline that ran")
    tables = _ChangeTables(limits, candidate.words, expects_graph=baseline.expects_graph and candidate.expects_graph)
    paired = {method for pair in twins for method in pair}
    for name, method in old.items():
        if method not in paired:
            tables.finishing.append(finishing(name, method.runs, []))
    for name, method in new.items():
        if method not in paired:
            tables.finishing.append(finishing(name, [], method.runs))
            tables.notes[f"Only the candidate ran {name or 'one method'}."] = None
    tables.notes |= {f"{side.salvage}.": None for side in (baseline, candidate) if side.salvage}
    for pair in twins:
        tables.add(*pair)
    tables.add_memory(baseline, candidate)
    return tables.changes()


def _interest(timed: latency.TimeComparison) -> tuple[bool, bool, bool, float]:
    """A workload that is slower comes first, and then the one that takes most of the time."""
    row = timed.whole
    total = np.nan_to_num(row["candidate"] * row["candidate_runs"])
    return row["status"] == SLOWER, row["status"] == UNSURE, pd.notna(row["low"]), total


def _operator(pair: Match) -> dict[str, Any]:
    old, new = (part and part.backend for part in (pair.old, pair.new))
    moved = bool(old and new and old != new)
    return pair.labels | {"presence": pair.presence, "baseline_backend": old, "candidate_backend": new, "moved": moved}


def _changes_in_totals(baseline: pd.DataFrame, candidate: pd.DataFrame, limits: Limits) -> Changes:
    """Each is a profile by op. Operators are compared by the mean of one call, as the runs may differ in number."""
    old, new = (_by_type(profile) for profile in (baseline, candidate))
    table = pd.concat([old.add_suffix("_old"), new.add_suffix("_new")], axis=1)
    in_old, in_new = table.index.isin(old.index), table.index.isin(new.index)
    operators = pd.DataFrame(
        {
            "op": table.index,
            "presence": np.select([in_old & in_new, in_new], [BOTH, ADDED], REMOVED),
            "baseline_backend": table["backend_old"],
            "candidate_backend": table["backend_new"],
            "moved": in_old & in_new & (table["backend_old"] != table["backend_new"]),
            "baseline": table["mean_old"],
            "candidate": table["mean_new"],
        }
    )
    totals = {"baseline": [old["self_time"].sum(skipna=False)], "candidate": [new["self_time"].sum(skipna=False)]}
    tables = _ChangeTables(limits, EXECUTORCH_WORDS, "operator type", lacks_graph=True)
    tables.notes["The times are totals over all that was profiled, and for an operator the mean of a call."] = None
    for name, frame in (("operators", operators), ("latency", pd.DataFrame(totals))):
        change = frame["candidate"] / frame["baseline"] - 1
        tables.frames[name].append(frame.assign(unit=candidate["unit"].iloc[0], change=change, status=TOO_FEW))
    return tables.changes()


def _by_type(profile: pd.DataFrame) -> pd.DataFrame:
    groups = profile.astype({"count": float}).groupby("op", sort=False)
    table = groups[["self_time", "count"]].sum().where(groups[["self_time", "count"]].count().eq(groups.size(), axis=0))
    cores = groups["backend"].agg(lambda names: ", ".join(sorted(set(names.dropna()))))
    return table.assign(mean=table["self_time"] / table["count"], backend=cores)
