"""Judges a delegate that computes in a narrower type than its float32 inputs and outputs have.

The nodes are replayed with every operand and result rounded to that type. A device rounds in other places, so its
result is not the replay's; but if it is sound, it is about as far from the float32 result as the replay is.
"""

import math
from typing import Any

import torch

from inspector.accuracy.judging.rounding import sum_length
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.accuracy.judging.verdict import ErrorBounds, Verdict
from inspector.ir.graph import Node, Values
from inspector.numerics.magnitudes import errors_of, finite_norm, norm, spread, typical

# A sound device's error is one more draw from the replays' distribution. The fewer elements it is taken over, the
# more it varies, so it may be 1.5 + 3 / sqrt(elements) times theirs. OpenVINO in bfloat16 had 0.9 times.
_WHOLE, _FEW_ELEMENTS = 1.5, 3
_ELEMENT = 8  # one element may have this many times the replays' error
_REPLAYS = 6
# A float16 sum of K terms is off by this many sqrt(K) units of roundoff, as measured on a kernel that sums in
# float16. GPUs may do that. bfloat16 is always summed in float32.
_SUM_GROWTH = {torch.float16: 0.36}


def check_narrowed(subgraph: Subgraph, type_names: tuple[str, ...]) -> tuple[Verdict, torch.dtype | None] | None:
    """The verdict in the first of the types that explains the output, and that type.

    If none does, the verdict in the coarsest, so that only what is truly wrong counts as wrong.
    """
    found = None
    for name in type_names if subgraph.expected.dtype == torch.float32 else ():
        dtype = getattr(torch, name)
        if (verdict := _check_in(subgraph, dtype)) and not verdict.faulty:
            return verdict, dtype
        found = (verdict, None) if verdict else found
    return found


def _check_in(subgraph: Subgraph, dtype: torch.dtype) -> Verdict | None:
    results = [subgraph.recompute(_Rounder(subgraph, dtype, seed).evaluate) for seed in range(_REPLAYS)]
    if not all(torch.is_tensor(result) and result.shape == subgraph.expected.shape for result in results):
        return None
    # Where the type overflows, nothing is excused: the model's output is wrong there, whatever the reason.
    errors = [errors_of(result, subgraph.expected).nan_to_num(0, 0, 0) for result in results]
    bounds = ErrorBounds(subgraph, subgraph.actual, subgraph.expected)
    replay_error = norm(torch.stack(errors)) / math.sqrt(_REPLAYS) / (finite_norm(subgraph.expected) or 1)
    safety_factor = _WHOLE + _FEW_ELEMENTS / math.sqrt(max(subgraph.expected.numel(), 1))
    limits = _ELEMENT * torch.stack([*errors, bounds.element_errors(replay_error)]).amax(0)
    return bounds.verdict(safety_factor * replay_error, limits.clone)


class _Rounder:
    """Moves each result a little before it is rounded, as another order of work would."""

    def __init__(self, subgraph: Subgraph, dtype: torch.dtype, seed: int) -> None:
        self._subgraph, self._dtype = subgraph, dtype
        self._generator = torch.Generator().manual_seed(seed)

    def evaluate(self, node: Node, values: Values) -> list[Any]:
        operands = {name: self._rounded(values[name]) for name in node.inputs}
        results = self._subgraph.evaluate(node, operands)
        if node.info.is_exact:
            return results
        growth = _SUM_GROWTH.get(self._dtype, 0) * math.sqrt(sum_length(node, operands, results))
        return [self._rounded(self._moved(*output, growth)) for output in zip(node.outputs, results, strict=True)]

    def _rounded(self, value: Any) -> Any:
        return value.to(self._dtype).float() if _is_float32(value) else value

    def _moved(self, name: str, value: Any, growth: float) -> Any:
        if not _is_float32(value):
            return value
        roundoff = torch.finfo(self._dtype).eps / 2
        shift = (torch.rand(value.shape, generator=self._generator) - 0.5) * roundoff
        sum_error = spread(value, growth * roundoff, typical(self._subgraph.unmasked(value, name)))
        return value * (1 + shift) + sum_error * torch.randn(value.shape, generator=self._generator)


def _is_float32(value: Any) -> bool:
    return torch.is_tensor(value) and value.dtype == torch.float32
