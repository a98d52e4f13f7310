"""Finds where lost tensors lie in the buffer, and holds that against all that the files can show.

The runtime appends each tensor to the buffer, so sizes and alignment fix every offset. A layout is accepted only if
the surviving tensors are where it puts them, all bytes between and after are zero, and each tensor that was logged
twice has the same bytes both times.
"""

import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from inspector.formats.events import MISSING, TensorRef, flatten
from inspector.formats.graph import Graph
from inspector.mapping.links import Plan
from inspector.mapping.salvage.expected import Entry, Group, MisfitError

# The memory sink aligns addresses, so its first offset depends on where the buffer lay. The file sink never pads.
_LAYOUTS = [*((64, first) for first in range(0, 64, 4)), (1, 0)]
_CHUNK = 1 << 20

IsWeight = Callable[[Plan, str, bytes], bool]  # whether the weight of that name has those bytes
Runs = list[tuple[Plan, list[Group]]]


def place(runs: Runs, data: bytes | mmap.mmap, is_weight: IsWeight) -> list[list[Group]]:
    """The runs' groups, each with all its values in order as its `results`."""
    found: dict[tuple[int, ...], list[list[Group]]] = {}
    failures: list[tuple[int, str]] = []
    for weights in (None, is_weight):  # reading the weights is slow, and seldom needed
        for alignment, first in _LAYOUTS:
            cursor = _Cursor(data, alignment, first, weights)
            try:
                placed = [cursor.run(plan, groups) for plan, groups in runs]
                cursor.finish()
                found[tuple(cursor.offsets)] = placed
            except MisfitError as error:
                failures.append((len(cursor.offsets), str(error)))
        if len(found) == 1:
            return found.popitem()[1]
    raise MisfitError("they fit the buffer in several ways" if found else max(failures)[1])


class _Cursor:
    def __init__(self, data: bytes | mmap.mmap, alignment: int, first: int, is_weight: IsWeight | None) -> None:
        self._bytes, self._alignment, self._first = np.frombuffer(data, np.uint8), alignment, first
        self._is_weight = is_weight
        self._end = 0
        self.offsets: list[int] = []
        self._by_name: dict[str, TensorRef] = {}
        self._by_size: dict[int, list[TensorRef]] = defaultdict(list)

    def run(self, plan: Plan, groups: list[Group]) -> list[Group]:
        self._by_name.clear()
        self._by_size.clear()
        return [Group(group.step, list(self._group(plan, group))) for group in groups]

    def finish(self) -> None:
        if not self._is_blank(self._end, len(self._bytes)):
            raise MisfitError(f"the buffer has data past byte {self._end:,}, where the last tensor should end")

    @property
    def _start(self) -> int:
        return self._end + (self._first - self._end) % self._alignment

    def _group(self, plan: Plan, group: Group) -> Iterator[Entry]:
        arguments, weights = list(group.arguments), list(group.weights)
        while True:
            known = next((entry for entry in arguments if self._comes_next(plan.graph, entry)), None)
            if known is None and (weight := next((item for item in weights if self._holds(plan, item)), None)):
                weights.remove(weight)
                yield self._append(plan.graph, weight)
            elif arguments:
                # Nothing vouches for a model's input, so it comes wherever nothing else does.
                unseen = (entry for entry in arguments if entry.lost and not self._twins(plan.graph, entry))
                arguments.remove(entry := known or next(unseen, arguments[0]))
                yield self._append(plan.graph, entry, is_copy=True)
            else:
                break
        yield from (self._append(plan.graph, entry, is_copy=group.step is None) for entry in group.results)

    def _comes_next(self, graph: Graph, entry: Entry) -> bool:
        if not isinstance(tensor := entry.value, TensorRef) or not tensor.numel:
            return True
        if not entry.lost:
            return tensor.offset == self._start
        return any(self._is_here(twin) for twin in self._twins(graph, entry)[:1])

    def _holds(self, plan: Plan, entry: Entry) -> bool:
        if self._is_weight is None or not isinstance(entry.value, TensorRef):
            return False
        content = self._bytes[self._start : self._start + entry.value.nbytes]
        return self._is_weight(plan, entry.name or "", content.tobytes())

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
