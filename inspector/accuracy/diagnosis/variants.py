"""Replays the operators behind a wrong output with one thing changed, and keeps the change that gives the device's.

The changes follow from each operator's own arguments and their defaults. None is a known bug.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from inspector.accuracy.diagnosis.patterns import Cause, Mismatch
from inspector.accuracy.judging.output import JudgedOutput
from inspector.accuracy.judging.rounding import operator_error
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.graph import Node, Ref, Values
from inspector.numerics.blocks import numeric
from inspector.numerics.magnitudes import is_inexact, norm
from inspector.replay.interpreter import Computed, replay

OTHER_ARGUMENT, DROPPED, MEMORY_ORDER = "other argument", "dropped operator", "dim order ignored"

_MOST_REPLAYS = 400  # of single nodes, for one output. A variant in a delegate costs all of its nodes
_FEWEST_VARIANTS = 40  # that are tried even so
_SOUND = 4  # the device must be within this many allowed errors of a variant
_FEWEST_INTEGERS = 8  # that must be wrong, or some variant would give them by chance

_AXES = ("dim", "dims", "axis", "axes", "dim0", "dim1", "start_dim", "end_dim")
# A schema gives these as plain text or numbers.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "approximate": ("none", "tanh"),
    "coordinate_transformation_mode": ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"),
    "correction": (0, 1),
    "eps": (0.0, 1e-5, 1e-6, 1e-12),
    "epsilon": (0.0, 1e-5, 1e-6, 1e-12),
    "fused_activation_function": ("NONE", "RELU", "RELU6"),
    "interpolation_mode": (0, 1, 2),
    "mode": ("constant", "reflect", "replicate", "circular", "edge", "wrap", "nearest", "linear", "cubic", 0, 1, 2),
    "nearest_mode": ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
    "padding": ("SAME", "VALID"),
    "padding_mode": (0, 1, 2, "zeros", "border", "reflection"),
    "reduce": ("sum", "mean", "prod", "amax", "amin"),
    "reduction": (0, 1, 2, "none", "sum", "mean", "add", "mul", "max", "min"),
    "rounding_mode": (None, "trunc", "floor"),
    "side": ("left", "right"),
}


@dataclass(frozen=True)
class _Variant:
    node: Node
    cause: Cause
    evaluate: Callable[[Values], list[Any]]  # in place of the node


def reproducing_variant(output: JudgedOutput, mismatch: Mismatch) -> Cause | None:
    subgraph = output.subgraph
    nodes = [node for node in reversed(subgraph.nodes) if _can_vary(subgraph, node)]
    values = _all_values(subgraph) if nodes else {}
    is_weak_evidence = not is_inexact(subgraph.expected) and int(mismatch.wrong.sum()) < _FEWEST_INTEGERS
    kinds = [_in_memory_order] if is_weak_evidence else [_in_memory_order, _dropped, _other_arguments]
    variants = chain.from_iterable(kind(subgraph, node, values) for node in nodes for kind in kinds)
    bound = _SOUND * max(output.verdict.allowed, operator_error(torch.float32))
    for variant in islice(variants, max(_FEWEST_VARIANTS, _MOST_REPLAYS // len(subgraph.nodes))):
        guess = subgraph.recompute(_with_variant(subgraph, variant), given=values)
        if torch.is_tensor(guess) and guess.shape == subgraph.actual.shape and _gives(mismatch, guess, bound):
            return variant.cause
    return None


def _gives(mismatch: Mismatch, guess: torch.Tensor, bound: float) -> bool:
    guess, actual = numeric(guess).double(), mismatch.actual
    is_finite = actual.isfinite()
    if not torch.equal(guess.nan_to_num(0.5)[~is_finite], actual.nan_to_num(0.5)[~is_finite]):
        return False
    left = norm((guess - actual)[is_finite].nan_to_num(torch.inf))
    has_new_nonfinite = bool((is_finite != mismatch.expected.isfinite()).any())
    return left <= bound * norm(actual[is_finite]) and (has_new_nonfinite or mismatch.explained_by(guess))


def _can_vary(subgraph: Subgraph, node: Node) -> bool:
    is_weight = subgraph.trace.graph.foldable.issuperset(node.outputs)
    return not (is_weight or node.implicit or node.bodies or node.info.quantizer_role or node.info.is_view)


def _all_values(subgraph: Subgraph) -> Values:
    values = subgraph.given()

    def keep(computed: Computed) -> None:
        values.update(computed.results)

    replay(subgraph.trace.graph, dict(values), subgraph.trace.oracle, nodes=subgraph.nodes, on_node=keep)
    return values


def _with_variant(subgraph: Subgraph, variant: _Variant) -> Callable[[Node, Values], list[Any]]:
    return lambda node, values: (
        variant.evaluate(values) if node is variant.node else subgraph.trace.oracle(node, values)
    )


def _dropped(subgraph: Subgraph, node: Node, values: Values) -> Iterator[_Variant]:
    result: Any = values.get(node.outputs[0])
    called = {value.name: argument for argument, value in node.arguments if isinstance(value, Ref)}
    for position, name in enumerate(node.inputs) if torch.is_tensor(result) else ():
        operand = values[name]
        is_alike = torch.is_tensor(operand) and (operand.shape, operand.dtype) == (result.shape, result.dtype)
        if is_alike and name not in subgraph.trace.graph.foldable:
            kept = f"operand {called.get(name, position)}" if position else "input"
            evidence = f"it equals the result with {_called(subgraph, node)} skipped, and its {kept} passed on"
            yield _Variant(
                node, Cause(DROPPED, evidence), partial(_handing_on, name, [values[one] for one in node.outputs[1:]])
            )


def _handing_on(name: str, other_results: list[Any], at_hand: Values) -> list[Any]:
    return [at_hand[name], *other_results]


def _in_memory_order(subgraph: Subgraph, node: Node, values: Values) -> Iterator[_Variant]:
    """An index into a flattened tensor, counted in the order in which its elements are stored."""
    indices, spec = node.info.indices, subgraph.trace.graph.specs.get(next(iter(node.inputs), ""))
    if indices and indices.axis is None and not indices.plane_rank and spec and spec.dim_order:
        name, order = node.inputs[0], spec.dim_order
        evidence = f"it equals {node.family} with its index counted in memory order, which is {order}"

        def evaluate(at_hand: Values) -> list[Any]:
            return subgraph.trace.oracle(node, at_hand | {name: at_hand[name].permute(order).contiguous()})

        yield _Variant(node, Cause(MEMORY_ORDER, evidence), evaluate)


def _other_arguments(subgraph: Subgraph, node: Node, values: Values) -> Iterator[_Variant]:
    oracle, own = subgraph.trace.oracle, dict(node.arguments)
    defaults = oracle.parameters(node) if hasattr(oracle, "parameters") else {}
    arguments = defaults | own

    def variant(changes: dict[str, Any], words: str) -> _Variant:
        changed = replace(node, arguments=tuple((own | changes).items()))
        cause = Cause(OTHER_ARGUMENT, f"it equals {_called(subgraph, node)} with {words}")
        return _Variant(node, cause, lambda at_hand: oracle(changed, _with_own_inputs(changed, at_hand)))

    first = values.get(next(iter(node.inputs), ""))
    rank = first.ndim if torch.is_tensor(first) else 0
    for name, value in arguments.items():
        if isinstance(value, Ref):
            # A bias that is left out looks the same as one that was lost on the way to the target.
            is_bias = node.info.is_product and not node.info.is_attention
            if name in defaults and defaults[name] is None and value.name != node.inputs[0] and not is_bias:
                yield variant({name: None}, f"no {name}")
        elif name.isidentifier():
            for other in _alternatives(name, value, defaults.get(name, value), rank):
                yield variant({name: other}, f"{name}={other!r}, not {name}={value!r}")

    operands = [name for name, value in node.arguments if isinstance(value, Ref)][:2]
    if len(operands) == 2 and (node.info.is_elementwise or node.info.left_factor):
        yield variant(dict(zip(operands, (own[operands[1]], own[operands[0]]), strict=True)), "its operands exchanged")
    if arguments.get("scale_factors") and torch.is_tensor(result := values.get(node.outputs[0])):
        sizes = {"output_size": list(result.shape[2:]), "scale_factors": None}
        yield variant(sizes, f"its scale taken from the sizes, not scale_factors={arguments['scale_factors']!r}")


def _with_own_inputs(node: Node, values: Values) -> Values:
    """Another argument can make an operator write to its weights, as `training` does to a batch norm's statistics."""
    return values | {name: value.clone() for name in node.inputs if torch.is_tensor(value := values.get(name))}


def _alternatives(name: str, value: Any, default: Any, rank: int) -> list[Any]:
    """The default first."""
    others = [default]
    if isinstance(value, bool):
        others.append(not value)
    elif name in _AXES and isinstance(value, int):
        others += [axis for axis in range(rank) if axis != value % rank]
    elif name in _AXES and isinstance(value, list) and rank:
        others += [[axis] for axis in range(rank) if [axis] != [one % rank for one in value]]
    elif name in _CHOICES:
        others += [one for one in _CHOICES[name] if isinstance(one, str) == isinstance(value, str) or value is None]
    elif value in (0, 1) and isinstance(value, int):  # ONNX has no truth values
        others.append(1 - value)
    elif isinstance(value, float):
        others += [1.0]
    distinct = {repr(other): other for other in others if other != value and other != []}
    return list(distinct.values())


def _called(subgraph: Subgraph, node: Node) -> str:
    """Its name too, if there are others of its kind."""
    is_alone = sum(other.op == node.op for other in subgraph.nodes) == 1
    return node.family.lstrip("_") if is_alone else f"{node.family.lstrip('_')} ({node.name})"
