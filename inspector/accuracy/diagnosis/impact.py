"""How much of the error in a run's outputs one fault accounts for: the reference, replayed with that fault alone."""

import math
from dataclasses import dataclass

import torch

from inspector.accuracy.reference import Reference
from inspector.ir.trace import StoredTensor, ValueKey
from inspector.numerics.blocks import numeric
from inspector.numerics.magnitudes import is_inexact, norm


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


def impact(sound: Reference, faults: dict[ValueKey, Fault]) -> float:
    """`sound` has been replayed. NaN if the outputs are not known."""
    outputs = sound.trace.outputs
    if len(outputs) != len(sound.results()):
        return math.nan
    faulty = sound.again()
    for key, value in faulty:
        if key in faults and torch.is_tensor(value):
            faulty.planted[key] = faults[key].planted_in(value)

    total, alone = [], []
    for actual, right, wrong in zip(outputs, sound.results(), faulty.results(), strict=True):
        if isinstance(actual, StoredTensor):
            if not (torch.is_tensor(right) and torch.is_tensor(wrong) and right.numel() == actual.numel):
                return math.nan
            total.append(_error(actual.read(), right))
            alone.append(_error(wrong, right))
    # A NaN or Inf outweighs any finite error.
    if broken := sum(count for count, _ in total):
        return min(1.0, sum(count for count, _ in alone) / broken)
    whole = math.hypot(*(size for _, size in total))
    return min(1.0, math.hypot(*(size for _, size in alone)) / whole) if whole else 0.0


def _error(actual: torch.Tensor, expected: torch.Tensor) -> tuple[int, float]:
    """How many elements are finite on one side only, and the L2 error of the others."""
    a, e = (numeric(side).double().flatten() for side in (actual, expected))
    return int((a.isfinite() != e.isfinite()).sum()), norm((a - e).nan_to_num(0, 0, 0))
