"""Rebuilds the graph that ran from the program, where a pass moved permutes or views after the graph was recorded.

Such a pass leaves the operators as they were, and has them work on tensors in another layout. The record still says
what each operator is and where it comes from. Only the program says what each one reads.
"""

import math
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from inspector.aten.facts import described
from inspector.ir.graph import Graph, Node, Placeholder, Ref, TensorSpec, outside_inputs, references, renamed
from inspector.runtimes.executorch.etdump.runs import DELEGATE_CALL, KERNEL_CALL, Step
from inspector.runtimes.executorch.pairing.candidates import nodes_by_handle
from inspector.runtimes.executorch.pairing.links import (
    InstructionMap,
    Link,
    is_numbers,
    kernel_link,
    kernel_op,
    names_fit,
)
from inspector.runtimes.executorch.program.reader import CompiledMethod, Instruction, PlannedTensor

_VIEW = "aten.view_copy.default"
# The kernels that such a pass may add, each with its operator and its arguments after the tensor.
_REARRANGING = {
    "permute_copy": ("aten.permute_copy.default", ("dims",)),
    "transpose_copy": ("aten.transpose_copy.int", ("dim0", "dim1")),
    "view_copy": (_VIEW, ("size",)),
    "et_view": (_VIEW, ("size",)),
}

# Runs of one method must share their nodes, so each graph is rebuilt once.
_rebuilt: WeakKeyDictionary[CompiledMethod, dict[Graph, InstructionMap | None]] = WeakKeyDictionary()


class _CannotRebuildError(Exception):
    """The program has more changes than a layout, or something that it does not describe in full."""


def is_added_rearrangement(step: Step) -> bool:
    """Whether a kernel that has no node could have come from such a pass."""
    return _family(step.kernel) in _REARRANGING


def skipped_permutes(pairing: InstructionMap) -> list[Node]:
    """The permutes that no instruction ran, though a kernel reads their result.

    Two in a row may have cancelled, and one may lie in a delegate whose nodes we could only guess.
    """
    graph, links = pairing.graph, pairing.links
    guessed = [link for link in links.values() if link.backend and not (link.certain and link.outputs)]
    maybe_delegated = {node.handle for link in guessed for node in link.nodes} | ({None} if guessed else set())
    ran = {node for link in links.values() for node in link.nodes}
    kernels = {link.nodes[0] for link in links.values() if not link.backend and not link.main}
    absent = [node for node in graph.nodes if node.family == "permute_copy" and node not in ran]
    absent_results = {node.outputs[0] for node in absent}
    return [
        node
        for node in absent
        if node.outputs[0] not in graph.constants and node.inputs[0] not in absent_results
        if node.handle not in maybe_delegated and _moves_elements(graph, node)
        if any(user in kernels and user.family != "permute_copy" for user in graph.users(node))
    ]


def _moves_elements(graph: Graph, permute: Node) -> bool:
    """One that only moves dimensions of size 1 may have become a view."""
    shape = graph.specs[permute.inputs[0]].shape
    order = [dim % len(shape) for dim in permute.argument("dims", []) if shape[dim] != 1]
    return order != sorted(order)


def as_compiled(pairing: InstructionMap, compiled: CompiledMethod) -> InstructionMap | None:
    """The method's links to the graph that its program has. `pairing` has those that fit the recorded graph."""
    known = _rebuilt.setdefault(compiled, {})
    if pairing.graph not in known:
        try:
            known[pairing.graph] = _Rebuilder(pairing, compiled).rebuild()
        except _CannotRebuildError:
            known[pairing.graph] = None
    return known[pairing.graph]


def _require(holds: object) -> None:
    if not holds:
        raise _CannotRebuildError


def _family(kernel: str | None) -> str:
    return kernel_op(kernel or "").partition(".")[0]


class _Rebuilder:
    """Walks the instructions in order. A position is an index among the program's values."""

    def __init__(self, pairing: InstructionMap, compiled: CompiledMethod) -> None:
        self._recorded, self._links, self._compiled = pairing.graph, pairing.links, compiled
        self._method = pairing.method
        self._by_handle = nodes_by_handle(pairing.graph)
        self._taken = {node for link in pairing.links.values() for node in link.nodes}
        self._nodes: list[Node] = []
        given = {placeholder.name for placeholder in pairing.graph.placeholders}
        self._specs = {name: spec for name, spec in pairing.graph.specs.items() if name in given}
        self._constants: dict[str, PlannedTensor] = {}
        self._names: dict[int, str] = {}  # by position
        self._latest: dict[object, str] = {}  # what was last written at each address

    def rebuild(self) -> InstructionMap:
        recorded, compiled = self._recorded, self._compiled
        _require(not recorded.writes and not any(node.bodies for node in recorded.nodes))
        inputs = [given.name for given in recorded.placeholders if given.kind in ("input", "literal")]
        _require(len(inputs) == len(compiled.inputs) and len(recorded.results) == len(compiled.outputs))
        for name, position in zip(inputs, compiled.inputs, strict=True):
            if name in recorded.inputs:
                _require(recorded.admits(name, self._tensor(position)))
                self._write(position, name)

        links = {index: self._link(index, instruction) for index, instruction in enumerate(compiled.instructions)}
        results = tuple(
            Ref(self._read(position)) if isinstance(result, Ref) else result
            for result, position in zip(recorded.results, compiled.outputs, strict=True)
        )
        constants = [Placeholder(name, "weight", name) for name in self._constants]
        placeholders = (*recorded.placeholders, *constants)
        graph = Graph(placeholders, tuple(self._nodes), results, self._specs)
        return InstructionMap(self._method, graph, links, self._constants, is_rebuilt=True)

    def _link(self, index: int, instruction: Instruction) -> Link:
        if instruction.call == DELEGATE_CALL:
            return self._delegate(index, instruction)
        _require(instruction.call == KERNEL_CALL and instruction.arguments)
        results = self._compiled.flattened(instruction.arguments[-1:])
        recorded = self._recorded_node(index, instruction)
        node = self._changed(recorded, instruction, results) if recorded else self._added(index, instruction)
        _require(len(node.outputs) == len(results))
        self._nodes.append(described(node))
        for name, position in zip(node.outputs, results, strict=True):
            self._write(position, name)
        if _family(instruction.name) == "et_view":  # it logs nothing
            return Link((self._nodes[-1],), ())
        return kernel_link(self._nodes[-1])

    def _recorded_node(self, index: int, instruction: Instruction) -> Node | None:
        """The operator that a kernel is. A rearrangement is made anew, as the pass may have reused its handle."""
        if _family(instruction.name) in _REARRANGING:
            return None
        step = Step(index, 0, kernel=instruction.name)
        if link := self._links.get(index):
            candidates = list(link.nodes)
            _require(len(candidates) == 1)
        else:
            candidates = self._by_handle.get(self._method.kernels.get(index), [])
            candidates = [node for node in candidates if node not in self._taken]
        node = next((node for node in candidates if names_fit(step, node)), None)
        if node is None or node.mutates or any(name in self._specs for name in node.outputs):
            raise _CannotRebuildError
        self._taken.add(node)
        return node

    def _changed(self, node: Node, instruction: Instruction, results: list[int]) -> Node:
        """The node with the program's tensors and numbers. Its other arguments are as recorded."""
        from inspector.replay.operators import parameters  # imports torch, which timings otherwise do without

        for name, position in zip(node.outputs, results, strict=False):
            if self._recorded.is_used(name):
                _require(_has_as_many(self._recorded.specs.get(name), self._tensor(position)))
        _require(defaults := parameters(node.op))
        arguments = dict(node.arguments)
        # An out variant takes its operator's arguments in their order, but for some that describe the result.
        for (name, default), position in zip(defaults.items(), instruction.arguments, strict=False):
            if position in results:
                break
            ours, theirs = arguments.get(name, default), self._argument(position)
            if any(references(theirs)) or (is_numbers(ours) and is_numbers(theirs)):
                arguments[name] = theirs
        changed = replace(node, arguments=tuple(arguments.items()))
        _require(all(name in self._specs for name in changed.inputs))
        return changed

    def _added(self, index: int, instruction: Instruction) -> Node:
        family, handle = _family(instruction.name), self._method.kernels.get(index)
        op, numbers = _REARRANGING[family]
        _require(len(instruction.arguments) > len(numbers) + 1)
        arguments = zip(("self", *numbers), map(self._argument, instruction.arguments), strict=False)
        name = f"{family}_at_{index}"
        node = Node(name, op, tuple(arguments), (name,), handle)
        neighbours = self._by_handle.get(handle, [])
        return replace(node, origin=neighbours[0].origin) if neighbours else node

    def _delegate(self, index: int, instruction: Instruction) -> Link:
        """Its nodes are the record's, so its own arguments must have kept their shapes."""
        link, positions = self._links.get(index), self._compiled.flattened(instruction.arguments)
        if link is None or not link.exact or len(link.inputs) + len(link.outputs) != len(positions):
            raise _CannotRebuildError
        names = {name: self._read(position) for name, position in zip(link.inputs, positions, strict=False)}
        nodes = tuple(renamed(node, names) for node in sorted(link.nodes, key=self._recorded.order.__getitem__))
        _require(all(name in self._specs for name in outside_inputs(nodes)))
        for name in (name for node in nodes for name in node.outputs):
            _require(name not in self._specs and name in self._recorded.specs)
            self._specs[name] = self._recorded.specs[name]
        self._nodes += nodes
        for output, position in zip(link.outputs, positions[len(link.inputs) :], strict=True):
            self._write(position, str(output))
        by_name = {node.name: node for node in nodes}
        in_order = tuple(by_name[node.name] for node in link.nodes)
        return replace(link, nodes=in_order, inputs=tuple(names[name] for name in link.inputs))

    def _argument(self, position: int) -> Any:
        value = self._compiled.values[position]
        if isinstance(value, tuple):
            _require(not any(isinstance(self._compiled.values[item], tuple) for item in value))
            return [self._argument(item) for item in value]
        return Ref(self._read(position)) if isinstance(value, PlannedTensor) else value

    def _read(self, position: int) -> str:
        """The name of a tensor. One that no instruction wrote is a constant, or a view of what lies at its address."""
        if position in self._names:
            return self._names[position]
        tensor = self._tensor(position)
        if tensor.is_constant:
            _require(tensor.position is not None)
            name = f"constant_{position}"
            self._constants[name] = tensor
        else:
            name, source = f"view_{position}", self._latest.get(tensor.address, "")
            _require(tensor.address and _has_as_many(self._specs.get(source), tensor))
            arguments = (("self", Ref(source)), ("size", list(tensor.shape)))
            self._nodes.append(described(Node(name, _VIEW, arguments, (name,))))
        self._names[position], self._specs[name] = name, _spec_of(tensor)
        return name

    def _write(self, position: int, name: str) -> None:
        tensor = self._tensor(position)
        self._names[position], self._specs[name] = name, _spec_of(tensor)
        if math.prod(tensor.shape):
            self._latest[tensor.address] = name

    def _tensor(self, position: int) -> PlannedTensor:
        """Of a dynamic one, a program has only the bounds."""
        tensor = self._compiled.values[position]
        if not isinstance(tensor, PlannedTensor) or tensor.is_dynamic:
            raise _CannotRebuildError
        return tensor


def _spec_of(tensor: PlannedTensor) -> TensorSpec:
    is_contiguous = list(tensor.dim_order) == sorted(tensor.dim_order)
    return TensorSpec(tensor.dtype, tensor.shape, () if is_contiguous else tensor.dim_order)


def _has_as_many(spec: TensorSpec | None, tensor: PlannedTensor) -> bool:
    return spec is not None and could_be_relaid(spec, tensor.dtype, tensor.shape)


def could_be_relaid(spec: TensorSpec, dtype: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor could be the elements of another, in some other shape."""
    fixed = math.prod(size for size in spec.shape if isinstance(size, int))
    if any(isinstance(size, str) for size in spec.shape):
        return spec.dtype == dtype and math.prod(shape) % max(fixed, 1) == 0
    return spec.dtype == dtype and math.prod(shape) == fixed
