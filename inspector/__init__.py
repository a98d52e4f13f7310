"""Debug models on devices: open the dump of a run, and find what is wrong or slow.

The names in `__all__` are public. Everything else in the package may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inspector import extend, plot, targets, testing
    from inspector.capturing.capture import capture
    from inspector.comparing.comparison import Comparison, assert_close, compare
    from inspector.comparing.tolerance import Tolerance
    from inspector.comparing.validation import validate
    from inspector.comparing.validations import Validations
    from inspector.dump import Dump, demo, load
    from inspector.exceptions import InspectorError, InspectorWarning
    from inspector.locating.locate import locate
    from inspector.regression import Diff, diff
    from inspector.reporting import Report, report
    from inspector.results import Closeup, Diagnosis

__all__ = [
    "Closeup",
    "Comparison",
    "Diagnosis",
    "Diff",
    "Dump",
    "InspectorError",
    "InspectorWarning",
    "Report",
    "Tolerance",
    "Validations",
    "assert_close",
    "capture",
    "compare",
    "demo",
    "diff",
    "extend",
    "load",
    "locate",
    "plot",
    "report",
    "targets",
    "testing",
    "validate",
]

# Imported on first use: torch and matplotlib cost seconds, and timings need neither.
_HOMES = {
    "Closeup": "results",
    "Comparison": "comparing.comparison",
    "Diagnosis": "results",
    "Diff": "regression",
    "Dump": "dump",
    "InspectorError": "exceptions",
    "InspectorWarning": "exceptions",
    "Report": "reporting",
    "Tolerance": "comparing.tolerance",
    "Validations": "comparing.validations",
    "assert_close": "comparing.comparison",
    "capture": "capturing.capture",
    "compare": "comparing.comparison",
    "demo": "dump",
    "diff": "regression",
    "load": "dump",
    "locate": "locating.locate",
    "report": "reporting",
    "validate": "comparing.validation",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return __all__
