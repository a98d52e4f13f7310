"""Which nodes each kernel could be.

Most kernels have their node's debug handle, name and shapes. One that lowering made later may have no handle, or stand
for several nodes. It can only be nodes that the record's map gives to no other instruction.
"""

import re
from collections import defaultdict
from collections.abc import Collection

from inspector.ir.graph import Graph, Node
from inspector.runtimes.executorch.etdump.events import TensorRef, flatten
from inspector.runtimes.executorch.etdump.runs import KERNEL_CALL, Step
from inspector.runtimes.executorch.etrecord.record import Method
from inspector.runtimes.executorch.pairing.links import Link, fits, is_copy, kernel_link, kernel_op, shapes_fit

# A fused kernel is named after its main operator, as embedding_4bit and quantized_add are, or after one of these.
_PRODUCTS = ("linear", "addmm", "mm", "bmm")
_ACTIVATIONS = ("relu", "hardtanh", "clamp")
_SYNONYMS = {
    **dict.fromkeys(("linear", "mm", "matmul", "connected"), _PRODUCTS),
    **dict.fromkeys(("conv", "conv1d", "conv2d", "conv3d"), ("convolution",)),
    **dict.fromkeys(("hardtanh", "clamp"), _ACTIVATIONS),
}
_REARRANGING = ("view_copy", "permute_copy", "t_copy", "expand_copy")

Choices = dict[Node, Link]  # each link, by the node that makes its outputs


def nodes_by_handle(graph: Graph) -> dict[int | None, list[Node]]:
    found: dict[int | None, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.outputs and not node.implicit and not node.bodies:
            found[node.handle].append(node)
    return found


def kernel_choices(graph: Graph, method: Method, steps: dict[int, Step], linked: Collection[int]) -> dict[int, Choices]:
    """By instruction, for all kernels but those that are already `linked`.

    Look-alikes share one object. An unrolled LSTM has thousands under one handle, and each could be any of them.
    """
    by_handle, looks = nodes_by_handle(graph), {}
    plain: dict[object, list[Node]] = {}
    for instruction, handle in method.kernels.items():
        step = steps.get(instruction, Step(instruction, 0))
        looks[instruction] = look = handle, _look(step)
        if look not in plain:
            plain[look] = _fitting(graph, step, by_handle.get(handle, []))
    claimed = {node for nodes in plain.values() for node in nodes}
    delegated = {handle for delegate in method.delegates.values() for handle in delegate.handles}
    free = [node for handle, nodes in by_handle.items() for node in nodes if node not in claimed]
    leftovers = _Leftovers(graph, free, delegated)

    made_later = {
        instruction: leftovers.choices(step, method.kernels.get(instruction))
        for instruction, step in steps.items()
        if step.kernel and not is_copy(step) and not plain.get(looks.get(instruction))
        if instruction not in linked and instruction not in method.delegates
    }
    absorbed = {node for choices in made_later.values() for link in choices.values() for node in link.nodes}
    shared = {}
    for kind, nodes in plain.items():
        links = map(leftovers.with_batch_norm, [node for node in nodes if node not in absorbed] or nodes)
        shared[kind] = {link.nodes[-1]: link for link in links}
    found = {instruction: shared[look] for instruction, look in looks.items()}
    return found | {instruction: choices for instruction, choices in made_later.items() if choices}


def _look(step: Step) -> tuple[object, ...]:
    """All that decides which nodes a step fits."""
    values = tuple((one.dtype, one.shape) if isinstance(one, TensorRef) else None for one in flatten(step.values))
    return step.call, step.kernel, step.partial, step.failed, len(step.values), values


def _fitting(graph: Graph, step: Step, nodes: list[Node]) -> list[Node]:
    nodes = [node for node in nodes if fits(step, node, graph)]
    if step.kernel:  # mul.Scalar_out is not mul.out, unless a pass has made a tensor of the number
        nodes = [node for node in nodes if node.op.endswith("Scalar") == ("Scalar_out" in step.kernel)] or nodes
    if step.call == KERNEL_CALL and step.kernel is None and not step.values:  # a primitive
        return [node for node in nodes if node.outputs[0] not in graph.specs] or nodes
    if step.kernel is None:  # instructions were not timed; a view is a kernel only if it is returned
        return [node for node in nodes if node.family != "view_copy" or node.outputs[0] in graph.returned] or nodes
    return nodes


def _rearranges_for(node: Node, main: Node) -> bool:
    return node.family in _REARRANGING and node.handle == main.handle


class _Leftovers:
    """The nodes that no kernel is by its handle."""

    def __init__(self, graph: Graph, nodes: list[Node], delegated: set[int]) -> None:
        self._graph, self._delegated = graph, delegated
        self._nodes = set(nodes)
        self._by_family: dict[str, list[Node]] = defaultdict(list)
        for node in nodes:
            self._by_family[node.family.strip("_")].append(node)

    def choices(self, step: Step, handle: int | None) -> Choices:
        name = kernel_op(step.kernel or "").partition(".")[0].strip("_")
        words = name.split("_")
        families = [family for family in self._by_family if re.search(rf"(^|_){re.escape(family)}(_|$)", name)]
        families += [family for word in words for family in _SYNONYMS.get(word, ())]
        links = [
            link
            for family in dict.fromkeys(families)
            for node in self._by_family.get(family, ())
            if node.handle == handle or node.handle not in self._delegated
            if (link := kernel_link(node) if fits(step, node, self._graph) else self._fused(step, node, words))
        ]
        own = [link for link in links if handle is not None and any(node.handle == handle for node in link.nodes)]
        choices: Choices = {}
        for link in sorted(own or links, key=lambda link: len(link.nodes)):  # of two that end alike, the longer stays
            choices[link.nodes[-1]] = link
        return choices

    def with_batch_norm(self, node: Node) -> Link:
        """A batch norm that no instruction runs was folded into the weights of the layer before it."""
        user = self._only_user(node) if node.family in ("convolution", *_PRODUCTS) else None
        if user not in self._nodes or "batch_norm" not in user.family or user.handle in self._delegated:
            return kernel_link(node)
        return Link((node, user), user.outputs[:1], main=node)

    def _fused(self, step: Step, main: Node, words: list[str]) -> Link | None:
        """The kernel runs on to the last node that fits what it logged."""
        chain = [main]
        while (user := self._only_user(chain[-1])) and self._may_follow(user, chain):
            chain.append(user)
        while chain and not self._may_end(step, chain[-1], main, words):
            chain.pop()
        if not chain:
            return None
        outputs = chain[-1].outputs[:1] if len(chain) > 1 else main.results
        return Link(
            (*self._operands(main, is_integer=chain[-1].family.startswith("quantize_")), *chain), outputs, main=main
        )

    def _may_follow(self, user: Node, chain: list[Node]) -> bool:
        if chain[-1].family.startswith("quantize_"):
            return False
        if user.family.startswith("quantize_"):  # these share handles, so one can look like another kernel's
            return True
        is_reshape = user.family == "view_copy" and user.handle == chain[0].handle
        return user in self._nodes and (is_reshape or user.family in _ACTIVATIONS or "batch_norm" in user.family)

    def _may_end(self, step: Step, last: Node, main: Node, words: list[str]) -> bool:
        if last is not main and last.family in _ACTIVATIONS and last.family not in words:
            return False  # it may as well be part of the quantizer that follows
        if last.family.startswith("quantize_") and not step.values and last not in self._nodes:
            return False
        return all(self._graph.admits(last.outputs[0], tensor) for tensor in step.tensors[:1]) and (
            "batch_norm" in last.family or shapes_fit(step, last, self._graph)
        )

    def _operands(self, main: Node, is_integer: bool) -> list[Node]:
        """The nodes that only prepare what `main` reads."""
        found, pending = [], [main]
        while pending:
            for name in pending.pop().inputs:
                maker = self._graph.producers.get(name)
                if maker is None or self._only_user(maker) is None:
                    continue
                dequantizes = maker.family.startswith("dequantize_") and (is_integer or maker in self._nodes)
                if dequantizes or (maker in self._nodes and _rearranges_for(maker, main)):
                    found.append(maker)
                    pending.append(maker)
        return sorted(found, key=self._graph.order.__getitem__)

    def _only_user(self, node: Node) -> Node | None:
        users = self._graph.users(node)
        return users[0] if len(users) == 1 and self._graph.returned.isdisjoint(node.outputs) else None
