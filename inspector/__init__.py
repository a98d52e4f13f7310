"""Debug models on devices: open the dump of a run, and find what is wrong or slow.

The names in `__all__` are public. Everything else in the package may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inspector import extend, plot
    from inspector.dump import Dump
    from inspector.exceptions import InspectorError, InspectorWarning
    from inspector.loading import load
    from inspector.results.diagnosis import Diagnosis

__all__ = ["Diagnosis", "Dump", "InspectorError", "InspectorWarning", "extend", "load", "plot"]

# Imported on first use: torch and matplotlib cost seconds, and timings need neither.
_HOMES = {
    "Diagnosis": "results.diagnosis",
    "Dump": "dump",
    "InspectorError": "exceptions",
    "InspectorWarning": "exceptions",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return __all__
