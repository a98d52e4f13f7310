"""Runs a small model on a target, and tells whether that is right, wrong in a known way, or neither."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from inspector.accuracy.diagnosis.causes import UNKNOWN
from inspector.accuracy.judging.policy import Precision
from inspector.exceptions import InspectorError
from inspector.ir.experiment import is_same_failure
from inspector.ir.finding import KERNEL
from inspector.ir.graph import ATEN, ONNX
from inspector.ir.part import Part
from inspector.ir.trace import loaded
from inspector.ir.unknown import Unknown
from inspector.locating.budget import Budget
from inspector.locating.step import Outcome, Step
from inspector.models.deploying import deploy
from inspector.numerics.magnitudes import errors_of
from inspector.render.part_files import as_onnx, as_tflite
from inspector.render.part_source import UnwritableError, part_source
from inspector.targets.runner import Target

# A run has the same fault as another if it is this many times nearer to that than to the reference, and is right if it
# is so much nearer to the reference.
_NEARER = 10
_BEYOND_ROUNDING = 10  # a script's tolerance, in allowed errors
_WIDEST_TOLERANCE = 0.1


@dataclass(frozen=True)
class Subject:
    """A model in any form that `locate` takes."""

    model: Any
    inputs: Any
    signature: str | None = None

    @classmethod
    def of(cls, part: Part) -> "Subject | None":
        """None if it cannot be made a model."""
        if not part.outputs or any(value is None or isinstance(value, Unknown) for value in part.values.values()):
            return None
        try:
            if part.graph.operators == ATEN:
                source, weights = part_source(part)
                exec(source, scope := {"torch": torch})  # what is tried is what a script will hold
                return cls(scope["Part"](weights).eval(), tuple(part.inputs.values()))  # type: ignore[operator]
            if part.graph.operators == ONNX:
                return cls(as_onnx(part), part.inputs)
            content, inputs = as_tflite(part)
            return cls(content, tuple(inputs.values()))
        except (UnwritableError, NotImplementedError):
            return None


@dataclass(frozen=True)
class Trial:
    step: Step | None  # None if the subject could not be tried on that target

    @property
    def failure(self) -> str | None:
        return self.step.failure if self.step else None

    def fails_as(self, failure: str) -> bool:
        return self.failure is not None and is_same_failure(failure, self.failure)

    @property
    def is_wrong(self) -> bool:
        return self.step is not None and not self.failure and self.step.outcome is Outcome.FOUND

    def is_like(self, faulty: "Trial") -> bool:
        if faulty.failure:
            return self.fails_as(faulty.failure)
        if faulty.has_sound_outputs:
            return self.is_wrong
        return self._has_results and _distance(self.results, faulty.results) * _NEARER <= min(faulty.error, 1)

    def is_cured_of(self, faulty: "Trial") -> bool:
        if faulty.failure:
            return self._has_results
        if faulty.has_sound_outputs:
            return self._has_results and not self.is_wrong
        return self._has_results and _distance(self.results, faulty.expected) * _NEARER <= min(faulty.error, 1)

    @property
    def cause(self) -> tuple[str, str] | None:
        """A module that was judged as a whole has operators here, and those can be varied."""
        assert self.step is not None
        rows = self.step.findings.rows
        known = rows[(rows["stage"] == KERNEL) & (rows["cause"] != UNKNOWN)]
        return (known["cause"].iloc[0], known["evidence"].iloc[0]) if len(known) else None

    @property
    def tolerance(self) -> float:
        """Well above its rounding, and well below its fault."""
        assert self.step is not None
        if self.failure:  # which left no result to tell its rounding by
            return _WIDEST_TOLERANCE
        return min(self.error / 2, _BEYOND_ROUNDING * self.step.widest_bound, _WIDEST_TOLERANCE)

    @property
    def _has_results(self) -> bool:
        return self.step is not None and not self.failure

    @property
    def has_sound_outputs(self) -> bool:
        """Then its fault is in what it writes to a buffer or an input, and the outputs tell nothing."""
        assert self.step is not None
        return bool(self.step.capture.runs[0].graph.writes or not self.error) and self.error <= self.step.widest_bound

    @cached_property
    def results(self) -> list[Any]:
        assert self.step is not None
        return [loaded(output) for run in self.step.capture.runs for output in run.outputs]

    @cached_property
    def expected(self) -> list[Any]:
        assert self.step is not None
        return self.step.expected_outputs

    @cached_property
    def error(self) -> float:
        return _distance(self.results, self.expected)


def tried(subject: Subject | None, target: Target, budget: Budget, work: str, precision: Precision) -> Trial:
    """A precision that is stated by name is of no use here, since a part has other names."""
    pace, step = budget.start(work), None
    if subject is not None:
        with suppress(InspectorError), warnings.catch_warnings(action="ignore"):
            deployment = deploy(subject.model, subject.inputs, target, pace, signature=subject.signature)
            step = Step(deployment.first, frozenset(), None, None if isinstance(precision, Mapping) else precision)
    if step and step.failure:
        budget.check(work)
    return Trial(step)


def _distance(ours: list[Any], theirs: list[Any]) -> float:
    """The largest error of any output over that output's largest value. Another type or shape is infinitely far."""
    distances = [0.0]
    for one, other in zip(ours, theirs, strict=False):
        if not torch.is_tensor(other) or not other.numel():
            continue
        if one.shape != other.shape:
            return math.inf
        error, size = float(errors_of(one, other).max()), float(other.double().abs().nan_to_num(0, 0, 0).max())
        distances.append(error / size if size else math.inf if error else 0.0)
    return max(distances)
