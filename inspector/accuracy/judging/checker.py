"""Checks one of the device's tensors against what the graph makes of the device's earlier ones."""

from typing import Any

import torch

from inspector.accuracy.judging.check import Check, Checked
from inspector.accuracy.judging.hypotheses import Hypotheses
from inspector.accuracy.judging.lying_taps import LyingTaps
from inspector.accuracy.judging.masks import masked_values, with_masks_of
from inspector.accuracy.judging.misshapen import MISSHAPEN, misshapen_check
from inspector.accuracy.judging.output import JudgedOutput, OutputJudge
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.judging.rounding import Work, work_of
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.accuracy.judging.suspects import suspects_of
from inspector.accuracy.judging.unrounded import UnroundedValues
from inspector.ir.finding import Finding
from inspector.ir.graph import Node, Values, nodes_that_ran, outside_inputs
from inspector.ir.trace import Observation, Trace
from inspector.ir.unknown import INPUT_UNKNOWN, Unknown
from inspector.numerics.blocks import numeric
from inspector.numerics.layouts import shaped_like
from inspector.replay.interpreter import Computed

_OTHER_SHAPE = Unknown("the reference has another shape")
_HIDDEN = Unknown("another fault hides what it read")


class Checker:
    """It follows the judge's replay, to learn how much each node may round and which branches were taken."""

    def __init__(
        self, trace: Trace, policy: Policy, outputs: OutputJudge, hypotheses: Hypotheses, known: set[str], start: Values
    ) -> None:
        """`known` has the values that are taken from the device, so that no error travels through them.

        `start` has the weights, the inputs and the buffers.
        """
        self._trace, self._policy, self._outputs, self._hypotheses = trace, policy, outputs, hypotheses
        graph = trace.graph
        observed_flow = [node for node in graph.walk() if node.bodies and node not in trace.opaque_flow]
        self.known = known | {name for node in observed_flow for name in node.outputs}
        self._masked = masked_values(graph, trace.given)
        self._work: dict[Node, Work] = {}
        self._ran_inside: dict[Node, tuple[Node, ...]] = {}
        self._integers: Values = {}  # those of the known values that were worked out from taps
        self._unrounded = UnroundedValues(trace)
        self._start, self.lying_taps = start, LyingTaps(trace, self._judged_across)
        # A value that enters or leaves a branch or a loop is taken to depend on all that the branch or loop reads.
        self._behind_flow = {
            name: outside_inputs(graph.upstream(node.outputs, stop=self.known))
            for node in observed_flow
            for name in (*node.outputs, *(given.name for body in node.bodies for given in body.placeholders))
        }

    def follow(self, computed: Computed) -> None:
        node, results = computed.node, list(computed.results.values())
        if computed.inside:
            self._ran_inside[node] = computed.inside
        elif not isinstance(results[0], Unknown) and (work := work_of(node, computed.at_hand, results)):
            self._work[node] = work

    def check_tap(self, observation: Observation, actual: torch.Tensor, quantizer: Computed) -> Checked:
        """Checks a tap on a quantizer's integers, before the replay has reached the node that dequantizes them."""
        dequantizer = self._trace.graph.producers[observation.key[0]]
        (expected,) = self._trace.oracle(dequantizer, quantizer.results)
        self._work[dequantizer] = Work(actual.dtype if actual.is_floating_point() else torch.float32, 0, is_exact=False)
        return self.check(observation, actual, expected, quantizer.at_hand)

    def learn_integers(self, name: str, integers: torch.Tensor) -> None:
        self._integers[name] = integers
        self.known.add(name)

    def nodes_behind(self, name: str) -> list[Node]:
        """The nodes from the known values up to this one."""
        return self._trace.graph.upstream([name], stop=self.known)

    def placeholders_behind(self, names: list[str]) -> frozenset[str]:
        """The inputs, weights and buffers among these values, or behind the branches and loops that hand them on."""
        behind_flow = (name for value in names for name in self._behind_flow.get(value, ()))
        return frozenset(self._trace.given.keys() & {*names, *behind_flow})

    def check(self, observation: Observation, actual: torch.Tensor, expected: Any, at_hand: Values) -> Checked:
        """`expected` was computed from the device's tensors, of which the replay still holds those `at_hand`."""
        trace, name = self._trace, observation.key[0]
        nodes = self.nodes_behind(name)
        ran = nodes_that_ran(nodes, name, self._ran_inside)
        operands = outside_inputs(nodes)
        reads = self.placeholders_behind(operands)
        assumed = trace.assumed & reads
        # A wrong result of inputs that were only assumed says that the device had others, and nothing of the kernel.
        input_unknown = Checked(Check(unknown=INPUT_UNKNOWN, reads=reads, refutes=assumed))

        if trace.is_own and expected is not MISSHAPEN:
            misshapen = misshapen_check(trace, name, actual, expected, suspects_of(trace.graph, observation, ran).place)
            if misshapen:
                return Checked(misshapen)
            actual = shaped_like(actual, expected)
        if isinstance(expected, Unknown):
            if expected is INPUT_UNKNOWN or (assumed and expected.refusal):
                return input_unknown
            return Checked(Check(unknown=expected, reads=reads, is_waived=self._is_waived(expected, nodes, ran)))
        if not torch.is_tensor(expected) or expected.shape != actual.shape:
            return input_unknown if assumed else Checked(Check(unknown=_OTHER_SHAPE, reads=reads))

        if name in self._masked and trace.arithmetic_of(observation.backend).narrow_type == "float16":
            expected = with_masks_of(actual, expected)  # float32's least number does not fit
        held = {name: at_hand[name] for name in operands if name in at_hand}
        held |= {name: self._integers[name] for name in operands if name in self._integers}
        subgraph = Subgraph(
            trace, observation, actual, expected, nodes, ran, self._work, self._precision, self._masked, held
        )
        judged = self._judged(subgraph)
        # One that passes beside a NaN may only have been excused.
        is_in_doubt = judged.verdict.faulty or judged.verdict.has_nonfinite
        if trace.is_own and is_in_doubt and not assumed and (retried := self.lying_taps.retry(observation, operands)):
            return _checked(retried, retried.subgraph.expected, reads)
        if trace.is_own:
            self.lying_taps.note(observation, operands, judged.verdict.faulty)
        if not judged.verdict.faulty:
            is_waived = judged.doubt is not None and self._is_waived(judged.doubt, nodes, ran)
            return _checked(judged, expected, reads, is_waived=is_waived)
        if assumed:
            return input_unknown
        explained, finding = self._hypotheses.explain(judged)
        if explained is None:
            return Checked(Check(unknown=_HIDDEN, reads=reads, finding=finding))
        return _checked(explained, expected, reads, finding)

    def _judged(self, subgraph: Subgraph) -> JudgedOutput:
        judged = self._outputs.judge(subgraph)
        if judged.verdict.faulty and (unrounded := self._unrounded.without_rounding(subgraph)):
            retried = self._outputs.judge(unrounded)
            judged = judged if retried.verdict.faulty else retried
        return judged

    def _precision(self, node: Node) -> torch.dtype | None:
        return self._policy.precision(node, self._trace.backends.get(node))

    def _judged_across(self, observation: Observation, skipped: set[str]) -> JudgedOutput | None:
        trace, name = self._trace, observation.key[0]
        nodes = trace.graph.upstream([name], stop=self.known - skipped)
        ran, held = nodes_that_ran(nodes, name, self._ran_inside), self._start | self._integers
        actual = trace.device(*observation.key) if observation.key in trace.observed else None
        if actual is None:
            return None
        subgraph = Subgraph(
            trace, observation, actual, actual, nodes, ran, self._work, self._precision, self._masked, held
        )
        recomputed = subgraph.changed({}, None)
        return self._outputs.judge(recomputed) if recomputed else None

    def _is_waived(self, unknown: Unknown, nodes: list[Node], ran: list[Node]) -> bool:
        """Whether a value needs no reference: any would do, or the user trusts the operator that has none."""
        unreplayed = [node for node in ran if node.op == unknown.op]
        is_trusted = any(self._policy.names(node, self._trace.backends.get(node)) for node in unreplayed)
        # A draw inside a branch or a loop cannot be tapped, and so hides all else that the branch or loop does.
        hides_layers = any(inner.op == unknown.op for node in nodes for body in node.bodies for inner in body.walk())
        return (unknown.is_arbitrary and not hides_layers) or is_trusted


def _checked(
    output: JudgedOutput,
    expected: torch.Tensor,
    reads: frozenset[str],
    finding: Finding | None = None,
    is_waived: bool = False,
) -> Checked:
    verdict = output.verdict
    check = Check(
        verdict.introduced,
        verdict.allowed,
        None if output.doubt else verdict.faulty,
        output.doubt,
        reads=reads,
        took_liberties=output.took_liberties,
        narrow_type=output.narrow_type,
        has_nonfinite=verdict.has_nonfinite,
        should_be_zero=not numeric(expected).ne(0).any(),
        is_waived=is_waived,
        finding=finding,
    )
    return Checked(check, output)
