"""Finds the output that a user names."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from inspector.exceptions import InspectorError
from inspector.formats.events import TensorRef
from inspector.formats.graph import Graph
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
        if output >= len(keys):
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
    if (module, 0) not in steps:
        raise InspectorError(
            f"the run called no module {module!r}; {nearest(module, {name for name, _ in steps}, 'profile()')}"
        )
    tensors = steps[module, iteration].tensors if (module, iteration) in steps else []
    if not 0 <= output < len(tensors):
        raise InspectorError(f"call {iteration} of {module!r} has no tensor {output}; both count from 0")
    return tensors[output]


def nearest(name: str, known: Iterable[str], lister: str = "nodes()") -> str:
    near = difflib.get_close_matches(name, known, n=3, cutoff=0.45)
    return f"the nearest are {', '.join(near)}" if near else f"{lister} lists them"


def value_named(graph: Graph, node: str, output: int) -> str:
    nodes = {candidate.name: candidate for candidate in graph.walk()}
    if node not in nodes:
        raise InspectorError(f"the graph has no node {node!r}; {nearest(str(node), nodes)}")
    outputs = nodes[node].outputs
    if not 0 <= output < len(outputs):
        raise InspectorError(f"{node} has {len(outputs)} outputs, and none numbered {output}; they count from 0")
    return outputs[output]
