"""Holds the device against the reference, in which each error includes all those before it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from inspector.accuracy.reference import Reference, ReferenceValue
from inspector.accuracy.tables import Row, compared_as
from inspector.ir.graph import references
from inspector.ir.trace import INSIDE_DELEGATE, Observation, Trace, ValueKey, loaded
from inspector.numerics.layouts import shaped_like
from inspector.numerics.magnitudes import errors_of, widened
from inspector.numerics.names import dtype_name


@dataclass(frozen=True)
class Accumulated:
    """Each entry is a status and, if the two sides could be compared, their metrics."""

    observations: dict[int, Row]  # by position in the trace
    outputs: list[Row]
    nonfinite: dict[ValueKey, bool]  # where either side has NaN or Inf, whether the reference has all of the device's


class Accumulator:
    """Compares each of the reference's values as the replay passes it, so that none need be kept."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._rows: dict[int, Row] = {}
        self._nonfinite: dict[ValueKey, bool] = {}
        self._positions: dict[ValueKey, list[int]] = defaultdict(list)
        for position, observation in enumerate(trace.observations):
            if not observation.problem:
                self._positions[observation.key].append(position)

    def add(self, passing: ReferenceValue) -> None:
        for position in self._positions.get(passing.key, ()):
            observation = self._trace.observations[position]
            actual = loaded(observation.tensor)
            self._rows[position] = self._compared(observation, actual, passing.value)
            if self._rows[position].get("nonfinite"):
                self._nonfinite[passing.key] = shares_nonfinite(shaped_like(actual, passing.value), passing.value)

    def result(self, reference: Reference) -> Accumulated:
        trace = self._trace
        outputs = [
            compared_as(trace, next(references(result), ""), loaded(actual), expected)
            for result, actual, expected in zip(trace.graph.results, trace.outputs, reference.outputs, strict=False)
        ]
        return Accumulated(self._rows, outputs, self._nonfinite)

    def _compared(self, observation: Observation, actual: torch.Tensor, expected: Any) -> Row:
        name = observation.key[0]
        is_inside = observation.kind == INSIDE_DELEGATE
        if is_inside and not self._trace.graph.specs[name].admits(dtype_name(actual.dtype), actual.shape):
            return {"status": "needs a backend's transform"}
        return compared_as(self._trace, name, actual, expected)


def shares_nonfinite(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether the reference has each NaN or Inf that the device has, in the same element."""
    return not errors_of(actual, expected)[~widened(actual).isfinite()].any()
