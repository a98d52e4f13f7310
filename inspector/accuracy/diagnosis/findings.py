"""Examines every run, and gathers what was found."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from inspector.accuracy.diagnosis import repeats
from inspector.accuracy.diagnosis.by_output import blames_the_type
from inspector.accuracy.diagnosis.causes import UNKNOWN
from inspector.accuracy.diagnosis.explanation import Explanation, Explanations
from inspector.accuracy.diagnosis.float_loss import FloatLoss, float_loss
from inspector.accuracy.diagnosis.impact import Impact
from inspector.accuracy.diagnosis.nonfinite import NAN, NonfiniteStart
from inspector.accuracy.diagnosis.patterns import Cause
from inspector.accuracy.diagnosis.remedies import BY_MODULES, narrowing_remedy, remedy_for, with_step_known
from inspector.accuracy.judging.check import Check
from inspector.accuracy.judging.judge import judge_run
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.judging.suspects import Suspects
from inspector.accuracy.stages.conversion import module_finding
from inspector.accuracy.stages.failure import failure_finding
from inspector.accuracy.stages.inputs import refusal_finding, size_finding
from inspector.accuracy.tables import as_table, check_of, error_row, labels
from inspector.exceptions import option
from inspector.ir.arithmetic import Basis
from inspector.ir.experiment import Experiment
from inspector.ir.finding import EXPORT, FAILURE, INPUT, KERNEL, PRECISION, Finding
from inspector.ir.graph import Graph, Ref, enclosing
from inspector.ir.names import INSTRUCTION, MODULE, Name, place_named
from inspector.ir.recording import CONSTANT, Run
from inspector.ir.trace import INSIDE_DELEGATE, Observation, Trace, ValueKey
from inspector.ir.unknown import Need
from inspector.ir.words import Words
from inspector.numerics.names import dtype_name
from inspector.progress import progress

HEALTHY, FAULTY, INCONCLUSIVE = "healthy", "faulty", "inconclusive"

_CULPRIT_TYPES = {"cause": "object", "evidence": "object", "impact": "float64", "layers": "object", "code": "object"}
_UNCHECKED = ("run", "instruction", "iteration", "node", "output", "op", "module", "backend", "reason")

COLUMNS = (
    "stage",
    "run",
    "instruction",
    "node",
    "op",
    "module",
    "source",
    "cause",
    "evidence",
    "remedy",
    "code",
    "step",
)
# `culprit` is a kernel finding's position among the culprits, and `is_narrowed` whether its place is one layer.
# `ran` is whether its place got as far as a result.
_DETAILS = ("culprit", "is_narrowed", "points_to_repro", "ran")
_BEFORE_THE_RUN = (INPUT, EXPORT, PRECISION)  # the stages that come first; the others are in the order they happened


@dataclass(frozen=True)
class Findings:
    verdict: str
    rows: pd.DataFrame  # `table`, with the columns of `_DETAILS`
    culprits: pd.DataFrame
    first_nonfinite: "pd.Series[Any] | None"
    unstable: pd.DataFrame
    unchecked: pd.DataFrame
    searched: bool  # `locate` has made its search, so nothing is left for it to settle
    needs: dict[str, Need]  # for a reason in `unchecked`, what would let those be checked
    notes: list[str]
    runs: int
    checked: int
    nan_in_output: bool
    methods: list[str | None]  # by run
    gaps: int  # how many of `unchecked` stand between the inputs and the outputs
    draws: int  # how many of the others are random
    widest_bound: dict[str, Any] | None  # the labels of the output that was allowed the most, with `allowed`
    float_loss: FloatLoss | None  # of a quantized model
    words: Words

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row a finding, earliest cause first."""
        return self.rows[list(COLUMNS)]

    def at(self, name: Name, graphs: Iterable[Graph]) -> pd.DataFrame:
        """The `rows` of the node, the instruction or the module that a name stands for in any of the graphs."""
        # An export finding may be at a node that only an earlier graph has.
        places = {name, *(place for graph in graphs if (place := place_named(graph, name)))}

        def is_there(row: dict[Any, Any]) -> bool:
            layers = self.culprits["layers"][row["culprit"]] if row["stage"] == KERNEL else []
            modules = [module for layer in (row["module"] or "", *layers) for module in enclosing(layer)]
            own = [f"{INSTRUCTION}{row['instruction']}", row["node"], *(f"{MODULE}{module}" for module in modules)]
            return not places.isdisjoint(own)

        rows = self.rows.astype(object).where(self.rows.notna(), None).to_dict("records")
        return self.rows.loc[[is_there(row) for row in rows]]

    def with_experiments(self, experiments: Sequence[Experiment]) -> "Findings":
        """Each finding gets its step, and a cause if it had none."""
        rows, culprits = self.rows.copy(), self.culprits.copy()
        for experiment in experiments:
            place = experiment.place
            is_there = (rows["node"].fillna("") == (place.node or "")) & (
                rows["module"].fillna("") == (place.origin.module or "")
            )
            own = is_there & (rows["stage"] == experiment.stage)
            rows.loc[own, "step"] = experiment.step
            if experiment.step:
                rows.loc[own, "remedy"] = rows.loc[own, "remedy"].map(with_step_known)
            if experiment.cause and experiment.stage == KERNEL:
                own &= rows["cause"] == UNKNOWN
                rows.loc[own, ["cause", "evidence"]] = experiment.cause
                culprits.loc[rows.loc[own, "culprit"], ["cause", "evidence"]] = experiment.cause
        return replace(self, rows=rows, culprits=culprits)

    @cached_property
    def grouped(self) -> list[pd.DataFrame]:
        """The rows of each fault, one for each run and pass in which it shows."""
        keys = []
        for row in self.rows.astype(object).where(self.rows.notna(), None).to_dict("records"):
            method = self.methods[row["run"]] if row["run"] in range(len(self.methods)) else None
            detail = self.culprits["output"][row["culprit"]] if row["stage"] == KERNEL else row["cause"]
            keys.append(repr((method, row["stage"], row["instruction"], row["node"], detail)))
        return [rows for _, rows in self.rows.groupby(pd.Series(keys, dtype=object), sort=False)]


def examine(explanations: Explanations, *, searched: bool = False) -> Findings:
    """`searched` says that `locate` has made its search, so that a fault that is still wide is not sent back to it."""
    recording = explanations.results.recording
    examined = _Examination(explanations, searched)
    for run in progress(recording.runs, "diagnosing", "run"):
        if run.method != CONSTANT:
            examined.add(run)
    examined.add_unstarted()
    rows = sorted(examined.findings, key=_rank)
    extras = pd.DataFrame(examined.culprits, columns=list(_CULPRIT_TYPES)).astype(_CULPRIT_TYPES)
    unchecked = pd.DataFrame(examined.unchecked, columns=_UNCHECKED)
    return Findings(
        verdict=FAULTY if rows else HEALTHY if examined.checked and not examined.gaps else INCONCLUSIVE,
        rows=pd.DataFrame(rows, columns=[*COLUMNS, *_DETAILS]).astype(
            dict.fromkeys(("run", "instruction", "culprit"), "Int64")
            | dict.fromkeys(("is_narrowed", "points_to_repro", "ran"), "bool")
        ),
        culprits=pd.concat([as_table(examined.culprits), extras], axis=1),
        first_nonfinite=examined.first_nonfinite,
        unstable=pd.DataFrame(examined.repeats.rows, columns=repeats.COLUMNS),
        unchecked=unchecked.astype(dict.fromkeys(("instruction", "iteration", "output"), "Int64")),
        searched=searched,
        needs=examined.needs,
        notes=list(dict.fromkeys([*examined.notes, *examined.narrow_notes])),
        runs=len(recording.runs),
        checked=examined.checked,
        nan_in_output=examined.nan_in_output,
        methods=[run.method for run in recording.runs],
        gaps=examined.gaps,
        draws=examined.draws,
        widest_bound=examined.widest_bound,
        float_loss=float_loss(explanations),
        words=recording.words,
    )


def _narrow_note(backend: str | None, basis: Basis, dtype: str) -> str:
    allowance = f"is allowed the rounding of {dtype}, which hides smaller faults."
    if basis is Basis.STATED:
        return f"Each layer {allowance}"
    if basis is Basis.MEASURED:
        source = f"A test program shows that the target computes in {dtype}"
    else:
        source = f"{backend} may compute in {dtype} by default"
    return f"{source}, so it {allowance} If it should compute in float32, say so with {option('precision')}."


def _rank(row: dict[str, Any]) -> tuple[float, ...]:
    stage = _BEFORE_THE_RUN.index(row["stage"]) if row["stage"] in _BEFORE_THE_RUN else len(_BEFORE_THE_RUN)
    return stage, math.inf if row["run"] is None else row["run"], row["stage"] == FAILURE, row["instruction"] or 0


class _Examination:
    """Turns each run's result into rows."""

    def __init__(self, explanations: Explanations, searched: bool) -> None:
        self._explanations, self._searched = explanations, searched
        self._results, self._recording = explanations.results, explanations.results.recording
        self.culprits: list[dict[str, Any]] = []
        self.findings: list[dict[str, Any]] = []
        self.gaps = self.draws = 0
        self.widest_bound: dict[str, Any] | None = None
        self.unchecked: list[dict[str, Any]] = []
        self.needs: dict[str, Need] = {}
        self.notes = [f"{self._recording.salvage}."] if self._recording.salvage else []
        self.notes += self._recording.notes
        self.first_nonfinite: pd.Series[Any] | None = None
        self.nan_in_output = False
        self.checked = 0
        self.narrow_notes: dict[str, None] = {}
        self.repeats = repeats.Repeats(self._recording)

    def add(self, run: Run) -> None:
        if run.graph is None or not run.has_values:
            return self._add_unjudged(run)
        trace, explanation = self._recording.trace(run.number), self._explanations.of(run.number)
        self.nan_in_output |= NAN in explanation.output_kinds
        if explanation.suspicion:
            self.notes.append(explanation.suspicion.text)
        if explanation.is_void:
            return self._skip(run.number, "its tensors seem to be another run's", Need.MATCHING_TENSORS)

        self.notes += explanation.notes
        self._count(trace, explanation)
        self._add_culprits(trace, explanation)
        for finding in explanation.findings:
            self._add_finding(run.number, finding)
        if self.first_nonfinite is None and explanation.nonfinite_start:
            self.first_nonfinite = self._nonfinite_row(trace, explanation.checks, explanation.nonfinite_start)
        elif self.first_nonfinite is None and any(explanation.output_kinds) and trace.graph.has_dataflow:
            self.notes.append("An output has NaN or Inf, and no logged operator shows where it starts.")
        if len(self._recording.runs) > 1:
            self.repeats.add(trace, explanation.checks, explanation.state_digest)
        return None

    def add_unstarted(self) -> None:
        """The calls that the runtime refused, and the methods that it may have failed to load."""
        inputs = self._recording.inputs
        refused = inputs.refused if inputs else {}
        for run, refusal in refused.items():
            self._add_finding(run, refusal_finding(*refusal), began=False)
        for finding in self._recording.load_failures(others_ran=bool(self._recording.runs or refused)):
            self._add_finding(None, finding)

    def _add_unjudged(self, run: Run) -> None:
        """A run with no graph or no tensors may still show that it failed, or have findings of its own."""
        recording, trace = self._recording, Trace()
        shows_failure = not run.complete and (run.graph is not None or recording.is_own)
        if shows_failure or recording.is_own:
            trace = recording.trace(run.number, graph=run.graph is not None, tensors=run.has_values)
        if shows_failure:
            at_failure = {} if trace.assumed else judge_run(trace, Policy()).at_failure
            self._add_finding(run.number, size_finding(trace))
            self._add_finding(run.number, failure_finding(trace, at_failure))
        for finding in trace.findings:
            self._add_finding(run.number, finding)
        for reason in trace.unchecked:
            self._skip(run.number, reason)

        if shows_failure and trace.is_own:
            self._skip(run.number, "it stopped before its end")
        elif trace.is_own:
            if not trace.unchecked:
                self._skip(run.number, "it has no graph" if run.graph is None else "it has no tensors")
        elif run.graph is None:
            self._skip(run.number, "the record has no graph that is known to be its", Need.GRAPH)
        elif recording.salvage:
            self._skip(run.number, "its tensors could not be salvaged")
        else:
            self._skip(run.number, "it logged no tensors", Need.TENSORS)

    def _add_finding(self, run: int | None, finding: Finding | None, began: bool = True) -> None:
        if finding:
            place, origin = finding.place, finding.place.origin
            where = place.instruction, place.node, place.op, origin.module, origin.source
            row = finding.stage, run, *where, finding.cause, finding.evidence, finding.remedy, origin.code, ""
            details = {"is_narrowed": True, "points_to_repro": finding.points_to_repro}
            details["ran"] = began and finding.stage != FAILURE
            self.findings.append(dict(zip(COLUMNS, row, strict=True)) | details)

    def _skip(self, run: int, reason: str, need: Need | None = None) -> None:
        self._add_unchecked({"run": run}, reason, need)
        self.gaps += 1

    def _add_unchecked(self, labels: dict[str, Any], reason: str, need: Need | None) -> None:
        self.unchecked.append(labels | {"reason": reason})
        if need:
            self.needs[reason] = need

    def _count(self, trace: Trace, explanation: Explanation) -> None:
        """An output that was not logged is no gap: what reads it, or the run's result, is judged with it."""
        checks = explanation.checks
        logged = [(one, check_of(trace, one, checks)) for one in trace.observations if one.kind != INSIDE_DELEGATE]
        if not trace.complete:
            self._skip(trace.run, "it stopped before its end")
        elif len(trace.outputs) != len(trace.graph.results):
            self._skip(trace.run, "its outputs were not logged", Need.OUTPUTS)
        for reason in trace.unchecked:
            self._skip(trace.run, reason)
        for observation, check in [*logged, *explanation.returned]:
            if check.unknown:
                self._add_unchecked(labels(trace, observation), check.unknown.reason, check.unknown.need)
                self.gaps += not (observation.problem or check.is_waived) and observation.value in trace.graph.needed
                self.draws += check.unknown.is_arbitrary and any(node.info.may_draw for node in observation.nodes)
            elif observation.tensor and observation.tensor.numel and check.faulty is not None:
                self.checked += 1
            is_widest = (self.widest_bound or {"allowed": -1})["allowed"] < check.allowed < math.inf
            if is_widest and not check.unknown and observation.value in trace.graph.needed:
                self.widest_bound = labels(trace, observation) | {"allowed": check.allowed}
            basis = trace.arithmetic_of(observation.backend).basis
            if check.narrow_type and not self._results.policy.states_precision:
                self.narrow_notes[_narrow_note(observation.backend, basis, dtype_name(check.narrow_type))] = None

    def _add_culprits(self, trace: Trace, explanation: Explanation) -> None:
        checks, impacts = explanation.checks, self._explanations.impacts(trace.run)
        judged = [(one, checks[key]) for key, one in trace.observed.items() if key in checks]
        for observation, check in (pair for pair in [*judged, *explanation.returned] if pair[1].faulty):
            key, cause = observation.key, explanation.causes[observation.key]
            if blames_the_type(trace):
                self._add_finding(trace.run, module_finding(observation, cause.name, cause.evidence))
                continue
            self.culprits.append(
                self._row(trace, observation, checks)
                | {"introduced": check.introduced, "allowed": check.allowed, "faulty": True}
                | {"cause": cause.name, "evidence": cause.evidence, "impact": impacts.get(key[0], Impact()).share}
                | {"layers": list(explanation.suspects[key].modules), "code": observation.origin.code}
            )
            self._add_kernel_finding(trace, observation, cause, explanation.suspects[key])

    def _add_kernel_finding(self, trace: Trace, observation: Observation, cause: Cause, suspects: Suspects) -> None:
        """For the latest culprit."""
        if not trace.graph.has_dataflow:
            remedy = BY_MODULES
        elif suspects.is_narrowed or self._searched:
            remedy = remedy_for(cause.name, is_own=trace.is_own or self._searched)
        else:
            remedy = narrowing_remedy(observation.backend)
        finding = Finding(KERNEL, suspects.place, cause.name, cause.evidence, remedy.text, remedy.points_to_repro)
        self._add_finding(trace.run, finding)
        self.findings[-1] |= {"culprit": len(self.culprits) - 1, "is_narrowed": suspects.is_narrowed}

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
        if observation in trace.positions:
            comparison = accumulated.observations.get(trace.positions[observation])
        else:  # the run only returned it
            comparison = accumulated.outputs[trace.graph.results.index(Ref(observation.key[0]))]
        return error_row(trace, observation, checks, comparison)
