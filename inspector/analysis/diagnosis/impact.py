"""How much of the error in a run's outputs one fault accounts for: the reference, replayed with that fault alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from inspector.analysis.evidence import Evidence, Key
from inspector.analysis.reference import replay_from
from inspector.formats.events import TensorRef, flatten
from inspector.numerics.blocks import numeric
from inspector.numerics.rounding import is_inexact, norm
from inspector.replay.interpreter import Values, resolve


@dataclass(frozen=True)
class Fault:
    """What the device made, and what it should have made of the same inputs."""

    actual: torch.Tensor
    expected: torch.Tensor

    def planted_in(self, sound: torch.Tensor) -> torch.Tensor:
        if not is_inexact(sound):
            return torch.where(self.actual == self.expected, sound, self.actual)
        error = self.actual - self.expected
        return torch.where(error.isfinite(), sound + error, self.actual)


def impact(evidence: Evidence, start: Values, final: Values, faults: dict[Key, Fault]) -> float:
    """`final` is the reference, replayed from `start`. NaN if the outputs are not known."""

    def plant(name: str, iteration: int, result: Any) -> torch.Tensor | None:
        fault = faults.get((name, iteration))
        return fault.planted_in(result) if fault and torch.is_tensor(result) else None

    logged = flatten(evidence.outputs)
    if len(logged) != len(evidence.graph.results):
        return math.nan
    planted = replay_from(evidence, start, plant)
    total, alone = [], []
    for result, value in zip(evidence.graph.results, logged, strict=True):
        if isinstance(value, TensorRef):
            sound, faulty = resolve(result, final), resolve(result, planted)
            if not (torch.is_tensor(sound) and torch.is_tensor(faulty) and sound.numel() == value.numel):
                return math.nan
            total.append(_error(evidence.buffer.read(value), sound))
            alone.append(_error(faulty, sound))
    # A NaN or Inf outweighs any finite error.
    if broken := sum(count for count, _ in total):
        return min(1.0, sum(count for count, _ in alone) / broken)
    whole = math.hypot(*(size for _, size in total))
    return min(1.0, math.hypot(*(size for _, size in alone)) / whole) if whole else 0.0


def _error(actual: torch.Tensor, expected: torch.Tensor) -> tuple[int, float]:
    """How many elements are finite on one side only, and the L2 error of the others."""
    a, e = (numeric(side).double().flatten() for side in (actual, expected))
    return int((a.isfinite() != e.isfinite()).sum()), norm((a - e).nan_to_num(0, 0, 0))
