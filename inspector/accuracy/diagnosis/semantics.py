"""Causes that need the operator: the kernel computes something near to what it should, and that is tried."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import torch

from inspector.accuracy.diagnosis.patterns import Cause, Mismatch
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.graph import Node, Ref, Values
from inspector.ir.op_info import IntegerRule, Variance
from inspector.numerics.blocks import numeric
from inspector.numerics.layouts import DimOrder, contiguous_order, dim_order, misread, order_name
from inspector.numerics.magnitudes import is_inexact, norm
from inspector.numerics.names import dtype_name
from inspector.replay.interpreter import resolve

SATURATION = "int8 saturation"

_MOST_OPERANDS = 3  # each doubles the ways in which a kernel can ignore their dim orders
_LARGE_MEAN = 100  # the least ratio of a squared mean to a variance that counts: it costs two digits
_UNLUCKY = 10  # how many times the expected loss a kernel may have

Rule = Callable[..., torch.Tensor]  # from the operands to the result


def nan_handling(subgraph: Subgraph, mismatch: Mismatch, is_reached: bool) -> Cause | None:
    """`is_reached` if it is wrong only where a NaN or Inf among its operands reaches."""
    actual, expected = mismatch.actual[mismatch.wrong], mismatch.expected[mismatch.wrong]
    if not len(actual) or not (is_reached or not expected.isfinite().any()):
        return None
    where = "a NaN or Inf that it is given reaches" if is_reached else "the result should be NaN or Inf"
    example = f"the device has {actual[0]:.6g} where the reference has {expected[0]:.6g}"
    return Cause(
        "NaN handling",
        f"it is wrong only where {where}, in {len(actual):,} of {mismatch.wrong.numel():,} elements: {example}",
    )


def dim_order_ignored(subgraph: Subgraph, mismatch: Mismatch) -> Cause | None:
    """The kernel indexes some of its tensors as if they were contiguous."""
    given, written = subgraph.given(), dim_order(subgraph.actual)
    orders = {name: _order(subgraph, name, value) for name, value in given.items() if torch.is_tensor(value)}
    orders = {name: order for name, order in orders.items() if order != contiguous_order(len(order))}
    names, plain = list(orders)[:_MOST_OPERANDS], contiguous_order(len(written))
    for *chosen, in_output in product((True, False), repeat=len(names) + 1):
        ignored = [name for name, is_chosen in zip(names, chosen, strict=True) if is_chosen]
        if (in_output and written == plain) or not (ignored or in_output):
            continue
        changes = {name: misread(given[name], orders[name], contiguous_order(given[name].ndim)) for name in ignored}
        guess = subgraph.recompute(given=given | changes)
        if not torch.is_tensor(guess) or guess.shape != subgraph.actual.shape:
            continue
        if mismatch.explained_by(numeric(misread(guess, plain, written) if in_output else guess).double()):
            form = order_name(orders[ignored[0]] if ignored else written)
            which = " and ".join([*ignored, "its output"] if in_output else ignored)
            return Cause("dim order ignored", f"it is right if it takes {which} for contiguous, not {form}")
    return None


def _order(subgraph: Subgraph, name: str, tensor: torch.Tensor) -> DimOrder:
    """An input's bytes are read in the export's order, whatever the given tensor has."""
    if name not in subgraph.trace.given or name not in subgraph.trace.graph.specs:
        return dim_order(tensor)
    order = subgraph.trace.graph.specs[name].dim_order
    return order if len(order) == tensor.ndim else contiguous_order(tensor.ndim)


def cancellation(subgraph: Subgraph, mismatch: Mismatch) -> Cause | None:
    """A variance that is computed as the mean square less the squared mean loses digits by the ratio of the two."""
    for node in subgraph.nodes:
        groups = _groups(node.info.variance, subgraph.recompute(value=node.inputs[0])) if node.info.variance else None
        if groups is not None:
            variance, mean = torch.var_mean(groups.double(), -1, correction=0)
            ratio = float((mean.square() / variance).nan_to_num(0).max())
            loss = ratio * torch.finfo(groups.dtype).eps * math.sqrt(groups.shape[-1])
            is_explained = loss > 1 or (
                bool(mismatch.actual.isfinite().all())
                and norm(mismatch.error) < _UNLUCKY * loss * norm(mismatch.expected)
            )
            if ratio > _LARGE_MEAN and is_explained:
                return Cause(
                    "cancellation",
                    f"its input's mean is up to {math.sqrt(ratio):.3g} times its deviation, so a variance taken in one "
                    f"pass can be off by {loss:.2g}",
                )
    return None


def _groups(variance: Variance, tensor: Any) -> torch.Tensor | None:
    """With a row for each variance that is taken."""
    if not (torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.numel()):
        return None
    if variance.groups:
        return tensor.reshape(len(tensor) * variance.groups, -1)
    if variance.by_channel:
        return tensor.transpose(0, 1).flatten(1)
    dims = list(variance.axes or range(tensor.ndim))
    return tensor.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims)) if tensor.ndim else None


def pair_saturation(subgraph: Subgraph, mismatch: Mismatch) -> Cause | None:
    """An x86 CPU without VNNI adds the products of uint8 and int8 in pairs, and clips each pair to 16 bits."""
    if not (subgraph.node.info.left_factor and subgraph.expected.dtype == torch.int32):
        return None
    left, right = (subgraph.recompute(value=name) for name in (subgraph.node.inputs * 2)[:2])
    if (left.dtype, right.dtype, right.ndim) != (torch.uint8, torch.int8, 2):
        return None
    clipped, limit = subgraph.expected.clone(), torch.iinfo(torch.int16)
    for columns, rows in zip(left.float().split(2, -1), right.float().split(2), strict=True):
        pairs = columns @ rows
        clipped += (pairs.clamp(limit.min, limit.max) - pairs).int()
    if not mismatch.explained_by(clipped.double()):
        return None
    return Cause(SATURATION, "it is right if each pair of products is clipped to 16 bits")


def may_have_saturated(subgraph: Subgraph) -> bool:
    """Two products of 255 and a weight of up to 64 still fit 16 bits."""
    if not (subgraph.arithmetic.may_saturate and any(node.info.is_product for node in subgraph.ran)):
        return False
    weights = (value for name, value in subgraph.given().items() if name in subgraph.trace.graph.weights)
    return any(
        weight.dtype == torch.int8 and weight.ndim > 1 and bool((weight.int().abs() > 64).any()) for weight in weights
    )


def integer_semantics(subgraph: Subgraph, mismatch: Mismatch) -> Cause | None:
    """The kernel rounds, divides or holds integers by another rule than torch's."""
    for node in subgraph.ran[-8:]:
        for rule, function in _other_rules(node):
            with suppress(RuntimeError, TypeError):  # the rule does not apply to these operands
                guess = subgraph.recompute(partial(_evaluate_with, subgraph, node, function))
                if torch.is_tensor(guess) and mismatch.explained_by(numeric(guess).double()):
                    return Cause("integer semantics", f"it is right if {node.family} {rule}")
    return _through_float(subgraph)


def _evaluate_with(subgraph: Subgraph, changed: Node, rule: Rule, node: Node, values: Values) -> list[Any]:
    results = subgraph.trace.oracle(node, values)
    if node is not changed or not torch.is_tensor(results[0]):
        return results
    operands = [resolve(value, values) for _, value in node.arguments[:2] if isinstance(value, Ref | int | float)]
    return [rule(*map(torch.as_tensor, operands)).to(results[0].dtype)]


def _other_rules(node: Node) -> Iterator[tuple[str, Rule]]:
    if node.info.integer_rule is IntegerRule.QUOTIENT:
        yield "rounds towards zero", lambda a, b: torch.div(a, b, rounding_mode="trunc")
        yield "rounds down", lambda a, b: torch.div(a, b, rounding_mode="floor")
        yield "rounds its quotient to a float before it rounds down", lambda a, b: (a / b).floor()
        yield "does not round", lambda a, b: a / b
    if node.info.integer_rule is IntegerRule.REMAINDER:
        yield "takes the sign of the dividend", torch.fmod
        yield "takes the sign of the divisor", torch.remainder
    if node.info.integer_rule is IntegerRule.ROUNDING:
        yield "rounds halves away from zero", lambda a, *_: (a.abs() + 0.5).floor() * a.sign()
        yield "rounds to the nearest", lambda a, *_: a.round()
        yield "rounds down", lambda a, *_: a.floor()
        yield "rounds towards zero", lambda a, *_: a.trunc()


def _through_float(subgraph: Subgraph) -> Cause | None:
    if is_inexact(subgraph.expected):
        return None
    given = subgraph.given()
    integers = {name: value for name, value in given.items() if torch.is_tensor(value) and not is_inexact(value)}
    for dtype in (torch.float64, torch.float32):
        rounded = {name: value.to(dtype).to(value.dtype) for name, value in integers.items()}
        for guess in (subgraph.expected, subgraph.recompute(given=given | rounded)):
            if torch.is_tensor(guess) and any(
                torch.equal(subgraph.actual, form) for form in (guess, guess.to(dtype).to(guess.dtype))
            ):
                return Cause("integer semantics", f"it is right if its integers pass through {dtype_name(dtype)}")
    return None
