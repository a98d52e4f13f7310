"""Seeded tensors for test suites."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from inspector.exceptions import InspectorError

__all__ = ["make_tensor"]


def make_tensor(
    shape: Sequence[int] | int,
    dtype: torch.dtype = torch.float32,
    *,
    low: float | None = None,
    high: float | None = None,
    seed: int = 0,
    edges: bool = False,
    nonfinite: bool = False,
    device: torch.device | str = "cpu",
) -> torch.Tensor:
    """Uniform values from `low` to `high`, both included. One seed gives the same values on every device.

    Args:
        low, high: by default -1 and 1 for floats, and the whole of the type for integers and bool.
        edges: put in, at random places, the range's ends and those of 0, -0, 1, -1 and the type's smallest normal
            and subnormal numbers that lie in it. An end that is not given is then the type's own.
        nonfinite: put in NaN and, if the type has them, both infinities.
    """
    if dtype.is_complex:
        sizes = (*([shape] if isinstance(shape, int) else shape), 2)
        parts = make_tensor(sizes, dtype.to_real(), low=low, high=high, seed=seed, edges=edges, nonfinite=nonfinite)
        return torch.view_as_complex(parts).to(device)
    chance, count = np.random.default_rng(seed), int(np.prod(shape))
    make = _floats if dtype.is_floating_point else _integers
    values, special = make(chance, count, dtype, low, high)
    special = special if edges else []
    if nonfinite:
        if not dtype.is_floating_point:
            raise InspectorError(f"{dtype} has no NaN or Inf; leave nonfinite out")
        has_infinity = torch.tensor(math.inf).to(dtype).float().isinf()
        special = [math.nan, *([math.inf, -math.inf] if has_infinity else []), *special]
    special = special[:count]
    values[chance.choice(count, len(special), replace=False)] = np.array(special, values.dtype)
    return torch.from_numpy(values).to(dtype).reshape(shape).to(device)


def _floats(
    chance: np.random.Generator, count: int, dtype: torch.dtype, low: float | None, high: float | None
) -> tuple[np.ndarray, list[float]]:
    limits = torch.finfo(dtype)
    start = low if low is not None else -1.0 if high is None else min(-1.0, high - 2)
    stop = high if high is not None else max(1.0, start + 2 * (start >= 1))
    start, stop = _inside(max(start, limits.min), dtype, 1), _inside(min(stop, limits.max), dtype, -1)
    if not start <= stop:
        raise InspectorError(f"{dtype} has no value from {low} to {high}; widen the range")
    share = chance.random(count)
    ends = limits.min if low is None else start, limits.max if high is None else stop
    small = [sign * size for size in (0.0, 1.0, limits.tiny, limits.tiny * limits.eps) for sign in (1, -1)]
    return (start * (1 - share) + stop * share).clip(start, stop), [
        *ends,
        *(x for x in small if ends[0] <= x <= ends[1]),
    ]


def _inside(bound: float, dtype: torch.dtype, inwards: int) -> float:
    """The type's nearest value on the range's side of a bound, so that rounding cannot leave the range."""
    limits, target = torch.finfo(dtype), bound
    while ((value := torch.tensor(target, dtype=torch.float64).to(dtype).item()) - bound) * inwards < 0:
        target += inwards * max(abs(target), limits.tiny) * limits.eps / 4
    return float(value)


def _integers(
    chance: np.random.Generator, count: int, dtype: torch.dtype, low: float | None, high: float | None
) -> tuple[np.ndarray, list[float]]:
    least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    start = least if low is None else math.ceil(max(low, least))
    stop = most if high is None else math.floor(min(high, most))
    if start > stop:
        raise InspectorError(f"{dtype} has no value from {low} to {high}; widen the range")
    values = chance.integers(start, stop, count, np.uint64 if dtype == torch.uint64 else np.int64, endpoint=True)
    return values, list(dict.fromkeys(x for x in (start, stop, 0, 1, -1) if start <= x <= stop))
