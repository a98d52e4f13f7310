"""Replays a run with each result judged, and then replaced by the device's, so that no error travels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from inspector.accuracy.judging.masks import masked_values
from inspector.accuracy.judging.output import JudgedOutput, OutputJudge
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.judging.rounding import node_rounding, rounding
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.accuracy.stages.hypotheses import Hypotheses
from inspector.accuracy.stages.memory import changed_before_return
from inspector.ir.finding import Finding
from inspector.ir.graph import INPUT_UNKNOWN, Node, Ref, Unknown, Values, outside_inputs
from inspector.ir.trace import CPU, INSIDE_DELEGATE, KERNEL, NO_NODE, Observation, StoredTensor, Trace, ValueKey, loaded
from inspector.numerics.blocks import numeric
from inspector.numerics.metrics import identical
from inspector.replay.interpreter import Computed, Replay, evaluate, evaluator


@dataclass(frozen=True)
class Check:
    """What is kept of one output's verdict. With no verdict, `reason` says why."""

    introduced: float = math.nan
    allowed: float = math.nan
    faulty: bool | None = None
    reason: str | None = None
    reads: frozenset[str] = frozenset()  # the placeholders that reach it through unlogged values
    refutes: frozenset[str] = frozenset()  # those of them that were assumed, and that its value belies
    narrow_type: torch.dtype | None = None  # the type that its backend was taken to compute in, if not its own
    has_nonfinite: bool = False
    should_be_zero: bool = False  # all over, so that its relative error says nothing
    is_waived: bool = False  # it has no verdict and needs none: its value is arbitrary, or the user allows anything
    finding: Finding | None = None  # of another stage, which accounts for a wrong output


class Judge:
    """Iterating over it judges the run. After that, `replay.final` has the device's state."""

    def __init__(self, trace: Trace, policy: Policy, state: Values | None = None, hypotheses: bool = True) -> None:
        """`state` has the mutable buffers that earlier runs left. With `hypotheses`, a kernel whose output is wrong is
        not blamed if another stage explains that."""
        self.trace, self._policy, graph = trace, policy, trace.graph
        self.start = trace.given | (state or {})
        self.replay = Replay(graph, self.start, evaluator(trace.replacements), label=f"judging run {trace.run}")
        self.at_failure: Values = {}  # what the instruction that failed read, and what torch makes of that
        self._outputs = OutputJudge(trace, policy, self.start)
        self._hypotheses = Hypotheses(self._outputs, self._all_readers_accept) if hypotheses else None
        self._sizes = _logged_sizes(trace) if trace.assumed else {}
        control_flow = [node for node in graph.walk() if node.bodies]
        self._known = {name for name, _ in trace.observed} | set(self._sizes)
        self._known |= {name for node in control_flow for name in node.outputs}
        # A tap on quantized values shows the very integers that the layers after it read.
        taps = graph.shared_quantizers(self._known)
        self._taps = {integers: tap for tap, integers in taps.items() if integers not in self._known}
        self._tapped = set(self._taps.values())
        self._integers: Values = {}
        self._roundings: dict[Node, float] = {}
        self._masked = masked_values(graph, trace.given)
        # What control flow returns or is handed stands for all that the control flow reads.
        self._inherited = {
            name: outside_inputs(graph.upstream(node.outputs, stop=self._known))
            for node in control_flow
            for name in (*node.outputs, *(given.name for body in node.bodies for given in body.placeholders))
        }

    def __iter__(self) -> Iterator[tuple[ValueKey, Check, JudgedOutput | None]]:
        for computed in self.replay:
            node, results = computed.node, list(computed.results.values())
            if not isinstance(results[0], Unknown):
                precision = self._policy.precision(node, self.trace.backends.get(node))
                self._roundings[node] = node_rounding(node, computed.at_hand, results, precision)
            if self.trace.failure and node in self.trace.failure.nodes:
                self.at_failure |= {name: computed.at_hand.get(name) for name in node.inputs} | computed.results
            for name, expected in zip(node.outputs, results, strict=True):
                key = name, computed.iteration
                if name in self._sizes:
                    computed.results[name] = self._sizes[name]
                elif name in self._taps and (tap := (self._taps[name], computed.iteration)) in self.trace.observed:
                    yield tap, *self._check_tap(tap, computed)
                elif name in self._tapped:
                    continue  # judged with its integers, and made from them
                elif (actual := self.trace.device(*key)) is not None:
                    yield key, *self._check(self.trace.observed[key], actual, expected, computed.at_hand)
                    computed.results[name] = actual

    def finish(self) -> dict[ValueKey, Check]:
        return {key: check for key, check, _ in self}

    def returned(self) -> Iterator[tuple[Observation, Check, JudgedOutput | None]]:
        """After the run: what it returned, against what was written or what follows from the last logged values."""
        graph = self.trace.graph
        for position, (result, output) in enumerate(zip(graph.results, self.trace.outputs, strict=False)):
            if isinstance(result, Ref) and isinstance(output, StoredTensor) and graph.admits(result.name, output):
                observation = _as_observation(self.trace, result.name, output)
                if found := self._check_returned(observation, position):
                    yield observation, *found

    def check_result(self, name: str, actual: torch.Tensor) -> Check:
        """After the run: whether a tensor is a sound computation of a value that the graph returns."""
        expected = self.replay.final[name]
        if torch.is_tensor(expected) and (expected.shape != actual.shape or name not in self.trace.graph.producers):
            return Check(math.inf, 0.0, faulty=not identical(actual.flatten(), expected.flatten()))
        return self._check(_as_observation(self.trace, name, None), actual, expected, self.replay.final)[0]

    def _check_tap(self, tap: ValueKey, quantizer: Computed) -> tuple[Check, JudgedOutput | None]:
        """Judges it before its node is reached, and has the replay go on from the device's integers."""
        node, actual = self.trace.graph.producers[tap[0]], self.trace.device(*tap)
        assert actual is not None
        (integers,), (expected,) = node.inputs, evaluate(node, quantizer.results)
        self._roundings[node] = rounding(actual.dtype)
        found = self._check(self.trace.observed[tap], actual, expected, quantizer.at_hand)
        if torch.is_tensor(sound := quantizer.results[integers]) and sound.shape == actual.shape:
            quantizer.results[integers] = self._integers[integers] = _integers_of(node, actual).to(sound.dtype)
            self._known.add(integers)
        return found

    def _check_returned(self, observation: Observation, position: int) -> tuple[Check, JudgedOutput | None] | None:
        """None if it is a value that has been judged already."""
        trace, name, final = self.trace, observation.key[0], self.replay.final
        actual, expected = loaded(observation.tensor), final[name]
        if torch.is_tensor(expected) and actual.numel() == expected.numel() == 1:
            actual = actual.reshape(expected.shape)
        nodes = [] if name in self._known else trace.graph.upstream([name], stop=self._known)
        if isinstance(expected, Unknown) or not _are_free_views(trace, nodes):
            return self._check(observation, actual, expected, final)
        if identical(actual, expected):
            return None if trace.observations else (Check(0.0, 0.0, faulty=False), None)  # the model returns its input
        reads = self._reads(outside_inputs(nodes) if nodes else [name])
        if assumed := reads & trace.assumed:
            return Check(reason=INPUT_UNKNOWN.reason, reads=reads, refutes=assumed), None
        if self._hypotheses and self._hypotheses.misread and reads & self._hypotheses.misread.values.keys():
            return None
        return Check(finding=changed_before_return(trace, name, position, expected, actual)), None

    def _all_readers_accept(self, inputs: Values) -> bool:
        checks = Judge(self.trace, self._policy, self.start | inputs, hypotheses=False).finish()
        return not any(check.faulty and check.reads & inputs.keys() for check in checks.values())

    def _reads(self, values: list[str]) -> frozenset[str]:
        inherited = (name for value in values for name in self._inherited.get(value, ()))
        return frozenset(self.trace.given.keys() & {*values, *inherited})

    def _check(
        self, observation: Observation, actual: torch.Tensor, expected: Any, values: Values
    ) -> tuple[Check, JudgedOutput | None]:
        trace = self.trace
        nodes = trace.graph.upstream([observation.key[0]], stop=self._known)
        outside = outside_inputs(nodes)
        reads = self._reads(outside)
        assumed = trace.assumed & reads
        input_unknown = Check(reason=INPUT_UNKNOWN.reason, reads=reads, refutes=assumed), None
        if isinstance(expected, Unknown):
            if expected is INPUT_UNKNOWN or (assumed and expected.failed):
                return input_unknown
            named = (self._policy.names(node, trace.backends.get(node)) for node in nodes if node.op in expected.reason)
            return Check(reason=expected.reason, reads=reads, is_waived=expected.is_arbitrary or any(named)), None
        if not torch.is_tensor(expected) or expected.shape != actual.shape:
            return input_unknown if assumed else (Check(reason="the reference has another shape", reads=reads), None)

        at_hand = {name: values[name] for name in outside if name in values}
        at_hand |= {name: self._integers[name] for name in outside if name in self._integers}
        subgraph = Subgraph(trace, observation, actual, expected, nodes, self._roundings, self._masked, at_hand)
        judged = self._outputs.judge(subgraph)
        if judged.verdict.faulty and assumed:
            return input_unknown
        output, finding = (
            self._hypotheses.explain(judged) if judged.verdict.faulty and self._hypotheses else (judged, None)
        )
        if output is None:
            return Check(reason="another fault hides what it read", reads=reads, finding=finding), None
        verdict = output.verdict
        check = Check(
            verdict.introduced,
            verdict.allowed,
            verdict.faulty,
            reads=reads,
            narrow_type=output.narrow_type,
            has_nonfinite=verdict.has_nonfinite,
            should_be_zero=not numeric(expected).ne(0).any(),
            finding=finding,
        )
        return check, output


def _integers_of(dequantizer: Node, tensor: torch.Tensor) -> torch.Tensor:
    steps = (tensor.double() / dequantizer.argument("scale")).nan_to_num().round() + dequantizer.argument("zero_point")
    return steps.clamp(dequantizer.argument("quant_min"), dequantizer.argument("quant_max"))  # type: ignore[no-any-return]


def _are_free_views(trace: Trace, nodes: list[Node]) -> bool:
    """Whether the runtime ran nothing for them, so that their result is the very memory of a logged value."""
    if not nodes:
        return True
    ran = {node for observation in trace.observations for node in observation.nodes}
    has_unknown_instruction = not ran or any(observation.problem == NO_NODE for observation in trace.observations)
    return not has_unknown_instruction and all(node.info.is_view and node not in ran for node in nodes)


def _as_observation(trace: Trace, name: str, tensor: StoredTensor | None) -> Observation:
    """A value that the run returned, as the output of the instruction that made it, or else of the last."""
    if makers := [one for one in trace.observations if one.value == name and one.kind != INSIDE_DELEGATE]:
        return replace(makers[-1], tensor=tensor, problem=None)
    last = max((one.instruction for one in trace.observations), default=0)
    if (node := trace.graph.producers.get(name)) is None:
        return Observation(last, 0, 0, KERNEL, tensor, value=name)
    return Observation(
        last, 0, node.outputs.index(name), KERNEL, tensor, node.op, CPU, node.origin, name, node, (node,)
    )


def _logged_sizes(trace: Trace) -> dict[str, int]:
    """The graph's symbolic sizes, as the shapes of the logged tensors give them."""
    graph = trace.graph
    found: dict[int | str, int] = {}
    for (name, _), observation in trace.observed.items():
        if observation.tensor:
            found.update(zip(graph.specs[name].shape, observation.tensor.shape, strict=False))
    return {name: found[text] for name, text in graph.sizes.items() if text in found and name in graph.producers}
