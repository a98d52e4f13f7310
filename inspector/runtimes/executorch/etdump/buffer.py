"""Inflates logged tensors from the debug buffer."""

import torch

from inspector.exceptions import InspectorError
from inspector.io import limits
from inspector.io.source import Source
from inspector.io.tensor_files import read_raw
from inspector.runtimes.executorch.etdump.events import DTYPES, TensorRef

# torch's quantized types need a scale, which a dump lacks, so they inflate as their stored integers.
_STORED_AS = {"qint8": "int8", "quint8": "uint8", "qint32": "int32", "quint4x2": "uint8", "quint2x4": "uint8"}


class DebugBuffer:
    """Each read returns a fresh copy, so memory holds only the tensors in use and the file is never touched."""

    def __init__(self, source: Source | None, dump_name: str, remedy: str | None = None) -> None:
        """`remedy` says where to get a buffer, if there is no `source`."""
        self._source = source
        self._dump_name = dump_name
        self._remedy = remedy or "give the buffer (debug.bin) that the same capture wrote"

    def check(self, refs: list[TensorRef]) -> None:
        """Raises unless the bytes of every tensor of a known type are there."""
        ends = [ref.offset + ref.nbytes for ref in refs if ref.numel and can_inflate(ref)]
        if not ends:
            return
        if self._source is None:
            raise InspectorError(
                f"{self._dump_name}: its tensors are in a debug buffer, and none was found; {self._remedy}"
            )
        if max(ends) > self._source.size:
            raise InspectorError(
                f"{self._source.name}: too short, {self._source.size:,} bytes where {self._dump_name} needs "
                f"{max(ends):,}; copy the whole buffer from the same capture"
            )
        if sum(ref.nbytes for ref in refs if can_inflate(ref)) > limits.EXPANSION * self._source.size:
            raise InspectorError(
                f"{self._dump_name}: its tensors overlap, and describe over {limits.EXPANSION} times the buffer's "
                "size; copy the dump again"
            )

    def read(self, ref: TensorRef) -> torch.Tensor:
        dtype = self._dtype(ref)
        reach = 1 + sum((size - 1) * stride for size, stride in zip(ref.shape, ref.strides, strict=True))
        if ref.numel and (ref.offset < 0 or min(ref.strides, default=0) < 0 or reach > ref.numel):
            raise InspectorError(
                f"{self._dump_name}: a tensor of shape {ref.shape}, strides {ref.strides} and offset {ref.offset} "
                "lies outside its own bytes; capture again with a debug buffer"
            )
        self.check([ref])
        if not ref.numel or self._source is None:
            return torch.empty(ref.shape, dtype=dtype)
        return torch.as_strided(read_raw(self._source, ref.offset, ref.numel, dtype), ref.shape, ref.strides)

    def _dtype(self, ref: TensorRef) -> torch.dtype:
        if not can_inflate(ref):
            raise InspectorError(f"{self._dump_name}: a tensor has the unknown element {ref.dtype}; update inspector")
        dtype: torch.dtype = getattr(torch, _STORED_AS.get(ref.dtype, ref.dtype))
        return dtype


def can_inflate(ref: TensorRef) -> bool:
    return ref.dtype in DTYPES.values()
