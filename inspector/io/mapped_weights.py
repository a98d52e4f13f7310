"""Maps the tensors of a `torch.save` archive that lies, uncompressed, inside a record.

`torch.load(mmap=True)` takes only a whole file. A record does not align its members, so an element may straddle
two words; the replay copies such a tensor while an operator reads it.
"""

import io
import mmap
import pickle
import struct
import zipfile
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch

from inspector.io.archives import open_zip, read_member
from inspector.io.pickles import TensorUnpickler, check_contents, vet

_STORAGE_TYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_HEADER = struct.Struct("<26xHH")  # before a member's name and extra field; it ends in their lengths


class _Window(mmap.mmap):
    def seekable(self) -> bool:  # zipfile asks
        return True


def map_weights(file: BinaryIO, record: zipfile.ZipFile, member: str) -> Any:
    """None for anything but plain tensors in a sound archive. Those are for `load_tensors` to open or to refuse."""
    info = record.getinfo(member)
    if info.compress_type != zipfile.ZIP_STORED:
        return None
    with record.open(member) as stream:
        if stream.read(2) != b"PK":
            return None
        while stream.read(1 << 20):  # for the checksum: a damaged weight would pass for the device's fault
            pass
    try:
        start = _start(file, info)
        page = start - start % mmap.ALLOCATIONGRANULARITY
        window = _Window(file.fileno(), start + info.file_size - page, access=mmap.ACCESS_COPY, offset=page)
        content = _Unpickler(window).load()
        check_contents(content)
    except Exception:  # a pickle can raise anything, and bytes in memory have no file number
        return None
    return content


def _start(file: Any, info: zipfile.ZipInfo) -> int:
    file.seek(info.header_offset)
    return int(info.header_offset + _HEADER.size + sum(_HEADER.unpack(file.read(_HEADER.size))))


class _Unpickler(TensorUnpickler):
    def __init__(self, window: Any) -> None:
        self._window, archive = window, open_zip(window, "it", most=len(window))
        self._members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if read_member(archive, self._members["byteorder"].filename) != b"little":
            raise pickle.UnpicklingError("its bytes must be swapped")
        data = read_member(archive, self._members["data.pkl"].filename)
        vet(io.BytesIO(data))
        super().__init__(io.BytesIO(data))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.endswith("Storage"):
            return _STORAGE_TYPES[name.removesuffix("Storage")]
        return super().find_class(module, name)

    def persistent_load(self, saved: Any) -> Any:
        _, dtype, key, _, count = saved
        info = self._members[f"data/{key}"]
        if info.compress_type != zipfile.ZIP_STORED or info.file_size != count * dtype.itemsize:
            raise pickle.UnpicklingError("a storage is not stored whole")
        raw = torch.empty(0)
        if count:
            raw = torch.frombuffer(
                self._window, dtype=torch.uint8, count=info.file_size, offset=_start(self._window, info)
            )
        return SimpleNamespace(dtype=dtype, _untyped_storage=raw.untyped_storage())
