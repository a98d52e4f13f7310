"""Walks a graph, node by node, and lets go of each value after its last use."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from inspector.io import limits
from inspector.ir.graph import (
    COND,
    HALF_TYPES,
    MAP,
    SCAN,
    TAP,
    Evaluate,
    Graph,
    Node,
    Ref,
    TorchName,
    Unsupported,
    Values,
)
from inspector.ir.unknown import Need, Refusal, Unknown, no_reference
from inspector.numerics.names import dtype_name
from inspector.progress import progress
from inspector.replay import operators
from inspector.replay.onnx import flow
from inspector.replay.size_guard import check_size

# Only a graph from before lowering has these: a `with` block in the model's code.
_GRAD_MODE, _AUTOCAST = "higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast"
_FOLLOWED = (COND, MAP, SCAN, _GRAD_MODE, _AUTOCAST, *flow.FLOWS)


@dataclass(frozen=True)
class AtenOracle:
    """Evaluates nodes with torch's operators, but for those that a backend computes otherwise than the graph says."""

    replacements: Mapping[str, operators.Implementation] = field(default_factory=dict)  # by the names of their nodes

    def __call__(self, node: Node, values: Values) -> list[Any]:
        return evaluate(node, values, self.replacements.get(node.name))

    def parameters(self, node: Node) -> dict[str, Any]:
        """Those that may be left out or None, with what they then are."""
        return operators.optional_parameters(node.op)


def in_float32(evaluate: Evaluate) -> Evaluate:
    """With float32 wherever an operand or an argument is float16 or bfloat16."""

    def widened(value: Any) -> Any:
        if isinstance(value, TorchName) and value.name in HALF_TYPES:
            return TorchName("float32")
        return value.float() if torch.is_tensor(value) and dtype_name(value.dtype) in HALF_TYPES else value

    def evaluate_widened(node: Node, values: Values) -> list[Any]:
        if any(isinstance(value, TorchName) for _, value in node.arguments):
            node = replace(node, arguments=tuple((name, widened(value)) for name, value in node.arguments))
        return evaluate(node, {name: widened(values[name]) for name in node.inputs if name in values})

    return evaluate_widened


def evaluate(node: Node, values: Values, implementation: operators.Implementation | None = None) -> list[Any]:
    """The node's outputs. An operator that is missing or fails makes them Unknown, and the replay goes on."""
    if unknown := first_unknown(node, values):
        return [unknown] * len(node.outputs)
    if node.implicit and node.inputs:
        return [values[node.inputs[0]]]
    implementation = implementation or operators.find(node.op)
    if implementation is None:
        needs_no_check = operators.is_uninitialised(node.op) or node.op == TAP
        return [no_reference(node.op, is_arbitrary=needs_no_check)] * len(node.outputs)
    try:
        values = {name: _aligned(values[name]) for name in node.inputs}
        positional = [resolve(value, values) for name, value in node.arguments if not name]
        named = {name: resolve(value, values) for name, value in node.arguments if name}
        if operators.is_random(node.op, named):
            return [Unknown(f"random: {node.op}", op=node.op, is_arbitrary=True)] * len(node.outputs)
        if operators.spelling(node.op):
            check_size(node, implementation, positional, named)
        named |= {name: named[name].clone() for name in node.mutates}  # other replays share the old value
        with torch.no_grad():
            result = implementation(*positional, **named)
        results = list(result) if isinstance(result, list | tuple) else [result]
        if len(results) < len(node.results):
            raise ValueError(f"returned {len(results)} values, not {len(node.results)}")
    except Exception as error:  # operators raise every kind, and one node's failure must cost only its own rows
        return failure(node, error)
    return [*results[: len(node.results)], *(named[name] for name in node.mutates)]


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


@dataclass(frozen=True)
class Computed:
    """A node that has just been computed. A branch or a loop comes after the nodes inside it."""

    node: Node
    iteration: int  # how often the node has run before
    at_hand: Values  # its inputs are among these
    results: Values
    inside: tuple[Node, ...] = ()  # of a branch or a loop, the nodes that really ran in it, at any depth

    def reads(self, unknown: Unknown) -> bool:
        return any(self.at_hand.get(name) is unknown for name in self.node.inputs)


OnNode = Callable[[Computed], Values | None]


def replay(
    graph: Graph,
    given: Values,
    evaluate: Evaluate = evaluate,
    *,
    nodes: Sequence[Node] | None = None,
    keep: Collection[str] = (),
    on_node: OnNode | None = None,
    label: str | None = None,
) -> Values:
    """Runs the graph. Returns the given values, those to `keep` and those that the graph returns.

    Args:
        nodes: the ones to run, if not all.
        on_node: called after each node. It may return values to go on from, in place of the node's results.
        label: asks for a progress bar.
    """
    return _Walk(evaluate, keep, on_node).run(graph, given, graph.nodes if nodes is None else nodes, label)


class _Walk:
    def __init__(self, evaluate: Evaluate, keep: Collection[str], on_node: OnNode | None) -> None:
        self._evaluate, self._keep, self._on_node = evaluate, keep, on_node
        self._passes: Counter[Node] = Counter()
        self._passes_left = limits.LOOP_PASSES
        self._open_flows: list[dict[Node, None]] = []  # for each branch or loop that is running, what has run in it
        self._is_in_callback = False

    def run(self, graph: Graph, given: Values, nodes: Sequence[Node], label: str | None = None) -> Values:
        values = dict(given)
        last_use = {name: node for node in nodes for name in (*node.outputs, *node.inputs)}
        # What control flow returns is seldom logged, so it cannot be read again from the buffer.
        kept = {*given, *self._keep, *(name for node in nodes if node.bodies for name in node.outputs)}
        for node in progress(nodes, label, "op") if label else nodes:
            if not node.outputs:
                continue  # an assertion
            values.update(self._step(node, values))
            for name in (*node.inputs, *node.outputs):
                if last_use[name] is node and name not in kept and name not in graph.returned:
                    values.pop(name, None)
        return values

    def _step(self, node: Node, values: Values) -> Values:
        inside: tuple[Node, ...] = ()
        if node.bodies:
            self._open_flows.append({})
            outputs = self._control_flow(node, values)
            inside = tuple(self._open_flows.pop())
        else:
            outputs = self._evaluate(node, values)
        for ran in self._open_flows:
            ran[node] = None
        results = dict(zip(node.outputs, outputs, strict=True))
        if self._on_node:
            self._is_in_callback = True
            results = results | (self._on_node(Computed(node, self._passes[node], values, results, inside)) or {})
            self._is_in_callback = False
        self._passes[node] += 1
        return results

    def _control_flow(self, node: Node, values: Values) -> list[Any]:
        if node.op not in _FOLLOWED:  # a registered operator gets each body as a function
            arguments = tuple((name, _as_function(value)) for name, value in node.arguments)
            return evaluate(replace(node, arguments=arguments), values)
        if unknown := first_unknown(node, values):
            return [unknown] * len(node.outputs)
        try:
            results = self._follow(node, [resolve(value, values) for _, value in node.arguments])
            return [result for result, _ in zip(results, node.outputs, strict=True)]
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            if self._is_in_callback:
                raise  # the caller's own error, and no failure of this node
            return failure(node, error)

    def _follow(self, node: Node, arguments: list[Any]) -> list[Any]:
        if node.op in flow.FLOWS:
            names = (name for name, _ in node.arguments)
            return flow.follow(node, dict(zip(names, arguments, strict=True)), self._counted_call)
        if node.op == COND:
            condition, then, otherwise, operands = arguments
            return self._call(then if condition else otherwise, operands)
        if node.op == _GRAD_MODE:
            return self._call(arguments[1], arguments[2:])
        if node.op == _AUTOCAST:
            if arguments[2]:
                raise ValueError("autocast is on")
            return self._call(arguments[4], arguments[5:])
        if node.op == MAP:
            arguments.insert(1, [])
        body, carried, sequences = arguments[:3]
        extra = arguments[3] if len(arguments) > 3 else []
        passes = []
        self._count_passes(len(sequences[0]))
        for slices in zip(*sequences, strict=True):
            results = self._call(body, [*carried, *slices, *extra])
            carried = results[: len(carried)]
            passes.append(results[len(carried) :])
        if not passes:
            return [Unknown("the loop ran no pass")] * len(node.outputs)
        return [*carried, *map(_stacked, zip(*passes, strict=True))]

    def _count_passes(self, passes: int) -> None:
        self._passes_left -= passes
        if self._passes_left < 0:
            raise ValueError(f"loops make over the limit of {limits.LOOP_PASSES:,} passes")

    def _counted_call(self, body: Graph, operands: Sequence[Any]) -> list[Any]:
        self._count_passes(1)
        return self._call(body, operands)

    def _call(self, body: Graph, operands: Sequence[Any]) -> list[Any]:
        values = self.run(body, _passed(body, operands), body.nodes)
        return [resolve(result, values) for result in body.results]


def _passed(body: Graph, operands: Sequence[Any]) -> Values:
    return {placeholder.name: operand for placeholder, operand in zip(body.placeholders, operands, strict=True)}


def _as_function(argument: Any) -> Any:
    if not isinstance(argument, Graph):
        return argument
    return lambda *operands: resolve(list(argument.results), replay(argument, _passed(argument, operands)))


def _aligned(value: Any) -> Any:
    """Weights that are mapped from a record may lie at any address, and not every BLAS can take that."""
    return value.clone() if isinstance(value, torch.Tensor) and value.data_ptr() % value.itemsize else value


def failure(node: Node, error: Exception) -> list[Any]:
    """The outputs of a node whose reference raised."""
    message = str(error).strip().partition("\n")[0][:120]
    # torch raises the same class for most mistakes, so only its words tell a bad index from the rest.
    refusal = Refusal(message, is_out_of_range=bool(re.search("out of (range|bound)", message, re.IGNORECASE)))
    unknown = Unknown(f"reference for {node.op} failed: {message}", Need.WORKING_REFERENCE, node.op, refusal)
    return [unknown] * len(node.outputs)


def first_unknown(node: Node, values: Values) -> Unknown | None:
    for name in node.inputs:
        if isinstance(value := values.get(name, Unknown(f"{name} is not in the graph")), Unknown):
            return value
    return None


def _stacked(passes: tuple[Any, ...]) -> Any:
    return next((value for value in passes if isinstance(value, Unknown)), None) or torch.stack(passes)
