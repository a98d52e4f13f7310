"""A file or bytes that is read on demand, under the name that messages call it by."""

import gzip
import io
import mmap
import os
import stat
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import IO, BinaryIO

from inspector.exceptions import InspectorError
from inspector.io import limits

Location = str | os.PathLike[str] | bytes | bytearray | memoryview

_CHUNK = 1 << 20
_GZIP = b"\x1f\x8b\x08"


def is_hidden(path: PurePath) -> bool:
    """Such as the ._ twin that macOS gives each file on another system's disk, or in an archive."""
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


class _TemporaryFile:
    """Lasts as long as this object. It is closed between uses, as Windows will not open an open one again."""

    def __init__(self, name: str) -> None:
        self._name = name
        with self._blaming_folder():
            descriptor, path = tempfile.mkstemp(prefix="inspector-")
        os.close(descriptor)
        self.path = Path(path)
        weakref.finalize(self, _remove, self.path)

    def append(self, chunk: bytes) -> None:
        with self._blaming_folder(), self.path.open("ab") as file:
            file.write(chunk)

    @contextmanager
    def _blaming_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InspectorError(
                f"{self._name}: cannot be unpacked into the temporary folder ({error.strerror}); "
                "free some space there, or name another folder in TMPDIR"
            ) from None


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


@dataclass(frozen=True)
class Source:
    name: str
    size: int
    _content: Path | bytes = field(repr=False)
    _modified: int = 0
    _temporary: object = None  # the file goes when this does

    @classmethod
    def named(cls, name: str, content: bytes) -> "Source":
        return cls(name, len(content), content)

    @classmethod
    def spooled(cls, name: str, stream: IO[bytes] | gzip.GzipFile) -> "Source":
        """What a stream unpacks to, in a temporary file unless it is small."""
        if len(chunk := stream.read(_CHUNK)) < _CHUNK:
            return cls.named(name, chunk)
        file, size = _TemporaryFile(name), 0
        while chunk:
            if (size := size + len(chunk)) > limits.UNPACKED_BYTES:
                raise InspectorError(
                    f"{name}: unpacks to over the limit of {limits.UNPACKED_BYTES >> 30} GiB; unpack it first"
                )
            file.append(chunk)
            chunk = stream.read(_CHUNK)
        return cls(name, size, file.path, file.path.stat().st_mtime_ns, file)

    @classmethod
    def at(cls, location: "Location | Source", role: str, unpack: bool = True) -> "Source":
        """`role` says what the file should be, such as "dump". A gzip file stands for what it holds."""
        if isinstance(location, Source):
            return location
        if unpack:
            return cls.at(location, role, unpack=False).unpacked()
        if isinstance(location, bytes | bytearray | memoryview):
            content = bytes(location)
            return cls(f"<{role} bytes>", len(content), content)
        if not isinstance(location, str | os.PathLike):
            raise InspectorError(f"the {role} is a {type(location).__name__}; give a path or bytes")
        path = Path(location).expanduser()
        try:
            status = path.stat()
        except OSError as error:
            raise InspectorError(f"{path}: {error.strerror}; check the path of the {role}") from None
        if not stat.S_ISREG(status.st_mode):
            raise InspectorError(f"{path}: not a regular file; give the path of the {role} itself")
        return cls(str(path), status.st_size, path.absolute(), status.st_mtime_ns)

    def open(self) -> BinaryIO:
        if isinstance(self._content, bytes):
            return io.BytesIO(self._content)
        try:
            status = self._content.stat()
            # A new capture into the same folder would otherwise pair old events with new tensors.
            if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
                raise InspectorError(f"{self.name}: changed since it was loaded; load the dump again")
            return self._content.open("rb")
        except OSError as error:
            raise InspectorError(f"{self.name}: {error.strerror}; make the file readable and load it again") from None

    def check_unchanged(self) -> None:
        self.open().close()

    def unpacked(self) -> "Source":
        if self.head(3) != _GZIP:
            return self
        with self._gunzipped() as stream:
            return Source.spooled(self.name, stream)

    def unpacked_head(self, count: int) -> bytes:
        if self.head(3) != _GZIP:
            return self.head(count)
        with self._gunzipped() as stream:
            return stream.read(count)

    @contextmanager
    def _gunzipped(self) -> Iterator[gzip.GzipFile]:
        try:
            with self.open() as file, gzip.open(file) as stream:
                yield stream
        except (OSError, EOFError, zlib.error) as error:
            raise InspectorError(f"{self.name}: a damaged or cut gzip file ({error}); copy it again") from None

    def head(self, count: int) -> bytes:
        with self.open() as file:
            return file.read(count)

    def map(self) -> bytes | mmap.mmap:
        if isinstance(self._content, bytes):
            return self._content
        with self.open() as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
