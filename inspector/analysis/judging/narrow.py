"""Judges a delegate that computes in a narrower type than its float32 inputs and outputs have.

The nodes are replayed with every operand and result rounded to that type. A device rounds in other places, so its
result is not the replay's; but if it is sound, it is about as far from the float32 result as the replay is.
"""

from typing import Any

import torch

from inspector.analysis.judging import traits
from inspector.analysis.judging.scene import Scene
from inspector.analysis.judging.verdict import Verdict, errors_of
from inspector.formats.graph import Node
from inspector.numerics.metrics import measure
from inspector.numerics.rounding import norm, spread
from inspector.replay.interpreter import Values

_REPLAYS = 4
# How many times the worst replay's error a device may have, in the whole tensor and in one element. OpenVINO in
# bfloat16 had 0.7 times in the whole; the rest is room for kernels that round their partial sums too.
_WHOLE, _ELEMENT = 3, 8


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
    relative = max(map(norm, errors)) / (norm(scene.expected.nan_to_num(0, 0, 0)) or 1)
    limit = _ELEMENT * torch.stack([*errors, spread(scene.expected, relative)]).amax(0)
    introduced = measure(scene.actual, scene.expected).rel_l2
    faulty = introduced > _WHOLE * relative or bool((errors_of(scene.actual, scene.expected) > limit).any())
    return Verdict(introduced, _WHOLE * relative, faulty, limit.clone)


class _Rounder:
    """Each seed but 0 moves values by up to half a step first, so that they round as another order of work would."""

    def __init__(self, scene: Scene, dtype: torch.dtype, seed: int) -> None:
        self._scene, self._dtype = scene, dtype
        self._generator = torch.Generator().manual_seed(seed) if seed else None

    def visit(self, node: Node, _: int, values: Values) -> list[Any]:
        if traits.is_exact(node):
            return [self._rounded(result, shaken=False) for result in self._scene.evidence.evaluate(node, values)]
        operands = {name: self._rounded(values[name], shaken=False) for name in node.inputs}
        return [self._rounded(result, shaken=True) for result in self._scene.evidence.evaluate(node, operands)]

    def _rounded(self, value: Any, shaken: bool) -> Any:
        if not torch.is_tensor(value) or value.dtype != torch.float32:
            return value
        if shaken and self._generator:
            shift = torch.rand(value.shape, generator=self._generator) - 0.5
            value = value * (1 + shift * torch.finfo(self._dtype).eps)
        return value.to(self._dtype).float()
