"""Imports the libraries that only some features need."""

from importlib import import_module
from types import ModuleType

from inspector.exceptions import InspectorError


def optional_module(name: str, extra: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise InspectorError(
            f'this needs {name} ({error}); in a clone of inspector, run pip install ".[{extra}]"'
        ) from None
