"""Reads a program (.pte): each method's instructions as they really run, with their arguments."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from inspector.exceptions import InspectorError
from inspector.io import limits
from inspector.io.flatbuffer import Bytes, Field, Ints, MalformedError, StringPool, Tables
from inspector.io.source import Source
from inspector.runtimes.executorch.etdump.events import DTYPES
from inspector.runtimes.executorch.etdump.reader import check_shapes
from inspector.runtimes.executorch.etdump.runs import DELEGATE_CALL, FREE_CALL, JUMP_CALL, KERNEL_CALL, MOVE_CALL
from inspector.runtimes.executorch.program import schema as wire

# A file with segments has a header after its identifier. By its magic: where the FlatBuffer's size is, and where the
# position of the first segment.
_HEADER_AT, _HEADERS = 8, {b"eh00": (16, 24), b"FH01": (24, 32)}

_DATA_IDENTIFIER, _EXTERNAL = b"FT01", 1

Extents = list[tuple[int, int]]  # where some bytes start in the file, and how many they are
NamedData = dict[str, tuple[int, int]]  # by key: the number of its segment, which keys may share, and its bytes

_CALLS = {
    wire.InstructionArguments.KernelCall: KERNEL_CALL,
    wire.InstructionArguments.DelegateCall: DELEGATE_CALL,
    wire.InstructionArguments.MoveCall: MOVE_CALL,
    wire.InstructionArguments.JumpFalseCall: JUMP_CALL,
    wire.InstructionArguments.FreeCall: FREE_CALL,
}


@dataclass(frozen=True)
class PlannedTensor:
    dtype: str
    shape: tuple[int, ...]  # upper bounds, if it is dynamic
    is_dynamic: bool
    address: tuple[int, int] | None  # its arena and its offset there
    is_constant: bool
    dim_order: tuple[int, ...] = ()
    position: int | None = None  # of a constant's bytes in the file
    buffer: int = 0  # over 0 if the file has its bytes, or its initial ones; tensors with equal bytes share it
    key: str | None = None  # its name in the model's state dict, if the file has that
    is_external: bool = False  # its bytes are in a .ptd file, under its key

    @property
    def is_mutable(self) -> bool:
        """Whether the file says that it is state. A planned buffer with no name and no initial values says nothing."""
        if self.address is None:
            return self.key is not None and not self.is_external
        return self.key is not None or self.buffer > 0


@dataclass(frozen=True)
class Instruction:
    call: str  # as a dump names it
    name: str | None = None  # a kernel's operator, such as "aten::add.out", or a delegate's backend
    arguments: tuple[int, ...] = ()  # positions among the method's values
    blob: tuple[int, int] | None = None  # where a delegate's own data starts in the file, and its length


@dataclass(frozen=True, eq=False)
class CompiledMethod:
    name: str
    values: list[PlannedTensor | float | tuple[int, ...] | None]  # a list is the positions of its items
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    instructions: list[Instruction]
    arenas: tuple[int, ...] = ()  # the bytes of each, by its number

    def flattened(self, positions: Iterable[int]) -> list[int]:
        """With each list replaced by its items."""
        lists = (value if isinstance(value := self.values[at], tuple) else (at,) for at in positions)
        return [item for items in lists for item in items]


class Program:
    def __init__(self, source: Source) -> None:
        self.name, self.source = source.name, source
        if not is_program(source.head(8)):
            raise InspectorError(f"{self.name}: not an ExecuTorch program; give the .pte file that the device loaded")
        try:
            root = _root(source)
            segments = _segments(root, wire.Program.segments)
            self.methods = {method.name: method for method in _read_methods(root, segments)}
            self.named_data = _named_data(root, wire.Program.named_data, segments)
        except MalformedError as error:
            raise InspectorError(f"{self.name}: damaged or cut short ({error}); copy it again") from None


def is_program(head: bytes) -> bool:
    return head[4:8] == wire.IDENTIFIER


def is_data_file(head: bytes) -> bool:
    return head[4:8] == _DATA_IDENTIFIER


def read_data_file(source: Source) -> NamedData:
    """What a .ptd file holds."""
    try:
        root = _root(source)
        return _named_data(root, wire.FlatTensor.named_data, _segments(root, wire.FlatTensor.segments))
    except MalformedError as error:
        raise InspectorError(f"{source.name}: damaged or cut short ({error}); copy it again") from None


def _root(source: Source) -> Tables:
    file = Bytes(source.map())
    return Tables(file, file.follow(np.array([0])))


def _named_data(root: Tables, field: Field, segments: Extents) -> NamedData:
    _, entries = root.tables(field, limits.VALUES, "named weights")
    numbered = [(number, size) for number, (_, size) in enumerate(segments)]
    found = _looked_up(numbered, entries, wire.NamedData.segment_index)
    return dict(zip(_texts(entries, wire.NamedData.key), found, strict=True))


def _read_methods(root: Tables, segments: Extents) -> list[CompiledMethod]:
    _, plans = root.tables(wire.Program.execution_plan, limits.FILES, "methods")
    plans.vector(wire.ExecutionPlan.values, limits.VALUES, "values")  # the limit is on all methods together
    _, inline = root.tables(wire.Program.backend_delegate_data, limits.NODES, "delegates")
    blobs = inline.extents(wire.BackendDelegateInlineData.data), segments
    constants = _constant_positions(root, segments)
    return [_method(Tables(root.file, plans.positions[at : at + 1]), constants, blobs) for at in range(len(plans))]


def _segments(root: Tables, field: Field) -> Extents:
    """Refuses a file that ends before its header says, or before any of its segments does."""
    _, segments = root.tables(field, limits.VALUES, "segments")
    sizes = _scalars(segments, wire.DataSegment.size)
    header = _HEADERS.get(root.file.gather(np.array([_HEADER_AT]), "S4")[0])
    if header is None and any(sizes):
        raise MalformedError("it has segments, and no header to say where")
    tables_size, base = root.file.gather(np.array(header), "<u8").tolist() if header else (0, 0)
    starts = [base + offset for offset in _scalars(segments, wire.DataSegment.offset)]
    extents = list(zip(starts, sizes, strict=True))
    needed = max([tables_size, *(start + size for start, size in extents if size)])
    if needed > len(root.file.data):
        raise MalformedError(f"it has {len(root.file.data):,} of {needed:,} bytes")
    return extents


def _constant_positions(root: Tables, segments: Extents) -> dict[int, int]:
    """By buffer index. Constants that are kept in another file, or inside the FlatBuffer, have none."""
    _, constants = root.table(wire.Program.constant_segment)
    if not len(constants) or not segments:
        return {}
    ((start, _),) = _looked_up(segments, constants, wire.SubsegmentOffsets.segment_index)
    return {index: start + offset for index, offset in enumerate(_tuples(constants, wire.SubsegmentOffsets.offsets)[0])}


def _method(plan: Tables, constants: dict[int, int], blobs: tuple[Extents, Extents]) -> CompiledMethod:
    values = _values(plan.tables(wire.ExecutionPlan.values, limits.VALUES, "values")[1], constants)
    (inputs,), (outputs,) = _tuples(plan, wire.ExecutionPlan.inputs), _tuples(plan, wire.ExecutionPlan.outputs)
    instructions = _instructions(plan, blobs)
    named = [*inputs, *outputs, *(at for instruction in instructions for at in instruction.arguments)]
    lists = [value for value in values if isinstance(value, tuple)]
    if any(not 0 <= at < len(values) for positions in (named, *lists) for at in positions):
        raise MalformedError("it names a value that it does not have")
    if sum(len(value) for at in named if isinstance(value := values[at], tuple)) > limits.VALUES:
        raise MalformedError(f"its instructions name over the limit of {limits.VALUES:,} values")
    (name,), (arenas,) = _texts(plan, wire.ExecutionPlan.name), _tuples(plan, wire.ExecutionPlan.non_const_buffer_sizes)
    return CompiledMethod(name, values, inputs, outputs, instructions, arenas)


def _values(tables: Tables, constants: dict[int, int]) -> list[Any]:
    """Strings, and lists of floats or bools, say nothing of which node an instruction is. They are left as None."""
    kinds, values = tables.scalar(wire.EValue.val_type), [None] * len(tables)

    def read(kind: wire.KernelTypes, decode: Any, *arguments: Any) -> None:
        members = tables.where(kinds == kind).required(wire.EValue.val, f"a value of kind {kind.name} has no payload")
        for at, value in zip(np.flatnonzero(kinds == kind).tolist(), decode(members, *arguments), strict=True):
            values[at] = value

    read(wire.KernelTypes.Tensor, _tensors, constants)
    read(wire.KernelTypes.Int, _scalars, wire.Int.int_val)
    read(wire.KernelTypes.Bool, _scalars, wire.Bool.bool_val)
    read(wire.KernelTypes.Double, _scalars, wire.Double.double_val)
    read(wire.KernelTypes.IntList, _tuples, wire.IntList.items)
    read(wire.KernelTypes.TensorList, _tuples, wire.TensorList.items)
    read(wire.KernelTypes.OptionalTensorList, _present_items, wire.OptionalTensorList.items)
    return values


def _tensors(tables: Tables, constants: dict[int, int]) -> Iterator[PlannedTensor]:
    rank, sizes = tables.numbers(wire.Tensor.sizes)
    check_shapes(rank, sizes)
    is_planned, places = tables.table(wire.Tensor.allocation_info)
    addresses = zip(
        _scalars(places, wire.AllocationDetails.memory_id),
        _scalars(places, wire.AllocationDetails.memory_offset_high),
        _scalars(places, wire.AllocationDetails.memory_offset_low),
        strict=True,
    )
    has_extra, extra = tables.table(wire.Tensor.extra_tensor_info)
    extras = zip(
        _texts(extra, wire.ExtraTensorInfo.fully_qualified_name),
        _scalars(extra, wire.ExtraTensorInfo.location),
        strict=True,
    )
    for code, shape, order, dynamism, planned, buffer, is_named in zip(
        _scalars(tables, wire.Tensor.scalar_type),
        _split(rank, sizes),
        _tuples(tables, wire.Tensor.dim_order),
        _scalars(tables, wire.Tensor.shape_dynamism),
        is_planned,
        _scalars(tables, wire.Tensor.data_buffer_idx),
        has_extra,
        strict=True,
    ):
        address = None
        if planned:
            arena, high, low = next(addresses)
            address = arena, high << 32 | low
        is_constant = buffer > 0 and not planned
        position = constants.get(buffer) if is_constant else None
        key, location = next(extras) if is_named else ("", 0)
        described = DTYPES.get(code, f"type {code}"), shape, dynamism != 0, address, is_constant, order
        yield PlannedTensor(*described, position, buffer, key or None, location == _EXTERNAL)


def _instructions(plan: Tables, blobs: tuple[Extents, Extents]) -> list[Instruction]:
    _, chains = plan.tables(wire.ExecutionPlan.chains, 1, "chains in a method")
    _, tables = chains.tables(wire.Chain.instructions, limits.NODES, "instructions")
    _, operators = plan.tables(wire.ExecutionPlan.operators, limits.NODES, "operators")
    _, delegates = plan.tables(wire.ExecutionPlan.delegates, limits.NODES, "delegates")
    overloads = zip(_texts(operators, wire.Operator.name), _texts(operators, wire.Operator.overload), strict=True)
    kernels = [(f"{name}.{overload}".removesuffix("."), None) for name, overload in overloads]
    backends = list(zip(_texts(delegates, wire.BackendDelegate.id), _blobs(delegates, *blobs), strict=True))

    kinds = tables.scalar(wire.Instruction.instr_args_type)
    instructions = [Instruction(_CALLS.get(kind, f"call of kind {kind}")) for kind in kinds.tolist()]
    for kind, names, index, arguments in (
        (wire.InstructionArguments.KernelCall, kernels, wire.KernelCall.op_index, wire.KernelCall.args),
        (wire.InstructionArguments.DelegateCall, backends, wire.DelegateCall.delegate_index, wire.DelegateCall.args),
    ):
        calls = tables.where(kinds == kind).required(wire.Instruction.instr_args, "an instruction has no arguments")
        found = zip(
            np.flatnonzero(kinds == kind), _looked_up(names, calls, index), _tuples(calls, arguments), strict=True
        )
        for at, (name, blob), positions in found:
            instructions[at] = Instruction(_CALLS[kind], name, positions, blob)
    return instructions


def _blobs(delegates: Tables, inline: Extents, segments: Extents) -> Iterator[tuple[int, int] | None]:
    present, places = delegates.table(wire.BackendDelegate.processed)
    reference = wire.BackendDelegateDataReference
    found = zip(_scalars(places, reference.location), _scalars(places, reference.index), strict=True)
    for has_blob in present:
        if not has_blob:
            yield None
            continue
        is_segment, index = next(found)
        extents = segments if is_segment else inline
        if index >= len(extents):
            raise MalformedError("a delegate names a blob that it does not have")
        yield extents[index]


def _looked_up(items: list[Any], tables: Tables, index: Field) -> list[Any]:
    positions = _scalars(tables, index)
    if any(not 0 <= at < len(items) for at in positions):
        raise MalformedError("it names an operator, a delegate or a segment that it does not have")
    return [items[at] for at in positions]


def _scalars(tables: Tables, field: Field) -> list[Any]:
    return list(tables.scalar(field).tolist())


def _tuples(tables: Tables, field: Field) -> list[tuple[int, ...]]:
    return _split(*tables.numbers(field, limits.VALUES, "values"))


def _present_items(tables: Tables, field: Field) -> list[tuple[int, ...]]:
    return [tuple(at for at in items if at != -1) for items in _tuples(tables, field)]


def _split(lengths: Ints, elements: Ints) -> list[tuple[int, ...]]:
    remaining = iter(elements.tolist())
    return [tuple(islice(remaining, length)) for length in lengths.tolist()]


def _texts(tables: Tables, field: Field) -> list[str]:
    codes = tables.strings(field, pool := StringPool())
    texts = [*pool.texts(), ""]
    return [texts[code] for code in codes]
