"""Pairs each tensor that a run's instructions made with the graph's value that it is."""

from dataclasses import dataclass

from inspector.ir.graph import Node
from inspector.runtimes.executorch.etdump.events import TensorRef, flatten
from inspector.runtimes.executorch.etdump.runs import DELEGATE_CALL, Step
from inspector.runtimes.executorch.pairing.links import InstructionMap, Link


@dataclass(frozen=True, eq=False)
class Slot:
    """One output of one step. It lacks a `tensor` if that was not logged, and a `value` if it could not be paired."""

    step: Step
    link: Link | None
    node: Node | None
    output: int
    value: str | None
    tensor: TensorRef | None

    @property
    def is_delegate(self) -> bool:
        return self.step.call == DELEGATE_CALL or (self.link is not None and self.link.backend is not None)


def output_slots(pairing: InstructionMap, steps: list[Step]) -> list[Slot]:
    return [slot for step in steps for slot in _slots(pairing, step)]


@dataclass(frozen=True)
class LoggedInput:
    """An argument that a delegate logged: the only trace of a model's input."""

    tensor: TensorRef
    link: Link
    beside: list[TensorRef]  # all of that delegate's arguments


def logged_inputs(pairing: InstructionMap, steps: list[Step]) -> dict[str, LoggedInput]:
    found: dict[str, LoggedInput] = {}
    for step in steps:
        if (link := pairing.links.get(step.instruction)) and link.certain:
            logged = dict(zip(link.inputs, flatten(step.values), strict=False))
            tensors = {name: value for name, value in logged.items() if isinstance(value, TensorRef)}
            for name, tensor in tensors.items():
                if name not in found or name in found[name].link.doubted_inputs - link.doubted_inputs:
                    found[name] = LoggedInput(tensor, link, list(tensors.values()))
    return found


def _slots(pairing: InstructionMap, step: Step) -> list[Slot]:
    link = pairing.links.get(step.instruction)
    writes_in_place = link is not None and link.backend is None and bool(link.nodes[-1].mutates)
    if link and writes_in_place and not any(pairing.graph.is_used(name or "") for name in link.outputs):
        return []  # it logs only a dummy. What it wrote is judged where that is read
    if link is None or not link.outputs:
        delegate = pairing.method.delegates.get(step.instruction)
        tensors = step.tensors[-delegate.output_count :] if delegate and delegate.output_count else step.tensors
        return [Slot(step, link, None, index, None, tensor) for index, tensor in enumerate(tensors)]
    logged = [*[None] * len(link.outputs), *flatten(step.values)][-len(link.outputs) :]
    slots = []
    for index, (name, value) in enumerate(zip(link.outputs, logged, strict=True)):
        tensor = value if isinstance(value, TensorRef) else None
        if name in pairing.graph.specs:
            node = pairing.graph.producers[name]
            slots.append(Slot(step, link, node, node.outputs.index(name), name, tensor))
        elif tensor:
            slots.append(Slot(step, link, None, index, None, tensor))
    return slots
