"""How far a sound implementation of one operator strays, by element type and length of sum."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from inspector.ir.arithmetic import Arithmetic
from inspector.ir.graph import Node, Values
from inspector.numerics.magnitudes import is_inexact
from inspector.replay.interpreter import resolve

# Each pair is the units of roundoff for one operator, and more for each square root of a sum's length.
# float32 kernels approximate exp, erf and the like to a few units, and a fused or decomposed one does so several times.
# A sum of K terms is a random walk of about sqrt(K) units. `make margins` measures the room that is left.
_WIDE_UNITS = (16, 2)
# Measured on a kernel that sums in float16. bfloat16 and the float8 types are always summed in float32.
_FLOAT16_UNITS = (1, 0.36)


@dataclass(frozen=True)
class Work:
    """What a node does to floats."""

    dtype: torch.dtype  # the coarsest that it reads or makes
    sum_length: int  # how many terms each element of its result sums; 0 if it is no sum
    is_exact: bool  # it only moves or chooses them, within one type


@dataclass(frozen=True)
class Rounding:
    """The relative errors that a sound node adds, as standard deviations."""

    stored: float = 0.0  # of keeping its result in a narrow type. It follows each element's own size
    wide: float = 0.0  # of working in float32 or float64. It follows the size of the terms
    narrow: float = 0.0  # the same, of working in float16
    narrow_type: torch.dtype | None = None  # to which its float32 values are rounded

    @property
    def working(self) -> float:
        return math.hypot(self.wide, self.narrow)

    @property
    def total(self) -> float:
        return math.hypot(self.stored, self.working)


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of rounding to the type."""
    return torch.finfo(dtype).eps / 2


def operator_error(dtype: torch.dtype) -> float:
    """The relative error to allow a whole operator of which nothing is known but its type."""
    return roundoff(dtype) * (_WIDE_UNITS[0] if dtype.itemsize >= 4 else 1)


def rounding_of(node: Node, work: Work, arithmetic: Arithmetic) -> Rounding:
    narrow_type = None
    if work.dtype == torch.float32 and arithmetic.narrow_type:
        narrow_type = getattr(torch, arithmetic.narrow_type)
    if work.is_exact and narrow_type is None:
        return Rounding()
    dtype = narrow_type or work.dtype
    # A rounding's error is spread evenly up to the roundoff, which makes a deviation of about half of that.
    stored = roundoff(dtype) / 2 if dtype.itemsize < 4 else 0.0
    if node.info.is_exact and stored:
        return Rounding(stored, narrow_type=narrow_type)
    wide = _error(torch.float64 if dtype == torch.float64 else torch.float32, _WIDE_UNITS, work)
    narrow = _error(dtype, _FLOAT16_UNITS, work) if dtype == torch.float16 and arithmetic.sums_in_float16(node) else 0
    return Rounding(stored, wide, narrow, narrow_type)


def _error(dtype: torch.dtype, units: tuple[float, float], work: Work) -> float:
    each, growth = units
    return roundoff(dtype) * (each + growth * math.sqrt(work.sum_length))


def work_of(node: Node, values: Values, results: list[Any]) -> Work | None:
    """None if the node makes no floats."""
    made = [result for result in results if torch.is_tensor(result) and is_inexact(result)]
    if not made:
        return None
    read = [value for name in node.inputs if torch.is_tensor(value := values[name])]
    dtypes = {tensor.dtype.to_real() for tensor in made + read if is_inexact(tensor)}
    is_exact = node.info.is_exact and any(value.dtype == made[0].dtype for value in read)
    return Work(max(dtypes, key=roundoff), _sum_length(node, values, read, made), is_exact)


def _sum_length(node: Node, values: Values, read: list[torch.Tensor], made: list[torch.Tensor]) -> int:
    if node.info.is_exact or not read:
        return 0
    if node.info.left_factor:
        return int(resolve(node.argument(node.info.left_factor), values).shape[-1])
    if node.info.filters:
        return int(resolve(node.argument(node.info.filters), values).numel()) // max(
            made[0].shape[node.info.channel_axis or 1], 1
        )
    if node.info.sums_several_axes:
        return max(size for tensor in read for size in (0, *tensor.shape))
    if node.info.summed_axis is not None and read[0].ndim:
        return int(read[0].shape[node.info.summed_axis])
    if node.info.variance and node.info.variance.axes and made[0].shape == read[0].shape:
        return math.prod(read[0].shape[axis] for axis in node.info.variance.axes)
    # A reduction's result, or a normalization's statistics, has one element for each sum.
    smallest = min((tensor.numel() for tensor in made if tensor.numel()), default=0)
    return read[0].numel() // smallest if 0 < smallest < read[0].numel() else 0
