"""What `inspector.report` returns."""

import html
import os
from pathlib import Path

from inspector.formats.writing import write_whole


class Report:
    """One self-contained page. A notebook shows it inline."""

    def __init__(self, page: str, read: list[str | None]) -> None:
        self._page, self._read = page, read

    def __repr__(self) -> str:
        return f"<Report of {len(self._page) / 1e6:.1f} MB; save() writes it>"

    def _repr_html_(self) -> str:
        frame = 'title="inspector report" sandbox="allow-scripts" style="width: 100%; height: 85vh; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self._page)}"></iframe>'

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as an HTML file, which opens offline."""
        write_whole(Path(path), self._page.encode(), spare=self._read)
