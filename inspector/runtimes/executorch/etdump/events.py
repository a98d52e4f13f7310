"""A dump's content as columns: what the reader hands to every later stage.

`position` numbers all events in file order. Text columns are codes into `Events.strings`.
A code, an instruction or an identifier that is absent is `MISSING`.
"""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inspector.numerics.names import element_bytes
from inspector.runtimes.executorch.etdump.schema import ScalarType, ValueType

MISSING = -1

Column = NDArray[Any]

VALUE_KINDS = tuple(re.sub(r"(?<=.)(?=[A-Z])", "_", kind.name).lower() for kind in ValueType)  # such as "tensor_list"


@dataclass(frozen=True)
class TensorRef:
    """A logged tensor, without its bytes."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        return self.numel * element_bytes(self.dtype)


Logged = TensorRef | list[TensorRef] | int | float | bool | None


@dataclass(frozen=True)
class RunData:
    name: str
    bundled_input: int | None
    allocators: tuple[str, ...]
    start: int
    stop: int


@dataclass(frozen=True)
class SpanColumns:
    """Profile events."""

    position: Column
    name: Column
    instruction: Column
    delegate_number: Column
    delegate_text: Column
    metadata: Column
    start: Column
    end: Column


@dataclass(frozen=True)
class ValueColumns:
    """Debug events. `tensor_count` says how many rows of `Tensors` are each one's."""

    position: Column
    name: Column
    instruction: Column
    delegate_number: Column
    delegate_text: Column
    kind: Column
    is_output: Column
    integer: Column
    real: Column
    tensor_count: Column


@dataclass(frozen=True)
class TensorColumns:
    """Logged tensors in file order. `rank` says how many entries of `sizes` and `strides` are each one's."""

    dtype: Column
    offset: Column
    rank: Column
    sizes: Column
    strides: Column


@dataclass(frozen=True)
class AllocationColumns:
    position: Column
    allocator: Column
    size: Column


DTYPES = {member.value: member.name.lower() for member in ScalarType}  # under torch's names
DTYPE_CODES = {name: code for code, name in DTYPES.items()}

# The element types that the runtime's writer knows. Any other leaves the dump malformed.
LOGGABLE = frozenset(["uint8", "int8", "int16", "int32", "int64", "float32", "float64", "bool", "bits16", "uint16"])


class Events:
    def __init__(
        self,
        name: str,
        blocks: list[RunData],
        spans: SpanColumns,
        values: ValueColumns,
        tensors: TensorColumns,
        allocations: AllocationColumns,
        strings: list[str],
        metadata: list[bytes],
    ) -> None:
        self.name = name
        self.blocks = blocks
        self.spans = spans
        self.values = values
        self.tensors = tensors
        self.allocations = allocations
        self.strings = strings
        self.metadata = metadata
        self.doubts: list[str] = []
        self.malformed = False  # the events were found without their lists, and some values are missing
        self.salvage: str | None = None  # what became of a malformed dump, in words
        self._first_tensor = np.concatenate([[0], np.cumsum(values.tensor_count)])
        self._first_size = np.concatenate([[0], np.cumsum(tensors.rank)])

    def named(self, codes: Column, *names: str) -> NDArray[np.bool_]:
        """Which of a text column's entries are among `names`."""
        return np.array([*(text in names for text in self.strings), False]).take(codes)

    def value(self, row: int) -> Logged:
        """What a row of `values` logged."""
        tensors = [self._tensor(index) for index in range(self._first_tensor[row], self._first_tensor[row + 1])]
        match value_kind(self.values.kind[row]):
            case "tensor":
                return tensors[0]
            case "tensor_list":
                return tensors
            case "int":
                return int(self.values.integer[row])
            case "bool":
                return bool(self.values.integer[row])
            case "float" | "double":
                return float(self.values.real[row])
        return None

    def tensor_layouts(self, rows: slice) -> bytes:
        """The types and shapes that some rows of `values` logged, in a form that is quick to compare."""
        first, last = self._first_tensor[rows.start], self._first_tensor[rows.stop]
        sizes = self.tensors.sizes[self._first_size[first] : self._first_size[last]]
        return self.tensors.dtype[first:last].tobytes() + self.tensors.rank[first:last].tobytes() + sizes.tobytes()

    def _tensor(self, index: int) -> TensorRef:
        dims = slice(self._first_size[index], self._first_size[index + 1])
        code = int(self.tensors.dtype[index])
        return TensorRef(
            dtype=DTYPES.get(code, f"type {code}"),
            shape=tuple(self.tensors.sizes[dims].tolist()),
            strides=tuple(self.tensors.strides[dims].tolist()),
            offset=int(self.tensors.offset[index]),
        )


def value_kind(code: int) -> str:
    return VALUE_KINDS[code] if 0 <= code < len(VALUE_KINDS) else f"kind {code}"


def flatten(values: list[Logged]) -> list[TensorRef | int | float | bool | None]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def elapsed(start: Column, end: Column) -> NDArray[np.float64]:
    """Ticks from `start` to `end`. A 32-bit counter may have wrapped once; any other step back is NaN."""
    ticks = end - start
    backwards = np.flatnonzero(end < start)
    result: NDArray[np.float64] = ticks.astype(np.float64)
    result[backwards] = np.where(start[backwards] <= 0xFFFFFFFF, ticks[backwards] & 0xFFFFFFFF, np.nan)
    return result
