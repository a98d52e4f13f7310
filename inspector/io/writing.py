"""Writes output files so that they appear whole or not at all, and never replace an input."""

import io
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from inspector.exceptions import InspectorError


class WholeFiles:
    """Files that replace the old ones together, and only if the `with` block ends well.

    A symbolic link stays, and the file that it points to is replaced. A pipe or a device is written to at once.
    """

    def __init__(self, spare: Iterable[str | None] = ()) -> None:
        """`spare` names the files being read. A zip file's members go by its path and their own."""
        places = (place for name in spare if name for place in [Path(name), *Path(name).parents])
        self._spare = [place for place in places if os.path.isfile(place)]
        self._partials: dict[Path, Path] = {}  # by the file that each will replace
        self._outdated: list[Path] = []

    def __enter__(self) -> "WholeFiles":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self._replace_old()
        finally:
            for partial in self._partials.values():
                with suppress(OSError):
                    partial.unlink()

    def write(self, path: Path, content: bytes | Iterable[bytes]) -> None:
        with self.open(path) as file:
            file.writelines([content] if isinstance(content, bytes) else content)

    def remove(self, path: Path) -> None:
        self._outdated.append(path)

    @contextmanager
    def open(self, path: Path) -> Iterator[BinaryIO]:
        """An error of the caller's own, such as a model's, passes through as it is."""
        with _blaming(path):
            raw = _WatchedFile(self._destination(path), "w")
        try:
            with io.BufferedWriter(raw) as file:
                yield file
        except Exception:
            if raw.failure is None:
                raise
            with _blaming(path):
                raise raw.failure from None

    def _destination(self, path: Path) -> Path | int:
        with suppress(FileNotFoundError):
            status = path.stat()
            if any(map(path.samefile, self._spare)):
                raise InspectorError(f"{path}: is one of the files being read; choose another name")
            if not stat.S_ISREG(status.st_mode):
                return path
            if os.path.samestat(status, os.fstat(1)):  # /dev/stdout, which the shell has sent to a file
                sys.stdout.flush()
                return os.dup(1)
        target = Path(os.path.realpath(path))
        return self._partials.setdefault(target, target.with_name(f".inspector-{secrets.token_hex(8)}.part"))

    def _replace_old(self) -> None:
        """Of several files the last goes first and comes back last, so that it never lies beside others' files."""
        last = list(self._partials)[-1:] if len(self._partials) > 1 else []
        for path, partial in self._partials.items():
            with suppress(OSError):  # there is no old file, or its file system has no modes
                shutil.copymode(path, partial)
        for path in (*last, *self._outdated):
            with _blaming(path):
                path.unlink(missing_ok=True)
        for path, partial in self._partials.items():
            with _blaming(path):
                partial.replace(path)


class _WatchedFile(io.FileIO):
    """Remembers why a write failed, since torch.save and others raise something else in its place."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            self.failure = error
            raise


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InspectorError(f"{path}: cannot be written ({error.strerror}); choose another place") from error


def write_whole(path: Path, content: bytes | Iterable[bytes], spare: Iterable[str | None] = ()) -> None:
    with WholeFiles(spare) as files:
        files.write(path, content)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InspectorError(f"{folder}: cannot be made ({error.strerror}); choose another place") from None


def write_new(folder: Path, contents: dict[str, bytes]) -> list[Path]:
    """For files that their reader goes on to edit, and that must therefore not be replaced."""
    paths = [folder / name for name in contents]
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise InspectorError(f"{taken[0]}: exists already; remove it, or choose another folder")
    make_folder(folder)
    with WholeFiles() as files:
        for path, content in zip(paths, contents.values(), strict=True):
            files.write(path, content)
    return paths
