"""Uses a program to tell look-alike nodes apart: it says which instruction reads what another wrote.

The two sides make views and copies in different places, so values are matched by their *origin*: the value that they
are a view or a plain copy of.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from inspector.ir.graph import Graph, Node, Ref, outside_inputs, references
from inspector.runtimes.executorch.etdump.runs import DELEGATE_CALL, JUMP_CALL, KERNEL_CALL, Step
from inspector.runtimes.executorch.pairing.candidates import Choices
from inspector.runtimes.executorch.pairing.links import COPIES, Link, kernel_op
from inspector.runtimes.executorch.program.reader import CompiledMethod, PlannedTensor

_VIEW = "executorch_prim::et_view.default"
_KEEP_VALUES = ("view_copy", "et_view", "alias_copy", *COPIES)
_MANY = 32  # choices, which are too many to try each, as among the time steps of an LSTM
_SWEEPS = 4  # forwards and backwards in turn; what is still open then is settled as the instructions are linked


@dataclass(frozen=True)
class Argument:
    """One of a delegate's. `tensor` has its type and shape, and is None for a number."""

    tensor: Any
    origin: str | None = None  # in the graph, if it is known


def program_misfit(method: CompiledMethod, steps: list[Step], complete: bool) -> str | None:
    """Why a run is not of this method, if it is not."""
    for step in steps:
        if step.instruction >= len(method.instructions):
            return f"it has no instruction {step.instruction}"
        instruction = method.instructions[step.instruction]
        ran, listed = step.kernel and kernel_op(step.kernel), kernel_op(instruction.name or "")
        if step.call not in (None, instruction.call) or (step.call == KERNEL_CALL and ran not in (None, listed)):
            return f"its instruction {step.instruction} is {listed or instruction.call}, and {ran or step.call} ran"
        arguments = [method.values[at] for at in method.flattened(instruction.arguments)]
        planned = [value for value in arguments if isinstance(value, PlannedTensor)]
        if not all(any(_may_be(tensor, logged) for tensor in planned) for logged in step.tensors):
            return f"its instruction {step.instruction} has other types or shapes"
    has_jumps = any(instruction.call == JUMP_CALL for instruction in method.instructions)
    if complete and not has_jumps and any(step.call for step in steps) and len(steps) < len(method.instructions):
        return f"it has {len(method.instructions)} instructions, and {len(steps)} ran"
    return None


def _may_be(planned: PlannedTensor, logged: Any) -> bool:
    if planned.dtype != logged.dtype.replace("bits16", "uint16"):
        return False
    # A kernel may leave a result that nothing reads empty.
    return planned.is_dynamic or not logged.numel or logged.numel == math.prod(planned.shape)


class Dataflow:
    def __init__(self, graph: Graph, method: CompiledMethod) -> None:
        self._graph, self._method = graph, method
        self._origins = _origins(method)
        self._known: dict[int, str] = {}  # an origin in the program -> that in the graph
        inputs = [given.name for given in graph.placeholders if given.kind in ("input", "literal")]
        results = [result.name if isinstance(result, Ref) else None for result in graph.results]
        for positions, names in ((method.inputs, inputs), (method.outputs, results)):
            if len(positions) == len(names):
                self._note(list(zip(positions, names, strict=True)))

    def narrowed(self, kernels: dict[int, Choices]) -> dict[int, Choices]:
        """Each kernel that has one choice says what its arguments are, which rules out choices of its neighbours."""
        found, undecided = dict(kernels), sorted(kernels)
        for _ in range(_SWEEPS):
            for instruction in undecided:
                found[instruction] = self.agreeing(instruction, found[instruction])
                if len(found[instruction]) == 1:
                    self.learn(instruction, *found[instruction].values())
            undecided = [instruction for instruction in reversed(undecided) if len(found[instruction]) > 1]
        return found

    def agreeing(self, instruction: int, choices: Choices) -> Choices:
        """All of them if none agrees, as when a pass has changed the kernel's arguments."""
        if len(choices) > _MANY:
            choices = self._neighbours(instruction, choices) or choices
        for test in (self._same_values, self._same_numbers):
            if len(choices) > 1:
                choices = {node: link for node, link in choices.items() if test(instruction, link)} or choices
        return choices

    def _neighbours(self, instruction: int, choices: Choices) -> Choices:
        """Those that read or make the least used of the instruction's known values, and have its numbers."""
        known = (self._known.get(self._origins.get(at, at)) for at in self._positions(instruction))
        nodes = min((self._touching[origin] for origin in known if origin in self._touching), key=len, default=[])
        near = {node: choices[node] for node in nodes if node in choices}
        if any(link.main for link in near.values()):
            return {}  # a fused kernel reads the value in another node than its last
        return {node: link for node, link in near.items() if self._same_numbers(instruction, link)}

    @cached_property
    def _touching(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self._graph.nodes:
            for origin in {origin_of(self._graph, name) for name in (*node.inputs, *node.outputs)}:
                found.setdefault(origin, []).append(node)
        return found

    def learn(self, instruction: int, link: Link) -> None:
        self._note(self._pairs(instruction, link))

    def arguments(self, instruction: int) -> list[Argument]:
        positions = self._positions(instruction)
        return [Argument(self._tensor(at), self._known.get(self._origins.get(at, at))) for at in positions]

    def is_view_of(self, instruction: int, view: Node) -> bool:
        positions = self._positions(instruction)
        if not positions or self._method.instructions[instruction].name != _VIEW:
            return False
        tensor = self._tensor(positions[-1])
        fits = tensor is not None and self._graph.admits(view.outputs[0], tensor)
        return fits and self._agrees(positions[0], view.outputs[0])

    def _same_values(self, instruction: int, link: Link) -> bool:
        if link.main:  # a fused kernel's arguments are in an order of its own, and its weights may be packed anew
            results = _results(self._method, instruction)
            passed = {
                self._known.get(self._origins.get(at, at)) for at in self._positions(instruction) if at not in results
            }
            read = {origin_of(self._graph, name) for name in outside_inputs(link.nodes)}
            if not passed - read - {None} <= self._graph.constants:
                return False
        return all(self._agrees(at, name) for at, name in self._pairs(instruction, link) if name)

    def _same_numbers(self, instruction: int, link: Link) -> bool:
        """The program has them all, in order; the graph leaves out those that are defaults."""
        given = (self._method.values[at] for at in self._positions(instruction))
        return all(number in given for number in _numbers([value for _, value in link.nodes[-1].arguments]))

    def _pairs(self, instruction: int, link: Link) -> list[tuple[int, str | None]]:
        """Positions among the program's values, with the graph's values that they are if the link is right."""
        positions = self._positions(instruction)
        if link.backend is not None:
            inputs = zip(positions, link.inputs, strict=False)
            return [*inputs, *zip(reversed(positions), reversed(link.outputs), strict=False)]
        results = _results(self._method, instruction)
        pairs: list[tuple[int, str | None]] = list(zip(results, link.outputs, strict=False))
        if link.main is None:
            read = [name for _, value in link.nodes[0].arguments for name in references(value)]
            for at in positions:
                tensor = None if at in results else self._tensor(at)
                if tensor and (name := next((name for name in read if self._graph.admits(name, tensor)), None)):
                    read.remove(name)
                    pairs.append((at, name))
        return pairs

    def _agrees(self, position: int, name: str) -> bool:
        if (tensor := self._tensor(position)) and tensor.is_constant and name not in self._graph.constants:
            return False
        return self._known.get(self._origins.get(position, position)) in (None, origin_of(self._graph, name))

    def _note(self, pairs: list[tuple[int, str | None]]) -> None:
        for position, name in pairs:
            if name is not None:
                self._known.setdefault(self._origins.get(position, position), origin_of(self._graph, name))

    def _positions(self, instruction: int) -> list[int]:
        listed = self._method.instructions[instruction : instruction + 1]
        return self._method.flattened(listed[0].arguments) if listed else []

    def _tensor(self, position: int) -> PlannedTensor | None:
        return value if isinstance(value := self._method.values[position], PlannedTensor) else None


def origin_of(graph: Graph, name: str) -> str:
    """A buffer that is written in place stays one value in the program, so it is its own origin throughout."""
    while (node := graph.producers.get(name)) and node.inputs:
        written = dict(zip(node.outputs[len(node.results) :], node.mutates, strict=False))
        if isinstance(before := node.argument(written.get(name, "?")), Ref):
            name = before.name
        elif node.family in _KEEP_VALUES and _dtype(graph, node.inputs[0]) == _dtype(graph, name):
            name = node.inputs[0]
        else:
            break
    return name


def _dtype(graph: Graph, name: str) -> str | None:
    return graph.specs[name].dtype if name in graph.specs else None


def _results(method: CompiledMethod, instruction: int) -> list[int]:
    listed = method.instructions[instruction : instruction + 1]
    return method.flattened(listed[0].arguments[-1:]) if listed else []


def _origins(method: CompiledMethod) -> dict[int, int]:
    """For each tensor that is a view or a copy. A view of fixed size is known by lying where its origin does."""
    origins: dict[int, int] = {}
    seen: set[int] = set()
    latest: dict[object, int] = {}  # what was last put at each place

    def meet(position: int, is_written: bool) -> None:
        tensor = method.values[position]
        if position not in seen and isinstance(tensor, PlannedTensor) and tensor.address is not None:
            place = tensor.address, tensor.dtype, math.prod(tensor.shape)
            if is_written or place not in latest:
                latest[place] = position
            else:
                origins[position] = origins.get(latest[place], latest[place])
        seen.add(position)

    for position in method.inputs:
        meet(position, is_written=True)
    for index, instruction in enumerate(method.instructions):
        positions, results = method.flattened(instruction.arguments), _results(method, index)
        for position in positions:
            # A delegate's outputs are not marked. One that takes a dead tensor's place and size would pass for a view
            # of it, so what a delegate is the first to name is taken as new.
            meet(position, is_written=position in results or instruction.call == DELEGATE_CALL)
        if kernel_op(instruction.name or "").partition(".")[0] in _KEEP_VALUES and results:
            source, result = (getattr(method.values[at], "dtype", None) for at in (positions[0], results[0]))
            if source == result:
                origins[results[0]] = origins.get(positions[0], positions[0])
    return origins


def _numbers(arguments: list[Any]) -> Iterator[float]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from _numbers(argument)
        elif isinstance(argument, int | float):
            yield argument
