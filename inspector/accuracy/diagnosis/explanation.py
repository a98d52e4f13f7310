"""Explains a run as it is judged: each culprit's cause, suspects and impact, and what the other stages found."""

from dataclasses import dataclass, field, replace

from inspector.accuracy.diagnosis.causes import likely_cause
from inspector.accuracy.diagnosis.impact import Fault, Impact, impact
from inspector.accuracy.diagnosis.nonfinite import NonfiniteStart, find_start, output_kinds
from inspector.accuracy.diagnosis.patterns import Cause
from inspector.accuracy.diagnosis.stage_findings import stage_findings
from inspector.accuracy.diagnosis.stale import OlderTensors
from inspector.accuracy.diagnosis.suspicions import Suspicion, suspect
from inspector.accuracy.judging.check import Check
from inspector.accuracy.judging.judge import Judgement, OnOutput
from inspector.accuracy.judging.output import JudgedOutput
from inspector.accuracy.judging.suspects import Suspects, suspects_of
from inspector.accuracy.run_results import RunResults
from inspector.accuracy.stages.export import ExportCheck
from inspector.ir.finding import Finding, Note
from inspector.ir.trace import Observation, ValueKey
from inspector.numerics.metrics import digest

# Each impact is a replay, so only a run's first culprits get one.
MOST_IMPACTS = 16


@dataclass(frozen=True)
class Explanation:
    """What a diagnosis needs of one run. It holds no tensors. A run that a suspicion voids has only the first part."""

    checks: dict[ValueKey, Check]
    causes: dict[ValueKey, Cause]
    suspects: dict[ValueKey, Suspects]
    suspicion: Suspicion | None
    output_kinds: list[str | None]  # NaN or Inf, for each output that has one
    state_digest: bytes  # of the mutable buffers before the run

    returned: list[tuple[Observation, Check]] = field(default_factory=list)  # as in the judgement
    nonfinite_start: NonfiniteStart | None = None
    findings: list[Finding] = field(default_factory=list)  # of every stage but the kernels'
    notes: list[Note] = field(default_factory=list)

    @property
    def is_void(self) -> bool:
        return bool(self.suspicion and self.suspicion.voids_run)


class Explanations:
    """Explains each of a recording's runs once, and keeps the explanations."""

    def __init__(self, results: RunResults) -> None:
        self.results = results
        self._export = ExportCheck(results.recording)
        self._kept: dict[int, Explanation] = {}
        self._impacts: dict[int, dict[str, Impact]] = {}
        self._unmeasured: dict[int, _Culprits] = {}  # they hold tensors, so only the latest run's wait

    def impacts(self, run: int) -> dict[str, Impact]:
        """By value, since the passes of a loop count as one. Each costs a replay, so they wait to be asked for."""
        self.of(run)
        self._measure_impacts()
        return self._impacts.get(run, {})

    def of(self, run: int) -> Explanation:
        if run not in self._kept:
            # These must be judged first for their buffers. Explained on the way, they need no second pass.
            for earlier in self.results.unjudged_before(run):
                if earlier not in self._kept and self.results.recording.runs[earlier].has_values:
                    self.explain(earlier)
            self.explain(run)
        return self._kept[run]

    def explain(self, run: int, on_observed: OnOutput | None = None) -> Explanation:
        """Judges the run, even if it has been explained. `on_observed` sees each observed output's tensors."""
        culprits = _Culprits(self.results, run)

        def on_output(check: Check, output: JudgedOutput) -> None:
            observation, trace = output.subgraph.observation, output.subgraph.trace
            if check.faulty:
                culprits.add(output)
            if on_observed and trace.observed.get(observation.key) is observation:
                on_observed(check, output)

        judgement = self.results.judge(run, on_output, with_returned=True)
        if run not in self._kept:
            self._kept[run] = self._explained(judgement, culprits)
        return self._kept[run]

    def _explained(self, judgement: Judgement, culprits: "_Culprits") -> Explanation:
        trace, checks = judgement.trace, judgement.checks
        kinds = output_kinds(trace)
        suspicion = suspect(trace, checks, culprits.causes)
        state_digest = digest(list(judgement.buffers.values()))
        explanation = Explanation(checks, culprits.causes, culprits.suspects, suspicion, kinds, state_digest)
        if explanation.is_void:
            return explanation
        nonfinite_start = None
        if (
            any(kinds) and trace.graph.has_dataflow and not self._has_nonfinite_before(trace.run)
        ):  # only the first counts
            nonfinite_start = find_start(trace, checks, judgement.buffers, kinds)
        self._measure_impacts()
        self._unmeasured[trace.run] = culprits
        found = stage_findings(self.results, self._export, judgement)
        return replace(
            explanation,
            returned=judgement.returned,
            nonfinite_start=nonfinite_start,
            findings=found.findings,
            notes=found.notes,
        )

    def _measure_impacts(self) -> None:
        self._impacts |= {run: culprits.impacts() for run, culprits in self._unmeasured.items()}
        self._unmeasured.clear()

    def _has_nonfinite_before(self, run: int) -> bool:
        return any(explanation.nonfinite_start for number, explanation in self._kept.items() if number < run)


class _Culprits:
    """Takes a run's faulty outputs as they are judged, while their inputs are at hand."""

    def __init__(self, results: RunResults, run: int) -> None:
        self._results, self._run = results, run
        self.causes: dict[ValueKey, Cause] = {}
        self.suspects: dict[ValueKey, Suspects] = {}
        self._faults: dict[str, dict[ValueKey, Fault]] = {}
        self._older: OlderTensors | None = None

    def add(self, output: JudgedOutput) -> None:
        subgraph, key = output.subgraph, output.subgraph.observation.key
        self._older = self._older or OlderTensors(subgraph.trace, self._results.previous_trace(self._run))
        self.causes[key] = likely_cause(output, self._older)
        self.suspects[key] = suspects_of(subgraph.trace.graph, subgraph.observation, subgraph.ran)
        if subgraph.value in self._faults or len(self._faults) < MOST_IMPACTS:
            self._faults.setdefault(subgraph.value, {})[key] = Fault(subgraph.actual, subgraph.expected)

    def impacts(self) -> dict[str, Impact]:
        if not self._faults:
            return {}
        sound = self._results.reference(self._run)
        return {value: impact(sound, faults) for value, faults in self._faults.items()}
