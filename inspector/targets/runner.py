"""What a built-in target returns, and how it asks for its runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

from inspector.exceptions import InspectorError


@dataclass(frozen=True)
class Runner:
    """A function of the model's inputs that also names its backend, which decides how its results are judged."""

    function: Callable[..., Any]
    backend: str

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


Target = Callable[[Any], Callable[..., Any]]  # from a model, in its format's own terms, to a function of the inputs


def optional_module(name: str, extra: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise InspectorError(
            f'this target needs {name} ({error}); in a clone of inspector, run pip install ".[{extra}]"'
        ) from None
