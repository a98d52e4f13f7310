"""Finds the output that a user names, whole or in part, and suggests other names for one that is wrong."""

import difflib
import re
from collections.abc import Collection, Iterable

from inspector.exceptions import InspectorError
from inspector.ir.graph import Graph, Node
from inspector.ir.trace import StoredTensor, Trace, ValueKey

_MOST_LISTED = 6


def completed(part: str, known: Collection[str], missing: str, lister: str = "nodes()") -> str:
    """The one name that `part` fits best. `missing` begins the error for one that fits none."""
    if part in known:
        return part
    # A number is never split, so that layers.1 does not stand for layers.10.
    text = re.escape(part)
    for pattern in (f"^{text}$", f"(?<![a-z0-9]){text}$", rf"(?!(?<=\d)\d){text}(?!(?<=\d)\d)") if part else ():
        fits = list(dict.fromkeys(filter(re.compile(pattern, re.IGNORECASE).search, known)))
        if len(fits) == 1:
            return fits[0]
        if fits:
            raise InspectorError(f"{part!r} could be {listed(fits)}; give more of the name")
    raise InspectorError(f"{missing} {part!r}; {nearest(part, known, lister)}")


def listed(names: list[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" or {rest:,} more" if rest > 0 else "")


def nearest(name: str, known: Iterable[str], lister: str = "nodes()") -> str:
    near = difflib.get_close_matches(name, known, n=3, cutoff=0.45)
    return f"the nearest are {', '.join(near)}" if near else f"{lister} lists them"


def logged_output(trace: Trace, node: str, output: int, iteration: int) -> ValueKey:
    """`node` may be an instruction's number, and `output` then counts that instruction's outputs."""
    run = trace.run
    if node.isdecimal():
        keys = [key for key, one in trace.observed.items() if (one.instruction, key[1]) == (int(node), iteration)]
        if not 0 <= output < len(keys):
            raise InspectorError(f"run {run} has no output {output} of instruction {node}; errors lists those it has")
        return keys[output]
    key = value_named(trace.graph, node, output), iteration
    if key not in trace.observed:
        raise InspectorError(
            f"run {run} did not log output {output} of {node}{f' in iteration {iteration}' if iteration else ''}; "
            "errors lists what it did. Views and the insides of delegates are never logged"
        )
    return key


def covering_output(trace: Trace, node: str, output: int, iteration: int) -> ValueKey:
    """As `logged_output`, but a layer inside a delegate or a fused kernel stands for the first output that it feeds."""
    if not node.isdecimal() and ((value := value_named(trace.graph, node, output)), iteration) not in trace.observed:
        graph, logged = trace.graph, {name for name, _ in trace.observed}
        for key, one in trace.observed.items():
            is_inside = graph.producers[value] in one.nodes and value not in logged
            if is_inside and key[1] == iteration and graph.producers[value] in graph.upstream([key[0]], stop=logged):
                return key
    return logged_output(trace, node, output, iteration)


def module_output(trace: Trace, module: str, output: int, iteration: int) -> StoredTensor:
    """In a run whose instructions are modules."""
    called = [one.origin.module for one in trace.observations if one.origin.module is not None]
    module = completed(str(module), called, "the run called no module", "profile()")
    for one in trace.observations:
        if (one.origin.module, one.iteration, one.output) == (module, iteration, output) and one.tensor:
            return one.tensor
    raise InspectorError(f"call {iteration} of {module!r} has no tensor {output}; both count from 0")


def value_named(graph: Graph, name: str, output: int) -> str:
    node = _node_named(graph, str(name))
    if not 0 <= output < len(node.outputs):
        raise InspectorError(
            f"{node.name} has {len(node.outputs)} outputs, and none numbered {output}; they count from 0"
        )
    return node.outputs[output]


def _node_named(graph: Graph, name: str) -> Node:
    """A module stands for the node that makes its result."""
    nodes, modules = graph.by_name, graph.modules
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
