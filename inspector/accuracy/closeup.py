"""One output up close: both tensors, the wrong elements, and the operator's inputs."""

import heapq
import math
import sys
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from inspector.accuracy.diagnosis.by_output import diagnosed_checks, findings_by_output
from inspector.accuracy.diagnosis.explanation import Explanations
from inspector.accuracy.diagnosis.patterns import Cause
from inspector.accuracy.judging.check import Check
from inspector.accuracy.judging.output import JudgedOutput
from inspector.accuracy.reference import ReferenceValue
from inspector.accuracy.run_results import RunResults
from inspector.accuracy.tables import as_table, check_of, error_row
from inspector.accuracy.tensor_summary import Contrast, TensorSummary, summarise
from inspector.exceptions import InspectorError
from inspector.ir.finding import Finding
from inspector.ir.graph import enclosing, outside_inputs
from inspector.ir.names import INSTRUCTION, Name, command_line_names, covering_output, module_named, place_named
from inspector.ir.trace import Observation, Trace, ValueKey, loaded
from inspector.ir.unknown import Unknown
from inspector.ir.words import Words, words_of
from inspector.numerics.blocks import numeric
from inspector.numerics.closeness import Closeness
from inspector.numerics.layouts import shaped_like
from inspector.numerics.metrics import Metrics, measure
from inspector.numerics.names import COMPARED
from inspector.progress import progress


@dataclass(frozen=True)
class OutputDetail:
    """What is expected is computed from the device's inputs or, if `accumulated`, from the model's."""

    row: "pd.Series[Any]"
    accumulated: bool
    contrast: Contrast
    metrics: Metrics
    cause: Cause | None
    words: Words
    is_channels_last: bool
    findings: list[Finding]  # of the other stages, at this output
    faulty_beside: list[tuple[str, str]]  # the node and the command line's name of the instruction's other faults
    starts_nonfinite: bool  # the NaN or Inf of the run's outputs is first seen here
    doubt: str | None  # about the run's files
    run_count: int


def show_arguments(results: RunResults, trace: Trace) -> dict[ValueKey, str]:
    """For each logged output, those with which the verb `show` gives the same verdict on it."""
    names = command_line_names(trace, results.recording.run_count)
    return {key: " ".join([name, *results.policy.flags]) for key, name in names.items()}


def output_to_explain(explanations: Explanations, trace: Trace, name: Name, output: int, iteration: int) -> ValueKey:
    """As `covering_output`, but a module with a fault stands for that fault, and not for its result.

    A fault of its own comes before one of a module that it holds. Then a finding comes before the largest culprit.
    """
    if output or iteration:
        return covering_output(trace, name, output, iteration)
    module = place_named(trace.graph, name) and module_named(trace.graph, name)
    if module is None:
        return _output_of_node(explanations, trace, name)
    explanation = explanations.of(trace.run)
    faults = [
        (finding.place.origin.module, observation.key)
        for observation, findings in findings_by_output(trace, explanation).items()
        for finding in findings
    ]
    for key in _largest_first(explanations, trace.run):
        faults.append((explanation.suspects[key].place.origin.module, key))
        faults += [(layer, key) for layer in explanation.suspects[key].modules]
    faults = [(place, key) for place, key in faults if key in trace.observed]
    own = [key for place, key in faults if place == module]
    held = [key for place, key in faults if module in enclosing(place or "")]
    return next(iter(own or held), None) or covering_output(trace, name, output, iteration)


def _output_of_node(explanations: Explanations, trace: Trace, name: Name) -> ValueKey:
    """A node that left none, as one that was dropped, stands for the first output that its finding spoils."""
    try:
        return covering_output(trace, name, 0, 0)
    except InspectorError:
        place = place_named(trace.graph, name) or name  # only an earlier graph may have the node
        shown = [
            (observation, finding)
            for observation, findings in findings_by_output(trace, explanations.of(trace.run)).items()
            for finding in findings
            if place in (finding.place.node, f"{INSTRUCTION}{finding.place.instruction}")
        ]
        if not shown:
            raise
    observation, finding = shown[0]
    if trace.observed.get(observation.key) is observation:
        return observation.key
    raise InspectorError(
        f"{name} has a finding of stage {finding.stage} in run {trace.run}, which left no output to compare: "
        f"{finding.cause}: {finding.evidence}"
    )


def _largest_first(explanations: Explanations, run: int) -> list[ValueKey]:
    """The run's culprits, by their share of the error in the model's outputs."""
    shares = {value: impact.share for value, impact in explanations.impacts(run).items() if impact.share > 0}
    return sorted(explanations.of(run).suspects, key=lambda key: -shares.get(key[0], 0))


def judged_output(results: RunResults, trace: Trace, key: ValueKey) -> JudgedOutput:
    """Judges the run again, since a kept result has no tensors."""
    found: list[JudgedOutput] = []

    def keep(check: Check, output: JudgedOutput) -> None:
        if output.subgraph.observation.key == key:
            found.append(output)

    results.judge(trace.run, keep)
    if not found:
        raise _not_judged(results, trace, key)
    return found[0]


def _not_judged(results: RunResults, trace: Trace, key: ValueKey) -> InspectorError:
    check = check_of(trace, trace.observed[key], results.result(trace.run).checks)
    reason = check.finding.evidence if check.finding else check.reason
    return _no_reference(trace.graph.producers[key[0]].name, trace.run, reason)


def reference_values(results: RunResults, run: int, keys: Container[ValueKey]) -> dict[ValueKey, Any]:
    """Replays the run again, and keeps these of its values."""
    found = {}

    def keep(passing: ReferenceValue) -> None:
        if passing.key in keys:
            found[passing.key] = passing.value

    results.reference(run, keep)
    return found


def reference_tensor(results: RunResults, run: int, key: ValueKey) -> torch.Tensor:
    value = reference_values(results, run, [key]).get(key, Unknown("the replay does not reach it"))
    if isinstance(value, Unknown):
        raise _no_reference(key[0], run, value.reason)
    return torch.as_tensor(value).clone()


def _no_reference(name: str, run: int, reason: str | None) -> InspectorError:
    return InspectorError(f"{name} has no reference in run {run}: {reason}; diagnose says what helps")


def output_detail(results: RunResults, trace: Trace, key: ValueKey, accumulated: bool) -> OutputDetail:
    observation, judged = trace.observed[key], list[JudgedOutput]()

    def keep(check: Check, output: JudgedOutput) -> None:
        if output.subgraph.observation.key == key:
            judged.append(output)

    explanation = Explanations(results).explain(trace.run, keep)
    if accumulated:
        expected = reference_tensor(results, trace.run, key)
    elif judged:
        expected, contrast = judged[0].subgraph.expected, Contrast.judged(judged[0])
    else:
        raise _not_judged(results, trace, key)
    actual = shaped_like(loaded(observation.tensor), expected)
    comparison = results.accumulated(trace.run).observations.get(trace.observations.index(observation))
    checks = diagnosed_checks(trace, explanation)
    row = as_table([error_row(trace, observation, checks, comparison)]).iloc[0]
    if accumulated:
        if row["status"] != COMPARED:
            raise _no_reference(row["node"], trace.run, row["status"])
        wrong = Closeness.default(actual.dtype).mismatches(numeric(actual), numeric(expected))
        contrast = Contrast(actual, expected, wrong, {})
    start = explanation.nonfinite_start
    return OutputDetail(
        row=row,
        accumulated=accumulated,
        contrast=contrast,
        metrics=measure(actual, expected),
        cause=explanation.causes.get(key) if checks.get(key, Check()).faulty and not accumulated else None,
        words=words_of(trace.graph),
        is_channels_last=trace.graph.producers[key[0]].info.is_channels_last,
        findings=findings_by_output(trace, explanation).get(observation, []),
        faulty_beside=_faulty_beside(results, trace, checks, observation),
        starts_nonfinite=start is not None and start.observation.key == key,
        doubt=explanation.suspicion.text if explanation.suspicion else None,
        run_count=results.recording.run_count,
    )


def _faulty_beside(
    results: RunResults, trace: Trace, checks: dict[ValueKey, Check], shown: Observation
) -> list[tuple[str, str]]:
    names = show_arguments(results, trace)
    return [
        (trace.graph.producers[key[0]].name, names[key])
        for key, other in trace.observed.items()
        if checks.get(key, Check()).faulty and other.instruction == shown.instruction and other is not shown
    ]


def _sources(trace: Trace) -> dict[ValueKey, list[ValueKey | str]]:
    """For each output, the nearest logged tensors upstream, and by name the inputs and weights read on the way."""
    graph = trace.graph
    last = {name: (name, iteration) for name, iteration in trace.observed}
    names = {placeholder.name: placeholder.key or placeholder.name for placeholder in graph.placeholders}
    outside = {
        name: sorted(outside_inputs(graph.upstream([name], stop=last)), key=graph.weights.__contains__) for name in last
    }
    return {
        (name, iteration): [
            (read, iteration) if (read, iteration) in trace.observed else last.get(read) or names.get(read, read)
            for read in outside[name]
        ]
        for name, iteration in trace.observed
    }


@dataclass(frozen=True)
class RunCloseups:
    """A run that a report shows, with a summary of each of its outputs that is nearest to a fault, gravest first."""

    run: int
    summaries: dict[ValueKey, TensorSummary]
    sources: dict[ValueKey, list[ValueKey | str]]


MOST_SUMMARIES = 250
MOST_RUNS = 24  # that are shown only for a finding that the others lack
# While it is not yet known whether a run is one to show, its outputs wait unsummarised, up to this many bytes.
_MOST_WAITING_BYTES = 32 << 20
_SOUND, _HAS_FINDING = -2.0, -1.0  # the gravity of a run with no faulty kernel; that of any other is its worst error


@dataclass(frozen=True)
class _Candidate:
    closeups: RunCloseups
    method: str | None
    gravity: float
    places: set[tuple[str | None, str]]  # the method and node of each finding


def closeups_to_show(explanations: Explanations, wanted: int | None) -> list[RunCloseups]:
    """Judges and explains every run, and returns those to show, gravest first.

    Of each method that is the `wanted` run, or else the one with the worst fault, or the first. So is any other that
    has a finding in a new place.
    """
    results, kept = explanations.results, list[_Candidate]()
    for run in progress(results.recording.runs, "diagnosing", "run"):
        if run.graph is None or not run.has_values:
            continue
        to_beat = max((one.gravity for one in kept if one.method == run.method), default=-math.inf)
        shortlist = _Shortlist(math.inf if run.number == wanted else _SOUND, to_beat)
        explanation = explanations.explain(run.number, shortlist.add)
        nodes = shortlist.faulty_nodes | {finding.place.node for finding in explanation.findings}
        if explanation.nonfinite_start and (start := explanation.nonfinite_start.observation.node):
            nodes.add(start.name)
        gravity = max(shortlist.gravity, _HAS_FINDING) if nodes else shortlist.gravity
        places = {(run.method, node) for node in nodes if node}
        if gravity > to_beat or (places.difference(*(one.places for one in kept)) and len(kept) < MOST_RUNS):
            closeups = RunCloseups(run.number, shortlist.summaries(), _sources(results.trace(run.number)))
            kept = _needed([*kept, _Candidate(closeups, run.method, gravity, places)])
    return [one.closeups for one in kept]


def _needed(candidates: list[_Candidate]) -> list[_Candidate]:
    """Gravest first, less those that show nothing that a graver one does not."""
    needed: list[_Candidate] = []
    for one in sorted(candidates, key=lambda one: -one.gravity):
        is_first_of_method = all(other.method != one.method for other in needed)
        if is_first_of_method or one.places.difference(*(other.places for other in needed)):
            needed.append(one)
    return needed


def _fault_size(check: Check) -> float:
    """An error that is NaN or Inf is the largest, but for the gravity of a run that was asked for."""
    return check.introduced if check.introduced < math.inf else sys.float_info.max


class _Shortlist:
    """The faulty outputs, then the first with a NaN or Inf, then those that come nearest to what is allowed."""

    def __init__(self, gravity: float, to_beat: float) -> None:
        """The run's `gravity` rises with its faults. Once that is over `to_beat`, the run is sure to be shown."""
        self.gravity, self._to_beat = gravity, to_beat
        self.faulty_nodes: set[str] = set()
        self._ranks: list[tuple[bool, bool, float, int, ValueKey]] = []  # a heap
        self._waiting: dict[ValueKey, JudgedOutput] = {}
        self._done: dict[ValueKey, TensorSummary] = {}
        self._count = 0
        self._seen_nonfinite = False

    def add(self, check: Check, output: JudgedOutput) -> None:
        if check.faulty:
            self.gravity = max(self.gravity, _fault_size(check))
            self.faulty_nodes.add(output.subgraph.node.name)
        if not output.subgraph.actual.numel():
            return
        key, starts_nonfinite = output.subgraph.observation.key, check.has_nonfinite and not self._seen_nonfinite
        self._seen_nonfinite |= check.has_nonfinite
        self._count += 1
        nearness = check.introduced / check.allowed if check.allowed and check.introduced > 0 else 0.0
        size = _fault_size(check) if check.faulty else nearness
        heapq.heappush(self._ranks, (bool(check.faulty or check.finding), starts_nonfinite, size, -self._count, key))
        self._waiting[key] = output
        if len(self._ranks) > MOST_SUMMARIES:
            last = heapq.heappop(self._ranks)[-1]
            self._waiting.pop(last, None)
            self._done.pop(last, None)
        while sum(waiting.subgraph.actual.nbytes for waiting in self._waiting.values()) > _MOST_WAITING_BYTES:
            oldest = self._waiting.pop(key := next(iter(self._waiting)))
            if self.gravity > self._to_beat or oldest.verdict.faulty:
                self._done[key] = summarise(Contrast.judged(oldest))

    def summaries(self) -> dict[ValueKey, TensorSummary]:
        found = self._done | {key: summarise(Contrast.judged(output)) for key, output in self._waiting.items()}
        return {key: found[key] for *_, key in sorted(self._ranks, reverse=True) if key in found}
