"""Follows a method's instructions through its graph: which nodes have run, and which could run next.

One debug handle covers every node decomposed from one operator, and lowering reorders those and splits
them among kernels and delegates. What tells them apart is operator name, shape, data flow and order.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from inspector.ir.graph import Graph, Node, outside_inputs
from inspector.runtimes.executorch.etrecord.record import Method
from inspector.runtimes.executorch.pairing.candidates import Choices, nodes_by_handle

# The compiler drops these when they change nothing. It drops views even when they do.
_DROPPED_IF_IDLE = ("_to_copy", "_to_dim_order_copy", "clone", "_clone_dim_order", "alias_copy", "slice_copy")
_MAY_BE_DROPPED = ("view_copy", *_DROPPED_IF_IDLE)

# Where a value stands in lowering's breadth-first order: its depth, then how many values were made before it.
Arrival = tuple[int, int]


@dataclass
class _Frontier:
    """How far the nodes that some look-alike kernels could be have been found ready to run."""

    unseen: set[Node]
    ready: set[Node] = field(default_factory=set)


def _by_identity(kernels: dict[int, Choices]) -> dict[int, Choices]:
    return {id(choices): choices for choices in kernels.values()}


def _look_alikes(kernels: dict[int, Choices]) -> dict[tuple[Node, ...], list[int]]:
    """The instructions, in order, that could each be any of the same nodes."""
    turns: dict[tuple[Node, ...], list[int]] = {}
    lists = {key: turns.setdefault(tuple(choices), []) for key, choices in _by_identity(kernels).items()}
    for instruction in sorted(kernels):
        lists[id(kernels[instruction])].append(instruction)
    return turns


class Schedule:
    def __init__(self, graph: Graph, method: Method, kernels: dict[int, Choices]) -> None:
        self.graph = graph
        self.done: set[Node] = set()  # with the nodes that they needed, and that no instruction ran
        self._linked: set[Node] = set()
        self.by_handle = nodes_by_handle(graph)
        self._turns = _look_alikes(kernels)
        # Where as many kernels fit some nodes as there are of them, none of those is in a delegate or dropped.
        self.reserved = {node for nodes, turns in self._turns.items() if len(turns) >= len(nodes) for node in nodes}
        self._frontiers = {key: _Frontier(set(choices)) for key, choices in _by_identity(kernels).items()}
        self._waiting_for: dict[Node, list[tuple[_Frontier, Node]]] = defaultdict(list)
        self._last_chance = self._last_chances(method)
        self._has_folded_constants = any(
            self.is_floating(node) and node.outputs[0] in graph.constants and node.family not in _MAY_BE_DROPPED
            for nodes in self.by_handle.values()
            for node in nodes
        )
        self.due = self._due_dates()
        self._unclaimed = {
            handle: OrderedDict.fromkeys(sorted(set(nodes) - self.reserved, key=self._urgency))
            for handle, nodes in self.by_handle.items()
        }
        self._breadth_first = bool(method.delegates) and not graph.delegate_calls  # such a graph is in order already
        self._arrivals = {placeholder.name: (0, index) for index, placeholder in enumerate(graph.placeholders)}

    def free(self, handle: int | None) -> Collection[Node]:
        """The nodes of a handle that a delegate could have, most urgent first."""
        nodes = self.by_handle.get(handle, [])
        if len(nodes) <= 1:
            return nodes  # even if done: a partitioner may give two delegates a copy each
        return self._unclaimed[handle]

    def _urgency(self, node: Node) -> tuple[float, int]:
        return self.due[node], self.graph.order[node]

    def is_floating(self, node: Node) -> bool:
        """No instruction can be this node."""
        return node not in self._last_chance

    def can_vanish(self, node: Node) -> bool:
        if self.is_floating(node):
            return True
        if self._may_be_folded(node):
            return True
        if node in self.reserved or not node.inputs:
            return False
        idle = self.graph.specs.get(node.inputs[0]) == self.graph.specs.get(node.outputs[0])
        return node.family == "view_copy" or (node.family in _DROPPED_IF_IDLE and idle)

    def is_ready(self, node: Node, inside: Collection[Node] = ()) -> bool:
        """Whether all that the node reads has been made, by now or by the nodes `inside` its delegate."""
        return not self._obstacles(node, inside)

    def _obstacles(self, node: Node, inside: Collection[Node] = ()) -> set[Node]:
        """None if it is ready. Otherwise it stays unready until one of these is done."""
        pending, seen = [(node, True)], set[Node]()
        while pending:
            current, within = pending.pop()
            for maker in self.makers(current):
                if maker in self.done or (within and maker in inside) or maker in seen:
                    continue
                seen.add(maker)
                if maker in inside or not self.can_vanish(maker):
                    return seen
                pending.append((maker, within and self.is_floating(maker)))
        return set()

    def makers(self, node: Node) -> list[Node]:
        return [self.graph.producers[name] for name in node.inputs if name in self.graph.producers]

    def next_among(self, candidates: Choices, may_repeat: bool) -> Node | None:
        """The node that a kernel is, if it is one of these. One that may have been computed ahead comes last."""
        if not (ready := self._ready_among(candidates)):
            waiting = [node for node in candidates if may_repeat or node not in self._linked]
            waiting = [node for node in waiting if node not in self.done] or waiting
            ready = {node for node in waiting if self.is_ready(node)} or set(waiting)
        return min(ready, key=lambda node: (self._may_be_folded(node), self.turn(node)), default=None)

    def _ready_among(self, candidates: Choices) -> set[Node]:
        """Those not done. A node that was not ready is looked at again only once its obstacle is out of the way."""
        frontier = self._frontiers.get(id(candidates)) or _Frontier(set(candidates))
        while frontier.unseen:
            obstacles = self._obstacles(node := frontier.unseen.pop())
            for obstacle in obstacles:
                self._waiting_for[obstacle].append((frontier, node))
            if not obstacles:
                frontier.ready.add(node)
        frontier.ready = {node for node in frontier.ready if node not in self.done}
        return frontier.ready

    def _mark_done(self, node: Node) -> None:
        self.done.add(node)
        if node.handle in self._unclaimed:
            self._unclaimed[node.handle].pop(node, None)
        for frontier, waiting in self._waiting_for.pop(node, ()):
            frontier.unseen.add(waiting)

    def turn(self, node: Node) -> tuple[int, ...]:
        """Sorts look-alikes in the order they run: the graph's, or breadth-first once anything is delegated."""
        return (*(self._arrival(node.inputs) if self._breadth_first else ()), self.graph.order[node])

    def finish(self, nodes: Collection[Node], outputs: Collection[str], packed: bool) -> None:
        """Notes that one instruction ran `nodes`. Taking a `packed` result apart is a step of its own."""
        for node in nodes:
            self._mark_done(node)
        self._linked.update(nodes)
        pending = [maker for node in nodes for maker in self.makers(node)]
        while pending:
            if (maker := pending.pop()) not in self.done and self.can_vanish(maker):
                self._mark_done(maker)
                pending += self.makers(maker)
        depth, _ = self._arrival(outside_inputs(nodes))
        for name in outputs:
            self._arrivals[name] = (depth + 1 + packed, len(self._arrivals))

    def _may_be_folded(self, node: Node) -> bool:
        return self._has_folded_constants and node.outputs[0] in self.graph.constants and node not in self.reserved

    def _arrival(self, values: Collection[str]) -> Arrival:
        """That of the last of `values`, looking one view back for those that no instruction made."""
        arrivals = [(0, len(self.graph.placeholders))] if not values else []
        for name in values:
            views = 0
            while name not in self._arrivals and name in self.graph.producers and self.graph.producers[name].inputs:
                name, views = self.graph.producers[name].inputs[0], views + 1
            depth, clock = self._arrivals.get(name, (0, 0))
            arrivals.append((depth + views, clock))
        return max(arrivals)

    def _last_chances(self, method: Method) -> dict[Node, int]:
        last: dict[Node, int] = {}
        kernels = {turns[-1]: nodes for nodes, turns in self._turns.items()}
        for instruction in sorted([*kernels, *method.delegates]):
            if instruction in kernels:
                nodes = list(kernels[instruction])
            else:
                shared = (self.by_handle.get(handle, ()) for handle in set(method.delegates[instruction].handles))
                nodes = [node for group in shared for node in group if node not in self.reserved]
            last.update(dict.fromkeys(nodes, instruction))
        return last

    def _due_dates(self) -> dict[Node, float]:
        """The instruction by which each node should have run, for its own sake or its users'."""
        height: dict[Node, int] = {}
        for node in reversed(self.graph.nodes):
            height[node] = 1 + max((height.get(user, 0) for user in self.graph.users(node)), default=0)
        # Look-alike kernels, as in the time steps of an LSTM, are taken to run in order of how much waits on them.
        expected = self._last_chance | {
            node: instruction
            for nodes, turns in self._turns.items()
            if len(turns) == len(nodes)
            for node, instruction in zip(sorted(nodes, key=lambda node: -height[node]), turns, strict=True)
        }
        due: dict[Node, float] = {}
        for node in reversed(self.graph.nodes):
            own = math.inf if self.can_vanish(node) else expected[node]
            due[node] = min([own, *(due.get(user, math.inf) for user in self.graph.users(node))])
        return due
