"""What the package raises and warns with when the input, not the code, is at fault."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listeners: ContextVar[tuple[list[str], ...]] = ContextVar("listeners", default=())


class InspectorError(Exception):
    """Input that cannot be used. The message names the file, the cause and the remedy."""


class InspectorWarning(UserWarning):
    """An answer was given, but with a doubt that its reader should know."""


def warn(message: str) -> None:
    for heard in _listeners.get():
        heard.append(message)
    warnings.warn(message, InspectorWarning, stacklevel=2)


@contextmanager
def heard_warnings() -> Iterator[list[str]]:
    """Gathers what this thread warns of within the block, whatever the filters do with it."""
    heard: list[str] = []
    token = _listeners.set((*_listeners.get(), heard))
    try:
        yield heard
    finally:
        _listeners.reset(token)
