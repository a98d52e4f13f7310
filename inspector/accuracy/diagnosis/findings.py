"""Examines every run, and gathers what was found."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from inspector.accuracy.diagnosis import repeats
from inspector.accuracy.diagnosis.nonfinite import NAN, NonfiniteStart
from inspector.accuracy.judging.judge import Check
from inspector.accuracy.run_results import Explanation, RunResults
from inspector.accuracy.tables import as_table, check_of, error_row, labels
from inspector.ir.recording import CONSTANT, Run
from inspector.ir.trace import INSIDE_DELEGATE, Observation, Trace, ValueKey
from inspector.numerics.names import dtype_name
from inspector.progress import progress

HEALTHY, FAULTY, INCONCLUSIVE = "healthy", "faulty", "inconclusive"


_CULPRIT_TYPES = {"cause": "object", "evidence": "object", "impact": "float64", "layers": "object", "code": "object"}
_UNCHECKED = ("run", "instruction", "iteration", "node", "output", "op", "module", "reason")


@dataclass(frozen=True)
class Findings:
    verdict: str
    culprits: pd.DataFrame
    first_nonfinite: "pd.Series[Any] | None"
    unstable: pd.DataFrame
    unchecked: pd.DataFrame
    notes: list[str]
    runs: int
    checked: int
    nan_in_output: bool
    methods: list[str | None]  # by run

    @cached_property
    def by_culprit(self) -> list[pd.DataFrame]:
        """Each culprit's rows, one for each run and pass in which it is at fault."""
        methods = pd.Series([self.methods[run] for run in self.culprits["run"]], dtype=object)
        return [rows for _, rows in self.culprits.groupby([methods, "instruction", "node", "output"], sort=False)]


def examine(results: RunResults) -> Findings:
    recording = results.recording
    examined = _Examination(results)
    for run in progress(recording.runs, "diagnosing", "run"):
        if run.method != CONSTANT:
            examined.add(run)
    extras = pd.DataFrame(examined.culprits, columns=list(_CULPRIT_TYPES)).astype(_CULPRIT_TYPES)
    unchecked = pd.DataFrame(examined.unchecked, columns=_UNCHECKED)
    return Findings(
        verdict=FAULTY if examined.culprits else HEALTHY if examined.checked else INCONCLUSIVE,
        culprits=pd.concat([as_table(examined.culprits), extras], axis=1),
        first_nonfinite=examined.first_nonfinite,
        unstable=pd.DataFrame(examined.repeats.rows, columns=repeats.COLUMNS),
        unchecked=unchecked.astype(dict.fromkeys(("instruction", "iteration", "output"), "Int64")),
        notes=list(dict.fromkeys(examined.notes)),
        runs=len(recording.runs),
        checked=examined.checked,
        nan_in_output=examined.nan_in_output,
        methods=[run.method for run in recording.runs],
    )


class _Examination:
    """Turns each run's result into rows."""

    def __init__(self, results: RunResults) -> None:
        self._results, self._recording = results, results.recording
        self.culprits: list[dict[str, Any]] = []
        self.unchecked: list[dict[str, Any]] = []
        self.notes = [f"{self._recording.salvage}."] if self._recording.salvage else []
        self.first_nonfinite: pd.Series[Any] | None = None
        self.nan_in_output = False
        self.checked = 0
        self.repeats = repeats.Repeats(self._recording)

    def add(self, run: Run) -> None:
        if run.graph is None:
            return self._skip(run.number, "the record has no graph that is known to be its")
        if not run.has_values:
            was_lost = self._recording.salvage
            return self._skip(run.number, "its tensors could not be salvaged" if was_lost else "it logged no tensors")
        trace, (result, explanation) = self._recording.trace(run.number), self._results.explained(run.number)
        self.nan_in_output |= NAN in explanation.output_kinds
        if explanation.suspicion:
            self.notes.append(explanation.suspicion.text)
            if explanation.suspicion.voids_run:
                return self._skip(run.number, "its tensors seem to be another run's")

        self._count(trace, result.checks)
        self.culprits += self._culprits(trace, result.checks, explanation)
        if self.first_nonfinite is None and explanation.nonfinite_start:
            self.first_nonfinite = self._nonfinite_row(trace, result.checks, explanation.nonfinite_start)
        elif self.first_nonfinite is None and any(explanation.output_kinds):
            self.notes.append("An output has NaN or Inf, and no logged operator shows where it starts.")
        if len(self._recording.runs) > 1:
            self.repeats.add(trace, result.checks, explanation.state_digest)
        return None

    def _skip(self, run: int, reason: str) -> None:
        self.unchecked.append({"run": run, "reason": reason})

    def _count(self, trace: Trace, checks: dict[ValueKey, Check]) -> None:
        observations = [one for one in trace.observations if one.kind != INSIDE_DELEGATE]
        if not trace.complete:
            self._skip(trace.run, "it stopped before its end")
        elif not observations:
            self._skip(trace.run, "it logged only the model's outputs")
        for observation in observations:
            check = check_of(trace, observation, checks)
            if check.reason:
                self.unchecked.append(labels(trace, observation) | {"reason": check.reason})
            elif observation.tensor and observation.tensor.numel:
                self.checked += 1
            if check.narrow_type:
                self.notes.append(
                    f"{observation.backend} is off by as much as computing in {dtype_name(check.narrow_type)} "
                    "explains. It may do that by default, so it is judged at that precision, which hides "
                    "smaller faults. If it should compute in float32, state that precision."
                )

    def _culprits(self, trace: Trace, checks: dict[ValueKey, Check], explanation: Explanation) -> list[dict[str, Any]]:
        return [
            self._row(trace, observation, checks)
            | {
                "cause": explanation.causes[key].name,
                "evidence": explanation.causes[key].evidence,
                "impact": explanation.impacts.get(key[0], math.nan),
                "layers": list(explanation.layers[key]),
                "code": observation.origin.code,
            }
            for key, observation in trace.observed.items()
            if key in explanation.causes
        ]

    def _nonfinite_row(self, trace: Trace, checks: dict[ValueKey, Check], start: NonfiniteStart) -> "pd.Series[Any]":
        extras = {
            "nonfinite_kind": start.kind,
            "in_reference": self._results.accumulated(trace.run).nonfinite.get(start.observation.key),
            "comes_from": start.given,
            "first_node": start.node.name,
            "first_module": start.node.origin.module,
            "first_source": start.node.origin.source,
        }
        table = as_table([self._row(trace, trace.observed[start.observation.key], checks)])
        return table.join(pd.DataFrame([extras], dtype=object)).iloc[0]

    def _row(self, trace: Trace, observation: Observation, checks: dict[ValueKey, Check]) -> dict[str, Any]:
        """It replays the reference, which only a run with a finding needs."""
        accumulated = self._results.accumulated(trace.run).observations
        return error_row(trace, observation, checks, accumulated.get(trace.observations.index(observation)))
