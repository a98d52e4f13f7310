"""Judges a delegate that computes in float16 or bfloat16, whether or not its inputs and outputs have that type.

Adding up each operator's worst case is far too wide for a deep one, since later layers average errors away. So the
nodes are replayed with every operand and result rounded to the type. A device rounds in other places, so its result
is not the replay's; but if it is sound, it is about as far from the reference as the replay is.
"""

import math
from typing import Any

import torch

from inspector.accuracy.judging.rounding import rounding, sum_length
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.accuracy.judging.verdict import ErrorBounds, Verdict, with_neighbours
from inspector.ir.graph import HALF_TYPES, Node, Values
from inspector.ir.trace import DELEGATE
from inspector.numerics.magnitudes import errors_of, finite_norm, norm, spread, typical
from inspector.replay.interpreter import in_float32

# A sound device's error is one more draw from the replays' distribution. The fewer elements it is taken over, the
# more it varies, so it may be 1.5 + 3 / sqrt(elements) times theirs. OpenVINO in bfloat16 had 0.9 times.
_WHOLE, _FEW_ELEMENTS = 1.5, 3
_ELEMENT = 8  # one element may have this many times the replays' error
# Or this many times their worst in its channel. A batch norm gives each channel an error of its own size, and a ReLU
# hides most of that from the replays. The worst of thousands is about 4 deviations, so this is as wide as the above.
_CHANNEL = 3
_REPLAYS = 6
# A float16 sum of K terms is off by this many sqrt(K) units of roundoff, as measured on a kernel that sums in
# float16. GPUs may do that. bfloat16 is always summed in float32.
_SUM_GROWTH = {torch.float16: 0.36}


def is_deep_and_narrow(subgraph: Subgraph, precision: torch.dtype | None) -> bool:
    """Whether several of its nodes round to a narrow type, and none makes steps, which only the probes model."""
    rounded = [node for node in subgraph.ran if subgraph.roundings.get(node, 0) >= rounding(torch.float16)]
    is_narrow = len(rounded) > 1 and precision != torch.float32 and subgraph.expected.is_floating_point()
    has_steps = any(node.info.is_step or node.info.quantizer_role for node in subgraph.ran)
    return is_narrow and not has_steps and subgraph.observation.kind == DELEGATE


def check_narrowed(subgraph: Subgraph, type_names: tuple[str, ...]) -> tuple[Verdict, torch.dtype | None] | None:
    """The verdict in the first of the types that explains the output, and that type.

    If none does, the verdict in the coarsest, so that only what is truly wrong counts as wrong.
    """
    found = None
    for name in type_names if subgraph.expected.dtype == torch.float32 else ():
        dtype = getattr(torch, name)
        if (verdict := check_in(subgraph, dtype)) and not verdict.faulty:
            return verdict, dtype
        found = (verdict, None) if verdict else found
    return found


def check_in(subgraph: Subgraph, dtype: torch.dtype | None) -> Verdict | None:
    """`dtype` is what float32 values are rounded to, if anything. The others have their own types."""
    results = [subgraph.recompute(_Rounder(subgraph, dtype, seed).evaluate) for seed in range(_REPLAYS)]
    if not all(torch.is_tensor(result) and result.shape == subgraph.expected.shape for result in results):
        return None
    # Where the type overflows, nothing is excused: the model's output is wrong there, whatever the reason.
    errors = [errors_of(result, subgraph.expected).nan_to_num(0, 0, 0) for result in results]
    bounds = ErrorBounds(subgraph, subgraph.actual, subgraph.expected)
    replay_error = norm(torch.stack(errors)) / math.sqrt(_REPLAYS) / (finite_norm(subgraph.expected) or 1)
    replay_error = max(replay_error, rounding(dtype or subgraph.expected.dtype))
    safety_factor = _WHOLE + _FEW_ELEMENTS / math.sqrt(max(subgraph.expected.numel(), 1))
    deviations = torch.stack(errors).amax(0)
    limits = _ELEMENT * with_neighbours(deviations).maximum(bounds.element_errors(replay_error))
    if deviations.ndim > 3 and deviations.numel():
        limits = limits.maximum(_CHANNEL * deviations.amax(tuple(range(2, deviations.ndim)), keepdim=True))
    return bounds.verdict(safety_factor * replay_error, limits.clone)


class _Rounder:
    """Moves each result a little before it is rounded, as another order of work would."""

    def __init__(self, subgraph: Subgraph, dtype: torch.dtype | None, seed: int) -> None:
        self._subgraph, self._dtype, self._evaluate = subgraph, dtype, in_float32(subgraph.trace.oracle)
        self._generator = torch.Generator().manual_seed(seed)

    def evaluate(self, node: Node, values: Values) -> list[Any]:
        operands = {name: self._rounded(name, values[name]) for name in node.inputs}
        if node.info.is_attention:
            operands |= {name: self._by_row(name, operands[name]) for name in node.inputs[:3]}
        results = self._evaluate(node, operands)
        is_wide = self._subgraph.arithmetic.sums_in_float32(node)
        length = sum_length(node, operands, results) if torch.is_tensor(results[0]) and not is_wide else 0
        return [
            self._rounded(name, result if node.info.is_exact else self._moved(name, result, length))
            for name, result in zip(node.outputs, results, strict=True)
        ]

    def _type_of(self, name: str, value: Any) -> torch.dtype | None:
        spec = self._subgraph.trace.graph.specs.get(name)
        if not (torch.is_tensor(value) and value.dtype == torch.float32):
            return None
        return getattr(torch, spec.dtype) if spec and spec.dtype in HALF_TYPES else self._dtype

    def _rounded(self, name: str, value: Any) -> Any:
        dtype = self._type_of(name, value)
        return value if dtype is None else value.to(dtype).float()

    def _by_row(self, name: str, value: Any) -> Any:
        """Attention rounds its scores and its weights on the way. Moving whole keys and values has the same effect."""
        if (dtype := self._type_of(name, value)) is None:
            return value
        shift = torch.rand((*value.shape[:-1], 1), generator=self._generator) - 0.5
        return value * (1 + shift * torch.finfo(dtype).eps)

    def _moved(self, name: str, value: Any, length: int) -> Any:
        if (dtype := self._type_of(name, value)) is None:
            return value
        roundoff, growth = torch.finfo(dtype).eps / 2, _SUM_GROWTH.get(dtype, 0) * math.sqrt(length)
        ordinary = self._subgraph.unmasked(value, name)
        shift = (torch.rand(value.shape, generator=self._generator) - 0.5) * roundoff
        sum_error = spread(value, growth * roundoff, typical(ordinary))
        moved = value * (1 + shift) + sum_error * torch.randn(value.shape, generator=self._generator)
        return moved.where(ordinary.isfinite(), value)
