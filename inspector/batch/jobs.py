"""Finds the dumps under a folder, each with the files that go with it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from inspector.exceptions import InspectorError
from inspector.io.source import is_hidden
from inspector.runtimes.captures.layout import is_capture
from inspector.runtimes.folder import Folder, roles_in_zip


@dataclass(frozen=True)
class Job:
    name: str  # its path below the root
    path: str
    record: str | None
    inputs: str | None
    files: tuple[str, ...]  # all that may be read
    problem: str | None = None
    program: str | None = None

    def stamp(self) -> str:
        """Changes when any of its files does."""
        marks = []
        for file in self.files:
            with suppress(OSError):
                status = os.stat(file)
                marks.append((file, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return repr(marks)


def find_jobs(root: Path, output: Path, shared: dict[str, str | None]) -> list[Job]:
    """`shared` has the record and the inputs of every dump, if the user named them."""
    if not root.is_dir():
        raise InspectorError(f"{root}: not a folder; give the one that holds the dumps' folders")
    stated = {role: str(Path(file).resolve()) for role, file in shared.items() if file}
    for role, file in stated.items():
        if not os.path.isfile(file):
            raise InspectorError(f"{file}: no such file; check the path of the {role}")
    jobs = list(_Walk(root.resolve(), output.resolve(), stated).jobs(root.resolve(), {}))
    if not jobs:
        raise InspectorError(f"{root}: has no dump anywhere in it; give the folder that holds the dumps' folders")
    return jobs


class _Walk:
    def __init__(self, root: Path, output: Path, stated: dict[str, str]) -> None:
        self._root, self._output, self._stated = root, output, stated

    def jobs(self, path: Path, above: dict[str, str]) -> Iterator[Job]:
        """A folder or zip file with no record, inputs or program of its own takes the nearest above it."""
        try:
            entries = sorted(entry for entry in path.iterdir() if not is_hidden(PurePath(entry.name)))
        except OSError as error:
            yield Job(self._name(path), str(path), None, None, (), f"{path}: {error.strerror}; make it readable")
            return
        folder, problem = Folder.at(path, depth=1), None
        for role in ("record", "inputs"):
            if len(found := folder.all(role)) > 1 and role not in self._stated:
                problem = f"{path}: several files could be the {role}; keep one"
            if found:
                above = above | {role: os.path.realpath(found[0].name)}
        if programs := folder.all("program"):  # of several, none is taken, and loading the folder says so
            above = above | {"program": os.path.realpath(programs[0].name) if len(programs) == 1 else ""}
        for link in (entry for entry in entries if not os.path.exists(entry)):
            yield Job(self._name(link), str(link), None, None, (), f"{link}: a link to nothing; mend or remove it")
        files = [entry for entry in entries if os.path.isfile(entry) and entry.suffix != ".parquet"]
        # A link back up would go round for ever.
        below = [
            entry for entry in entries if os.path.isdir(entry) and not self._loops(entry) and entry != self._output
        ]
        dumps = [Path(source.name) for source in folder.all("dump")] or _logs(folder)
        if len(dumps) == 1 or (not dumps and not below and (folder.all("buffer") or folder.all("inputs"))):
            yield self._job(path, above, files, problem)
        else:
            yield from (self._job(dump, above, [dump], problem) for dump in dumps)
        for archive in (file for file in files if file.suffix.lower() == ".zip"):
            own = roles_in_zip(archive)
            yield self._job(archive, {role: file for role, file in above.items() if role not in own}, [archive], None)
        if any(map(is_capture, folder.all("record"))):  # its graph and inputs are not those of the timings below it
            above = {role: file for role, file in above.items() if role == "program"}
        for entry in below:
            yield from self.jobs(entry, above)

    def _job(self, path: Path, above: dict[str, str], files: list[Path], problem: str | None) -> Job:
        shared = above | self._stated
        every = (*map(str, files), *shared.values())
        return Job(
            self._name(path),
            str(path),
            shared.get("record"),
            shared.get("inputs"),
            every,
            problem,
            shared.get("program") or None,
        )

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _loops(self, entry: Path) -> bool:
        return entry.is_symlink() and any(parent.resolve().is_relative_to(entry.resolve()) for parent in entry.parents)


def _logs(folder: Folder) -> list[Path]:
    logs, unreadable = folder.logs()
    return sorted(map(Path, [*(log.name for log in logs), *unreadable]))
