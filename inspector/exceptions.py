"""What the package raises and warns with when the input, not the code, is at fault."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from numbers import Integral
from typing import ParamSpec, TypeVar

_listeners: ContextVar[tuple[list[str], ...]] = ContextVar("listeners", default=())
_is_command: ContextVar[bool] = ContextVar("is_command", default=False)
_PACKAGE = os.path.dirname(__file__) + os.sep

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class InspectorError(Exception):
    """Input that cannot be used. The message names the file, the cause and the remedy."""


class InspectorWarning(UserWarning):
    """An answer was given, but with a doubt that its reader should know."""


def warn(message: str) -> None:
    for heard in _listeners.get():
        heard.append(message)
    warnings.warn(message, InspectorWarning, stacklevel=_depth_of_caller())


def _depth_of_caller() -> int:
    """A warning shows a line, and it should be the user's."""
    frame, depth, outermost = inspect.currentframe(), 0, 0
    while frame:
        if frame.f_code.co_filename.startswith(_PACKAGE):
            outermost = depth
        frame, depth = frame.f_back, depth + 1
    return outermost + 1


@contextmanager
def heard_warnings() -> Iterator[list[str]]:
    """Gathers what this thread warns of within the block, whatever the filters do with it."""
    heard: list[str] = []
    token = _listeners.set((*_listeners.get(), heard))
    try:
        yield heard
    finally:
        _listeners.reset(token)


def public(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For what users call. An InspectorError's traceback then ends at their line, while a bug's stays whole.

    Its keyword-only arguments are checked here, before any work is done: that they are given by name, and that those
    declared as whole numbers are such.
    """
    declared = {name: function.__annotations__.get(name) for name in function.__kwdefaults__ or ()}
    counts = {name for name, kind in declared.items() if kind in (int, "int")}
    optional_counts = {name for name, kind in declared.items() if kind in (int | None, "int | None")}
    signature = inspect.getfullargspec(inspect.unwrap(function))

    @wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        try:
            if signature.kwonlyargs and not signature.varargs and (surplus := arguments[len(signature.args) :]):
                options = ", ".join(f"{name}=" for name in signature.kwonlyargs)
                raise InspectorError(
                    f"{function.__name__}() was given {described(surplus[0])} with no name; give it as one of {options}"
                )
            for name, value in keywords.items():
                if name in counts or (name in optional_counts and value is not None):
                    _require_whole_number(name, value)
            return function(*arguments, **keywords)
        except InspectorError as error:
            error.__traceback__, error.__suppress_context__ = None, True
            raise

    return call


def _require_whole_number(name: str, value: object) -> None:
    if not isinstance(value, Integral):
        raise InspectorError(f"{name}= was given {described(value)}; give a whole number, such as {name}=1")


def described(value: object) -> str:
    """A wrong argument, for a message. Only a string or a number is short enough to quote."""
    if isinstance(value, str):
        return f"the string {value!r}"
    return repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"


@contextmanager
def as_command() -> Iterator[None]:
    """Within the block, messages name flags where they would name arguments."""
    token = _is_command.set(True)
    try:
        yield
    finally:
        _is_command.reset(token)


def worded(in_python: str, in_command: str) -> str:
    return in_command if _is_command.get() else in_python


def option(name: str) -> str:
    """An argument such as `tick_unit`, as the reader of a message would give it."""
    return worded(f"{name}=", f"--{name.replace('_', '-')}")
