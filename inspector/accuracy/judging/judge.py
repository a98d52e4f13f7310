"""Replays a run with each result judged, and then replaced by the device's, so that no error travels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from inspector.accuracy.judging.masks import masked_values
from inspector.accuracy.judging.nan_handling import OutputEffects, reached_elements
from inspector.accuracy.judging.narrow import check_in, check_narrowed, is_deep_and_narrow
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.judging.rounding import node_rounding
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.accuracy.judging.verdict import Verdict, check_output
from inspector.accuracy.stages.finding import INPUT, Finding, Hypothesis
from inspector.accuracy.stages.inputs import input_hypotheses
from inspector.accuracy.stages.memory import changed_before_return, memory_hypotheses
from inspector.accuracy.stages.program import program_hypotheses
from inspector.backends.registry import backend_for
from inspector.ir.graph import INPUT_UNKNOWN, Node, Ref, Unknown, Values, outside_inputs
from inspector.ir.trace import CPU, INSIDE_DELEGATE, KERNEL, NO_NODE, Observation, StoredTensor, Trace, ValueKey
from inspector.numerics.blocks import numeric
from inspector.numerics.magnitudes import errors_of
from inspector.numerics.metrics import identical
from inspector.replay.interpreter import Replay, evaluator

_UNEXPLAINED = 0.1  # the share of an error that a guess may leave, as for a kernel's causes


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


@dataclass(frozen=True)
class JudgedOutput:
    """It holds tensors, which a `Check` does not."""

    subgraph: Subgraph
    verdict: Verdict
    narrow_type: torch.dtype | None = None
    mishandles_nan: bool = False  # it is wrong only where a NaN or Inf in its operands reaches

    def wrong_elements(self) -> torch.Tensor:
        return errors_of(self.subgraph.actual, self.subgraph.expected) > self.verdict.limit()


class Judge:
    """Iterating over it judges the run. After that, `replay.final` has the device's state."""

    def __init__(self, trace: Trace, policy: Policy, state: Values | None = None, hypotheses: bool = True) -> None:
        """`state` has the mutable buffers that earlier runs left. With `hypotheses`, a kernel whose output is wrong is
        not blamed if another stage explains that."""
        self.trace, self._policy, graph = trace, policy, trace.graph
        self.start = trace.given | (state or {})
        self.replay = Replay(graph, self.start, evaluator(trace.replacements), label=f"judging run {trace.run}")
        self.at_failure: Values = {}  # what the instruction that failed read, and what torch makes of that
        self._tries_hypotheses = hypotheses
        self._misread: Hypothesis | None = None  # what the device had for inputs, once all their readers have shown it
        self._effects = OutputEffects(trace, self.start)
        self._sizes = _logged_sizes(trace) if trace.assumed else {}
        control_flow = [node for node in graph.walk() if node.bodies]
        self._known = {name for name, _ in trace.observed} | set(self._sizes)
        self._known |= {name for node in control_flow for name in node.outputs}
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
                elif (actual := self.trace.device(*key)) is not None:
                    yield key, *self._check(self.trace.observed[key], actual, expected, computed.at_hand)
                    computed.results[name] = actual

    def finish(self) -> dict[ValueKey, Check]:
        return {key: check for key, check, _ in self}

    def returned(self) -> Iterator[tuple[Observation, Check, JudgedOutput | None]]:
        """After the run: what it returned, against what was written or what follows from the last logged values."""
        trace, final = self.trace, self.replay.final
        ran = {node for observation in trace.observations for node in observation.nodes}
        has_gaps = not ran or any(observation.problem == NO_NODE for observation in trace.observations)
        for position, (result, output) in enumerate(zip(trace.graph.results, trace.outputs, strict=False)):
            if not (
                isinstance(result, Ref) and isinstance(output, StoredTensor) and trace.graph.admits(result.name, output)
            ):
                continue
            name, expected, actual = result.name, final[result.name], output.read()
            nodes = [] if name in self._known else trace.graph.upstream([name], stop=self._known)
            observation = _as_observation(trace, name, output)
            if torch.is_tensor(expected) and actual.numel() == expected.numel() == 1:
                actual = actual.reshape(expected.shape)
            is_view = all(node.info.is_view and node not in ran for node in nodes) and not (nodes and has_gaps)
            if not is_view or isinstance(expected, Unknown):
                yield observation, *self._check(observation, actual, expected, final)
            elif identical(actual, expected):
                if not trace.observations:  # the model returns its input, or a view of it
                    yield observation, Check(0.0, 0.0, faulty=False), None
            else:
                reads = self._reads(outside_inputs(nodes) if nodes else [name])
                if assumed := reads & trace.assumed:
                    yield observation, Check(reason=INPUT_UNKNOWN.reason, reads=reads, refutes=assumed), None
                elif not (self._misread and reads & self._misread.values.keys()):
                    yield (
                        observation,
                        Check(finding=changed_before_return(trace, name, position, expected, actual)),
                        None,
                    )

    def check_result(self, name: str, actual: torch.Tensor) -> Check:
        """After the run: whether a tensor is a sound computation of a value that the graph returns."""
        expected = self.replay.final[name]
        if torch.is_tensor(expected) and (expected.shape != actual.shape or name not in self.trace.graph.producers):
            return Check(
                math.inf,
                0.0,
                faulty=actual.numel() != expected.numel() or not identical(actual.flatten(), expected.flatten()),
            )
        return self._check(_as_observation(self.trace, name, None), actual, expected, self.replay.final)[0]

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
        subgraph = Subgraph(trace, observation, actual, expected, nodes, self._roundings, self._masked, at_hand)
        output, finding = self._judged(subgraph), None
        if output.verdict.faulty and assumed:
            return input_unknown
        for hypothesis in self._hypotheses(subgraph) if output.verdict.faulty and self._tries_hypotheses else ():
            changed = subgraph.changed(hypothesis.values, hypothesis.node)
            retried = self._judged(changed) if changed else None
            if (
                retried
                and _is_explained(output.verdict, retried.verdict, hypothesis)
                and self._holds_for_all(hypothesis)
            ):
                output, finding = retried, hypothesis.finding
                break
            if hypothesis.is_proven:
                reason = f"a fault at the {hypothesis.finding.stage} stage hides its operands"
                return Check(reason=reason, reads=reads, finding=hypothesis.finding), None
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

    def _hypotheses(self, subgraph: Subgraph) -> Iterator[Hypothesis]:
        yield from [self._misread] if self._misread else ()
        yield from program_hypotheses(subgraph)
        yield from () if self._misread else input_hypotheses(subgraph)
        yield from memory_hypotheses(subgraph)

    def _holds_for_all(self, hypothesis: Hypothesis) -> bool:
        """The device has one set of inputs, so every reader must agree on what they were."""
        if hypothesis.finding.stage != INPUT or hypothesis is self._misread:
            return True
        checks = Judge(self.trace, self._policy, self.start | hypothesis.values, hypotheses=False).finish()
        if any(check.faulty and check.reads & hypothesis.values.keys() for check in checks.values()):
            return False
        self._misread = hypothesis
        return True

    def _judged(self, subgraph: Subgraph) -> JudgedOutput:
        output = self._by_bounds(subgraph)
        if not output.verdict.faulty:
            return output
        if not self.trace.graph.is_used(subgraph.value):  # kernels need not fill what nothing reads
            return replace(output, verdict=replace(output.verdict, allowed=math.inf, faulty=False))
        if (reached := reached_elements(subgraph)) is None:
            return output
        whole = reached.any(-1) if subgraph.actual.is_complex() else reached
        others = self._by_bounds(replace(subgraph, actual=subgraph.expected.where(whole, subgraph.actual))).verdict
        if others.faulty:
            return output
        if self._effects.are_changed_by(subgraph, reached):
            return replace(output, mishandles_nan=True)
        excused = replace(others, limit=lambda: others.limit().masked_fill(reached, math.inf), has_nonfinite=True)
        return replace(output, verdict=excused)

    def _by_bounds(self, subgraph: Subgraph) -> JudgedOutput:
        backends, policy = self.trace.backends, self._policy
        bounds = (policy.allowed(node, backends.get(node)) for node in subgraph.nodes)
        stated = max((bound for bound in bounds if bound is not None), default=None)
        backend = backends.get(subgraph.node)
        precision = policy.precision(subgraph.node, backend)
        if stated is None and is_deep_and_narrow(subgraph, precision) and (found := check_in(subgraph, precision)):
            return JudgedOutput(subgraph, found)
        verdict = check_output(subgraph, stated)
        if verdict.faulty and backend and stated is None and precision is None:
            return JudgedOutput(subgraph, *check_narrowed(subgraph, backend_for(backend).narrow_types) or (verdict,))
        return JudgedOutput(subgraph, verdict)


def _is_explained(before: Verdict, after: Verdict, hypothesis: Hypothesis) -> bool:
    """Under a wide bound, a wrong guess can pass by taking a little off the error."""
    leaves_much = before.introduced > 0 and after.introduced > _UNEXPLAINED * before.introduced
    return not after.faulty and not (hypothesis.is_guess and leaves_much)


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
