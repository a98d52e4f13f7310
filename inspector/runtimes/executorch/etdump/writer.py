"""Writes a dump with the flatbuffers package."""

from typing import BinaryIO

import flatbuffers
import numpy as np
import torch

from inspector.io.flatbuffer import Field
from inspector.numerics.layouts import to_bytes
from inspector.numerics.names import dtype_name
from inspector.runtimes.executorch.etdump import schema as wire
from inspector.runtimes.executorch.etdump.events import DTYPE_CODES, TensorRef

_ALIGNMENT = 64
# For each type of number: its kind, the field of a Value that holds its table, and that table's field.
_NUMBERS = {
    bool: (wire.ValueType.Bool, wire.Value.bool_value, wire.Bool.bool_val),
    int: (wire.ValueType.Int, wire.Value.int_value, wire.Int.int_val),
    float: (wire.ValueType.Double, wire.Value.double_value, wire.Double.double_val),
}

Loggable = TensorRef | bool | int | float | None


class _Offset(int):
    """Where the builder has put a table, a vector or a string."""


class DumpWriter:
    """Events stay in memory until `finish`. Tensors go straight to the buffer."""

    def __init__(self, buffer: BinaryIO) -> None:
        self._buffer = buffer
        self._builder = flatbuffers.Builder()
        self._builder.ForceDefaults(True)
        self._events: list[_Offset] = []
        self._runs: list[_Offset] = []

    def store(self, tensor: torch.Tensor) -> TensorRef | None:
        """None if a dump has no name for its element type."""
        if (dtype := dtype_name(tensor.dtype)) not in DTYPE_CODES:
            return None
        stored = (tensor.int_repr() if tensor.is_quantized else tensor).detach().resolve_conj().resolve_neg().cpu()
        self._buffer.write(bytes(-self._buffer.tell() % _ALIGNMENT))
        offset = self._buffer.tell() if stored.numel() else -1
        flat = torch.empty(stored.shape, dtype=stored.dtype).copy_(stored) if 1 in stored.shape else stored.contiguous()
        self._buffer.write(to_bytes(flat).numpy().data if stored.numel() else b"")
        return TensorRef(dtype, tuple(flat.shape), flat.stride(), offset)

    def value(self, instruction: int | None, value: Loggable) -> None:
        """Outside any instruction, it is one of the run's outputs."""
        entry: dict[Field, float] = {wire.Value.val: wire.ValueType.Null}
        if isinstance(value, TensorRef):
            entry = {wire.Value.val: wire.ValueType.Tensor, wire.Value.tensor: self._tensor(value)}
        elif value is not None:
            kind, holder, number = _NUMBERS[type(value)]
            entry = {wire.Value.val: kind, holder: self._table({number: value})}
        if instruction is None:
            entry[wire.Value.output] = self._table({wire.Bool.bool_val: True})
        event: dict[Field, float] = {
            wire.DebugEvent.chain_index: (1 << 64) - 1 if instruction is None else 0,
            wire.DebugEvent.instruction_id: instruction or 0,
            wire.DebugEvent.debug_entry: self._table(entry),
        }
        self._events.append(self._table({wire.Event.debug_event: self._table(event)}))

    def span(self, instruction: int | None, name: str, start: int, end: int, metadata: bytes | None = None) -> None:
        event: dict[Field, float] = {
            wire.ProfileEvent.name: self._string(name),
            wire.ProfileEvent.chain_index: -1 if instruction is None else 0,
            wire.ProfileEvent.instruction_id: instruction or 0,
            wire.ProfileEvent.start_time: start,
            wire.ProfileEvent.end_time: end,
        }
        if metadata:
            event[wire.ProfileEvent.delegate_debug_metadata] = _Offset(self._builder.CreateByteVector(metadata))
        self._events.append(self._table({wire.Event.profile_event: self._table(event)}))

    def end_run(self) -> None:
        name, events = self._string("Execute"), self._vector(self._events)
        self._runs.append(self._table({wire.RunData.name: name, wire.RunData.events: events}))
        self._events = []

    def finish(self) -> bytes:
        root = self._table({wire.ETDump.run_data: self._vector(self._runs)})
        self._builder.FinishSizePrefixed(root, wire.IDENTIFIER)
        return bytes(self._builder.Output())

    def _tensor(self, tensor: TensorRef) -> _Offset:
        fields: dict[Field, float] = {
            wire.Tensor.scalar_type: DTYPE_CODES[tensor.dtype],
            wire.Tensor.offset: tensor.offset,
        }
        for field, numbers in ((wire.Tensor.sizes, tensor.shape), (wire.Tensor.strides, tensor.strides)):
            fields[field] = _Offset(self._builder.CreateNumpyVector(np.array(numbers, field.dtype)))
        return self._table(fields)

    def _table(self, fields: dict[Field, float]) -> _Offset:
        self._builder.StartObject(1 + max(field.slot for field in fields))
        for field, value in fields.items():
            kind = "UOffsetTRelative" if isinstance(value, _Offset) else np.dtype(field.dtype).name.capitalize()
            getattr(self._builder, f"Prepend{kind}Slot")(field.slot, value, field.default)
        return _Offset(self._builder.EndObject())

    def _string(self, text: str) -> _Offset:
        return _Offset(self._builder.CreateSharedString(text, errors="backslashreplace"))

    def _vector(self, tables: list[_Offset]) -> _Offset:
        self._builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            self._builder.PrependUOffsetTRelative(table)
        return _Offset(self._builder.EndVector())
