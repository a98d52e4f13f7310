"""Links the kernels that a record's map leaves out: bodies of branches and loops, and the runtime's own copies.

These are emitted in graph order, so a cursor over the run's remaining steps follows the graph.
"""

from inspector.ir.graph import COND, Graph, Node
from inspector.runtimes.executorch.etdump.runs import JUMP_CALL, KERNEL_CALL, Step
from inspector.runtimes.executorch.pairing.dataflow import Dataflow, origin_of
from inspector.runtimes.executorch.pairing.links import Link, fits, kernel_link


def link_unmapped(graph: Graph, steps: list[Step], mapped: set[int]) -> dict[int, Link]:
    cursor = _Cursor(graph, steps, mapped)
    # What an operator writes in place needs no copy afterwards.
    in_place = {name for node in graph.nodes for name in node.outputs[len(node.results) :]}
    cursor.follow([node for node in graph.nodes if node.bodies or (node.implicit and node.inputs[0] not in in_place)])
    return cursor.links


class _Cursor:
    def __init__(self, graph: Graph, steps: list[Step], mapped: set[int]) -> None:
        self.links: dict[int, Link] = {}
        self._graph = graph
        following = [*(step.instruction for step in steps[1:]), None]
        # Each step that matters, last first, with the instruction that ran after it.
        self._ahead = [
            (step, after)
            for step, after in zip(steps, following, strict=False)
            if step.instruction not in mapped and (step.kernel or step.values or step.call == JUMP_CALL)
        ][::-1]

    def follow(self, nodes: list[Node] | tuple[Node, ...]) -> None:
        for node in nodes:
            if node.op == COND and len(node.bodies) == 2:
                self._branch(*node.bodies)
            elif node.bodies:
                self._loop(node.bodies[0])
            else:
                self._take(node)

    def _take(self, node: Node) -> None:
        """The runtime's own copies may come after kernels that lowering added, which are not ours to link."""
        for index in reversed(range(len(self._ahead))):
            step = self._ahead[index][0]
            if step.call != JUMP_CALL and fits(step, node, self._graph):
                self.links[self._ahead.pop(index)[0].instruction] = kernel_link(node)
                return
            if step.call == JUMP_CALL or not node.implicit:
                return

    def _branch(self, then: Graph, otherwise: Graph) -> None:
        distance = self._jump()
        if distance == 1:
            self.follow(then.nodes)
            self._jump()  # over the other branch
        elif distance is not None:
            self.follow(otherwise.nodes)

    def _loop(self, body: Graph) -> None:
        if not any(step.call == JUMP_CALL for step, _ in reversed(self._ahead)):
            return  # without timed instructions, nothing marks the passes
        self.follow(body.nodes)
        while (distance := self._jump()) is not None and distance <= 0:
            self.follow(body.nodes)

    def _jump(self) -> int | None:
        """Passes the next jump, and says how far it went."""
        for index in reversed(range(len(self._ahead))):
            step, after = self._ahead[index]
            if step.call == JUMP_CALL:
                del self._ahead[index:]
                return 2 if after is None else after - step.instruction
        return None


def link_views(graph: Graph, steps: list[Step], links: dict[int, Link], flow: Dataflow | None) -> dict[int, Link]:
    """A view whose size or place is not fixed is an instruction with no handle, no name and no values.

    Without the program, it is taken to be the first free view whose input is made and whose readers have yet to run.
    """
    if flow is None and any(node.bodies for node in graph.nodes):
        return {}  # a loop's own arithmetic looks the same
    ran = {node: index for index, link in links.items() for node in link.nodes}
    breadth_first = any(link.backend for link in links.values())
    waiting = []
    for view in graph.nodes:
        if view.family == "view_copy" and view not in ran and view.inputs and view.outputs[0] in graph.specs:
            source = origin_of(graph, view.inputs[0])
            is_dynamic = any(isinstance(size, str) for size in graph.specs[view.outputs[0]].shape)
            due = min((ran[user] for user in graph.users(view) if user in ran), default=-1)
            made = ran.get(graph.producers[source], -1) if source in graph.producers else -1
            if is_dynamic or source in graph.inputs:
                waiting.append((not is_dynamic, made if breadth_first else 0, graph.order[view], made, due, view))
    waiting.sort()

    found = {}
    for step in steps:
        if step.call == KERNEL_CALL and not (step.kernel or step.values or step.instruction in links):
            waiting = [entry for entry in waiting if entry[-2] > step.instruction]
            for entry in waiting:
                *_, made, _, view = entry
                if made < step.instruction and (flow is None or flow.is_view_of(step.instruction, view)):
                    found[step.instruction] = Link((view,), (), inferred=flow is None)
                    waiting.remove(entry)
                    break
    return found
