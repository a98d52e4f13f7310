"""Finds the output that a user names, whole or in part, and suggests other names for one that is wrong."""

import difflib
import re
from collections.abc import Collection, Iterable
from typing import NoReturn

from inspector.exceptions import InspectorError, warn
from inspector.ir.finding import Place
from inspector.ir.graph import Graph, Node
from inspector.ir.trace import Observation, StoredTensor, Trace, ValueKey
from inspector.ir.words import words_of

Name = str | int  # of a node or a module, or an instruction's number
MODULE, INSTRUCTION = "module:", "instruction:"  # before a name, these say what it is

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


def on_command_line(graph: Graph, name: str) -> Name:
    """There a bare number is an instruction. In Python only an int always is."""
    if name.isdecimal() and name in graph.modules:
        warn(f"{name} is taken for an instruction, as instruction:{name} would be; for the module, write module:{name}")
    return int(name) if name.isdecimal() else name


def logged_output(trace: Trace, key: ValueKey, name: Name) -> ValueKey:
    """`key` or, if that is a view, the logged output that has its elements. `name` is what the user called it."""
    return _viewed(trace, key) or _refuse_unlogged(trace, name, key)


def covering_output(trace: Trace, name: Name, output: int, iteration: int) -> ValueKey:
    """As `logged_output`, but a layer inside a delegate or a fused kernel stands for the first output that it feeds."""
    key = output_named(trace, name, output, iteration)
    return _viewed(trace, key) or _fed_by(trace, key) or _refuse_unlogged(trace, name, key)


def output_named(trace: Trace, name: Name, output: int, iteration: int) -> ValueKey:
    """`output` counts the outputs of the node or of the instruction."""
    number = _instruction_named(trace.graph, name)
    if number is not None:
        keys = _outputs_by_instruction(trace).get((number, iteration), [])
        if not 0 <= output < len(keys):
            maker = words_of(trace.graph).numbered(number)
            raise InspectorError(f"run {trace.run} has no output {output} of {maker}; errors lists those it has")
        return keys[output]
    node = _node_named(trace.graph, str(name))
    if not 0 <= output < len(node.outputs):
        raise InspectorError(
            f"{node.name} has {len(node.outputs)} outputs, and none numbered {output}; they count from 0"
        )
    return node.outputs[output], iteration


def module_named(graph: Graph, name: Name) -> str | None:
    """The module's whole path, or None if the name is a node's or an instruction's."""
    if _instruction_named(graph, name) is not None:
        return None
    whole, is_node = _whole_name(graph, str(name))
    return None if is_node else whole


def place_named(graph: Graph, name: Name) -> str | None:
    """In full, and with the prefix of its kind unless it is a node. None if it stands for nothing in this graph."""
    if (number := _instruction_named(graph, name)) is not None:
        return f"{INSTRUCTION}{number}"
    try:
        whole, is_node = _whole_name(graph, str(name))
    except InspectorError:
        return None
    return whole if is_node else f"{MODULE}{whole}"


def command_line_names(trace: Trace, run_count: int) -> dict[ValueKey, str]:
    """For each logged output, the arguments with which a verb chooses that one and no other."""
    run = [f"--run {trace.run}"] if run_count > 1 else []
    names = {}
    for (number, iteration), keys in _outputs_by_instruction(trace).items():
        name = f"{INSTRUCTION}{number}" if str(number) in trace.graph.modules else str(number)
        for output, key in enumerate(keys):
            flags = {"output-index": output, "iteration": iteration}
            names[key] = " ".join([name, *run, *(f"--{flag} {value}" for flag, value in flags.items() if value)])
    return names


def observation_at(trace: Trace, place: Place) -> Observation | None:
    """The output that stands for a place: its node's own, or the one that the node feeds, or its instruction's."""
    node = next((node for node in trace.graph.walk() if node.name == place.node), None)
    if node is not None and node.outputs:
        for value in node.outputs:
            if key := _viewed(trace, (value, 0)) or _fed_by(trace, (value, 0)):
                return trace.observed[key]
    return next((one for one in trace.observations if one.instruction == place.instruction), None)


def _instruction_named(graph: Graph, name: Name) -> int | None:
    is_module = isinstance(name, str) and name in graph.modules
    number = str(name).removeprefix(INSTRUCTION)
    return int(number) if number.isdecimal() and not is_module else None


def _outputs_by_instruction(trace: Trace) -> dict[tuple[int, int], list[ValueKey]]:
    """By the instruction's number and its pass."""
    outputs: dict[tuple[int, int], list[ValueKey]] = {}
    for key, one in trace.observed.items():
        outputs.setdefault((one.instruction, one.iteration), []).append(key)
    return outputs


def _viewed(trace: Trace, key: ValueKey) -> ValueKey | None:
    """A runtime runs no instruction for a view, and most linear layers end in one."""
    value, iteration = key
    while (value, iteration) not in trace.observed:
        node = trace.graph.producers.get(value)
        if node is None or not node.info.is_view or node.info.is_assignment or node in trace.backends:
            return None
        value = node.inputs[0]
    return value, iteration


def _fed_by(trace: Trace, key: ValueKey) -> ValueKey | None:
    graph, logged, node = trace.graph, {name for name, _ in trace.observed}, trace.graph.producers[key[0]]
    holders = (other for other, one in trace.observed.items() if node in one.nodes and other[1] == key[1])
    fed = (other for other in holders if node in graph.upstream([other[0]], stop=logged))
    return None if key[0] in logged else next(fed, None)


def _refuse_unlogged(trace: Trace, name: Name, key: ValueKey) -> NoReturn:
    name = "(model)" if name == "" else name
    if backend := trace.backends.get(trace.graph.producers[key[0]]):
        raise InspectorError(
            f"{name} ran inside a {words_of(trace.graph).delegate} of {backend}, which logs only its results; "
            "capture it with taps=, or take its value in the replay from reference()"
        )
    when = f" in iteration {key[1]}" if key[1] else ""
    raise InspectorError(f"run {trace.run} did not log {name}{when}; errors lists what it did")


def module_output(trace: Trace, module: Name, output: int, iteration: int) -> StoredTensor:
    """In a run whose instructions are modules."""
    called = [one.origin.module for one in trace.observations if one.origin.module is not None]
    module = completed(str(module).removeprefix(MODULE), called, "the run called no module", "profile()")
    for one in trace.observations:
        if (one.origin.module, one.iteration, one.output) == (module, iteration, output) and one.tensor:
            return one.tensor
    raise InspectorError(f"call {iteration} of {module!r} has no tensor {output}; both count from 0")


def _whole_name(graph: Graph, text: str) -> tuple[str, bool]:
    """With whether it is a node's, and not a module's. The frames call the whole model "", and the text "(model)"."""
    name = text.removeprefix(MODULE)
    nodes = {} if text.startswith(MODULE) else graph.by_name
    known, missing = [*nodes, *filter(None, graph.modules)], "the graph of this run's method has no node or module"
    name = "" if name in ("", "(model)") else completed(name, known, missing)
    return name, name in nodes


def _node_named(graph: Graph, text: str) -> Node:
    """A module stands for the node that makes its result."""
    name, is_node = _whole_name(graph, text)
    nodes, modules = graph.by_name, graph.modules
    if is_node:
        if name in modules and nodes[name] not in modules[name]:
            warn(f"{name} is taken for the node; for the module of that name, write {MODULE}{name}")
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
