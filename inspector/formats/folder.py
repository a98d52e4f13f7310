"""Finds the files of one capture in a folder: by content where they have a signature, else by name."""

from pathlib import Path

from inspector.exceptions import InspectorError
from inspector.formats.etdump import is_dump
from inspector.formats.etrecord import is_record
from inspector.formats.source import Source
from inspector.formats.tensor_files import SUFFIXES


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._found: dict[str | None, list[Path]] = {}
        try:
            files = sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
        except OSError as error:
            raise InspectorError(f"{path}: {error.strerror}; give a folder that you can read") from None
        for file in files:
            self._found.setdefault(_role(file), []).append(file)

    def find(self, role: str) -> Path | None:
        """The folder's "dump", "record", "buffer" or "inputs", if it has one."""
        files = self._found.get(role, [])
        if role == "buffer" and len(files) > 1:  # with no name to go by, none is found; timings need none
            files = [file for file in files if "debug" in file.name.lower() or "buffer" in file.name.lower()]
        if len(files) > 1:
            names = " and ".join(file.name for file in files)
            raise InspectorError(f"{self._path}: {names} could each be the {role}; give the path of the one you mean")
        return files[0] if files else None


def _role(file: Path) -> str | None:
    suffix = file.suffix.lower()
    try:
        source = Source.at(file, "file")
        if is_dump(source.head(12)):
            return "dump"
        if is_record(source):
            return "record"
    except InspectorError:
        pass  # an unreadable file matters only if its name gives it a role, and is then reported on use
    # Names still count, so that an empty or cut file is reported as that and not as missing.
    if suffix in (".etdp", ".etdump"):
        return "dump"
    if suffix == ".etrecord" or file.stem.lower() == "etrecord":
        return "record"
    if suffix in SUFFIXES and file.stem.lower() == "inputs":
        return "inputs"
    return "buffer" if suffix == ".bin" and not file.name.lower().startswith(("input", "output")) else None
