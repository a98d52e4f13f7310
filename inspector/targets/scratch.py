"""A temporary folder for what a target builds."""

import shutil
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path

from inspector.io.source import Source


class ScratchFolder:
    """Lasts as long as this object, or any source that it gave out."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="inspector-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def source(self, name: str) -> Source:
        return replace(Source.at(self.path / name, name, unpack=False), _temporary=self)

    @property
    def nbytes(self) -> int:
        """Of the files that are in it now."""
        return sum(file.stat().st_size for file in self.path.iterdir())
