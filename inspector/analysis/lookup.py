"""Finds the output that a user names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inspector.analysis.names import completed, listed
from inspector.exceptions import InspectorError
from inspector.formats.events import TensorRef
from inspector.formats.graph import Graph, Node
from inspector.formats.runs import MODULE_CALL, Step, split_module

if TYPE_CHECKING:
    from inspector.analysis.evidence import Evidence, Key


def logged_output(evidence: Evidence, node: str, output: int, iteration: int) -> Key:
    """`node` may be an instruction's number, and `output` then counts that instruction's outputs."""
    run = evidence.run.number
    if node.isdecimal():
        keys = [
            key for key, slot in evidence.logged.items() if (slot.step.instruction, key[1]) == (int(node), iteration)
        ]
        if not 0 <= output < len(keys):
            raise InspectorError(f"run {run} has no output {output} of instruction {node}; errors lists those it has")
        return keys[output]
    key = value_named(evidence.graph, node, output), iteration
    if key not in evidence.logged:
        raise InspectorError(
            f"run {run} did not log output {output} of {node}{f' in iteration {iteration}' if iteration else ''}; "
            "errors lists what it did. Views and the insides of delegates are never logged"
        )
    return key


def module_steps(steps: list[Step]) -> dict[tuple[str, int], Step]:
    """The calls of modules, by path and iteration."""
    found = ((split_module(step.kernel or "")[1], step) for step in steps if step.call == MODULE_CALL)
    return {(module, step.iteration): step for module, step in found if module is not None}


def module_output(steps: dict[tuple[str, int], Step], module: str, output: int, iteration: int) -> TensorRef:
    module = completed(str(module), [name for name, _ in steps], "the run called no module", "profile()")
    tensors = steps[module, iteration].tensors if (module, iteration) in steps else []
    if not 0 <= output < len(tensors):
        raise InspectorError(f"call {iteration} of {module!r} has no tensor {output}; both count from 0")
    return tensors[output]


def value_named(graph: Graph, name: str, output: int) -> str:
    node = _node_named(graph, str(name))
    if not 0 <= output < len(node.outputs):
        raise InspectorError(
            f"{node.name} has {len(node.outputs)} outputs, and none numbered {output}; they count from 0"
        )
    return node.outputs[output]


def _node_named(graph: Graph, name: str) -> Node:
    """A module stands for the node that makes its result."""
    nodes, modules = {node.name: node for node in graph.walk()}, graph.modules
    name = (
        ""
        if name == "(model)"
        else completed(name, [*nodes, *filter(None, modules)], "the graph of this run's method has no node or module")
    )
    if name in nodes:
        return nodes[name]
    held = set(modules[name])
    results = [
        node
        for node in modules[name]
        if not held.issuperset(graph.users(node)) or graph.returned.intersection(node.outputs)
    ]
    if len(results) != 1:
        choices = listed([node.name for node in results or modules[name]])
        raise InspectorError(f"the module {name or '(model)'} has no single result; name one of its nodes: {choices}")
    return results[0]
