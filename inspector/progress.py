"""Progress bars, drawn only where a person is watching and only once the work has proved long."""

import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

QUIET_SECONDS = 1.0


@contextmanager
def status(label: str) -> Iterator[Callable[[str], None]]:
    """A line that says what is being done, and for how long. It gives a function that changes the words."""
    line = progress(itertools.count(), label, "")
    if not isinstance(line, tqdm):
        yield lambda label: None
        return
    line.bar_format, line.miniters, done = "{desc} [{elapsed}]", 0, threading.Event()

    def keep_drawing() -> None:
        while not done.wait(QUIET_SECONDS / 4):
            line.update(0)

    drawer = threading.Thread(target=copy_context().run, args=[keep_drawing], daemon=True)
    drawer.start()
    try:
        yield partial(line.set_description_str, refresh=False)
    finally:
        done.set()
        drawer.join()
        line.close()


def progress(items: Iterable[T], label: str, unit: str, total: int | None = None) -> Iterable[T]:
    options: dict[str, Any] = {"desc": label, "unit": unit, "total": total, "delay": QUIET_SECONDS, "leave": False}
    if "ipykernel" in sys.modules and sys.modules["IPython"].get_ipython():
        return tqdm(items, file=_NotebookLine(), position=0, ncols=80, **options)
    return tqdm(items, **options) if sys.stderr.isatty() else items


class _NotebookLine:
    """An output that each write replaces. A notebook would keep all that went to stderr, in red."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._output: Any = None

    def write(self, text: str) -> None:
        content = {"text/plain": text.strip()} if text.strip() else {}
        if self._output:
            self._output.update(content, raw=True)
        elif content:
            self._output = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
