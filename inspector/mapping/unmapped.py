"""Links the kernels that a record's map leaves out: bodies of branches and loops, and the runtime's own copies.

These are emitted in graph order, so a cursor over the run's remaining steps follows the graph.
"""

from inspector.formats.graph import COND, Graph, Node
from inspector.formats.runs import JUMP_CALL, Step
from inspector.mapping.links import Link, fits, kernel_link


def link_unmapped(graph: Graph, steps: list[Step], mapped: set[int]) -> dict[int, Link]:
    cursor = _Cursor(graph, steps, mapped)
    cursor.follow([node for node in graph.nodes if node.implicit or node.bodies])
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
            elif self._ahead and self._ahead[-1][0].call != JUMP_CALL and fits(self._ahead[-1][0], node, self._graph):
                self.links[self._ahead.pop()[0].instruction] = kernel_link(node)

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
