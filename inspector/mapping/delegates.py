"""Works out a delegate's nodes, and which values its logged arguments are.

A record lists a delegate's handles, in the order of its nodes, and nothing else. Its inputs are the outside
values that those nodes read, by first use; its outputs are the values used outside, in order of making.
"""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from inspector.formats.etrecord import Delegate
from inspector.formats.events import TensorRef, flatten
from inspector.formats.graph import Graph, Node, outside_inputs
from inspector.formats.runs import Step
from inspector.mapping.links import Link, shown
from inspector.mapping.schedule import Schedule

# How many other choices of nodes to try when the likeliest does not fit what the delegate logged.
_MAX_TRIES = 200


def link_delegate(schedule: Schedule, delegate: Delegate, step: Step) -> Link:
    graph, logged = schedule.graph, flatten(step.values)
    likeliest = _choose_nodes(schedule, delegate, frozenset())
    queue: deque[frozenset[Node]] = deque([frozenset()])
    seen: set[frozenset[Node]] = set()
    for _ in range(_MAX_TRIES):
        if not queue:
            break
        banned = queue.popleft()
        nodes = _choose_nodes(schedule, delegate, banned) if banned else likeliest
        if (members := frozenset(nodes)) in seen or len(nodes) < len(likeliest):
            continue
        seen.add(members)
        if boundary := _boundary(graph, nodes, delegate.output_count, step):
            return Link(tuple(nodes), boundary[1], boundary[0], delegate.backend)
        contested = _contested(schedule, nodes)
        queue.extend(banned | {node} for node in reversed(nodes) if node.handle in contested)
    outputs = _outputs(graph, likeliest)
    if step.partial:
        return Link(tuple(likeliest), tuple(outputs), (), delegate.backend, certain=False)
    if _contested(schedule, likeliest):
        guess = _aligned(graph, outputs, logged[-(delegate.output_count or len(outputs)) :])
        return Link(tuple(likeliest), guess, (), delegate.backend, certain=False)
    # The inputs may be unaccountable, as when a backend keeps only some weights, and the outputs still clear.
    counted = logged and len(outputs) == (delegate.output_count or len(outputs))
    matched = _matched(graph, outputs, logged[-len(outputs) :]) if counted else None
    return Link(tuple(likeliest), matched or (), (), delegate.backend)


def _contested(schedule: Schedule, nodes: list[Node]) -> set[int | None]:
    """The handles of `nodes` that have others to choose from."""
    members = set(nodes)
    return {handle for handle in {node.handle for node in nodes} if not members.issuperset(_free(schedule, handle))}


def _free(schedule: Schedule, handle: int | None) -> list[Node]:
    nodes = schedule.by_handle.get(handle, [])
    if len(nodes) == 1:
        return nodes  # even if done: a partitioner may give two delegates a copy each
    return [node for node in nodes if node not in schedule.done and node not in schedule.reserved]


def _choose_nodes(schedule: Schedule, delegate: Delegate, banned: frozenset[Node]) -> list[Node]:
    """For each listed handle, the most urgent of its nodes that can run."""
    graph = schedule.graph
    chosen: dict[Node, None] = {}
    unpackings: Counter[int] = Counter()  # taking a result apart repeats its node's handle in the list
    free = {handle: [node for node in _free(schedule, handle) if node not in banned] for handle in delegate.handles}
    waiting = list(delegate.handles)
    while waiting:
        postponed = []
        for handle in waiting:
            if unpackings[handle]:
                unpackings[handle] -= 1
            elif ready := [node for node in free[handle] if schedule.is_ready(node, chosen)]:
                node = min(ready, key=lambda node: (schedule.due[node], graph.order[node]))
                free[handle].remove(node)
                chosen[node] = None
                unpackings[handle] += sum(map(graph.is_used, node.outputs)) if node.packed else 0
            elif free[handle]:
                postponed.append(handle)
        if len(postponed) == len(waiting):
            break
        waiting = postponed
    return _with_floating(schedule, list(chosen))


def _with_floating(schedule: Schedule, nodes: list[Node]) -> list[Node]:
    """Adds the nodes between `nodes` that no instruction accounts for, such as those with no handle."""
    members = dict.fromkeys(nodes)
    between = [maker for node in nodes for maker in schedule.makers(node) if maker not in members]
    if not any(schedule.is_floating(maker) and maker not in schedule.done for maker in between):
        return nodes
    made = {name for node in nodes for name in node.outputs}
    graph = schedule.graph
    earlier = {name for node in schedule.done for name in node.outputs}
    for node in graph.upstream(made, stop=earlier):
        if node not in members and made.intersection(node.inputs):
            members[node] = None
            made.update(node.outputs)
    return list(members)


def _outputs(graph: Graph, nodes: Sequence[Node]) -> list[str]:
    members = set(nodes)
    return [
        name
        for node in nodes
        for name in node.outputs
        if name in graph.returned or any(user not in members for user in graph.consumers.get(name, ()))
    ]


def _boundary(
    graph: Graph, nodes: Sequence[Node], output_count: int | None, step: Step
) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """The inputs and outputs of `nodes` in logged order, if they are what the delegate logged."""
    outputs, logged = _outputs(graph, nodes), flatten(step.values)
    if output_count not in (None, len(outputs)):
        return None
    if not logged and not step.partial:
        return (), tuple(outputs)
    read = outside_inputs(nodes)
    # A backend may keep a mutable buffer to itself, new value and all.
    written = {graph.producers[name].inputs[0] for buffer, name in graph.state.items() if buffer in read}
    without_state = [name for name in outputs if name not in written or len(graph.consumers[name]) > 1]
    for returned in (outputs, without_state):
        split = max(len(logged) - len(ends := shown(step, graph, returned)), 0)
        inputs = _inputs(graph, shown(step, graph, read), logged[:split])
        if inputs is not None and (results := _matched(graph, ends, logged[split:])) is not None:
            return ((), tuple(returned)) if step.partial else (inputs, results)
    return None


def _inputs(graph: Graph, read: list[str], logged: list[Any]) -> tuple[str, ...] | None:
    """Which of the values `read` the `logged` arguments are. Empty if they fit, but in no certain order."""
    weights = [name for name in read if name in graph.weights]
    # A backend keeps most weights, so those come last, and the ones that it cannot keep first among them.
    by_need = [name for name in read if name not in graph.weights] + sorted(
        weights, key=lambda name: name not in graph.writes
    )
    passed = _aligned(graph, by_need, logged)
    if None in passed or not {*passed, *weights}.issuperset(read):
        return None
    # Early releases pass weights first, so a weight of an input's shape could be taken for it.
    shapes = {graph.specs[name] for name in weights if name in passed}
    if any(graph.specs.get(name) in shapes for name in graph.inputs if name in read):
        return ()
    return _matched(graph, [name for name in read if name in passed], logged)


def _matched(graph: Graph, names: list[str], logged: list[Any]) -> tuple[str, ...] | None:
    """`names` in the order of `logged`, if they pair off exactly."""
    ordered = tuple(filter(None, _aligned(graph, names, logged)))
    return ordered if len(ordered) == len(names) == len(logged) else None


def _aligned(graph: Graph, names: list[str], logged: list[Any]) -> tuple[str | None, ...]:
    """For each logged value, the first name left that fits it. Shapes correct the expected order."""
    remaining, ordered = dict.fromkeys(names), []
    for value in logged:
        is_tensor = isinstance(value, TensorRef)
        fitting = (name for name in remaining if (graph.admits(name, value) if is_tensor else name not in graph.specs))
        ordered.append(name := next(fitting, None))
        remaining.pop(name or "", None)
    return tuple(ordered)
