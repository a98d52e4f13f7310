"""Walks a graph, node by node, and lets go of each value after its last use."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from inspector.formats import limits
from inspector.formats.graph import COND, MAP, SCAN, Graph, Node, Ref, TorchName, Unsupported
from inspector.progress import progress
from inspector.replay import operators
from inspector.replay.growth import check_size

RANDOM = "random:"  # how the reason for such a value starts

Values = dict[str, Any]

# Given a node, how often it has run before, and the values at hand, returns the node's outputs.
Visit = Callable[[Node, int, Values], list[Any]]


@dataclass(frozen=True)
class Unknown:
    """Stands for a value that cannot be computed, and passes to all that depends on it."""

    reason: str
    failed: bool = False  # its operator was run, and raised


def evaluate(node: Node, values: Values, implementation: operators.Implementation | None = None) -> list[Any]:
    """The node's outputs. An operator that is missing or fails makes them Unknown, and the replay goes on."""
    if unknown := _first_unknown(node, values):
        return [unknown] * len(node.outputs)
    if node.implicit and node.inputs:
        return [values[node.inputs[0]]]
    implementation = implementation or operators.find(node.op)
    if implementation is None:
        return [Unknown(f"no reference for {node.op}")] * len(node.outputs)
    try:
        values = {name: _aligned(values[name]) for name in node.inputs}
        positional = [resolve(value, values) for name, value in node.arguments if not name]
        named = {name: resolve(value, values) for name, value in node.arguments if name}
        if operators.is_random(node.op, named):
            return [Unknown(f"{RANDOM} {node.op}")] * len(node.outputs)
        if operators.spelling(node.op):
            check_size(node, implementation, positional, named)
        named |= {name: named[name].clone() for name in node.mutates}  # other replays share the old value
        result = implementation(*positional, **named)
        results = list(result) if isinstance(result, list | tuple) else [result]
        if len(results) < len(node.results):
            raise ValueError(f"returned {len(results)} values, not {len(node.results)}")
    except Exception as error:  # operators raise every kind, and one node's failure must cost only its own rows
        return _failure(node, error)
    return [*results[: len(node.results)], *(named[name] for name in node.mutates)]


def _aligned(value: Any) -> Any:
    """Weights that are mapped from a record may lie at any address, and not every BLAS can take that."""
    return value.clone() if isinstance(value, torch.Tensor) and value.data_ptr() % value.itemsize else value


def _failure(node: Node, error: Exception) -> list[Any]:
    cause = str(error).strip().partition("\n")[0][:120]
    return [Unknown(f"reference for {node.op} failed: {cause}", failed=True)] * len(node.outputs)


def resolve(argument: Any, values: Values) -> Any:
    match argument:
        case Ref(name):
            return values[name]
        case TorchName(name):
            return getattr(torch, name)
        case Unsupported(kind):
            raise NotImplementedError(f"argument of kind {kind}")
        case list():
            return [resolve(item, values) for item in argument]
    return argument


def replay(
    graph: Graph,
    given: Values,
    visit: Visit,
    nodes: Sequence[Node] | None = None,
    keep: Collection[str] = (),
    label: str | None = None,
) -> Values:
    """Runs `nodes`, or the whole graph, from the `given` values. A `label` asks for a progress bar.

    Returns the given values, those to `keep` and those that the graph returns.
    """
    with torch.no_grad():
        return _Walk(visit, keep).run(graph, given, graph.nodes if nodes is None else nodes, label)


def _first_unknown(node: Node, values: Values) -> Unknown | None:
    for name in node.inputs:
        if isinstance(value := values.get(name, Unknown(f"{name} is not in the graph")), Unknown):
            return value
    return None


class _Walk:
    def __init__(self, visit: Visit, keep: Collection[str]) -> None:
        self._visit, self._keep = visit, keep
        self._passes: Counter[Node] = Counter()
        self._passes_left = limits.LOOP_PASSES

    def run(self, graph: Graph, given: Values, nodes: Sequence[Node], label: str | None = None) -> Values:
        values = dict(given)
        last_use = {name: node for node in nodes for name in (*node.outputs, *node.inputs)}
        # What control flow returns is never logged, so it cannot be read again from the buffer.
        kept = {*given, *self._keep, *(name for node in nodes if node.bodies for name in node.outputs)}
        for node in progress(nodes, label, "op") if label else nodes:
            if not node.outputs:
                continue  # an assertion
            if node.bodies:
                results = self._control_flow(node, values)
            else:
                results = self._visit(node, self._passes[node], values)
                self._passes[node] += 1
            values.update(zip(node.outputs, results, strict=True))
            for name in (*node.inputs, *node.outputs):
                if last_use[name] is node and name not in kept and name not in graph.returned:
                    values.pop(name, None)
        return values

    def _control_flow(self, node: Node, values: Values) -> list[Any]:
        if node.op not in (COND, MAP, SCAN):  # a registered operator gets each body as a function
            arguments = [
                (name, self._function(value) if isinstance(value, Graph) else value) for name, value in node.arguments
            ]
            return evaluate(replace(node, arguments=tuple(arguments)), values)
        if unknown := _first_unknown(node, values):
            return [unknown] * len(node.outputs)
        try:
            results = self._follow(node, [resolve(value, values) for _, value in node.arguments])
            return [result for result, _ in zip(results, node.outputs, strict=True)]
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            return _failure(node, error)

    def _follow(self, node: Node, arguments: list[Any]) -> list[Any]:
        if node.op == COND:
            condition, then, otherwise, operands = arguments
            return self._call(then if condition else otherwise, operands)
        if node.op == MAP:
            arguments.insert(1, [])
        body, carried, sequences = arguments[:3]
        extra = arguments[3] if len(arguments) > 3 else []
        passes = []
        self._passes_left -= len(sequences[0])
        if self._passes_left < 0:
            raise ValueError(f"loops make over the limit of {limits.LOOP_PASSES:,} passes")
        for slices in zip(*sequences, strict=True):
            results = self._call(body, [*carried, *slices, *extra])
            carried = results[: len(carried)]
            passes.append(results[len(carried) :])
        if not passes:
            return [Unknown("the loop ran no pass")] * len(node.outputs)
        return [*carried, *map(_stacked, zip(*passes, strict=True))]

    def _function(self, body: Graph) -> Callable[..., list[Any]]:
        return lambda *operands: self._call(body, list(operands))

    def _call(self, body: Graph, operands: list[Any]) -> list[Any]:
        given = {placeholder.name: operand for placeholder, operand in zip(body.placeholders, operands, strict=True)}
        values = self.run(body, given, body.nodes)
        return [resolve(result, values) for result in body.results]


def _stacked(passes: tuple[Any, ...]) -> Any:
    return next((value for value in passes if isinstance(value, Unknown)), None) or torch.stack(passes)
