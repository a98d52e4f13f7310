"""Holds several float32 layers that are judged as one to the rounding that they really have.

The bound of many layers adds up what each may do at worst, and is some fifty times what they do. A fault in one of them
can hide in that room. Their real rounding is measured apart from the device: it is how far the reference is from the
same layers in float64.
"""

from typing import Any

import torch

from inspector.accuracy.judging.bounds import safety_factor
from inspector.accuracy.judging.rounding import roundoff
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.graph import Node, Values
from inspector.numerics.regions import Region, regions

# XNNPACK, ONNX Runtime and the portable kernels round 0.3 to 2.3 times as much as the reference. With the safety factor
# of a large tensor, this allows five times.
_ROOM = 2.5
# The reference may be nearly exact by luck, and a kernel may approximate a function to a few units of roundoff.
_LEAST = 8 * roundoff(torch.float32)


def is_loose(subgraph: Subgraph) -> bool:
    """Whether the output of many float32 layers is several times as far from the exact result as the reference is."""
    actual, expected = subgraph.actual, subgraph.expected
    is_narrow = any(one.stored for one in subgraph.roundings.values())
    is_quantized = any(node.info.is_quantized for node in subgraph.ran)
    if expected.dtype != torch.float32 or is_narrow or is_quantized or not subgraph.has_many_layers:
        return False
    inexact = [region for region in regions(expected) if region.error(actual, expected) > _LEAST]
    exact = _in_float64(subgraph) if inexact else None
    if not torch.is_tensor(exact) or exact.shape != expected.shape:
        return False
    return any(region.error(actual, exact) > _allowed(region, expected, exact) for region in inexact)


def _allowed(region: Region, expected: torch.Tensor, exact: torch.Tensor) -> float:
    return max(_LEAST, _ROOM * safety_factor(int(region.elements.sum())) * region.error(expected, exact))


def _in_float64(subgraph: Subgraph) -> Any:
    def widened(value: Any) -> Any:
        return value.double() if torch.is_tensor(value) and value.dtype == torch.float32 else value

    def evaluate(node: Node, values: Values) -> list[Any]:
        return subgraph.trace.oracle(node, {name: widened(values[name]) for name in node.inputs if name in values})

    return subgraph.recompute(evaluate)
