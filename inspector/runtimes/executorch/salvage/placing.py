"""Finds where lost tensors lie in the buffer, and holds that against all that the files can show.

The runtime appends each tensor to the buffer, so sizes and alignment fix every offset. A layout is accepted only if
the surviving tensors are where it puts them, all bytes between and after are zero, and each tensor that was logged
twice has the same bytes both times. Where that leaves a choice, the tensors are held against a replay of the run.
"""

import mmap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np

from inspector.ir.graph import Graph
from inspector.runtimes.executorch.etdump.events import MISSING, TensorRef, flatten
from inspector.runtimes.executorch.pairing.links import InstructionMap
from inspector.runtimes.executorch.salvage.expected import Entry, Group, MisfitError

# The memory sink aligns addresses, so its first offset depends on where the buffer lay. The file sink never pads.
_LAYOUTS = [*((64, first) for first in range(0, 64, 4)), (1, 0)]
_CHUNK = 1 << 20

# A tensor read from the wrong place is about as far from the replay's as it is large. Rounding stays far below this.
_MISPLACED = 0.1

Runs = list[tuple[InstructionMap, list[Group]]]


class Witness(Protocol):
    """What needs torch, and is asked only where the files' structure does not decide."""

    def is_constant(self, run: int, name: str, content: bytes) -> bool:
        """Whether a weight, or a value that follows from weights alone, has these bytes."""

    def distance(self, run: int, name: str, tensor: TensorRef) -> float:
        """The relative error of the tensor at that place against the replay's value; infinite if that is unknown."""


def place(runs: Runs, data: bytes | mmap.mmap, witness: Witness) -> list[list[Group]]:
    """The runs' groups, each with all its values in order as its `results`."""
    found: dict[tuple[int, ...], list[list[Group]]] = {}
    failures: list[tuple[int, str]] = []
    for tries_weights in (False, True):  # reading the weights is slow, and seldom needed
        for alignment, first in _LAYOUTS:
            cursor = _Cursor(data, alignment, first, witness, tries_weights)
            try:
                placed = [cursor.run(number, pairing, groups) for number, (pairing, groups) in enumerate(runs)]
                cursor.finish()
                found[tuple(cursor.offsets)] = placed
            except MisfitError as error:
                failures.append((len(cursor.offsets), str(error)))
        if found:
            return found.popitem()[1] if len(found) == 1 else _nearest_to_replay(list(found.values()), data, witness)
    raise MisfitError(max(failures)[1])


def _nearest_to_replay(
    layouts: list[list[list[Group]]], data: bytes | mmap.mmap, witness: Witness
) -> list[list[Group]]:
    """Tensors that start or end with zeros can slide within the padding."""
    agreeing: dict[tuple[bytes, ...], tuple[int, list[list[Group]]]] = {}  # by what they read
    for layout in layouts:
        lost = [
            (run, entry.name or "", entry.value)
            for run, groups in enumerate(layout)
            for group in groups
            for entry in group.results
            if entry.lost and isinstance(entry.value, TensorRef)
        ]
        content = tuple(data[tensor.offset : tensor.offset + tensor.nbytes] for _, _, tensor in lost)
        agreeing[content] = sum(witness.distance(*item) < _MISPLACED for item in lost), layout
    ranked = sorted(agreeing.values(), key=lambda candidate: -candidate[0])
    if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
        raise MisfitError("they fit the buffer in several ways, and the replay agrees with none more than the others")
    return ranked[0][1]


class _Cursor:
    def __init__(
        self, data: bytes | mmap.mmap, alignment: int, first: int, witness: Witness, tries_weights: bool
    ) -> None:
        self._bytes, self._alignment, self._first = np.frombuffer(data, np.uint8), alignment, first
        self._witness, self._tries_weights = witness, tries_weights
        self._end = self._run = 0
        self.offsets: list[int] = []
        self._by_name: dict[str, TensorRef] = {}
        self._by_size: dict[int, list[TensorRef]] = defaultdict(list)

    def run(self, number: int, pairing: InstructionMap, groups: list[Group]) -> list[Group]:
        self._run = number
        self._by_name.clear()
        self._by_size.clear()
        return [Group(group.step, list(self._group(pairing, group))) for group in groups]

    def finish(self) -> None:
        if not self._is_blank(self._end, len(self._bytes)):
            raise MisfitError(f"the buffer has data past byte {self._end:,}, where the last tensor should end")

    @property
    def _start(self) -> int:
        return self._end + (self._first - self._end) % self._alignment

    def _group(self, pairing: InstructionMap, group: Group) -> Iterator[Entry]:
        arguments, weights = list(group.arguments), list(group.weights)
        while True:
            known = next((entry for entry in arguments if self._comes_next(pairing.graph, entry)), None)
            if known is None and (weight := next((item for item in weights if self._holds(item)), None)):
                weights.remove(weight)
                yield self._append(pairing.graph, weight)
            elif arguments:
                # Nothing vouches for a model's input, so it comes wherever nothing else does.
                unseen = (entry for entry in arguments if entry.lost and not self._twins(pairing.graph, entry))
                arguments.remove(entry := known or next(unseen, arguments[0]))
                yield self._append(pairing.graph, entry, is_copy=True)
            else:
                break
        results = list(group.results)
        while results:
            entry, certain = self._next_result(results) if group.results_in_doubt else (results[0], True)
            results.remove(entry)
            yield self._append(pairing.graph, replace(entry, guessed=not certain), is_copy=group.step is None)

    def _next_result(self, results: list[Entry]) -> tuple[Entry, bool]:
        """The one whose bytes are here, and whether that is certain."""
        for entry in results:
            if isinstance(entry.value, TensorRef) and entry.value.offset == self._start:
                return entry, True
        distances = {
            entry: self._witness.distance(self._run, entry.name or "", replace(tensor, offset=self._start))
            for entry in results
            if entry.lost and isinstance(tensor := entry.value, TensorRef)
            if self._start + tensor.nbytes <= len(self._bytes)
        }
        near = [entry for entry, distance in distances.items() if distance < _MISPLACED]
        if not near and len({getattr(entry.value, "shape", None) for entry in distances}) > 1:
            return min(distances, key=distances.__getitem__), False  # a fault here or earlier is in the way
        return next(iter(near or distances or results)), True

    def _comes_next(self, graph: Graph, entry: Entry) -> bool:
        if not isinstance(tensor := entry.value, TensorRef) or not tensor.numel:
            return True
        if not entry.lost:
            return tensor.offset == self._start
        return any(self._is_here(twin) for twin in self._twins(graph, entry)[:1])

    def _holds(self, entry: Entry) -> bool:
        if not self._tries_weights or not isinstance(entry.value, TensorRef):
            return False
        content = self._bytes[self._start : self._start + entry.value.nbytes]
        return self._witness.is_constant(self._run, entry.name or "", content.tobytes())

    def _twins(self, graph: Graph, entry: Entry) -> list[TensorRef]:
        """Its earlier copy and, since look-alike nodes may yet be swapped, all others of its size."""
        twin = self._by_name.get(_behind_views(graph, entry.name or "", self._by_name))
        return [twin, *self._by_size[twin.nbytes]] if twin else []

    def _append(self, graph: Graph, entry: Entry, is_copy: bool = False) -> Entry:
        what = entry.name or "a tensor"
        for tensor in flatten([entry.value]):
            if not isinstance(tensor, TensorRef) or not tensor.numel:
                continue
            if tensor.offset not in (MISSING, start := self._start):
                raise MisfitError(
                    f"{what} is at byte {tensor.offset:,}, and the tensors before it end at {self._end:,}"
                )
            if start + tensor.nbytes > len(self._bytes):
                raise MisfitError(f"the buffer ends before {what} does")
            if not self._is_blank(self._end, start):
                raise MisfitError(f"the buffer has data in the padding before {what}")
            if is_copy and entry.lost and (twins := self._twins(graph, entry)) and not any(map(self._is_here, twins)):
                raise MisfitError(f"{what} was logged twice, and its bytes differ")
            self._end, tensor = start + tensor.nbytes, replace(tensor, offset=start)
            self.offsets.append(start)
            self._by_size[tensor.nbytes].append(tensor)
            if entry.name and entry.name not in graph.writes:
                self._by_name[entry.name] = tensor
            entry = replace(entry, value=tensor) if entry.lost else entry
        return entry

    def _is_blank(self, start: int, stop: int) -> bool:
        return not any(self._bytes[low : min(low + _CHUNK, stop)].any() for low in range(start, stop, _CHUNK))

    def _is_here(self, earlier: TensorRef) -> bool:
        here, there = (self._bytes[start : start + earlier.nbytes] for start in (self._start, earlier.offset))
        return np.array_equal(here, there)


def _behind_views(graph: Graph, name: str, logged: dict[str, TensorRef]) -> str:
    while name not in logged and (node := graph.producers.get(name)) and node.family == "view_copy" and node.inputs:
        name = node.inputs[0]
    return name
