"""Examines every run, and gathers what was found."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap
from typing import Any

import pandas as pd

from inspector.accuracy.diagnosis import repeats
from inspector.accuracy.diagnosis.causes import remedy_for
from inspector.accuracy.diagnosis.nonfinite import NAN, NonfiniteStart
from inspector.accuracy.judging.judge import Check, Judge
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.run_results import Explanation, RunResults
from inspector.accuracy.stages.failure import failure_finding, unstarted_finding
from inspector.accuracy.stages.inputs import refusal_finding, size_finding
from inspector.accuracy.tables import as_table, check_of, error_row, labels
from inspector.backends.in_process import torch_backend
from inspector.backends.registry import target_for
from inspector.exceptions import option
from inspector.ir.finding import EXPORT, FAILURE, INPUT, KERNEL, PRECISION, Finding, Place
from inspector.ir.graph import Origin, Ref, common_module
from inspector.ir.recording import CONSTANT, Run
from inspector.ir.trace import DELEGATE, INSIDE_DELEGATE, Observation, Trace, ValueKey
from inspector.numerics.names import dtype_name
from inspector.progress import progress

HEALTHY, FAULTY, INCONCLUSIVE = "healthy", "faulty", "inconclusive"

_CULPRIT_TYPES = {"cause": "object", "evidence": "object", "impact": "float64", "layers": "object", "code": "object"}
_UNCHECKED = ("run", "instruction", "iteration", "node", "output", "op", "module", "reason")

COLUMNS = ("stage", "run", "instruction", "node", "op", "module", "source", "cause", "evidence", "remedy", "code")
_BEFORE_THE_RUN = (INPUT, EXPORT, PRECISION)  # the stages that come first; the others are in the order they happened


@dataclass(frozen=True)
class Findings:
    verdict: str
    rows: pd.DataFrame  # `table`, with the position among the culprits of each that is a kernel's
    culprits: pd.DataFrame
    first_nonfinite: "pd.Series[Any] | None"
    unstable: pd.DataFrame
    unchecked: pd.DataFrame
    notes: list[str]
    runs: int
    checked: int
    nan_in_output: bool
    methods: list[str | None]  # by run
    gaps: int  # how many of `unchecked` stand between the inputs and the outputs
    widest_bound: dict[str, Any] | None  # the labels of the output that was allowed the most, with `allowed`

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row a finding, earliest cause first."""
        return self.rows[list(COLUMNS)]

    @cached_property
    def grouped(self) -> list[pd.DataFrame]:
        """The rows of each fault, one for each run and pass in which it shows."""
        keys = []
        for row in self.rows.astype(object).where(self.rows.notna(), None).to_dict("records"):
            method = self.methods[row["run"]] if row["run"] in range(len(self.methods)) else None
            detail = self.culprits["output"][row["culprit"]] if row["stage"] == KERNEL else row["cause"]
            keys.append(repr((method, row["stage"], row["instruction"], row["node"], detail)))
        return [rows for _, rows in self.rows.groupby(pd.Series(keys, dtype=object), sort=False)]


def examine(results: RunResults) -> Findings:
    recording = results.recording
    examined = _Examination(results)
    for run in progress(recording.runs, "diagnosing", "run"):
        if run.method != CONSTANT:
            examined.add(run)
    examined.add_unstarted()
    rows = sorted(examined.findings, key=_rank)
    extras = pd.DataFrame(examined.culprits, columns=list(_CULPRIT_TYPES)).astype(_CULPRIT_TYPES)
    unchecked = pd.DataFrame(examined.unchecked, columns=_UNCHECKED)
    return Findings(
        verdict=FAULTY if rows else HEALTHY if examined.checked and not examined.gaps else INCONCLUSIVE,
        rows=pd.DataFrame(rows, columns=[*COLUMNS, "culprit"]).astype(
            dict.fromkeys(("run", "instruction", "culprit"), "Int64")
        ),
        culprits=pd.concat([as_table(examined.culprits), extras], axis=1),
        first_nonfinite=examined.first_nonfinite,
        unstable=pd.DataFrame(examined.repeats.rows, columns=repeats.COLUMNS),
        unchecked=unchecked.astype(dict.fromkeys(("instruction", "iteration", "output"), "Int64")),
        notes=list(dict.fromkeys([*examined.notes, *starmap(_narrow_note, examined.narrow_types.items())])),
        runs=len(recording.runs),
        checked=examined.checked,
        nan_in_output=examined.nan_in_output,
        methods=[run.method for run in recording.runs],
        gaps=examined.gaps,
        widest_bound=examined.widest_bound,
    )


def _narrow_note(backend: str | None, types: set[str]) -> str:
    coarsest = "bfloat16" if "bfloat16" in types else "float16"
    if backend == torch_backend("cpu", coarsest):  # the user asked for that type
        return f"Each layer is allowed the rounding of {coarsest}, which hides smaller faults."
    return (
        f"{backend} is off by as much as computing in {coarsest} explains, so it is judged at that precision, which "
        f"hides smaller faults. If it should compute in float32, say so with {option('precision')}."
    )


def _rank(row: dict[str, Any]) -> tuple[float, ...]:
    stage = _BEFORE_THE_RUN.index(row["stage"]) if row["stage"] in _BEFORE_THE_RUN else len(_BEFORE_THE_RUN)
    return stage, math.inf if row["run"] is None else row["run"], row["stage"] == FAILURE, row["instruction"] or 0


def _kernel_finding(observation: Observation, explanation: Explanation) -> Finding:
    """A delegate's fault has the place of a layer only if it can lie in no other."""
    cause, place = explanation.causes[observation.key], Place.observed(observation)
    layers, main = explanation.layers[observation.key], explanation.main_layers[observation.key]
    remedy = remedy_for(cause.name)
    if observation.kind == DELEGATE and main:
        place = replace(place, op=main.op, origin=main.origin)
    elif observation.kind == DELEGATE:
        place = replace(place, op=f"{observation.backend} delegate", origin=Origin(common_module(layers)))
        remedy = f"narrow it down with inspector.locate(model, inputs, on={target_for(observation.backend)})"
    return Finding(KERNEL, place, cause.name, cause.evidence, remedy)


class _Examination:
    """Turns each run's result into rows."""

    def __init__(self, results: RunResults) -> None:
        self._results, self._recording = results, results.recording
        self.culprits: list[dict[str, Any]] = []
        self.findings: list[dict[str, Any]] = []
        self.gaps = 0
        self.widest_bound: dict[str, Any] | None = None
        self.unchecked: list[dict[str, Any]] = []
        self.notes = [f"{self._recording.salvage}."] if self._recording.salvage else []
        self.first_nonfinite: pd.Series[Any] | None = None
        self.nan_in_output = False
        self.checked = 0
        self.narrow_types: dict[str | None, set[str]] = {}  # by backend
        self.repeats = repeats.Repeats(self._recording)

    def add(self, run: Run) -> None:
        if run.graph is None:
            return self._skip(run.number, "the record has no graph that is known to be its")
        if not run.has_values:
            self._add_without_values(run)
            if not run.complete and self._results.trace(run.number).error:
                return self._skip(run.number, "it stopped before its end")
            was_lost = self._recording.salvage
            return self._skip(run.number, "its tensors could not be salvaged" if was_lost else "it logged no tensors")
        trace, (result, explanation) = self._recording.trace(run.number), self._results.explained(run.number)
        self.nan_in_output |= NAN in explanation.output_kinds
        if explanation.suspicion:
            self.notes.append(explanation.suspicion.text)
            if explanation.suspicion.voids_run:
                return self._skip(run.number, "its tensors seem to be another run's")

        self.notes += explanation.notes
        self._count(trace, result.checks, explanation)
        self._add_culprits(trace, result.checks, explanation)
        for finding in explanation.findings:
            self._add_finding(run.number, finding)
        if self.first_nonfinite is None and explanation.nonfinite_start:
            self.first_nonfinite = self._nonfinite_row(trace, result.checks, explanation.nonfinite_start)
        elif self.first_nonfinite is None and any(explanation.output_kinds):
            self.notes.append("An output has NaN or Inf, and no logged operator shows where it starts.")
        if len(self._recording.runs) > 1:
            self.repeats.add(trace, result.checks, explanation.state_digest)
        return None

    def add_unstarted(self) -> None:
        """The calls that the runtime refused, and the methods that it may have failed to load."""
        inputs = self._recording.inputs
        refused = inputs.refused if inputs else {}
        for run, refusal in refused.items():
            self._add_finding(run, refusal_finding(*refusal))
        for method in self._recording.unstarted():
            self._add_finding(None, unstarted_finding(method, others_ran=bool(self._recording.runs or refused)))

    def _add_without_values(self, run: Run) -> None:
        """A run that failed shows that even in its timings."""
        if not run.complete:
            judge = Judge(trace := self._results.trace(run.number), Policy())
            judge.finish()
            self._add_finding(run.number, size_finding(trace))
            self._add_finding(run.number, failure_finding(trace, {} if trace.assumed else judge.at_failure))

    def _add_finding(self, run: int | None, finding: Finding | None) -> None:
        if finding:
            place, origin = finding.place, finding.place.origin
            where = place.instruction, place.node, place.op, origin.module, origin.source
            row = finding.stage, run, *where, finding.cause, finding.evidence, finding.remedy, origin.code
            self.findings.append(dict(zip(COLUMNS, row, strict=True)))

    def _skip(self, run: int, reason: str) -> None:
        self.unchecked.append({"run": run, "reason": reason})
        self.gaps += 1

    def _count(self, trace: Trace, checks: dict[ValueKey, Check], explanation: Explanation) -> None:
        """An output that was not logged is no gap: what reads it, or the run's result, is judged with it."""
        logged = [(one, check_of(trace, one, checks)) for one in trace.observations if one.kind != INSIDE_DELEGATE]
        if not trace.complete:
            self._skip(trace.run, "it stopped before its end")
        elif len(trace.outputs) != len(trace.graph.results):
            self._skip(trace.run, "its outputs were not logged")
        for observation, check in [*logged, *explanation.returned]:
            if check.reason:
                self.unchecked.append(labels(trace, observation) | {"reason": check.reason})
                self.gaps += not (observation.problem or check.is_waived) and observation.value in trace.graph.needed
            elif observation.tensor and observation.tensor.numel and check.faulty is not None:
                self.checked += 1
            is_widest = (self.widest_bound or {"allowed": -1})["allowed"] < check.allowed < math.inf
            if is_widest and observation.value in trace.graph.needed:
                self.widest_bound = labels(trace, observation) | {"allowed": check.allowed}
            if check.narrow_type:
                self.narrow_types.setdefault(observation.backend, set()).add(dtype_name(check.narrow_type))

    def _add_culprits(self, trace: Trace, checks: dict[ValueKey, Check], explanation: Explanation) -> None:
        judged = [(one, checks[key]) for key, one in trace.observed.items() if key in checks]
        for observation, check in (pair for pair in [*judged, *explanation.returned] if pair[1].faulty):
            key, cause = observation.key, explanation.causes[observation.key]
            self.culprits.append(
                self._row(trace, observation, checks)
                | {"introduced": check.introduced, "allowed": check.allowed, "faulty": True}
                | {"cause": cause.name, "evidence": cause.evidence, "impact": explanation.impacts.get(key[0], math.nan)}
                | {"layers": list(explanation.layers[key]), "code": observation.origin.code}
            )
            self._add_finding(trace.run, _kernel_finding(observation, explanation))
            self.findings[-1]["culprit"] = len(self.culprits) - 1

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
        accumulated = self._results.accumulated(trace.run)
        if observation in trace.observations:
            comparison = accumulated.observations.get(trace.observations.index(observation))
        else:  # the run only returned it
            comparison = accumulated.outputs[trace.graph.results.index(Ref(observation.key[0]))]
        return error_row(trace, observation, checks, comparison)
