"""Finds attention masks. Their huge negative values say nothing about the size, or the error, of their neighbours."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from inspector.ir.graph import Graph, Ref, Values, references
from inspector.numerics.regions import scaled_error

# e to this power is under the smallest float32, so a softmax gives such a score no weight at all.
_NO_WEIGHT = math.log(2.0**-149)
MASK, MASK_IN_FLOAT16 = -1e8, -6e4  # a mask lies below these


def masked_values(graph: Graph, given: Values) -> frozenset[str]:
    """The values that may hold a mask: those added to a softmax's input, and those filled with a huge negative."""
    found: set[str] = set()
    for node in graph.walk():
        if node.info.is_softmax:
            on_the_way = _carried_from(graph, node.inputs[:1])
            makers = [graph.producers[name] for name in on_the_way & graph.producers.keys()]
            if any(maker.info.is_addition or maker.info.is_fill for maker in makers):
                found |= on_the_way
        elif node.info.mask:
            found |= _carried_from(graph, references(node.argument(node.info.mask)))
    filled: set[str] = set()
    for node in graph.walk():
        fills = node.info.is_fill and any(_is_fill(value, graph, given) for _, value in node.arguments)
        if fills or (node.info.carries_mask and not filled.isdisjoint(node.inputs)):
            filled.update(node.outputs)
    return frozenset(found | filled)


def are_masks(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The elements that are a mask on both sides. It is often the least number of its type, and so differs by type."""
    return (expected.double() < MASK) & (actual.double() < MASK_IN_FLOAT16)


def with_masks_of(actual: Any, expected: torch.Tensor) -> torch.Tensor:
    """Returns the expected tensor with the other's numbers where both are masked."""
    is_alike = torch.is_tensor(actual) and actual.shape == expected.shape and actual.is_floating_point()
    if not (is_alike and expected.is_floating_point()):
        return expected
    return torch.where(are_masks(actual, expected), actual.to(expected.dtype), expected)


def unmasked_error(actual: Any, expected: Any) -> float:
    """As `scaled_error`, between two forms of a model that may each have a mask of their own."""
    are_floats = all(torch.is_tensor(side) and side.is_floating_point() for side in (actual, expected))
    if are_floats and actual.shape == expected.shape and (masked := are_masks(actual, expected)).any():
        actual, expected = actual.double().masked_fill(masked, 0), expected.double().masked_fill(masked, 0)
    return scaled_error(actual, expected)


def without_mask(tensor: torch.Tensor) -> torch.Tensor:
    """With NaN for each element that is too far below zero, and below the largest, to get any weight."""
    if not tensor.numel() or not tensor.is_floating_point():
        return tensor
    top = min(float(tensor.nan_to_num(-math.inf).max()), 0)
    return tensor.masked_fill(tensor < top + _NO_WEIGHT, math.nan)


def _carried_from(graph: Graph, values: Iterable[str]) -> set[str]:
    """The values and all that they are carried from, short of a layer's own result."""
    found: set[str] = set()
    pending = list(values)
    while pending:
        maker = graph.producers.get(name := pending.pop())
        if name not in found and (maker is None or maker.info.carries_mask):
            found.add(name)
            pending += maker.inputs if maker else ()
    return found


def _is_fill(argument: object, graph: Graph, given: Values) -> bool:
    """Whether it is one huge negative number, as such or made into a tensor."""
    while isinstance(argument, Ref) and (maker := graph.producers.get(argument.name)):
        if maker.info.fill_value:
            argument = maker.argument(maker.info.fill_value)
        else:
            argument = Ref(maker.inputs[0]) if maker.info.is_exact and len(maker.inputs) == 1 else None
    if isinstance(argument, Ref) and torch.is_tensor(constant := given.get(argument.name)) and constant.numel() == 1:
        argument = constant.item()
    return isinstance(argument, int | float) and argument < _NO_WEIGHT
