"""Replays a run with each result judged, and then replaced by the device's, so that no error travels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from inspector.accuracy.judging.masks import masked_values
from inspector.accuracy.judging.narrow import check_narrowed
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.judging.rounding import node_rounding
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.accuracy.judging.verdict import Verdict, check_output
from inspector.backends.registry import backend_for
from inspector.ir.graph import INPUT_UNKNOWN, Node, Unknown, Values, outside_inputs
from inspector.ir.trace import Observation, Trace, ValueKey
from inspector.numerics.blocks import numeric
from inspector.numerics.magnitudes import errors_of
from inspector.replay.interpreter import Replay, evaluator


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


@dataclass(frozen=True)
class JudgedOutput:
    """It holds tensors, which a `Check` does not."""

    subgraph: Subgraph
    verdict: Verdict

    def wrong_elements(self) -> torch.Tensor:
        return errors_of(self.subgraph.actual, self.subgraph.expected) > self.verdict.limit()


class Judge:
    """Iterating over it judges the run. After that, `replay.final` has the device's state."""

    def __init__(self, trace: Trace, policy: Policy, state: Values | None = None) -> None:
        """`state` has the mutable buffers that earlier runs left."""
        self.trace, self._policy, graph = trace, policy, trace.graph
        start, label = trace.given | (state or {}), f"judging run {trace.run}"
        self.replay = Replay(graph, start, evaluator(trace.replacements), label=label)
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
            for name, expected in zip(node.outputs, results, strict=True):
                key = name, computed.iteration
                if name in self._sizes:
                    computed.results[name] = self._sizes[name]
                elif (actual := self.trace.device(*key)) is not None:
                    yield key, *self._check(self.trace.observed[key], actual, expected, computed.at_hand)
                    computed.results[name] = actual

    def _check(
        self, observation: Observation, actual: torch.Tensor, expected: Any, values: Values
    ) -> tuple[Check, JudgedOutput | None]:
        trace = self.trace
        nodes = trace.graph.upstream([observation.key[0]], stop=self._known)
        outside = outside_inputs(nodes)
        inherited = (name for value in outside for name in self._inherited.get(value, ()))
        reads = frozenset(trace.given.keys() & {*outside, *inherited})
        assumed = trace.assumed & reads
        input_unknown = Check(reason=INPUT_UNKNOWN.reason, reads=reads, refutes=assumed), None
        if isinstance(expected, Unknown):
            is_inputs_fault = expected is INPUT_UNKNOWN or (assumed and expected.failed)
            return input_unknown if is_inputs_fault else (Check(reason=expected.reason, reads=reads), None)
        if not torch.is_tensor(expected) or expected.shape != actual.shape:
            return input_unknown if assumed else (Check(reason="the reference has another shape", reads=reads), None)

        at_hand = {name: values[name] for name in outside if name in values}
        subgraph = Subgraph(trace, observation, actual, expected, nodes, self._roundings, self._masked, at_hand)
        verdict, narrow_type = self._verdict(subgraph)
        if assumed and verdict.faulty:
            return input_unknown
        check = Check(
            verdict.introduced,
            verdict.allowed,
            verdict.faulty,
            reads=reads,
            narrow_type=narrow_type,
            has_nonfinite=verdict.has_nonfinite,
            should_be_zero=not numeric(expected).ne(0).any(),
        )
        return check, JudgedOutput(subgraph, verdict)

    def _verdict(self, subgraph: Subgraph) -> tuple[Verdict, torch.dtype | None]:
        backends, policy = self.trace.backends, self._policy
        bounds = (policy.allowed(node, backends.get(node)) for node in subgraph.nodes)
        stated = max((bound for bound in bounds if bound is not None), default=None)
        verdict, backend = check_output(subgraph, stated), backends.get(subgraph.node)
        if verdict.faulty and backend and stated is None and policy.precision(subgraph.node, backend) is None:
            return check_narrowed(subgraph, backend_for(backend).narrow_types) or (verdict, None)
        return verdict, None


def _logged_sizes(trace: Trace) -> dict[str, int]:
    """The graph's symbolic sizes, as the shapes of the logged tensors give them."""
    graph = trace.graph
    found: dict[int | str, int] = {}
    for (name, _), observation in trace.observed.items():
        if observation.tensor:
            found.update(zip(graph.specs[name].shape, observation.tensor.shape, strict=False))
    return {name: found[text] for name, text in graph.sizes.items() if text in found and name in graph.producers}
