"""Judges a delegate that computes in a narrower type than its float32 inputs and outputs have.

The nodes are replayed with every operand and result rounded to that type. A device rounds in other places, so its
result is not the replay's; but if it is sound, it is about as far from the float32 result as the replay is.
"""

import math
from typing import Any

import torch

from inspector.analysis.judging import traits
from inspector.analysis.judging.scene import Scene
from inspector.analysis.judging.verdict import Verdict, errors_of
from inspector.formats.graph import Node
from inspector.numerics.metrics import measure
from inspector.numerics.rounding import norm, spread
from inspector.replay.interpreter import Values

# A sound device's error is one more draw from the replays' distribution. The fewer elements it is taken over, the
# more it varies, so it may be 1.5 + 3 / sqrt(elements) times theirs. OpenVINO in bfloat16 had 0.9 times.
_WHOLE, _FEW_ELEMENTS = 1.5, 3
_ELEMENT = 8  # one element may have this many times the replays' error
_REPLAYS = 6
# A float16 sum of K terms is off by this many sqrt(K) units of roundoff, as measured on a kernel that sums in
# float16. GPUs may do that. bfloat16 is always summed in float32.
_SUM_GROWTH = {torch.float16: 0.36}


def judge_narrowed(scene: Scene, type_names: tuple[str, ...]) -> tuple[Verdict, torch.dtype | None] | None:
    """The verdict in the first of the types that explains the output, and that type.

    If none does, the verdict in the coarsest, so that only what is truly wrong counts as wrong.
    """
    found = None
    for name in type_names if scene.expected.dtype == torch.float32 else ():
        dtype = getattr(torch, name)
        if (verdict := _judge_in(scene, dtype)) and not verdict.faulty:
            return verdict, dtype
        found = (verdict, None) if verdict else found
    return found


def _judge_in(scene: Scene, dtype: torch.dtype) -> Verdict | None:
    results = [scene.recompute(_Rounder(scene, dtype, seed).visit) for seed in range(_REPLAYS)]
    if not all(torch.is_tensor(result) and result.shape == scene.expected.shape for result in results):
        return None
    # Where the type overflows, nothing is excused: the model's output is wrong there, whatever the reason.
    errors = [errors_of(result, scene.expected).nan_to_num(0, 0, 0) for result in results]
    relative = norm(torch.stack(errors)) / math.sqrt(_REPLAYS) / (norm(scene.expected.nan_to_num(0, 0, 0)) or 1)
    allowed = relative * (_WHOLE + _FEW_ELEMENTS / math.sqrt(max(scene.expected.numel(), 1)))
    limit = _ELEMENT * torch.stack([*errors, spread(scene.expected, relative)]).amax(0)
    introduced = measure(scene.actual, scene.expected).rel_l2
    faulty = introduced > allowed or bool((errors_of(scene.actual, scene.expected) > limit).any())
    return Verdict(introduced, allowed, faulty, limit.clone)


class _Rounder:
    """Moves each result a little before it is rounded, as another order of work would."""

    def __init__(self, scene: Scene, dtype: torch.dtype, seed: int) -> None:
        self._scene, self._dtype = scene, dtype
        self._generator = torch.Generator().manual_seed(seed)

    def visit(self, node: Node, _: int, values: Values) -> list[Any]:
        operands = {name: self._rounded(values[name]) for name in node.inputs}
        results = self._scene.evidence.evaluate(node, operands)
        if traits.is_exact(node):
            return results
        growth = _SUM_GROWTH.get(self._dtype, 0) * math.sqrt(traits.sum_length(node, operands, results))
        return [self._rounded(self._moved(result, growth)) for result in results]

    def _rounded(self, value: Any) -> Any:
        return value.to(self._dtype).float() if _is_float32(value) else value

    def _moved(self, value: Any, growth: float) -> Any:
        if not _is_float32(value):
            return value
        roundoff = torch.finfo(self._dtype).eps / 2
        shift = (torch.rand(value.shape, generator=self._generator) - 0.5) * roundoff
        return value * (1 + shift) + spread(value, growth * roundoff) * torch.randn(
            value.shape, generator=self._generator
        )


def _is_float32(value: Any) -> bool:
    return torch.is_tensor(value) and value.dtype == torch.float32
