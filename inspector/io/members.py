"""Reads the members of a record or a saved capture. Only tensors need torch."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from inspector.exceptions import InspectorError
from inspector.io.archives import ZIP_ERRORS, open_zip, read_member
from inspector.io.source import Source


class ZipMembers:
    """The members of a zip file that holds a model. The file is open only while one is read."""

    def __init__(self, source: Source, remedy: str) -> None:
        """`remedy` is for a damaged file."""
        self.source, self._remedy = source, remedy
        with self._archive() as archive:
            self.names = frozenset(archive.namelist())

    def read(self, member: str) -> bytes:
        with self._archive() as archive:
            return read_member(archive, member)

    def tensors(self, member: str) -> Any:
        """What `torch.save` or a pickle stored there, or None. It is mapped from the file where it can be."""
        from inspector.io.mapped_weights import map_weights

        if member not in self.names:
            return None
        with self._archive() as archive, self.source.open() as file:
            mapped = map_weights(file, archive, member)
        return self.copied_tensors(member) if mapped is None else mapped

    def copied_tensors(self, member: str) -> Any:
        from inspector.io.pickles import load_tensors

        data = self.read(member) if member in self.names else b""
        return load_tensors(data, f"{self.source.name}: member {member}") if data else None

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with self.source.open() as file, open_zip(file, self.source.name) as archive:
                yield archive
        except ZIP_ERRORS as error:
            raise InspectorError(f"{self.source.name}: damaged or cut short ({error}); {self._remedy}") from None
