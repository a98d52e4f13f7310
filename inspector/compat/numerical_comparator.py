"""The distances of `Inspector.calculate_numeric_gap`, and the base of a user's own."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import pandas as pd

from inspector.compat.results import pair_metric

DebugHandle = tuple[int, ...]
# From the reference's handles and tensor to the device's.
IntermediateOutputMapping = dict[tuple[DebugHandle, Any], tuple[DebugHandle, Any]]
Names = dict[DebugHandle, list[str]]

_COLUMNS = (
    *("aot_debug_handle", "aot_ops", "aot_intermediate_output"),
    *("runtime_ops", "runtime_debug_handle", "runtime_intermediate_output", "gap"),
)


class NumericalComparatorBase(ABC):
    inspector: Any = None  # the Inspector that uses it

    def __init__(self, inspector: Any = None) -> None:
        self.inspector = inspector

    @property
    def _inspector(self) -> Any:
        """The name by which subclasses written for ExecuTorch reach it."""
        return self.inspector

    def preprocessing(self, mapping: IntermediateOutputMapping) -> IntermediateOutputMapping:
        """A subclass may change the pairs here, to dequantize or permute them."""
        return mapping

    @abstractmethod
    def element_compare(self, a: Any, b: Any) -> float:
        """The distance of the device's tensor `b` from the reference's `a`."""

    def compare(
        self,
        mapping: IntermediateOutputMapping,
        aot_debug_handle_to_op_names: Names,
        runtime_debug_handle_to_op_names: Names,
    ) -> pd.DataFrame:
        pairs = self.preprocessing(mapping)
        if not isinstance(pairs, dict):
            raise TypeError(f"preprocessing() gave a {type(pairs).__name__}; return a dict like the one it is given")
        if not all(_is_side(side) for pair in pairs.items() for side in pair):
            raise ValueError("preprocessing() must give keys and values of the form ((handle, ...), tensor)")
        rows = [
            (
                *(ours, _named(ours, aot_debug_handle_to_op_names), expected),
                *(_named(theirs, runtime_debug_handle_to_op_names), theirs, actual, self._gaps(expected, actual)),
            )
            for (ours, expected), (theirs, actual) in pairs.items()
        ]
        return pd.DataFrame(rows, columns=_COLUMNS)

    def _gaps(self, expected: Any, actual: Any) -> list[float]:
        sides = [side if isinstance(side, Sequence) else [side] for side in (expected, actual)]
        return [math.nan if a is None or b is None else self.element_compare(a, b) for a, b in zip(*sides, strict=True)]


class MSEComparator(NumericalComparatorBase):
    def element_compare(self, a: Any, b: Any) -> float:
        return pair_metric("mse", a, b)


class L1Comparator(NumericalComparatorBase):
    def element_compare(self, a: Any, b: Any) -> float:
        return pair_metric("l1", a, b)


class SNRComparator(NumericalComparatorBase):
    def element_compare(self, a: Any, b: Any) -> float:
        return pair_metric("snr_db", a, b)


def _is_side(side: Any) -> bool:
    match side:
        case (tuple(handles), _):
            return all(isinstance(handle, int) for handle in handles)
    return False


def _named(handles: DebugHandle, names: Names) -> list[str]:
    return list(names.get(handles) or (name for handle in dict.fromkeys(handles) for name in names.get((handle,), ())))
