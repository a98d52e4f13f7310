"""How far a sound implementation of one operator strays, by element type and length of sum."""

import math
from typing import Any

import torch

from inspector.ir.graph import Node, Values
from inspector.numerics.magnitudes import is_inexact
from inspector.replay.interpreter import resolve

# Units of roundoff for one operator, and more for each square root of a sum's length.
# - float32 kernels approximate exp, erf and the like to a few units, and a fused or decomposed one does so several
#   times. A sum of K terms is a random walk of about sqrt(K) units. `make margins` measures the room that is left.
# - float16 kernels compute their functions in float32, and round the operands and the result. One that sums in
#   float16 was measured at 0.36 sqrt(K) units.
# - bfloat16 and the float8 types are always summed in float32, so only the result is rounded.
_UNITS = {torch.float16: (2, 0.5), torch.float32: (16, 2), torch.float64: (16, 2)}
_ROUNDED_ONCE = (1, 0)


def rounding(dtype: torch.dtype, sum_length: int = 0) -> float:
    """The relative error of one operator."""
    each, growth = _UNITS.get(dtype, _ROUNDED_ONCE)
    roundoff = torch.finfo(dtype).eps / 2
    return roundoff * (each + growth * math.sqrt(sum_length))


def node_rounding(node: Node, values: Values, results: list[Any], precision: torch.dtype | None) -> float:
    """The relative error that a sound implementation of the node adds, computing in `precision` if one is stated."""
    made = [result for result in results if torch.is_tensor(result) and is_inexact(result)]
    if not made:
        return 0.0
    read = [value for name in node.inputs if torch.is_tensor(value := values[name])]
    if node.info.is_exact and precision is None and any(value.dtype == made[0].dtype for value in read):
        return 0.0
    dtypes = {tensor.dtype.to_real() for tensor in made + read if is_inexact(tensor)}
    length = sum_length(node, values, made)
    return max(rounding(dtype, length) for dtype in (*dtypes, precision) if dtype)


def sum_length(node: Node, values: Values, results: list[Any]) -> int:
    """How many terms each element of the result sums; 0 if it is no sum."""
    made = [result for result in results if torch.is_tensor(result)]
    read = [value for name in node.inputs if torch.is_tensor(value := values[name])]
    if node.info.is_exact or not read or not made:
        return 0
    if node.info.left_factor:
        return int(resolve(node.argument(node.info.left_factor), values).shape[-1])
    if node.info.filters:
        return int(resolve(node.argument(node.info.filters), values).numel()) // max(made[0].shape[1], 1)
    if node.info.sums_several_axes:
        return max(size for tensor in read for size in (0, *tensor.shape))
    if node.info.summed_axis is not None and read[0].ndim:
        return int(read[0].shape[node.info.summed_axis])
    # A reduction's result, or a normalization's statistics, has one element for each sum.
    smallest = min((tensor.numel() for tensor in made if tensor.numel()), default=0)
    return read[0].numel() // smallest if 0 < smallest < read[0].numel() else 0
