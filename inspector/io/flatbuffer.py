"""FlatBuffers read column-wise: one NumPy gather fetches a field of many tables at once.

Every position is checked before it is read. Nothing here knows a schema.
"""

import mmap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

_MOST_ELEMENTS = 50_000_000


class Field(NamedTuple):
    """One field of a table, as its schema states it. `dtype` is a scalar's type, or that of a vector's elements."""

    slot: int
    dtype: str
    default: int = 0


class MalformedError(Exception):
    """The bytes are not a sound FlatBuffer."""


class LimitError(MalformedError):
    """They may be sound, but ask for too much."""


class Bytes:
    """A file's bytes, and a budget that stops shared vectors from multiplying a small file into a huge one."""

    # A writer that shares nothing stays under 1. Builders that pool equal vectors go somewhat over.
    MAX_EXPANSION = 4

    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data = data
        self._budget = self.MAX_EXPANSION * len(data)

    def gather(self, positions: Ints, dtype: str) -> NDArray[Any]:
        width = np.dtype(dtype).itemsize
        self.check(positions, width)
        # One element starts at every byte, so a position is an index and alignment does not matter.
        overlapping = np.ndarray((max(len(self.data) - width + 1, 0),), dtype, self.data, strides=(1,))
        return overlapping[positions]

    def check(self, starts: Ints, lengths: Ints | int) -> None:
        if not len(starts):
            return
        end = starts.max() + lengths if isinstance(lengths, int) else (starts + lengths).max()
        if starts.min() < 0 or end > len(self.data):
            raise MalformedError("an offset points outside the file")

    def follow(self, positions: Ints) -> Ints:
        return positions + self.gather(positions, "<u4").astype(np.int64)

    def spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise MalformedError(f"its vectors overlap, and describe over {self.MAX_EXPANSION} times the file's size")


class StringPool:
    """Numbers the distinct byte strings of a file."""

    def __init__(self) -> None:
        self.codes: dict[bytes, int] = {}

    def add(self, file: Bytes, starts: Ints, lengths: Ints) -> NDArray[np.int32]:
        """The codes of the strings at these places, which are in the file's order."""
        edges = np.column_stack([starts, starts + lengths]).ravel()
        if (edges[1:] < edges[:-1]).any():
            raise MalformedError("two strings overlap")
        # To Arrow, the file is an array of each string and the gap after it. It hashes them with no object for each.
        buffers = [None, pa.py_buffer(edges), pa.py_buffer(file.data)]
        with_gaps = pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)
        encoded = with_gaps.take(np.arange(0, len(edges), 2)).dictionary_encode()
        codes = [self.codes.setdefault(text, len(self.codes)) for text in encoded.dictionary.to_pylist()]
        return np.array(codes, np.int32).take(np.asarray(encoded.indices, np.intp))

    def texts(self) -> list[str]:
        return [raw.decode(errors="replace") for raw in self.codes]


class Tables:
    """Many tables of one type."""

    def __init__(self, file: Bytes, positions: Ints) -> None:
        self.file = file
        self.positions = positions
        # Writers share vtables, so a million tables have a handful.
        self._layout, self._vtables = pd.factorize(positions - file.gather(positions, "<i4"), size_hint=64)
        self._vtable_sizes = file.gather(self._vtables, "<u2").astype(np.int64)
        file.check(self._vtables, self._vtable_sizes)
        if ((self._vtable_sizes < 4) | (self._vtable_sizes % 2 == 1)).any():
            raise MalformedError("a table has no valid layout")
        self._table_sizes = file.gather(self._vtables + 2, "<u2").astype(np.int64)

    def __len__(self) -> int:
        return len(self.positions)

    def where(self, chosen: Mask) -> "Tables":
        return Tables(self.file, self.positions[chosen])

    def scalar(self, field: Field) -> NDArray[Any]:
        present, positions = self._field(field, np.dtype(field.dtype).itemsize)
        if len(positions) == len(self):
            return self.file.gather(positions, field.dtype)
        column = np.full(len(self), field.default, field.dtype)
        column[present] = self.file.gather(positions, field.dtype)
        return column

    def table(self, field: Field) -> tuple[Mask, "Tables"]:
        """Which tables have the field, and the tables that it points to."""
        present, positions = self._field(field, 4)
        return present, Tables(self.file, self.file.follow(positions))

    def required(self, field: Field, what: str) -> "Tables":
        """The table that each one's field points to. `what` ends the sentence if one has none."""
        present, tables = self.table(field)
        if not present.all():
            raise MalformedError(what)
        return tables

    def has_field_after(self, field: Field) -> Mask:
        """Which tables were written with a schema that has a later field than this."""
        found: Mask = (self._vtable_sizes > 6 + 2 * field.slot)[self._layout]
        return found

    def vector(self, field: Field, most: int = _MOST_ELEMENTS, what: str = "elements") -> tuple[Ints, Ints]:
        """Each table's vector length (0 if absent), and the positions of all elements end to end."""
        width = np.dtype(field.dtype).itemsize
        present, positions = self._field(field, 4)
        starts, counts = self._extents(self.file.follow(positions), width)
        if counts.sum() > most:
            raise LimitError(f"describes {counts.sum():,} {what}, over the limit of {most:,}")
        lengths = np.zeros(len(self), np.int64)
        lengths[present] = counts
        elements = np.repeat(starts - (np.cumsum(counts) - counts) * width, counts)
        elements += np.arange(0, len(elements) * width, width)
        return lengths, elements

    def extents(self, field: Field) -> list[tuple[int, int]]:
        """Where each table's vector of bytes starts, and its length; (0, 0) if absent."""
        present, positions = self._field(field, 4)
        found = np.zeros((2, len(self)), np.int64)
        found[:, present] = self._extents(self.file.follow(positions), 1)
        return list(zip(*found.tolist(), strict=True))

    def numbers(self, field: Field, most: int = _MOST_ELEMENTS, what: str = "elements") -> tuple[Ints, NDArray[Any]]:
        """Each table's vector length, and all elements end to end."""
        lengths, elements = self.vector(field, most, what)
        return lengths, self.file.gather(elements, field.dtype)

    def tables(self, field: Field, most: int, what: str) -> tuple[Ints, "Tables"]:
        lengths, elements = self.vector(field, most, what)
        return lengths, Tables(self.file, self.file.follow(elements))

    def strings(self, field: Field, pool: StringPool) -> NDArray[np.int32]:
        """Each table's string or byte vector as its code in `pool`; -1 if absent."""
        present, positions = self._field(field, 4)
        if not len(positions):
            return np.full(len(self), -1, np.int32)
        vectors = self.file.follow(positions)
        order = np.argsort(-vectors, kind="stable")[::-1]  # quick, as a builder writes from the end backwards
        vectors = vectors[order]
        is_first = np.append(True, vectors[1:] != vectors[:-1])  # tables may share a string
        codes = pool.add(self.file, *self._extents(vectors[is_first], 1))
        column = np.full(len(self), -1, np.int32)
        column[np.flatnonzero(present)[order]] = codes[np.cumsum(is_first) - 1]
        return column

    def _field(self, field: Field, width: int) -> tuple[Mask, Ints]:
        entry = 4 + 2 * field.slot
        listed = entry < self._vtable_sizes
        offsets = np.zeros(len(self._vtables), np.int64)
        offsets[listed] = self.file.gather(self._vtables[listed] + entry, "<u2")
        if ((offsets > 0) & ((offsets < 4) | (offsets + width > self._table_sizes))).any():
            raise MalformedError("a field lies outside its table")
        if not offsets.any():
            return np.zeros(len(self), bool), self.positions[:0]
        if (offsets == offsets[0]).all():
            return np.ones(len(self), bool), self.positions + offsets[0]
        offsets = offsets[self._layout]
        if offsets.all():
            return np.ones(len(self), bool), self.positions + offsets
        present = offsets > 0
        return present, (self.positions + offsets)[present]

    def _extents(self, vectors: Ints, width: int) -> tuple[Ints, Ints]:
        counts = self.file.gather(vectors, "<u4").astype(np.int64)
        self.file.check(vectors + 4, counts * width)
        self.file.spend(int(counts.sum()) * width)
        return vectors + 4, counts
