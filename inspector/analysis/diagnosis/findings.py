"""Examines every run, and gathers what was found."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from inspector.analysis.diagnosis import repeats
from inspector.analysis.diagnosis.causes import UNKNOWN, likely_cause
from inspector.analysis.diagnosis.impact import Fault, impact
from inspector.analysis.diagnosis.nonfinite import NAN, Start, find_start, kind_in, output_kinds
from inspector.analysis.diagnosis.patterns import Cause
from inspector.analysis.diagnosis.suspicions import suspect
from inspector.analysis.errors import Comparer, as_table, labels, ruling_of
from inspector.analysis.evidence import Collector, Evidence, Key
from inspector.analysis.judging.judge import Judge, Judgement
from inspector.analysis.judging.scene import Scene
from inspector.analysis.judging.traits import is_exact
from inspector.analysis.judging.verdict import Verdict
from inspector.analysis.reference import Reference
from inspector.formats.runs import Run
from inspector.mapping.links import layers
from inspector.mapping.methods import CONSTANT
from inspector.numerics.names import dtype_name
from inspector.progress import progress
from inspector.replay.interpreter import Unknown

HEALTHY, FAULTY, INCONCLUSIVE = "healthy", "faulty", "inconclusive"

# Each impact is a replay, so only a run's first culprits get one.
MOST_IMPACTS = 16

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


def examine(collector: Collector, judge: Judge, reference: Reference) -> Findings:
    examination = _Examination(collector, judge, reference)
    for run in progress(collector.runs, "diagnosing", "run"):
        examination.add(run)
    return examination.findings()


@dataclass
class _Watch:
    """What is noted of a run's outputs as they are judged, while their inputs are at hand."""

    previous: Evidence | None
    telling: set[Key] = field(default_factory=set)
    details: dict[Key, dict[str, Any]] = field(default_factory=dict)
    faults: dict[str, dict[Key, Fault]] = field(default_factory=dict)  # by value, so that a loop's passes are one

    def __call__(self, scene: Scene, verdict: Verdict) -> None:
        key = scene.value, scene.slot.step.iteration
        if (scene.expected != 0).any():
            self.telling.add(key)
        if not verdict.faulty:
            return
        cause: Cause = likely_cause(scene, verdict, self.previous)
        # The views that lead up to an instruction are in its scene, but are not its work.
        own = set(scene.slot.link.nodes if scene.slot.link else ())
        nodes = layers([node for node in scene.nodes if node in own or not is_exact(node)])
        modules = (node.origin.module for node in nodes if node.origin.module is not None)
        self.details[key] = {
            "cause": cause.name,
            "evidence": cause.evidence,
            "layers": list(dict.fromkeys(modules)),
            "code": scene.node.origin.code,
        }
        if scene.value in self.faults or len(self.faults) < MOST_IMPACTS:
            self.faults.setdefault(scene.value, {})[key] = Fault(scene.actual, scene.expected)


class _Examination:
    def __init__(self, collector: Collector, judge: Judge, reference: Reference) -> None:
        self._collector, self._judge, self._reference = collector, judge, reference
        self._culprits: list[dict[str, Any]] = []
        self._unchecked: list[dict[str, Any]] = []
        self._notes = dict.fromkeys([f"{collector.events.salvage}."] if collector.events.salvage else [])
        self._first_nonfinite: pd.Series[Any] | None = None
        self._nan_in_output = False
        self._checked = 0
        self._latest: dict[str, Evidence] = {}
        self._repeats = repeats.Repeats(lambda number: collector.evidence(collector.runs[number]))

    def add(self, run: Run) -> None:
        identity = self._collector.mapper.identities[run.number]
        if identity.method == CONSTANT:
            return
        if identity.plan is None or run.values.start == run.values.stop:
            reason = "its tensors could not be salvaged" if self._collector.events.salvage else "it logged no tensors"
            reason = reason if identity.plan else "the record has no graph that is known to be its"
            self._unchecked.append({"run": run.number, "reason": reason})
            return
        evidence = self._collector.evidence(run)
        kinds = output_kinds(evidence)
        self._nan_in_output |= NAN in kinds
        watch = _Watch(self._latest.get(identity.plan.method.name))
        follow_nonfinite = any(kinds) and self._first_nonfinite is None
        self._latest[identity.plan.method.name] = evidence
        judgement = self._judge.judge(evidence, watch)
        unexplained = {key for key, details in watch.details.items() if details["cause"] == UNKNOWN}
        if suspicion := suspect(evidence, judgement, watch.telling, unexplained):
            self._notes[suspicion.text] = None
            if suspicion.voids_run:
                self._unchecked.append({"run": run.number, "reason": "its tensors seem to be another run's"})
                return
        self._count(evidence, judgement)
        for backend, dtype in filter(None, (ruling.narrowed for ruling in judgement.rulings.values())):
            self._notes[
                f"{backend} is off by as much as computing in {dtype_name(dtype)} explains. It may do that by default, "
                "so it is judged at that precision, which hides smaller faults. If it should compute in float32, "
                "state that precision."
            ] = None
        start = find_start(evidence, judgement, kinds) if follow_nonfinite else None
        if follow_nonfinite and start is None:
            self._notes["An output has NaN or Inf, and no logged operator shows where it starts."] = None
        if watch.details or start:
            self._weigh(evidence, judgement, watch, start)
        if len(self._collector.runs) > 1:
            self._repeats.add(evidence, judgement)

    def findings(self) -> Findings:
        extras = pd.DataFrame(self._culprits, columns=list(_CULPRIT_TYPES)).astype(_CULPRIT_TYPES)
        unchecked = pd.DataFrame(self._unchecked, columns=_UNCHECKED)
        return Findings(
            verdict=FAULTY if self._culprits else HEALTHY if self._checked else INCONCLUSIVE,
            culprits=pd.concat([as_table(self._culprits), extras], axis=1),
            first_nonfinite=self._first_nonfinite,
            unstable=pd.DataFrame(self._repeats.rows, columns=repeats.COLUMNS),
            unchecked=unchecked.astype(dict.fromkeys(("instruction", "iteration", "output"), "Int64")),
            notes=list(self._notes),
            runs=len(self._collector.runs),
            checked=self._checked,
            nan_in_output=self._nan_in_output,
            methods=[identity.method for identity in self._collector.mapper.identities],
        )

    def _count(self, evidence: Evidence, judgement: Judgement) -> None:
        if not evidence.run.complete:
            self._unchecked.append({"run": evidence.run.number, "reason": "it stopped before its end"})
        elif not evidence.slots:
            self._unchecked.append({"run": evidence.run.number, "reason": "it logged only the model's outputs"})
        for slot in evidence.slots:
            if reason := ruling_of(evidence, slot, judgement).reason:
                self._unchecked.append(labels(evidence, slot) | {"reason": reason})
            elif slot.tensor and slot.tensor.numel:
                self._checked += 1

    def _weigh(self, evidence: Evidence, judgement: Judgement, watch: _Watch, start: Start | None) -> None:
        """The replay of the reference, which only a run with a finding needs."""
        comparer, in_reference = Comparer(evidence), None

        def observe(name: str, iteration: int, expected: Any) -> None:
            nonlocal in_reference
            comparer.observe(name, iteration, expected)
            if start and evidence.key(start.slot) == (name, iteration) and not isinstance(expected, Unknown):
                in_reference = kind_in(expected) is not None

        beginning = self._reference.start(evidence)
        final = self._reference.replay(evidence, observe, beginning)
        impacts = {value: impact(evidence, beginning, final, faults) for value, faults in watch.faults.items()}
        for slot in evidence.slots:
            if (key := evidence.key(slot)) and key in watch.details:
                share = impacts.get(key[0], math.nan)
                self._culprits.append(comparer.row(slot, judgement) | watch.details[key] | {"impact": share})
        if start:
            extras = {
                "nonfinite_kind": start.kind,
                "in_reference": in_reference,
                "comes_from": start.given,
                "first_node": start.node.name,
                "first_module": start.node.origin.module,
                "first_source": start.node.origin.source,
            }
            row = as_table([comparer.row(start.slot, judgement)]).iloc[0]
            self._first_nonfinite = pd.concat([row, pd.Series(extras, dtype=object)])
