"""Finds the files of one capture in a folder or a zip file: by content where they have a signature, else by name."""

from contextlib import suppress
from pathlib import Path, PurePath

from inspector.exceptions import InspectorError
from inspector.io import limits
from inspector.io.archives import ZIP_ERRORS, open_zip
from inspector.io.source import Source, is_hidden
from inspector.io.tensor_files import SUFFIXES
from inspector.runtimes.captures.layout import is_capture
from inspector.runtimes.executorch.etdump.console_log import has_snippet
from inspector.runtimes.executorch.etdump.reader import is_dump
from inspector.runtimes.executorch.etrecord.record import MARKER, is_record
from inspector.runtimes.executorch.program.reader import is_data_file, is_program

_HEAD = 4096  # the bytes that a file is known by


class Folder:
    def __init__(self, name: str, files: dict[PurePath, Source]) -> None:
        """`files` are by their paths within it. Those nearest its top win."""
        self.name = name
        self._found: dict[str | None, dict[PurePath, Source]] = {}
        for path, source in sorted(files.items()):
            if not is_hidden(path):
                self._found.setdefault(_role(path, source), {})[path] = source

    @classmethod
    def at(cls, path: Path, depth: int = 3) -> "Folder":
        files: dict[PurePath, Source] = {}
        for pattern in ("*", "*/*", "*/*/*")[:depth]:
            found = list(path.glob(pattern))
            if pattern != "*" and len(found) > limits.FILES:
                raise InspectorError(
                    f"{path}: has no dump at its top, and over the limit of {limits.FILES:,} files below; "
                    "give the folder that has the dump"
                )
            for file in found:
                with suppress(InspectorError):  # folders, and what cannot be read
                    files[file.relative_to(path)] = Source.at(file, "file", unpack=False)
            if (folder := cls(str(path), files)).all("dump"):
                break
        return folder

    @classmethod
    def in_zip(cls, source: Source) -> "Folder | None":
        """None unless it is a zip file, and not a record."""
        if source.head(2) != b"PK" or is_record(source) or is_capture(source):
            return None
        try:
            with source.open() as file, open_zip(file, source.name, max(limits.UNPACKED_BYTES, source.size)) as archive:
                members = [member for member in archive.infolist() if not member.is_dir()]
                if MARKER in archive.namelist():
                    return None
                if len(members) > limits.FILES:
                    raise InspectorError(f"{source.name}: has over the limit of {limits.FILES:,} files; unzip it first")
                files = {
                    PurePath(member.filename): Source.spooled(f"{source.name}/{member.filename}", archive.open(member))
                    for member in members
                }
        except ZIP_ERRORS as error:
            raise InspectorError(f"{source.name}: a zip file that cannot be read ({error}); copy it again") from None
        # As in a folder on disk, the search ends at the first level that has a dump.
        depths = [len(path.parts) for path in cls(source.name, files)._found.get("dump", ())]  # noqa: SLF001
        if len(set(depths)) > 1:
            files = {path: file for path, file in files.items() if len(path.parts) <= min(depths)}
        return cls(source.name, files)

    def find(self, role: str) -> Source | None:
        """The folder's "dump", "record", "buffer" or "inputs", if it has one."""
        files = self._found.get(role, {})
        if role == "buffer":  # with several and no name to go by, none is found; timings need none
            files = files or self._found.get("bytes", {})
            if len(files) > 1:
                files = {
                    path: file
                    for path, file in files.items()
                    if "debug" in path.name.lower() or "buffer" in path.name.lower()
                }
        if len(files) > 1:
            names = " and ".join(map(str, list(files)[:5]))
            raise InspectorError(f"{self.name}: {names} could each be the {role}; give the path of the one you mean")
        return next(iter(files.values())).unpacked() if files else None

    def all(self, role: str) -> list[Source]:
        """Every file that could be the "dump", "record", "program", "data", "buffer" or "inputs", still packed."""
        return list(self._found.get(role, {}).values())

    def logs(self) -> tuple[list[Source], dict[str, str]]:
        """The console logs that hold a dump, and what is wrong with each file that might if it could be read."""
        logs, unreadable = [], {}
        for source in (*self.all("text"), *self.all("bytes")):
            try:
                if has_snippet(unpacked := source.unpacked()):
                    logs.append(unpacked)
            except InspectorError as error:
                unreadable[source.name] = str(error)
        return logs, unreadable


def roles_in_zip(path: Path) -> set[str | None]:
    """What a zip file brings with it, judged by its members' first bytes. Loading it reports any damage."""
    with suppress(InspectorError, *ZIP_ERRORS), path.open("rb") as file:
        archive = open_zip(file, str(path), max(limits.UNPACKED_BYTES, path.stat().st_size))
        names = [name for name in archive.namelist()[: limits.FILES] if not is_hidden(PurePath(name))]
        return {_role(PurePath(name), Source.named(name, archive.open(name).read(_HEAD))) for name in names}
    return set()


def _role(path: PurePath, source: Source) -> str | None:
    path = PurePath(path.name.lower().removesuffix(".gz"))
    head = b""
    with suppress(InspectorError):  # an unreadable file matters only if its name gives it a role
        head = source.unpacked_head(_HEAD)
    if is_dump(head):
        return "dump"
    if is_record(Source.named("", head)) or is_capture(Source.named("", head)):
        return "record"
    if is_program(head) or path.suffix == ".pte":
        return "program"
    if is_data_file(head):
        return "data"
    # Names still count, so that an empty or cut file is reported as that and not as missing.
    if path.suffix in (".etdp", ".etdump"):
        return "dump"
    if path.suffix == ".etrecord" or path.stem == "etrecord":
        return "record"
    if path.suffix in SUFFIXES:
        return "inputs" if path.stem == "inputs" else None
    if path.name.startswith(("input", "output")) and path.suffix == ".bin":
        return None
    if path.suffix == ".bin":
        return "buffer"
    # Headerless bytes may be a buffer under any name, unless they are a program's data, a picture or an archive.
    if head.startswith((b"PK", b"\x89PNG", b"\xff\xd8\xff", b"\x7fELF", b"%PDF")) or head[4:6] in (b"ET", b"BP", b"FT"):
        return None
    return "text" if path.suffix in (".log", ".txt") or head.count(0) < 8 else "bytes"
