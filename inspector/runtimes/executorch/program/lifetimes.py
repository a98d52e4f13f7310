"""Works out from a method's instructions what each tensor in planned memory is, and how long it must be kept.

A program does not say which tensors are views, and seldom which are mutable buffers. A view is read before any
instruction has written it, at the address of a tensor that was; a buffer is read before anything was written at its
address.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from inspector.runtimes.executorch.etdump.runs import DELEGATE_CALL
from inspector.runtimes.executorch.program.reader import CompiledMethod, Instruction, PlannedTensor

_VIEW, _WRITE_BACK = "executorch_prim::et_view", "aten::copy_"


@dataclass
class Lifetime:
    position: int  # among the method's values
    tensor: PlannedTensor
    first: int  # the instruction that writes it or, if none does, that first reads it
    last: int
    is_input: bool = False
    is_state: bool = False
    from_end: int | None = None  # of an instruction's result: its place among them, counted from the last as 1


def lifetimes(method: CompiledMethod, output_counts: Mapping[int, int]) -> list[Lifetime]:
    """`output_counts` has the number of results of those delegates for which it is known."""
    walk = _Walk(method)
    for position in method.flattened(method.inputs):
        if tensor := walk.unseen(position):
            walk.begin(Lifetime(position, tensor, 0, 0, is_input=True))
    for index, instruction in enumerate(method.instructions):
        walk.step(index, instruction, output_counts.get(index))
    for position in method.flattened(method.outputs):
        walk.read(position, max(len(method.instructions) - 1, 0))
    for position in range(len(method.values)):  # a buffer that only other methods use has its place here too
        tensor = walk.unseen(position)
        if tensor and tensor.is_mutable:
            walk.read(position, 0)
    return walk.found


class _Walk:
    def __init__(self, method: CompiledMethod) -> None:
        self._method, self.found = method, list[Lifetime]()
        self._by_position: dict[int, Lifetime] = {}  # a view has its base's
        self._by_address: dict[object, Lifetime] = {}  # the latest there
        self._buffers = {
            call.arguments[0] for call in method.instructions if call.name == _WRITE_BACK and call.arguments
        }

    def unseen(self, position: int) -> PlannedTensor | None:
        """The value there, if it is a tensor in planned memory that has not been met."""
        value = self._method.values[position]
        return (
            value if isinstance(value, PlannedTensor) and value.address and position not in self._by_position else None
        )

    def begin(self, lifetime: Lifetime) -> None:
        self.found.append(lifetime)
        self._by_position[lifetime.position] = self._by_address[lifetime.tensor.address] = lifetime

    def read(self, position: int, index: int) -> None:
        if tensor := self.unseen(position):
            if tensor.address in self._by_address:
                self._by_position[position] = self._by_address[tensor.address]
            else:
                self.begin(Lifetime(position, tensor, index, index, is_state=True))
        if position in self._by_position:
            self._by_position[position].last = index

    def step(self, index: int, instruction: Instruction, output_count: int | None) -> None:
        arguments = self._method.flattened(instruction.arguments)
        if instruction.call == DELEGATE_CALL:
            results = arguments[len(arguments) - (output_count or self._likely_outputs(arguments)) :]
        else:
            results = self._method.flattened(instruction.arguments[-1:])
            if arguments and (instruction.name or "").startswith(_VIEW):
                self.read(arguments[0], index)
                self._by_position |= (
                    dict.fromkeys(results, base) if (base := self._by_position.get(arguments[0])) else {}
                )
            elif (instruction.name or "").partition(".")[0].endswith("_"):  # it writes in place
                self.read(arguments[0], index)
        for position in (position for position in arguments if position not in results):
            self.read(position, index)
        for from_end, position in enumerate(reversed(results), 1):
            earlier = self._by_address.get(tensor.address) if (tensor := self.unseen(position)) else None
            if (
                tensor
                and not tensor.is_mutable
                and not (earlier and (earlier.is_state or (earlier.last == index and not earlier.is_input)))
            ):
                self.begin(Lifetime(position, tensor, index, index, from_end=from_end))
            else:
                self.read(position, index)

    def _likely_outputs(self, arguments: list[int]) -> int:
        """A delegate's results come last. They are new, no buffers, and not just another shape of what lies there."""
        count = min(len(arguments), 1)
        for position in reversed(arguments[:-1]):
            if not (tensor := self.unseen(position)) or position in self._buffers or tensor.is_mutable:
                break
            there = self._by_address.get(tensor.address)
            if (
                there
                and there.tensor.shape != tensor.shape
                and math.prod(there.tensor.shape) == math.prod(tensor.shape)
            ):
                break
            count += 1
        return count
