"""Progress bars, drawn only where a person is watching and only once the work has proved long."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

QUIET_SECONDS = 1.0


@contextmanager
def counter(label: str, unit: str) -> Iterator[Callable[[], object]]:
    """For work of unknown length. It gives a function to call after each unit."""
    ticks = (tick for tick in progress(itertools.count(), label, unit))
    next(ticks)
    with closing(ticks):
        yield partial(next, ticks)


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
