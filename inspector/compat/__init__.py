"""The interface of ExecuTorch 1.5.1's `executorch.devtools`, on our own stages. docs/compat.md lists what differs."""

from importlib import import_module
from typing import Any

from inspector.compat.events import Event, EventBlock, PerfData, TimeScale
from inspector.compat.inspector import Inspector
from inspector.compat.numerical_comparator import (
    DebugHandle,
    IntermediateOutputMapping,
    L1Comparator,
    MSEComparator,
    NumericalComparatorBase,
    SNRComparator,
)
from inspector.compat.results import calculate_cosine_similarity, calculate_mse, calculate_snr, compare_results

__all__ = [
    "DebugHandle",
    "Event",
    "EventBlock",
    "Inspector",
    "IntermediateOutputMapping",
    "L1Comparator",
    "MSEComparator",
    "NumericalComparatorBase",
    "PerfData",
    "SNRComparator",
    "TimeScale",
    "calculate_cosine_similarity",
    "calculate_mse",
    "calculate_snr",
    "compare_results",
]

# Scripts import these on the same line as Inspector. They belong to export, so they stay ExecuTorch's.
_HANDED_OVER = ("BundledProgram", "ETRecord", "generate_etrecord", "parse_etrecord")


def __getattr__(name: str) -> Any:
    if name not in _HANDED_OVER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("executorch.devtools"), name)
