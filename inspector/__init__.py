"""Debug models on devices: open the dump of a run, and find what is wrong or slow.

The names in `__all__` are public. Everything else in the package may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inspector import extend, plot, testing
    from inspector.comparing import assert_close, compare
    from inspector.dump import Dump
    from inspector.exceptions import InspectorError, InspectorWarning
    from inspector.loading import load
    from inspector.numerics.tolerance import Tolerance
    from inspector.results.comparison import Comparison
    from inspector.results.diagnosis import Diagnosis
    from inspector.results.diff import Diff
    from inspector.results.report import Report
    from inspector.workflows.capturing import capture
    from inspector.workflows.diffing import diff
    from inspector.workflows.reporting import report
    from inspector.workflows.validation import validate
    from inspector.workflows.validations import Validations

__all__ = [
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
    "diff",
    "extend",
    "load",
    "plot",
    "report",
    "testing",
    "validate",
]

# Imported on first use: torch and matplotlib cost seconds, and timings need neither.
_HOMES = {
    "Comparison": "results.comparison",
    "Diagnosis": "results.diagnosis",
    "Diff": "results.diff",
    "Dump": "dump",
    "InspectorError": "exceptions",
    "InspectorWarning": "exceptions",
    "Report": "results.report",
    "Tolerance": "numerics.tolerance",
    "Validations": "workflows.validations",
    "assert_close": "comparing",
    "capture": "workflows.capturing",
    "compare": "comparing",
    "diff": "workflows.diffing",
    "load": "loading",
    "report": "workflows.reporting",
    "validate": "workflows.validation",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return __all__
