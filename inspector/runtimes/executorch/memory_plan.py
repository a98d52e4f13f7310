"""A program's weights and planned memory, named from the graph and held against what the runs logged."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from inspector.backends.registry import backend_for
from inspector.exceptions import InspectorError
from inspector.io.source import Source
from inspector.ir.graph import Graph, Node, outside_inputs
from inspector.ir.memory import (
    ACTIVATIONS,
    ARENA,
    EXTERNAL,
    IN_BLOB,
    IN_DELEGATE,
    IN_PROGRAM,
    INITIAL_STATE,
    STATE,
    UNPLANNED,
    WEIGHTS,
    Allocation,
    MemoryPlan,
)
from inspector.numerics.names import element_bytes
from inspector.runtimes.executorch.etdump.runs import Step
from inspector.runtimes.executorch.pairing.links import InstructionMap, Link
from inspector.runtimes.executorch.program.keys import possible_keys
from inspector.runtimes.executorch.program.lifetimes import Lifetime, lifetimes
from inspector.runtimes.executorch.program.reader import (
    CompiledMethod,
    NamedData,
    PlannedTensor,
    Program,
    read_data_file,
)
from inspector.runtimes.executorch.salvage.sizes import size_of

_DIGEST = re.compile("[0-9a-f]{64}")  # the key of one tensor, which says nothing of whose it is

# Each allocation comes with what identifies its bytes among all methods, if others can have them too.
Identified = tuple[object, Allocation]


@dataclass
class Usage:
    """What a method's runs show of it. Runs that were alike count once."""

    graph: Graph = field(default_factory=Graph)
    links: dict[int, Link] = field(default_factory=dict)
    output_counts: dict[int, int] = field(default_factory=dict)  # of delegates
    steps: list[Step] = field(default_factory=list)
    sizes: list[dict[str, int]] = field(default_factory=list)  # the dynamic ones of each run

    def add(self, pairing: InstructionMap | None, steps: list[Step], sizes: dict[str, int]) -> None:
        self.steps += [step for step in steps if not step.failed]
        self.sizes.append(sizes)
        if pairing:
            self.graph, self.links = pairing.graph, pairing.links | self.links
            self.output_counts = {index: len(link.outputs) for index, link in self.links.items()}


def memory_plans(program: Program, data_files: list[Source], usage: dict[str, Usage]) -> list[MemoryPlan]:
    """A method that only returns constants is left out."""
    external: NamedData = {}
    for source in data_files:  # their segments are numbered on, so that each number stands for one
        first = 1 + max((segment for segment, _ in external.values()), default=0)
        external |= {key: (first + segment, size) for key, (segment, size) in read_data_file(source).items()}
    methods = [method for method in program.methods.values() if method.instructions]
    if not methods:
        raise InspectorError(f"{program.name}: none of its methods computes anything; give the model's program")
    planners = [_Planner(program, external, method, usage.get(method.name, Usage())) for method in methods]
    found = [[*planner.weights(), *planner.planned(), *planner.unplanned()] for planner in planners]
    claimed = {identity for allocations in found for identity, _ in allocations}
    stray = _unclaimed(program.named_data, IN_DELEGATE, claimed)
    delegating = [any(instruction.blob for instruction in method.instructions) for method in methods]
    for allocations, has_delegate in zip(found, delegating, strict=True):
        if has_delegate or not any(delegating):
            allocations.extend(stray)
    notes = _unclaimed_notes(program, stray, _unclaimed(external, EXTERNAL, claimed))
    holders = Counter(identity for allocations in found for identity, _ in allocations if identity)
    return [
        MemoryPlan(
            method.name,
            {number: size for number, size in enumerate(method.arenas) if number and size > 0},
            [replace(allocation, shared=holders[identity] > 1) for identity, allocation in allocations],
            (*planner.notes, *notes),
        )
        for method, planner, allocations in zip(methods, planners, found, strict=True)
    ]


def _unclaimed(named: NamedData, location: str, claimed: set[object]) -> list[Identified]:
    """The named data that no method was seen to ask for. A backend may put its keys together as it runs."""
    keys = {entry: key for key, entry in named.items() if entry[1] and (location, entry) not in claimed}
    return [((location, entry), Allocation(WEIGHTS, entry[1], location, node=key)) for entry, key in keys.items()]


def _unclaimed_notes(program: Program, own: list[Identified], external: list[Identified]) -> list[str]:
    own_bytes, external_bytes = (sum(one.bytes or 0 for _, one in side) for side in (own, external))
    notes = []
    if own:
        notes.append(
            f"{program.name}: does not say which method reads {own_bytes:,} bytes of its named data, such as "
            f"{own[0][1].node}, so they count for each method that may"
        )
    if external:
        notes.append(
            f"{program.name}: does not name {external_bytes:,} bytes in the .ptd files beside it, such as "
            f"{external[0][1].node}, so they are not counted; add them to its weights unless they are another program's"
        )
    return notes


class _Planner:
    """The allocations of one method."""

    def __init__(self, program: Program, external: NamedData, method: CompiledMethod, usage: Usage) -> None:
        self._program, self._external, self._method, self._usage = program, external, method, usage
        self._graph, self._named = usage.graph, set[str]()
        self._keys = {given.name: given.key for given in usage.graph.placeholders}
        self._logged: dict[tuple[int, int], int] = {}  # the most bytes, by instruction and place from the end
        for step in usage.steps:
            for from_end, tensor in enumerate(reversed(step.tensors if not step.partial else []), 1):
                self._logged[step.instruction, from_end] = max(
                    tensor.nbytes, self._logged.get((step.instruction, from_end), 0)
                )
        self.notes: dict[str, None] = {}

    def weights(self) -> Iterator[Identified]:
        found: dict[object, Allocation] = {}
        for index in range(len(self._method.instructions)):
            for identity, allocation in (*self._constants(index), *self._delegates_data(index)):
                found[identity] = replace(found.get(identity, allocation), last=index)
        # What no instruction reads takes room too: a folded batch norm's weights, or the values that state starts with.
        for tensor in self._method.values:
            if isinstance(tensor, PlannedTensor) and (tensor.buffer or tensor.is_external):
                identity, allocation = self._stored(tensor)
                found.setdefault(identity, allocation)
        yield from found.items()

    def unplanned(self) -> Iterator[Identified]:
        """The mutable buffers that were left out of the arena, for the application to supply."""
        end = len(self._method.instructions) - 1
        names = {key: name for name, key in self._keys.items()}
        tensors = [value for value in self._method.values if isinstance(value, PlannedTensor)]
        buffers = {tensor.key: tensor for tensor in tensors if tensor.key and tensor.is_mutable and not tensor.address}
        for key, tensor in buffers.items():
            state = replace(_described(STATE, UNPLANNED, tensor), node=names.get(key, key), module=_module_of(key))
            yield None, replace(state, first=0, last=end, used_bytes=state.bytes)

    def planned(self) -> Iterator[Identified]:
        end = len(self._method.instructions) - 1
        inputs = [given.name for given in self._graph.placeholders if given.kind in ("input", "literal")]
        names = dict(zip(self._method.inputs, inputs, strict=True)) if len(inputs) == len(self._method.inputs) else {}
        for one in lifetimes(self._method, self._usage.output_counts):
            assert one.tensor.address is not None
            arena, offset = one.tensor.address
            allocation = replace(_described(ACTIVATIONS, ARENA, one.tensor), arena=arena, offset=offset)
            if one.is_state:
                name, _ = self._placeholder(one.first, one.tensor, self._graph.state.keys() | self._graph.weights)
                key = one.tensor.key or self._keys.get(name or "")
                labels = {"node": name or key, "module": _module_of(key)}
                state = replace(allocation, kind=STATE, first=0, last=end, used_bytes=allocation.bytes, **labels)  # type: ignore[arg-type]
                yield one.tensor.key and (one.tensor.key, arena, offset) if arena > 1 else None, state
                continue
            value = names.get(one.position) if one.is_input else self._result(one)
            node = self._graph.producers.get(value or "")
            labels = (
                {"node": node.name, "module": node.origin.module} if node else {"node": value, "module": value and ""}
            )
            yield None, replace(allocation, first=one.first, last=one.last, used_bytes=self._used(one, value), **labels)  # type: ignore[arg-type]

    def _constants(self, index: int) -> Iterator[Identified]:
        for position in self._method.flattened(self._method.instructions[index].arguments):
            tensor = self._method.values[position]
            if isinstance(tensor, PlannedTensor) and (tensor.buffer or tensor.is_external) and not tensor.is_mutable:
                name, reader = self._placeholder(index, tensor, self._graph.weights)
                identity, allocation = self._stored(tensor)
                module = reader.origin.module if reader else allocation.module
                yield identity, replace(allocation, first=index, node=name or tensor.key, module=module)

    def _stored(self, tensor: PlannedTensor) -> Identified:
        """The bytes that a file has for a tensor."""
        identity: object
        if tensor.is_external:
            location = EXTERNAL
            identity = EXTERNAL, self._external.get(tensor.key or "", tensor.key)
        else:
            location = INITIAL_STATE if tensor.is_mutable else IN_PROGRAM
            # Planned buffers' values are numbered apart from the constants, among which are the unplanned ones'.
            identity = INITIAL_STATE if tensor.address else IN_PROGRAM, tensor.buffer
        return identity, replace(_described(WEIGHTS, location, tensor), node=tensor.key, module=_module_of(tensor.key))

    def _delegates_data(self, index: int) -> Iterator[Identified]:
        """Its blob, and the weights whose keys are in that."""
        instruction, link = self._method.instructions[index], self._usage.links.get(index)
        if instruction.blob is None:
            return
        (start, size), module = instruction.blob, link.origin.module if link else None
        yield (IN_BLOB, start), Allocation(WEIGHTS, size, IN_BLOB, index, module=module)
        key_pattern = backend_for(instruction.name).weight_key
        if not (self._program.named_data or self._external or key_pattern):
            return
        layers = _LayerWeights(self._graph, link.nodes if link else ())
        for key in possible_keys(self._program.source.map(), start, size):
            location = IN_DELEGATE if key in self._program.named_data else EXTERNAL
            if entry := self._program.named_data.get(key) or self._external.get(key):
                name, reader = layers.next_of(entry[1]) if _DIGEST.fullmatch(key) else (key, None)
                place = reader.origin.module if reader else module
                yield (
                    (location, entry),
                    Allocation(WEIGHTS, entry[1], location, index, None, name, place, inferred=bool(reader)),
                )
            elif key_pattern and re.fullmatch(key_pattern, key):
                yield key, Allocation(WEIGHTS, None, EXTERNAL, index, module=module)
                note = f"{self._program.name}: its delegates' weights are in a .ptd file, so their size is unknown"
                self.notes[f"{note}; put that file beside it"] = None

    def _placeholder(
        self, index: int, tensor: PlannedTensor, among: set[str] | frozenset[str]
    ) -> tuple[str | None, Node | None]:
        """The graph's name for a weight or a buffer that an instruction reads, and the node that reads it."""
        link = self._usage.links.get(index)
        fitting = [
            (name, reader)
            for name, reader in _read_weights(self._graph, link.nodes if link else ())
            if name in among and _bytes_of(self._graph, name, {}) == _described(WEIGHTS, ARENA, tensor).bytes
            if tensor.key is None or self._keys.get(name) == tensor.key
            if tensor.address is None or name in self._graph.state or tensor.key
        ]
        name, reader = next(
            (pair for pair in fitting if pair[0] not in self._named), fitting[0] if fitting else (None, None)
        )
        self._named.add(name or "")
        return name, reader or (link.main or link.nodes[-1] if link and link.nodes else None)

    def _result(self, one: Lifetime) -> str | None:
        link = self._usage.links.get(one.first)
        return link.outputs[-one.from_end] if link and one.from_end and one.from_end <= len(link.outputs) else None

    def _used(self, one: Lifetime, value: str | None) -> int | None:
        if not one.tensor.is_dynamic:
            return _described(ACTIVATIONS, ARENA, one.tensor).bytes
        if (logged := self._logged.get((one.first, one.from_end or 0))) is not None:
            return logged
        sizes = [_bytes_of(self._graph, value or "", symbols) for symbols in self._usage.sizes]
        return None if not sizes or None in sizes else max(size or 0 for size in sizes)


class _LayerWeights:
    """Guesses whose a delegate's weights are. They are stored in its layers' order, under keys that say nothing."""

    _AHEAD = 4  # layers that may have left nothing, such as a batch norm that was folded

    def __init__(self, graph: Graph, nodes: tuple[Node, ...]) -> None:
        layers: dict[Node, dict[str, int | None]] = {}
        for name, reader in _read_weights(graph, nodes):
            layers.setdefault(reader, {})[name] = _bytes_of(graph, name, {})
        self._layers, self._at = list(layers.items()), 0

    def next_of(self, size: int) -> tuple[str | None, Node | None]:
        """A backend may pack 4-bit weights, narrow scales or widen a bias."""
        for index, (reader, weights) in enumerate(self._layers[self._at : self._at + self._AHEAD], self._at):
            for factor in (1, 2, 0.5):
                if name := next((name for name, whole in weights.items() if whole == size * factor), None):
                    self._at = index
                    del weights[name]
                    return name, reader
        return None, None


def _read_weights(graph: Graph, nodes: tuple[Node, ...]) -> Iterator[tuple[str, Node]]:
    """The weights and buffers behind each node's arguments. Those of a node that only prepares a weight count for
    the layer that reads it."""
    inside = set(nodes)
    for node in nodes:
        if not (node.outputs and node.outputs[0] in graph.constants and inside.intersection(graph.users(node))):
            for name in node.inputs:
                maker = graph.producers.get(name)
                is_prepared = maker is not None and (
                    name in graph.constants or (maker.info.is_view and maker not in inside)
                )
                sources = (
                    outside_inputs(graph.upstream([name]) if name in graph.constants else [maker])
                    if is_prepared and maker
                    else [name]
                )
                yield from ((source, node) for source in sources if source in graph.weights)


def _module_of(key: str | None) -> str | None:
    return key and key.rpartition(".")[0]


def _described(kind: str, location: str, tensor: PlannedTensor) -> Allocation:
    size = math.prod(tensor.shape) * element_bytes(tensor.dtype)
    return Allocation(kind, size, location, dtype=tensor.dtype, shape=tensor.shape)


def _bytes_of(graph: Graph, value: str, symbols: dict[str, int]) -> int | None:
    if (spec := graph.specs.get(value)) is None:
        return None
    shape = [size if isinstance(size, int) else size_of(size, symbols) for size in spec.shape]
    return None if None in shape else math.prod(size or 0 for size in shape) * element_bytes(spec.dtype)
