"""Judges one output in the arithmetic of its backend, and says what is excused and what stays in doubt."""

import math
from dataclasses import dataclass, replace

import torch

from inspector.accuracy.judging.looseness import is_loose
from inspector.accuracy.judging.nan_handling import OutputEffects, reached_elements
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.accuracy.judging.verdict import SPOILT, Verdict, check_output
from inspector.ir.arithmetic import Basis
from inspector.ir.graph import Values, outside_inputs
from inspector.ir.trace import Trace
from inspector.ir.unknown import Need, Unknown
from inspector.numerics.magnitudes import errors_of

_TOO_WIDE = Unknown(f"its layers amplify rounding so much that an error over {SPOILT:.0%} would pass", Need.TAPS)
_LOOSE = Unknown(
    "it is several times as far from the exact result as the reference, which a small fault in one layer could cause",
    Need.TAPS,
)
_PRECISION_UNKNOWN = Unknown(
    "it is off by more than its own type rounds, and the target does not say if it computes in a narrower one",
    Need.PRECISION,
)


@dataclass(frozen=True)
class JudgedOutput:
    """It holds tensors, which a `Check` does not."""

    subgraph: Subgraph
    verdict: Verdict
    took_liberties: bool = False  # as in a Check
    mishandles_nan: bool = False  # it is wrong only where a NaN or Inf in its operands reaches
    is_loose: bool = False  # it passes the bound of its many layers, and not the rounding that they really have

    @property
    def narrow_type(self) -> torch.dtype | None:
        """What it is known to compute float32 values in, if it passed by that."""
        if not self.took_liberties or self.doubt is _PRECISION_UNKNOWN:
            return None
        return next((one.narrow_type for one in self.subgraph.roundings.values() if one.narrow_type), None)

    @property
    def doubt(self) -> Unknown | None:
        """Why its pass does not count, if it does not."""
        if self.took_liberties and self.subgraph.arithmetic.basis is Basis.UNKNOWN:
            return _PRECISION_UNKNOWN
        if not self.verdict.faulty and (op := self.subgraph.borrowed_op):
            return Unknown(f"no reference for {op} but the runtime's own kernel", Need.REFERENCE, op)
        if self.verdict.is_too_wide:
            return _TOO_WIDE
        return _LOOSE if self.is_loose else None

    def wrong_elements(self) -> torch.Tensor:
        return errors_of(self.subgraph.actual, self.subgraph.expected) > self.verdict.limit()


class OutputJudge:
    def __init__(self, trace: Trace, policy: Policy, start: Values) -> None:
        self._policy, self._effects = policy, OutputEffects(trace, start)
        self._after_wrong_nan: set[str] = set()  # the values that a culprit's NaN or Inf may have reached

    def judge(self, subgraph: Subgraph) -> JudgedOutput:
        output, operands = self._excusing(subgraph), outside_inputs(subgraph.nodes)
        has_made_one = output.verdict.faulty and output.verdict.has_nonfinite
        if has_made_one or not self._after_wrong_nan.isdisjoint(operands):
            self._after_wrong_nan.add(subgraph.value)
        return output

    def _excusing(self, subgraph: Subgraph) -> JudgedOutput:
        output = self._by_bounds(subgraph)
        if not (output.verdict.faulty or output.doubt):
            return output
        graph = subgraph.trace.graph
        is_read = graph.is_used(subgraph.value) or graph.shared_quantizers([subgraph.value])
        if not is_read:  # kernels need not fill what nothing reads
            return JudgedOutput(subgraph, replace(output.verdict, allowed=math.inf, faulty=False, is_too_wide=False))
        if output.doubt:
            return output
        if (reached := reached_elements(subgraph)) is None:
            return output
        whole = reached.any(-1) if subgraph.actual.is_complex() else reached
        others = self._by_bounds(replace(subgraph, actual=subgraph.expected.where(whole, subgraph.actual)))
        if others.verdict.faulty:
            return output
        is_a_culprits = not self._after_wrong_nan.isdisjoint(outside_inputs(subgraph.nodes))
        if not is_a_culprits and self._effects.are_changed_by(subgraph, reached):
            return replace(output, mishandles_nan=True)
        limit = others.verdict.limit
        excused = replace(others.verdict, limit=lambda: limit().masked_fill(reached, math.inf), has_nonfinite=True)
        return replace(others, subgraph=subgraph, verdict=excused)

    def _by_bounds(self, subgraph: Subgraph) -> JudgedOutput:
        backends, policy = subgraph.trace.backends, self._policy
        bounds = (policy.allowed(node, backends.get(node)) for node in {*subgraph.nodes, *subgraph.ran})
        measured = subgraph.trace.bounds.get(subgraph.value)
        stated = max((bound for bound in bounds if bound is not None), default=measured)
        at_best = replace(subgraph, is_at_best=True)
        if stated is not None:
            return JudgedOutput(subgraph, check_output(subgraph, stated))
        if not _has_liberties(subgraph, at_best):
            verdict = check_output(subgraph)
            return JudgedOutput(subgraph, verdict, is_loose=not verdict.faulty and is_loose(subgraph))

        # An output that needs no liberties is held to a tighter bound. Where those are only a guess, it is the bound.
        is_guess = subgraph.arithmetic.basis is Basis.UNKNOWN
        # Whether a half type's sums are narrow too depends on the CPU. `locate` measures that, and a capture does not.
        is_open = subgraph.arithmetic.basis is Basis.DOCUMENTED and not subgraph.arithmetic.narrow_type
        is_open = is_open and subgraph.trace.is_own and subgraph.has_many_layers
        strict = check_output(at_best, simulates=is_guess or is_open)
        if not strict.faulty:
            return JudgedOutput(subgraph, strict, is_loose=is_guess and is_loose(at_best))
        lenient = check_output(subgraph)
        if lenient.faulty:
            return JudgedOutput(subgraph, strict if is_guess else lenient)
        return JudgedOutput(subgraph, lenient, took_liberties=True, is_loose=is_open)


def _has_liberties(subgraph: Subgraph, at_best: Subgraph) -> bool:
    if subgraph.arithmetic.is_quantized:
        return True
    is_narrow = any(one.stored for one in subgraph.roundings.values())
    return subgraph.roundings != at_best.roundings or (is_narrow and subgraph.arithmetic.truncates)
