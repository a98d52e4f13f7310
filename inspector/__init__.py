"""Debug models on devices: open the dump of a run, and find what is wrong or slow.

The names in `__all__` are public. Everything else in the package may change.
"""

import gc
import sys
from importlib import import_module
from types import ModuleType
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
    from inspector.prompting.prompt import Prompt
    from inspector.regression import Diff, diff
    from inspector.repairing.repair import repair
    from inspector.repairing.result import Repair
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
    "Prompt",
    "Repair",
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
    "repair",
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
    "Prompt": "prompting.prompt",
    "Repair": "repairing.result",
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
    "repair": "repairing.repair",
    "report": "reporting",
    "validate": "comparing.validation",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _HOMES:
        return getattr(_imported(_HOMES[name]), name)
    return _imported(name)


def _imported(module: str) -> ModuleType:
    """Importing pandas and torch makes a million objects that live to the end, so the collector waits meanwhile."""
    was_collecting, known = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        return import_module(f"{__name__}.{module}")
    finally:
        if len(sys.modules) > known and not gc.get_freeze_count():  # this makes them old, and spares two passes
            gc.freeze()
            gc.unfreeze()
        if was_collecting:
            gc.enable()


def __dir__() -> list[str]:
    return __all__
