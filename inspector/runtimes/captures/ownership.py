"""A capture replaces only the files that an earlier one wrote, and that nobody has changed since.

Neither a name nor a look inside can tell that: users copy a device's files over ours. So a folder has a list of them.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from inspector.exceptions import InspectorError
from inspector.io.writing import WholeFiles, make_folder
from inspector.runtimes.captures.layout import BUFFER, DUMP, INPUTS
from inspector.runtimes.folder import Folder

LEDGER = ".inspector-files"


class CaptureFolder:
    def __init__(self, path: Path, *more_roles: str) -> None:
        """Raises if `load` would take a file of the user's for the capture's dump, record, buffer or inputs."""
        self.path = path
        self._digests: dict[str, str] = {}
        self._earlier = self._unchanged_files()
        found = Folder.at(path, depth=1)
        for role in ("dump", "record", "buffer", "inputs", *more_roles):
            for source in found.all(role):
                self._check(Path(source.name).name)
        for name in (DUMP, BUFFER, INPUTS):
            self._check(name)

    @contextmanager
    def open(self, files: WholeFiles, name: str) -> Iterator[BinaryIO]:
        self._check(name)
        make_folder((self.path / name).parent)
        with files.open(self.path / name) as file:
            yield file
        self._digests[name] = _digest(Path(file.name))

    def digest(self, name: str) -> str:
        """Of a file that has just been written."""
        return self._digests[name]

    def finish(self, files: WholeFiles, dump: bytes) -> None:
        """Writes the dump and the list, and removes what is left of the earlier capture."""
        self._check(DUMP)
        make_folder(self.path)
        self._digests[DUMP] = hashlib.sha256(dump).hexdigest()
        for name in self._earlier - self._digests.keys():
            files.remove(self.path / name)
        files.write(self.path / LEDGER, json.dumps(self._digests, indent=1).encode())
        files.write(self.path / DUMP, dump)

    def clear(self, files: WholeFiles) -> None:
        for name in (*self._earlier, LEDGER):
            files.remove(self.path / name)

    def prune(self) -> None:
        """Removes the folders that have been left empty."""
        for folder in {(self.path / name).parent for name in self._earlier} - {self.path}:
            with suppress(OSError):
                folder.rmdir()
        with suppress(OSError):
            self.path.rmdir()

    def _check(self, name: str) -> None:
        path = self.path / name
        if name not in self._earlier and (path.exists() or path.is_symlink()):
            raise InspectorError(
                f"{path}: would be replaced, or taken for the capture's, and is not known to be an earlier capture's "
                "own; remove it, or choose another folder"
            )

    def _unchanged_files(self) -> set[str]:
        try:
            listed = dict(json.loads((self.path / LEDGER).read_bytes()))
        except (OSError, ValueError, TypeError):
            return set()
        return {
            name for name, digest in listed.items() if self._is_inside(name) and _digest(self.path / name) == digest
        }

    def _is_inside(self, name: object) -> bool:
        """The list may have come with a folder from elsewhere, so it must not reach out of this one."""
        if not isinstance(name, str) or PurePosixPath(name).is_absolute():
            return False
        path = self.path / name
        return path.is_file() and path.resolve() == self.path.resolve() / name


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
