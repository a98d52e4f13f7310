"""Judges each tensor that the device logged, on the device's own inputs to it.

The graph is replayed node by node. Wherever the device logged a node's result, that tensor is checked against the
replay's, and the replay goes on from the device's. So an error is blamed where it is made, and on no later node.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from inspector.accuracy.judging.check import Check, Checked
from inspector.accuracy.judging.checker import Checker
from inspector.accuracy.judging.hypotheses import NO_STAGES, Hypotheses, OtherStages
from inspector.accuracy.judging.lying_taps import LYING
from inspector.accuracy.judging.misshapen import MISSHAPEN
from inspector.accuracy.judging.order import in_device_order
from inspector.accuracy.judging.output import JudgedOutput, OutputJudge
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.judging.returned import ReturnedOutputs, as_observation
from inspector.ir.graph import Values
from inspector.ir.op_info import Grid
from inspector.ir.trace import Observation, Trace, ValueKey
from inspector.numerics.layouts import shaped_like
from inspector.numerics.metrics import identical
from inspector.replay.interpreter import Computed, replay

OnOutput = Callable[[Check, JudgedOutput], None]


@dataclass(frozen=True)
class Judgement:
    """What the judge found in one run. It holds the run's outputs and buffers, so it is not for keeping."""

    trace: Trace
    checks: dict[ValueKey, Check]  # of the observed values
    returned: list[tuple[Observation, Check]]  # of the outputs that no observed value vouches for, if asked for
    buffers: Values  # the mutable ones, before the run
    start: Values  # the weights, inputs and buffers
    final: Values  # those, and the device's outputs and new buffers
    at_failure: Values  # what the instruction that failed read, and what the oracle makes of that


def judge_run(
    trace: Trace,
    policy: Policy,
    *,
    buffers: Values | None = None,
    stages: OtherStages = NO_STAGES,
    on_output: OnOutput | None = None,
    with_returned: bool = False,
) -> Judgement:
    """Judges every observed value of a run.

    Args:
        buffers: the mutable buffers that earlier runs left.
        stages: a wrong output is not blamed on its kernel if one of these explains it.
        on_output: called for each output that could be compared, while its tensors are at hand.
        with_returned: also checks the tensors that the run returned.
    """
    buffers = {name: trace.given[name] for name in trace.graph.state} | (buffers or {})
    judge = _Judge(trace, policy, trace.given | buffers, stages, on_output)
    final = judge.replay()
    returned = judge.check_returned(final) if with_returned else []
    return Judgement(trace, judge.checks, returned, buffers, judge.start, final, judge.at_failure)


def first_unsound(
    trace: Trace, claims: list[tuple[str, torch.Tensor]], stages: OtherStages
) -> tuple[int, Check] | None:
    """Judges tensors as if a device had made them. Returns the position and the check of the first wrong one.

    Each of the `claims` is a value that the trace's graph returns, with a tensor that is said to be that value.
    """
    judge = _Judge(trace, Policy(), trace.given, stages, on_output=None)
    final = judge.replay()
    for position, (name, tensor) in enumerate(claims):
        check = judge.check_claim(name, tensor, final)
        if check.faulty:
            return position, check
    return None


class _Judge:
    """One pass over a run."""

    def __init__(
        self, trace: Trace, policy: Policy, start: Values, stages: OtherStages, on_output: OnOutput | None
    ) -> None:
        self._trace, self._policy, self._on_output, self.start = trace, policy, on_output, start
        self.checks: dict[ValueKey, Check] = {}
        self.at_failure: Values = {}

        # Where the inputs are only assumed, the sizes that the graph computes from them may be wrong.
        self._sizes = _logged_sizes(trace) if trace.assumed else {}
        known = {name for name, _ in trace.observed} | self._sizes.keys()
        # A quantized value is tapped by dequantizing it. That shows the very integers that the next layers read.
        self._tap_of_integers = {
            integers: tap for tap, integers in trace.graph.shared_quantizers(known).items() if integers not in known
        }
        self._taps = set(self._tap_of_integers.values())

        outputs = OutputJudge(trace, policy, start)
        self._hypotheses = Hypotheses(stages, outputs, self._all_readers_accept)
        self._checker = Checker(trace, policy, outputs, self._hypotheses, known, start)

    def replay(self) -> Values:
        trace = self._trace
        final = replay(trace.graph, self.start, trace.oracle, on_node=self._visit, label=f"judging run {trace.run}")
        for name in self._checker.lying_taps.found():
            self.checks[name, 0] = Check(unknown=LYING, is_waived=True)
        return final

    def check_returned(self, final: Values) -> list[tuple[Observation, Check]]:
        returned = []
        for observation, checked in ReturnedOutputs(self._trace, self._checker, self._hypotheses, final).checked():
            self._announce(checked)
            returned.append((observation, checked.check))
        return returned

    def check_claim(self, name: str, tensor: torch.Tensor, final: Values) -> Check:
        expected, is_computed = final[name], name in self._trace.graph.producers
        if torch.is_tensor(expected) and (expected.shape != tensor.shape or not is_computed):
            # No rounding explains another shape, or a change to a value that is only handed through.
            return Check(math.inf, 0.0, faulty=not identical(tensor.flatten(), expected.flatten()))
        return self._checker.check(as_observation(self._trace, name, None), tensor, expected, final).check

    def _visit(self, computed: Computed) -> Values:
        """Judges a node's results, and returns the values that the replay goes on from."""
        node, failure = computed.node, self._trace.failure
        if node.bodies and node not in self._trace.opaque_flow:
            return {}  # the nodes inside it have been judged one by one
        if ordered := in_device_order(self._trace, computed):
            computed = replace(computed, results=ordered)
        self._checker.follow(computed)
        if failure and node in failure.nodes:
            self.at_failure |= {name: computed.at_hand.get(name) for name in node.inputs} | computed.results
        results = computed.results
        if computed.reads(MISSHAPEN):
            results = dict.fromkeys(results, MISSHAPEN)
        return {name: self._settle(computed, name, expected) for name, expected in results.items()}

    def _settle(self, computed: Computed, name: str, expected: Any) -> Any:
        """Judges one result if the device logged it, and returns the value to go on from."""
        observed = self._trace.observed
        key, tap_key = (name, computed.iteration), (self._tap_of_integers.get(name, ""), computed.iteration)
        if name in self._sizes:
            return self._sizes[name]
        if name in self._tap_of_integers and tap_key in observed:
            return self._settle_integers(computed, name, expected, observed[tap_key])
        if name in self._taps:
            return expected  # it was judged with its integers, and has now been made from the device's
        actual = self._trace.device(*key)
        if actual is None:
            return expected
        check = self._keep(key, self._checker.check(observed[key], actual, expected, computed.at_hand))
        if check.is_misshapen or expected is MISSHAPEN:
            return MISSHAPEN
        return shaped_like(actual, expected)

    def _settle_integers(self, quantizer: Computed, name: str, expected: Any, tap: Observation) -> Any:
        """Judges the tap on a quantizer's result, and returns the device's integers, as the tap shows them."""
        actual, grid = self._trace.device(*tap.key), self._trace.graph.producers[tap.key[0]].info.grid
        assert actual is not None
        assert grid is not None
        check = self._keep(tap.key, self._checker.check_tap(tap, actual, quantizer))
        if check.is_misshapen:
            return MISSHAPEN
        if not torch.is_tensor(expected) or expected.shape != actual.shape:
            return expected
        integers = on_grid(actual, grid).to(expected.dtype)
        self._checker.learn_integers(name, integers)
        return integers

    def _keep(self, key: ValueKey, checked: Checked) -> Check:
        self.checks[key] = checked.check
        self._announce(checked)
        return checked.check

    def _announce(self, checked: Checked) -> None:
        if checked.output and self._on_output:
            self._on_output(checked.check, checked.output)

    def _all_readers_accept(self, inputs: Values) -> bool:
        """Whether everything that reads these inputs would be sound, had the device been given them."""
        retrial = _Judge(self._trace, self._policy, self.start | inputs, NO_STAGES, on_output=None)
        retrial.replay()
        return not any(check.faulty and check.reads & inputs.keys() for check in retrial.checks.values())


def on_grid(tensor: torch.Tensor, grid: Grid) -> torch.Tensor:
    """The integers that these real values stand for."""
    steps = (tensor.double() / grid.scale).nan_to_num().round() + grid.zero_point
    return steps.clamp(grid.lowest, grid.highest)


def _logged_sizes(trace: Trace) -> dict[str, int]:
    """The graph's symbolic sizes, as the shapes of the logged tensors give them."""
    graph = trace.graph
    found: dict[int | str, int] = {}
    for (name, _), observation in trace.observed.items():
        if observation.tensor:
            found.update(zip(graph.specs[name].shape, observation.tensor.shape, strict=False))
    return {name: found[text] for name, text in graph.sizes.items() if text in found and name in graph.producers}
