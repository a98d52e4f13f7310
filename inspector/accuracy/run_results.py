"""Judges and replays each run once, and keeps what the tables, the diagnosis and the report read."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import zip_longest
from typing import Any

import pandas as pd

from inspector.accuracy.diagnosis.causes import likely_cause
from inspector.accuracy.diagnosis.impact import Fault, impact
from inspector.accuracy.diagnosis.nonfinite import NonfiniteStart, find_start, output_kinds, shares_nonfinite
from inspector.accuracy.diagnosis.patterns import Cause
from inspector.accuracy.diagnosis.suspicions import Suspicion, suspect
from inspector.accuracy.judging.judge import Check, Judge
from inspector.accuracy.judging.output import JudgedOutput
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.reference import Reference
from inspector.accuracy.stages.export import ExportCheck, stored_outputs_finding
from inspector.accuracy.stages.failure import failure_finding
from inspector.accuracy.stages.inputs import logged_input_finding, size_finding
from inspector.accuracy.stages.precision import precision_finding, rounding_finding
from inspector.accuracy.state import Checkpoints, State, common_buffers
from inspector.accuracy.tables import compared, error_table, output_table
from inspector.backends.in_process import UNNAMED
from inspector.exceptions import InspectorError
from inspector.ir.finding import INPUT, Finding, Note
from inspector.ir.graph import MOST_LAYERS, Node, layers, main_layer
from inspector.ir.inputs import leaves
from inspector.ir.recording import Recording
from inspector.ir.trace import INSIDE_DELEGATE, Observation, Trace, ValueKey, loaded
from inspector.numerics.metrics import digest, identical
from inspector.numerics.names import dtype_name

# Each impact is a replay, so only a run's first culprits get one.
MOST_IMPACTS = 16


@dataclass(frozen=True)
class Accumulated:
    """The device against the reference. Each entry is a status and, if the two could be compared, their metrics."""

    observations: dict[int, dict[str, Any]]  # by position in the trace
    outputs: list[dict[str, Any]]
    nonfinite: dict[ValueKey, bool]  # where either side has NaN or Inf, whether the reference has all of the device's


@dataclass(frozen=True)
class Explanation:
    """What only a diagnosis needs."""

    causes: dict[ValueKey, Cause]
    layers: dict[ValueKey, list[str]]  # the modules in which each fault may lie
    main_layers: dict[ValueKey, Node | None]  # the layer that each goes by; None if it may lie in many
    suspicion: Suspicion | None
    output_kinds: list[str | None]  # NaN or Inf, for each output that has one
    nonfinite_start: NonfiniteStart | None
    impacts: dict[str, float]  # by value, since the passes of a loop count as one
    state_digest: bytes  # of the mutable buffers before the run
    findings: list[Finding]  # of every stage but the kernels'
    notes: list[str]
    returned: list[tuple[Observation, Check]]  # the outputs that no logged value vouches for


@dataclass(frozen=True)
class RunResult:
    """One run under one policy. It holds no tensors, so all runs' can be kept."""

    checks: dict[ValueKey, Check]
    explanation: Explanation | None = None

    @cached_property
    def refuted(self) -> frozenset[str]:
        """The assumed inputs and buffers that the device's results belie."""
        return frozenset(name for check in self.checks.values() for name in check.refutes)


class RunResults:
    """A run's state comes from the runs before it. Their results are kept on the way, so that all runs together
    cost one pass of the judge and one of the reference, in whatever order they are asked for."""

    def __init__(self, recording: Recording, policy: Policy, shared: frozenset[str] | None = None) -> None:
        recording.require_graph()
        policy.check(recording.runs)
        self.recording, self._policy = recording, _with_inferred_precision(recording, policy)
        self.shared = _shared_buffers(recording, policy) if shared is None else shared
        self._results: dict[int, RunResult] = {}
        self.export_check = ExportCheck(recording)
        self._accumulated: dict[int, Accumulated] = {}
        self._device_states = Checkpoints(recording.runs, self.shared)
        self._reference_states = Checkpoints(recording.runs, self.shared)

    def result(self, run: int) -> RunResult:
        if run not in self._results:
            deque(self.judge(run), maxlen=0)
        return self._results[run]

    def explained(self, run: int) -> tuple[RunResult, Explanation]:
        if run not in self._results or self._results[run].explanation is None:
            deque(self.judge(run, explain=True), maxlen=0)
        result = self._results[run]
        assert result.explanation is not None
        return result, result.explanation

    def judge(self, run: int, explain: bool = False) -> Iterator[tuple[Check, JudgedOutput]]:
        """For those who need the outputs' tensors. The result is kept once the last has been taken."""
        for earlier in self._device_states.pending(run):
            deque(self.judge(earlier), maxlen=0)
        state = self._device_states.before(run)
        trace = self.trace(run)
        judge, checks, explainer = Judge(trace, self._policy, state.of(trace)), {}, _Explainer(self, trace, state)
        for key, check, output in judge:
            checks[key] = check
            if output and explain and check.faulty:
                explainer.add(output)
            if output:
                yield check, output
        self._device_states.save(state.after(trace, judge.replay.final))
        result = self._results.setdefault(run, RunResult(checks))
        if explain:
            self._results[run] = replace(result, explanation=explainer.explanation(judge, checks))

    def accumulated(self, run: int) -> Accumulated:
        if run not in self._accumulated:
            deque(self.compare(self.reference(run)), maxlen=0)
        return self._accumulated[run]

    def reference(self, run: int) -> Reference:
        """For those who need its tensors. Pass it to `compare`, or the next run's will replay this one again."""
        for earlier in self._reference_states.pending(run):
            deque(self.compare(self.reference(earlier)), maxlen=0)
        trace = self.trace(run)
        return Reference(trace, self._reference_states.before(run), self.refuted(trace))

    def compare(self, reference: Reference) -> Iterator[tuple[ValueKey, Any]]:
        """Passes the reference's values on. The accumulated errors are kept once the last has been taken."""
        trace, observations, nonfinite = reference.trace, {}, {}
        waiting = _positions_by_key(trace) if trace.run not in self._accumulated else {}
        for key, expected in reference:
            for position in waiting.get(key, ()):
                observations[position] = _compared_observation(trace, position, expected)
                if observations[position].get("nonfinite"):
                    nonfinite[key] = shares_nonfinite(loaded(trace.observations[position].tensor), expected)
            yield key, expected
        self._reference_states.save(reference.state_after())
        outputs = [
            compared(loaded(actual), result) for actual, result in zip(trace.outputs, reference.results(), strict=False)
        ]
        self._accumulated.setdefault(trace.run, Accumulated(observations, outputs, nonfinite))

    def errors(self, run: int) -> pd.DataFrame:
        return error_table(self.trace(run), self.result(run).checks, self.accumulated(run).observations)

    def output_errors(self, run: int, case: int | None) -> pd.DataFrame:
        """Against a stored test case if one is named, by the user or the run, or else against the reference."""
        recording, trace = self.recording, self.trace(run)
        outputs, (cases, _) = recording.outputs(run), recording.test_cases(run)
        case = self.test_case(trace) if case is None else case
        if case is None:
            return output_table(recording, run, outputs, self.accumulated(run).outputs, "replay")
        if not 0 <= case < len(cases):
            raise InspectorError(
                f"{recording.files['record']}: has {len(cases)} bundled test cases, and none numbered {case}; "
                "give the record of the bundled program that ran"
            )
        # Mutated inputs come first among a run's outputs, and a test case has only the model's own.
        expected = leaves(cases[case])
        mutated = max(len(outputs) - len(expected), 0)
        comparisons = [{"status": "not in the test case"}] * mutated
        comparisons += [compared(*sides) for sides in zip_longest(outputs[mutated:], expected)]
        return output_table(recording, run, outputs, comparisons, "bundled")

    def test_case(self, trace: Trace) -> int | None:
        """The stored one that a run names, or the first if the run had its inputs."""
        cases, first_inputs = self.recording.test_cases(trace.run)
        named = self.recording.runs[trace.run].test_case if cases else None
        if named is not None or not first_inputs:
            return named
        refuted = self.refuted(trace)
        same = (name not in refuted and identical(trace.given[name], value) for name, value in first_inputs.items())
        return 0 if all(same) else None

    def trace(self, run: int) -> Trace:
        """A run that logged no tensors is still replayed, for the state that it leaves."""
        return self.recording.trace(run, tensors=self.recording.runs[run].has_values)

    def refuted(self, trace: Trace) -> frozenset[str]:
        return self.result(trace.run).refuted if trace.assumed and trace.observed else frozenset()

    def previous_trace(self, run: int) -> Trace | None:
        """The same method's run before this one."""
        runs = self.recording.runs
        earlier = (other for other in reversed(range(run)) if runs[other].method == runs[run].method)
        return next((self.recording.trace(other) for other in earlier if runs[other].has_values), None)

    def has_nonfinite_before(self, run: int) -> bool:
        explanations = (result.explanation for number, result in self._results.items() if number < run)
        return any(explanation and explanation.nonfinite_start for explanation in explanations)


class _Explainer:
    """Takes a run's faulty outputs as they are judged, while their inputs are at hand."""

    def __init__(self, results: RunResults, trace: Trace, state: State) -> None:
        self._results, self._trace = results, trace
        self._state = {name: trace.given[name] for name in trace.graph.state} | state.of(trace)
        self._causes: dict[ValueKey, Cause] = {}
        self._layers: dict[ValueKey, list[str]] = {}
        self._main_layers: dict[ValueKey, Node | None] = {}
        self._faults: dict[str, dict[ValueKey, Fault]] = {}

    def add(self, output: JudgedOutput) -> None:
        subgraph = output.subgraph
        key, own = subgraph.observation.key, set(subgraph.observation.nodes)
        self._causes[key] = likely_cause(output, self._results.previous_trace(self._trace.run))
        # The views that lead up to an instruction are in its subgraph, but are not its work.
        nodes = layers([node for node in subgraph.nodes if node in own or not node.info.is_exact])
        self._layers[key] = list(dict.fromkeys(node.origin.module for node in nodes if node.origin.module is not None))
        self._main_layers[key] = main_layer(nodes) if len(self._layers[key]) <= MOST_LAYERS else None
        if subgraph.value in self._faults or len(self._faults) < MOST_IMPACTS:
            self._faults.setdefault(subgraph.value, {})[key] = Fault(subgraph.actual, subgraph.expected)

    def explanation(self, judge: Judge, checks: dict[ValueKey, Check]) -> Explanation:
        trace, kinds = self._trace, output_kinds(self._trace)
        suspicion = suspect(trace, checks, self._causes)
        start, impacts, returned, found = None, {}, [], []
        if not (suspicion and suspicion.voids_run):
            for observation, check, output in judge.returned():
                returned.append((observation, check))
                if output and check.faulty:
                    self.add(output)
            if any(kinds) and not self._results.has_nonfinite_before(trace.run):  # only the first is reported
                start = find_start(trace, checks, self._state, kinds)
            if self._faults:
                impacts = self._impacts()
            found = self._other_stages(judge, [*checks.values(), *(check for _, check in returned)])
        # One mistake in the inputs shows at each of their readers.
        distinct = {
            one.cause if one.stage == INPUT else one: one for one in reversed(found) if isinstance(one, Finding)
        }
        findings = list(reversed(distinct.values()))
        notes = [one for one in found if isinstance(one, str)]
        state = digest(list(self._state.values()))
        return Explanation(
            self._causes,
            self._layers,
            self._main_layers,
            suspicion,
            kinds,
            start,
            impacts,
            state,
            findings,
            notes,
            returned,
        )

    def _other_stages(self, judge: Judge, checks: list[Check]) -> list[Finding | Note | None]:
        trace = self._trace
        wrong_size = size_finding(trace)
        found: list[Finding | Note | None] = [wrong_size, logged_input_finding(trace)]
        found += [check.finding for check in checks]
        found.append(failure_finding(trace, judge.at_failure))
        if wrong_size or not trace.complete:
            return found  # the graphs need not mean anything for such inputs
        export = self._results.export_check.graphs(trace, judge.start, judge.replay.final)
        is_said = isinstance(export, str) and any(check.reason and check.reason in export for check in checks)
        found.append(None if is_said else export)
        if not any(check.refutes for check in checks):
            found.append(precision_finding(trace, judge.start))
        if any(check.narrow_type for check in checks) and not any(check.faulty or check.finding for check in checks):
            accumulated = self._results.accumulated(trace.run)
            found.append(rounding_finding(trace, accumulated.observations, accumulated.outputs))
        is_sound = not any(isinstance(one, Finding) for one in found) and not any(check.faulty for check in checks)
        is_repeatable = not any(check.is_waived for check in checks) and not (trace.graph.state and trace.run)
        if is_sound and is_repeatable and (case := self._results.test_case(trace)) is not None:
            stored = self._results.recording.test_cases(trace.run)[0][case : case + 1]
            bounds = [check.allowed for check in checks if math.isfinite(check.allowed) and not check.narrow_type]
            replay = cache(lambda: self._results.reference(trace.run).finish().results())
            found.append(stored_outputs_finding(trace, case, leaves(stored), max(bounds, default=0.0), replay))
        return found

    def _impacts(self) -> dict[str, float]:
        reference = self._results.reference(self._trace.run)
        deque(self._results.compare(reference), maxlen=0)
        return {value: impact(reference, faults) for value, faults in self._faults.items()}


def _positions_by_key(trace: Trace) -> dict[ValueKey, list[int]]:
    found: dict[ValueKey, list[int]] = {}
    for position, observation in enumerate(trace.observations):
        if not observation.problem:
            found.setdefault(observation.key, []).append(position)
    return found


def _compared_observation(trace: Trace, position: int, expected: Any) -> dict[str, Any]:
    observation = trace.observations[position]
    actual, spec = loaded(observation.tensor), trace.graph.specs[observation.key[0]]
    if observation.kind == INSIDE_DELEGATE and not spec.admits(dtype_name(actual.dtype), actual.shape):
        return {"status": "needs a backend's transform"}
    return compared(actual, expected)


def _with_inferred_precision(recording: Recording, policy: Policy) -> Policy:
    """A user's own target may compute in any type. If it is a narrow one, many of its layers show that; a few that
    are off by as much are faulty."""
    run = next((run for run in recording.runs if run.has_values and UNNAMED.name in run.backends.values()), None)
    if run is None:
        return policy
    trace = recording.trace(run.number)
    checks = Judge(trace, policy, hypotheses=False).finish()
    products = [key for key in checks if any(node.info.is_product for node in trace.observed[key].nodes)]
    narrow = sum(checks[key].narrow_type is not None for key in products)
    return policy if 2 * narrow > len(products) else policy.with_default_precision("float32")


def _shared_buffers(recording: Recording, policy: Policy) -> frozenset[str]:
    """Whether methods share their common buffers is up to the application, so no file says. The values do."""
    if not (common := common_buffers(recording.runs)):
        return common
    apart, together = RunResults(recording, policy, frozenset()), RunResults(recording, policy, common)
    for run in recording.runs:
        if run.graph and run.has_values:
            faults = [
                sum(bool(check.faulty) for check in one.result(run.number).checks.values()) for one in (apart, together)
            ]
            if faults[0] != faults[1]:
                return common if faults[1] < faults[0] else frozenset()
    return frozenset()
