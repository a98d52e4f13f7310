"""Reads a model's graph as some runs go through it, and learns each value's type and shape by replaying those.

What a file declares of its values is often absent or stale.
"""

from dataclasses import dataclass, field, replace

import onnx
import torch

from inspector.ir.graph import Graph, Node, TensorSpec, Values
from inspector.ir.unknown import Unknown
from inspector.numerics.metrics import digest
from inspector.numerics.names import dtype_name
from inspector.onnx.arrays import weights_of
from inspector.onnx.graph import Address, read_graph
from inspector.replay.interpreter import Computed, replay
from inspector.replay.onnx.oracle import OnnxOracle

_SIZED_BY_DATA = ("Range", "Unique")  # although they read floats and make floats
_SIZES = ("Shape", "Size")


@dataclass(frozen=True)
class SurveyedGraph:
    graph: Graph  # with specs for its tensors
    weights: Values
    addresses: dict[str, Address]
    branches: dict[str, bool]  # that were written out, by the names of their If nodes
    unreplayed: list[str]  # the values that no reference could make


def surveyed_graph(
    model: onnx.ModelProto, name: str, runs: list[Values], lent: list[Values] | None = None
) -> SurveyedGraph:
    """`runs` has the inputs. `lent` has, by run, a target's values for those that no reference can make."""
    pairs = zip(runs, lent or [Values()] * len(runs), strict=True)
    distinct = list({digest(list(inputs.values())): (inputs, values) for inputs, values in pairs}.values())
    branches: dict[str, bool] = {}
    while True:  # an If that always goes one way is written out, which may bring others to light
        read = read_graph(model, name, branches)
        weights = weights_of(read.constants, name)
        found = _survey(read.graph, weights, distinct)
        settled = {node: True in taken for node, taken in found.branches.items() if taken in ({True}, {False})}
        if not settled:
            graph = replace(read.graph, specs=_specs(read.graph, found))
            return SurveyedGraph(graph, weights, read.addresses, branches, list(found.unreplayed))
        branches |= settled


def reference_outputs(model: onnx.ModelProto, inputs: Values) -> list[torch.Tensor]:
    """Runs a whole model on the oracle. Raises RuntimeError if it has no reference of its own for a node."""
    read, oracle = read_graph(model, "the model", {}), OnnxOracle()
    given = weights_of(read.constants, "the model") | {name: torch.as_tensor(one) for name, one in inputs.items()}
    final = replay(read.graph, given, oracle)
    outputs = [final[result.name] for result in read.graph.results]
    if oracle.borrowed or not all(map(torch.is_tensor, outputs)):
        raise RuntimeError("the model has an operator with no independent reference")
    return outputs


@dataclass
class _Survey:
    """What the replays of all runs showed."""

    forms: dict[str, set[TensorSpec]] = field(default_factory=dict)  # that each tensor took
    branches: dict[str, set[bool | None]] = field(default_factory=dict)  # that each If took, outside loops
    unreplayed: dict[str, None] = field(default_factory=dict)


def _survey(graph: Graph, weights: Values, runs: list[tuple[Values, Values]]) -> _Survey:
    found, oracle, outermost = _Survey(), OnnxOracle(draws=True), set(graph.nodes)

    def note(values: Values) -> None:
        for name, value in values.items():
            if torch.is_tensor(value):
                found.forms.setdefault(name, set()).add(TensorSpec(dtype_name(value.dtype), tuple(value.shape)))

    def visit(computed: Computed) -> Values:
        node, read = computed.node, {name: computed.at_hand.get(name) for name in computed.node.inputs}
        results = {name: lent.get(name, value) for name, value in computed.results.items()}
        note(results if node in outermost else read | results)
        if node in outermost and node.op == "If":
            condition = read[node.inputs[0]]
            found.branches.setdefault(node.name, set()).add(bool(condition) if torch.is_tensor(condition) else None)
        for name, value in results.items() if node in outermost else ():
            if isinstance(value, Unknown) and ("::" in node.op or not computed.reads(value)):
                found.unreplayed[name] = None
        return results

    for inputs, lent in runs:  # noqa: B007  (visit reads it)
        note(weights | inputs)
        replay(graph, weights | inputs, oracle, on_node=visit)
    return found


def _specs(graph: Graph, found: _Survey) -> dict[str, TensorSpec]:
    """A size is symbolic if runs differ in it, or if the target's rounding could change it."""
    specs, unsure = {}, _sized_by_data(graph, found)
    for name, forms in found.forms.items():
        if len({(form.dtype, len(form.shape)) for form in forms}) == 1:
            by_axis = enumerate(zip(*(form.shape for form in forms), strict=True))
            shape = [
                sizes[0] if len(set(sizes)) == 1 and name not in unsure else _symbol(graph, name, axis)
                for axis, sizes in by_axis
            ]
            specs[name] = TensorSpec(next(iter(forms)).dtype, tuple(shape))
    return specs


def _symbol(graph: Graph, name: str, axis: int) -> str:
    return f"{name}.{axis}" if name in graph.inputs else "?"


def _sized_by_data(graph: Graph, found: _Survey) -> set[str]:
    def are_floats(names: tuple[str, ...]) -> list[bool]:
        return ["float" in form.dtype for name in names for form in found.forms.get(name, ())]

    def decides(node: Node) -> bool:
        if node.op in _SIZES or node.info.is_quantized or graph.foldable.issuperset(node.outputs):
            return False
        return any(are_floats(node.inputs)) and (node.op in _SIZED_BY_DATA or not all(are_floats(node.outputs)))

    unsure: set[str] = set()
    for node in graph.nodes:
        if node.bodies or node.info.may_draw or decides(node) or not unsure.isdisjoint(node.inputs):
            unsure.update(node.outputs)
    return unsure.union(name for node in graph.nodes for body in node.bodies for name in body.producers)
