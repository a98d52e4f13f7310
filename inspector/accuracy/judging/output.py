"""Judges one output: chooses the kind of bound that fits it, and says what is excused."""

import math
from dataclasses import dataclass, replace

import torch

from inspector.accuracy.judging.nan_handling import OutputEffects, reached_elements
from inspector.accuracy.judging.narrow import check_in, check_narrowed, is_deep_and_narrow
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.accuracy.judging.verdict import Verdict, check_output
from inspector.ir.graph import Values
from inspector.ir.trace import Trace
from inspector.numerics.magnitudes import errors_of


@dataclass(frozen=True)
class JudgedOutput:
    """It holds tensors, which a `Check` does not."""

    subgraph: Subgraph
    verdict: Verdict
    narrow_type: torch.dtype | None = None
    mishandles_nan: bool = False  # it is wrong only where a NaN or Inf in its operands reaches

    def wrong_elements(self) -> torch.Tensor:
        return errors_of(self.subgraph.actual, self.subgraph.expected) > self.verdict.limit()


class OutputJudge:
    def __init__(self, trace: Trace, policy: Policy, start: Values) -> None:
        self._policy, self._effects = policy, OutputEffects(trace, start)

    def judge(self, subgraph: Subgraph) -> JudgedOutput:
        output = self._by_bounds(subgraph)
        if not output.verdict.faulty:
            return output
        graph = subgraph.trace.graph
        is_read = graph.is_used(subgraph.value) or graph.shared_quantizers([subgraph.value])
        if not is_read:  # kernels need not fill what nothing reads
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
        backends, policy = subgraph.trace.backends, self._policy
        bounds = (policy.allowed(node, backends.get(node)) for node in {*subgraph.nodes, *subgraph.ran})
        measured = subgraph.trace.bounds.get(subgraph.value)
        stated = max((bound for bound in bounds if bound is not None), default=measured)
        backend = backends.get(subgraph.node)
        precision = policy.precision(subgraph.node, backend)
        if stated is None and is_deep_and_narrow(subgraph, precision) and (found := check_in(subgraph, precision)):
            return JudgedOutput(subgraph, found)
        verdict = check_output(subgraph, stated)
        if verdict.faulty and backend and stated is None and precision is None:
            return JudgedOutput(
                subgraph, *check_narrowed(subgraph, subgraph.trace.arithmetic_of(backend).narrow_types) or (verdict,)
            )
        return JudgedOutput(subgraph, verdict)
