"""Judges and replays each run once, and keeps the results for the tables, the diagnosis and the report."""

from dataclasses import dataclass
from functools import cached_property

from inspector.accuracy.accumulated import Accumulated, Accumulator
from inspector.accuracy.judging.check import Check
from inspector.accuracy.judging.judge import Judgement, OnOutput, judge_run
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.reference import OnValue, Reference, ReferenceSetup, ReferenceValue, replay_reference
from inspector.accuracy.stages.hypotheses import other_stages
from inspector.accuracy.state import Checkpoints, FaultCount, shared_buffers
from inspector.ir.recording import Recording
from inspector.ir.trace import Trace, ValueKey


@dataclass(frozen=True)
class RunResult:
    """The verdict on each observed value of one run. It holds no tensors, so every run's can be kept."""

    checks: dict[ValueKey, Check]

    @cached_property
    def refuted(self) -> frozenset[str]:
        """The assumed inputs and buffers that the device's results contradict."""
        return frozenset(name for check in self.checks.values() for name in check.refutes)


class RunResults:
    """The results of a recording's runs under one policy.

    `result` and `accumulated` answer from the cache. `judge` and `reference` always make a pass over the run, for
    callers that need its tensors, and fill the cache on the way.

    A run starts from the buffers that the runs before it left, so those are done first. All runs together cost one
    pass of the judge and one of the reference, in whatever order they are asked for.
    """

    def __init__(self, recording: Recording, policy: Policy, shared: frozenset[str] | None = None) -> None:
        """`shared` has the keys of the buffers that all methods share. By default the values decide."""
        recording.require_graph()
        policy.check(recording.runs)
        self.recording, self.policy = recording, policy
        self._results: dict[int, RunResult] = {}
        self._accumulated: dict[int, Accumulated] = {}
        self.shared = shared_buffers(recording.runs, self._faults_if_shared) if shared is None else shared
        self._device_states = Checkpoints(recording.runs, self.shared)
        self._reference_states = Checkpoints(recording.runs, self.shared)

    def result(self, run: int) -> RunResult:
        if run not in self._results:
            self.judge(run)
        return self._results[run]

    def unjudged_before(self, run: int) -> list[int]:
        """The runs that `judge` would judge first, for the buffers that this one starts from."""
        return self._device_states.pending(run)

    def judge(self, run: int, on_output: OnOutput | None = None, with_returned: bool = False) -> Judgement:
        """Judges the run. The options are those of `judge_run`."""
        for earlier in self.unjudged_before(run):
            self.judge(earlier)
        trace, state = self.trace(run), self._device_states.before(run)
        judgement = judge_run(
            trace,
            self.policy,
            buffers=state.of(trace),
            stages=other_stages(trace),
            on_output=on_output,
            with_returned=with_returned,
        )
        self._device_states.save(state.after(trace, judgement.final))
        self._results.setdefault(run, RunResult(judgement.checks))
        return judgement

    def accumulated(self, run: int) -> Accumulated:
        if run not in self._accumulated:
            self.reference(run)
        return self._accumulated[run]

    def reference(self, run: int, on_value: OnValue | None = None) -> Reference:
        """Replays the run from the model's inputs. `on_value` sees each value as it is made."""
        for earlier in self._reference_states.pending(run):
            self.reference(earlier)
        trace = self.trace(run)
        setup = ReferenceSetup(trace, self._reference_states.before(run), self.refuted(trace), trace.is_converted)
        accumulator, is_new = Accumulator(trace), run not in self._accumulated

        def visit(value: ReferenceValue) -> None:
            if is_new:
                accumulator.add(value)
            if on_value:
                on_value(value)

        reference = replay_reference(setup, visit)
        self._reference_states.save(reference.state)
        if is_new:
            self._accumulated[run] = accumulator.result(reference)
        return reference

    def trace(self, run: int) -> Trace:
        """The run's trace, even if it logged no tensors: it is still replayed, for the buffers that it leaves."""
        return self.recording.trace(run, tensors=self.recording.runs[run].has_values)

    def previous_trace(self, run: int) -> Trace | None:
        """The trace of the same method's last run with tensors before this one."""
        runs = self.recording.runs
        for earlier in reversed(runs[:run]):
            if earlier.method == runs[run].method and earlier.has_values:
                return self.recording.trace(earlier.number)
        return None

    def refuted(self, trace: Trace) -> frozenset[str]:
        """As `RunResult.refuted`, without judging a run that has nothing to refute."""
        if not (trace.assumed and trace.observed):
            return frozenset()
        return self.result(trace.run).refuted

    def _faults_if_shared(self, shared: frozenset[str]) -> FaultCount:
        results = RunResults(self.recording, self.policy, shared)
        return lambda run: sum(bool(check.faulty) for check in results.result(run).checks.values())
