"""How much of the error in a run's outputs one fault accounts for: the reference, replayed with that fault alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from inspector.accuracy.judging.judge import on_grid
from inspector.accuracy.reference import Reference, replay_reference
from inspector.ir.graph import Graph
from inspector.ir.trace import StoredTensor, ValueKey
from inspector.numerics.blocks import numeric
from inspector.numerics.magnitudes import is_inexact, norm
from inspector.numerics.metrics import relative_error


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


@dataclass(frozen=True)
class Impact:
    """All are NaN if the outputs cannot be compared."""

    share: float = math.nan  # of the outputs' error, that the fault makes alone
    effect: float = math.nan  # the largest relative error that it then gives an output
    error: float = math.nan  # the largest that one really has


def impact(sound: Reference, faults: dict[ValueKey, Fault]) -> Impact:
    trace = sound.setup.trace
    if len(trace.outputs) != len(sound.outputs) or not trace.graph.has_dataflow:
        return Impact()
    # Where the reference borrows the device's result, such as a random draw, no fault before that shows in it.
    borrowed = [name for node in trace.graph.walk() if node.op in sound.lenders for name in node.inputs]
    if any((name, 0) in faults for node in trace.graph.upstream(borrowed) for name in node.outputs):
        return Impact()
    faults = _in_integers(trace.graph, faults) or faults

    def plant(key: ValueKey, value: Any) -> Any:
        return faults[key].planted_in(value) if key in faults and torch.is_tensor(value) else value

    faulty = replay_reference(sound.setup, alter=plant)
    total, alone, effects, errors = [], [], [], []
    for result, actual, right, wrong in zip(
        trace.graph.results, trace.outputs, sound.outputs, faulty.outputs, strict=True
    ):
        if isinstance(actual, StoredTensor):
            if not (torch.is_tensor(right) and torch.is_tensor(wrong) and right.numel() == actual.numel):
                return Impact()
            if trace.is_own and not trace.graph.admits(result.name, actual):
                return Impact()
            device = actual.read()
            total.append(_error(device, right))
            alone.append(_error(wrong, right))
            effects.append(relative_error(wrong, right))
            errors.append(relative_error(device.reshape(right.shape), right))
    return Impact(_share(alone, total), max(effects, default=math.nan), max(errors, default=math.nan))


def _share(alone: list[tuple[int, float]], total: list[tuple[int, float]]) -> float:
    """A NaN or Inf outweighs any finite error."""
    if broken := sum(count for count, _ in total):
        return min(1.0, sum(count for count, _ in alone) / broken)
    whole = math.hypot(*(size for _, size in total))
    return min(1.0, math.hypot(*(size for _, size in alone)) / whole) if whole else 0.0


def _in_integers(graph: Graph, faults: dict[ValueKey, Fault]) -> dict[ValueKey, Fault]:
    """Nothing reads a tap on a quantized value, so its fault is planted in the integers that it shows."""
    integers, found = graph.shared_quantizers(name for name, _ in faults), {}
    for (name, iteration), fault in faults.items():
        if name in integers and (grid := graph.producers[name].info.grid):
            dtype = getattr(torch, graph.specs[integers[name]].dtype)
            sides = (on_grid(side, grid).to(dtype) for side in (fault.actual, fault.expected))
            found[integers[name], iteration] = Fault(*sides)
    return found


def _error(actual: torch.Tensor, expected: torch.Tensor) -> tuple[int, float]:
    """How many elements are finite on one side only, and the L2 error of the others."""
    a, e = (numeric(side).double().flatten() for side in (actual, expected))
    return int((a.isfinite() != e.isfinite()).sum()), norm((a - e).nan_to_num(0, 0, 0))
