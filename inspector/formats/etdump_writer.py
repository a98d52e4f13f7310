"""Writes a dump with the flatbuffers package. Slot numbers are field positions in schema/etdump.fbs."""

from typing import BinaryIO

import flatbuffers
import numpy as np
import torch

from inspector.formats.etdump import IDENTIFIER
from inspector.formats.events import DTYPE_CODES, VALUE_KINDS, TensorRef
from inspector.numerics.names import dtype_name

_ALIGNMENT = 64
_PROFILE_EVENT, _DEBUG_EVENT = 0, 2
# For each type of number: its kind, its table's slot in a Value, and the type of that table's field.
_NUMBERS = {bool: ("bool", 6, "Bool"), int: ("int", 3, "Int64"), float: ("double", 5, "Float64")}
_TABLE = "UOffsetTRelative"

Loggable = TensorRef | bool | int | float | None


class DumpWriter:
    """Events stay in memory until `finish`. Tensors go straight to the buffer."""

    def __init__(self, buffer: BinaryIO) -> None:
        self._buffer = buffer
        self._builder = flatbuffers.Builder()
        self._builder.ForceDefaults(True)
        self._events: list[int] = []
        self._runs: list[int] = []

    def store(self, tensor: torch.Tensor) -> TensorRef | None:
        """None if a dump has no name for its element type."""
        if (dtype := dtype_name(tensor.dtype)) not in DTYPE_CODES:
            return None
        stored = (tensor.int_repr() if tensor.is_quantized else tensor).detach().resolve_conj().resolve_neg().cpu()
        self._buffer.write(bytes(-self._buffer.tell() % _ALIGNMENT))
        offset = self._buffer.tell() if stored.numel() else -1
        flat = torch.empty(stored.shape, dtype=stored.dtype).copy_(stored) if 1 in stored.shape else stored.contiguous()
        self._buffer.write(flat.view(-1).view(torch.uint8).numpy().data if stored.numel() else b"")
        return TensorRef(dtype, tuple(flat.shape), flat.stride(), offset)

    def value(self, instruction: int | None, value: Loggable) -> None:
        """Outside any instruction, it is one of the run's outputs."""
        kind, payload = "null", []
        if isinstance(value, TensorRef):
            sizes, strides = (self._builder.CreateNumpyVector(np.array(v, "<i8")) for v in (value.shape, value.strides))
            layout = (1, _TABLE, sizes), (2, _TABLE, strides), (3, "Int64", value.offset)
            kind, payload = "tensor", [(1, _TABLE, self._table((0, "Int8", DTYPE_CODES[value.dtype]), *layout))]
        elif value is not None:
            kind, slot, width = _NUMBERS[type(value)]
            payload = [(slot, _TABLE, self._table((0, width, value)))]
        if instruction is None:
            payload.append((7, _TABLE, self._table((0, "Bool", True))))
        entry = self._table((0, "Int8", VALUE_KINDS.index(kind)), *payload)
        chain = (1 << 64) - 1 if instruction is None else 0
        self._add(_DEBUG_EVENT, (0, "Uint64", chain), (1, "Int32", instruction or 0), (2, _TABLE, entry))

    def span(self, instruction: int | None, name: str, start: int, end: int, metadata: bytes | None = None) -> None:
        self._add(
            _PROFILE_EVENT,
            (0, _TABLE, self._builder.CreateSharedString(name, errors="backslashreplace")),
            (1, "Int32", -1 if instruction is None else 0),
            (2, "Int32", instruction or 0),
            *([(5, _TABLE, self._builder.CreateByteVector(metadata))] if metadata else []),
            (6, "Uint64", start),
            (7, "Uint64", end),
        )

    def end_run(self) -> None:
        name, events = self._builder.CreateSharedString("Execute"), self._vector(self._events)
        self._runs.append(self._table((0, _TABLE, name), (3, _TABLE, events)))
        self._events = []

    def finish(self) -> bytes:
        self._builder.FinishSizePrefixed(self._table((1, _TABLE, self._vector(self._runs))), IDENTIFIER)
        return bytes(self._builder.Output())

    def _add(self, kind: int, *fields: tuple[int, str, object]) -> None:
        self._events.append(self._table((kind, _TABLE, self._table(*fields))))

    def _table(self, *fields: tuple[int, str, object]) -> int:
        """Each field is its slot, its type as the builder names it, and its value."""
        self._builder.StartObject(1 + max(slot for slot, _, _ in fields))
        for slot, kind, value in fields:
            getattr(self._builder, f"Prepend{kind}Slot")(slot, value, 0)
        return int(self._builder.EndObject())

    def _vector(self, tables: list[int]) -> int:
        self._builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            self._builder.PrependUOffsetTRelative(table)
        return int(self._builder.EndVector())
