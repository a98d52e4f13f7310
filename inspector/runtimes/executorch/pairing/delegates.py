"""Works out a delegate's nodes, and which values its logged arguments are.

A record lists a delegate's handles, in the order of its nodes, and nothing else. Its inputs are the outside
values that those nodes read, by first use; its outputs are the values used outside, in order of making.
A program says which values those are, and a graph that was saved after lowering has it all.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from inspector.ir.graph import Graph, Node, outside_inputs
from inspector.runtimes.executorch.etdump.events import TensorRef, flatten
from inspector.runtimes.executorch.etdump.runs import Step
from inspector.runtimes.executorch.etrecord.record import Delegate, Method
from inspector.runtimes.executorch.pairing.dataflow import Argument, Dataflow, origin_of
from inspector.runtimes.executorch.pairing.links import Link, shown
from inspector.runtimes.executorch.pairing.schedule import Schedule

# How many other choices of nodes to try when the likeliest does not fit what the delegate logged.
MAX_TRIES = 200


def stated_links(graph: Graph, method: Method) -> dict[int, Link]:
    """Of a graph that was saved after lowering."""
    if len(graph.delegate_calls) != len(method.delegates):
        return {}
    return {
        index: Link(tuple(map(graph.by_name.__getitem__, call.nodes)), call.outputs, call.inputs, backend, exact=True)
        for index, call in zip(sorted(method.delegates), graph.delegate_calls, strict=True)
        for backend in [method.delegates[index].backend]
    }


def link_delegate(schedule: Schedule, delegate: Delegate, step: Step, flow: Dataflow | None) -> Link:
    logged = [Argument(value if isinstance(value, TensorRef) else None) for value in flatten(step.values)]
    if flow and (link := _search(schedule, delegate, Step(step.instruction, 0), flow.arguments(step.instruction))):
        return replace(link, exact=True)
    if link := _search(schedule, delegate, step, logged):
        return replace(link, doubted_inputs=_doubted(schedule, link))
    return _best_guess(schedule, delegate, step, logged)


def _search(schedule: Schedule, delegate: Delegate, step: Step, arguments: list[Argument]) -> Link | None:
    """The likeliest choice of nodes that has these arguments."""
    graph = schedule.graph
    likeliest = _choose_nodes(schedule, delegate, frozenset())
    queue: deque[frozenset[Node]] = deque([frozenset()])
    seen: set[frozenset[Node]] = set()
    for _ in range(MAX_TRIES):
        if not queue:
            break
        banned = queue.popleft()
        nodes = _choose_nodes(schedule, delegate, banned) if banned else likeliest
        if (members := frozenset(nodes)) in seen or len(nodes) < len(likeliest):
            continue
        seen.add(members)
        if boundary := _boundary(graph, nodes, delegate.output_count, step, arguments):
            return Link(tuple(nodes), boundary[1], boundary[0], delegate.backend)
        contested = _contested(schedule, nodes)
        queue.extend(banned | {node} for node in reversed(nodes) if node.handle in contested)
    return None


def _doubted(schedule: Schedule, link: Link) -> frozenset[str]:
    """Where an input's reader shares its handle with readers of look-alikes, which of them is here, and which
    comes first, is a guess."""
    graph, doubted = schedule.graph, set()
    for name in set(graph.inputs).intersection(link.inputs):
        for handle in {node.handle for node in link.nodes if name in node.inputs}:
            reads = [
                {value for value in node.inputs if graph.specs.get(value) == graph.specs.get(name)}
                for node in schedule.by_handle[handle]
            ]
            if sum(map(bool, reads)) > 1 and len(set().union(*reads)) > 1:
                doubted.add(name)
    return frozenset(doubted)


def _best_guess(schedule: Schedule, delegate: Delegate, step: Step, logged: list[Argument]) -> Link:
    graph, likeliest = schedule.graph, _choose_nodes(schedule, delegate, frozenset())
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
    return {handle for handle in {node.handle for node in nodes} if not members.issuperset(schedule.free(handle))}


def _choose_nodes(schedule: Schedule, delegate: Delegate, banned: frozenset[Node]) -> list[Node]:
    """For each listed handle, the most urgent of its nodes that can run."""
    graph = schedule.graph
    chosen: dict[Node, None] = {}
    unpackings: Counter[int] = Counter()  # taking a result apart repeats its node's handle in the list
    waiting = list(delegate.handles)
    while waiting:
        postponed = []
        for handle in waiting:
            if unpackings[handle]:
                unpackings[handle] -= 1
                continue
            free = (node for node in schedule.free(handle) if node not in banned and node not in chosen)
            if node := _most_urgent(schedule, free, chosen, is_alone=len(delegate.handles) == 1):
                chosen[node] = None
                unpackings[handle] += sum(map(graph.is_used, node.outputs)) if node.packed else 0
            else:
                postponed.append(handle)
        if len(postponed) == len(waiting):
            break
        waiting = postponed
    return _with_floating(schedule, list(chosen))


def _most_urgent(schedule: Schedule, free: Iterator[Node], chosen: Collection[Node], is_alone: bool) -> Node | None:
    """It looks no further than it must, since the steps of an LSTM give one handle thousands of nodes."""
    first = next((node for node in free if schedule.is_ready(node, chosen)), None)
    if first is None or not is_alone:
        return first
    # A delegate of one node is ordered like a kernel. Inside a larger one, nodes keep the graph's order.
    as_urgent = takewhile(lambda node: schedule.due[node] == schedule.due[first], free)
    return min([first, *filter(schedule.is_ready, as_urgent)], key=schedule.turn)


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
    graph: Graph, nodes: Sequence[Node], output_count: int | None, step: Step, logged: list[Argument]
) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """The inputs and outputs of `nodes` in logged order, if they are what the delegate logged."""
    outputs = _outputs(graph, nodes)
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


def _inputs(graph: Graph, read: list[str], logged: list[Argument]) -> tuple[str, ...] | None:
    """Which of the values `read` the `logged` arguments are. Empty if they fit, but in no certain order."""
    weights = [name for name in read if name in graph.weights or name in graph.constants]
    # A backend keeps most weights, so those come last, and the ones that it cannot keep first among them.
    by_need = [name for name in read if name not in weights] + sorted(
        weights, key=lambda name: name not in graph.writes
    )
    passed = _aligned(graph, by_need, logged)
    if None in passed or not {*passed, *weights}.issuperset(read):
        return None
    # Early releases pass weights first, so a weight of an input's shape could be taken for it.
    shapes = {graph.specs[name] for name in weights if name in passed}
    stated = {argument.origin for argument in logged}
    if any(graph.specs.get(name) in shapes for name in graph.inputs if name in read and name not in stated):
        return ()
    return _matched(graph, [name for name in read if name in passed], logged)


def _matched(graph: Graph, names: list[str], logged: list[Argument]) -> tuple[str, ...] | None:
    """`names` in the order of `logged`, if they pair off exactly."""
    ordered = tuple(filter(None, _aligned(graph, names, logged)))
    return ordered if len(ordered) == len(names) == len(logged) else None


def _aligned(graph: Graph, names: list[str], logged: list[Argument]) -> tuple[str | None, ...]:
    """For each argument, the first name left that fits it. Origins and shapes correct the expected order."""
    remaining = dict.fromkeys(names)
    ordered: list[str | None] = [None] * len(logged)
    for index, argument in sorted(enumerate(logged), key=lambda entry: entry[1].origin is None):
        ordered[index] = next((name for name in remaining if _may_be(graph, name, argument)), None)
        remaining.pop(ordered[index] or "", None)
    return tuple(ordered)


def _may_be(graph: Graph, name: str, argument: Argument) -> bool:
    if argument.tensor is None:
        return name not in graph.specs
    return graph.admits(name, argument.tensor) and argument.origin in (None, origin_of(graph, name))
