"""Writes output files so that they appear whole or not at all, and never replace an input."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from inspector.exceptions import InspectorError


def write_whole(path: Path, content: bytes | Iterable[bytes], spare: Iterable[str | None] = ()) -> None:
    with whole_file(path, spare) as file:
        file.writelines([content] if isinstance(content, bytes) else content)


@contextmanager
def whole_file(path: Path, spare: Iterable[str | None] = ()) -> Iterator[BinaryIO]:
    """What is written takes the name `path` only if the block ends well."""
    # A zip file's members go by its path and their own.
    read = (place for name in spare if name for place in [Path(name), *Path(name).parents] if os.path.isfile(place))
    if path.exists() and any(map(path.samefile, read)):
        raise InspectorError(f"{path}: is one of the files being read; choose another name")
    partial = path.parent / f".{path.name}.{os.getpid()}.part"
    try:
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InspectorError(f"{path}: cannot be written ({error.strerror}); choose another place") from error


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InspectorError(f"{folder}: cannot be made ({error.strerror}); choose another place") from None


def write_new(folder: Path, files: dict[str, bytes]) -> list[Path]:
    """For files that their reader goes on to edit, and that must therefore not be replaced."""
    paths = [folder / name for name in files]
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise InspectorError(f"{taken[0]}: exists already; remove it, or choose another folder")
    make_folder(folder)
    for path, content in zip(paths, files.values(), strict=True):
        write_whole(path, content)
    return paths
