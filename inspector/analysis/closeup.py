"""One output up close: both tensors, the wrong elements, and the operator's inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import pandas as pd
import torch

from inspector.analysis.diagnosis.causes import likely_cause
from inspector.analysis.diagnosis.patterns import Cause
from inspector.analysis.errors import Comparer, as_table
from inspector.analysis.evidence import Evidence, Key
from inspector.analysis.judging.judge import Judge, Judgement
from inspector.analysis.judging.scene import Scene
from inspector.analysis.judging.verdict import Verdict, errors_of
from inspector.analysis.reference import Reference
from inspector.exceptions import InspectorError
from inspector.formats.graph import Node
from inspector.numerics.blocks import numeric
from inspector.numerics.closeness import Closeness
from inspector.numerics.metrics import Metrics, measure
from inspector.numerics.names import COMPARED
from inspector.replay.operators import is_pointwise

Kept = TypeVar("Kept")

_MOST_INPUTS = 3


@dataclass(frozen=True)
class Contrast:
    actual: torch.Tensor
    expected: torch.Tensor
    wrong: torch.Tensor
    inputs: dict[str, torch.Tensor]  # those that line up with the output, element for element

    @classmethod
    def judged(cls, scene: Scene, verdict: Verdict) -> "Contrast":
        wrong = errors_of(scene.actual, scene.expected) > verdict.limit()
        return cls(scene.actual, scene.expected, wrong, _lined_up(scene))

    @cached_property
    def errors(self) -> torch.Tensor:
        return errors_of(self.actual, self.expected)

    def worst(self, count: int) -> pd.DataFrame:
        """The elements with the largest errors; 0 asks for all that differ."""
        errors = self.errors.flatten()
        differing = int((errors > 0).sum())
        return self._elements(errors.topk(min(count or differing, differing)).indices)

    def nonfinite(self, count: int) -> pd.DataFrame:
        """The device's first NaNs or, if it has none, its first infinities."""
        values = numeric(self.actual).flatten().double()
        places = (values.isnan() if values.isnan().any() else values.isinf()).nonzero().flatten()
        return self._elements(places[: count or None])

    def _elements(self, chosen: torch.Tensor) -> pd.DataFrame:
        sides = {"device": self.actual, "reference": self.expected, "error": self.errors, "wrong": self.wrong}
        sides |= self.inputs
        indices = torch.stack(torch.unravel_index(chosen, numeric(self.actual).shape or (1,)), -1).tolist()
        columns = {name: numeric(side).flatten()[chosen].tolist() for name, side in sides.items()}
        return pd.DataFrame({"index": indices, **columns})


@dataclass(frozen=True)
class Closeup:
    """What is expected is computed from the device's inputs or, if `accumulated`, from the model's."""

    row: "pd.Series[Any]"
    accumulated: bool
    contrast: Contrast
    metrics: Metrics
    cause: Cause | None


def hear(evidence: Evidence, judge: Judge, key: Key) -> tuple[Judgement, tuple[Scene, Verdict] | None]:
    """Judges the run, and keeps one output's scene."""
    kept = []

    def watch(scene: Scene, verdict: Verdict) -> None:
        if (scene.value, scene.slot.step.iteration) == key:
            kept.append((scene, verdict))

    return judge.judge(evidence, watch), kept[0] if kept else None


def contrasts(evidence: Evidence, judge: Judge, keys: set[Key], keep: Callable[[Contrast], Kept]) -> dict[Key, Kept]:
    """Judges the run, and holds of these outputs only what `keep` makes of each."""
    kept = {}

    def watch(scene: Scene, verdict: Verdict) -> None:
        if (key := (scene.value, scene.slot.step.iteration)) in keys:
            kept[key] = keep(Contrast.judged(scene, verdict))

    judge.judge(evidence, watch)
    return kept


def close_up(
    evidence: Evidence, judge: Judge, reference: Reference, key: Key, accumulated: bool, previous: Evidence | None
) -> Closeup:
    judgement, heard = hear(evidence, judge, key)
    comparer, replayed = Comparer(evidence), {}

    def observe(name: str, iteration: int, expected: Any) -> None:
        if (name, iteration) == key:
            comparer.observe(name, iteration, expected)
            replayed[key] = expected

    reference.replay(evidence, observe)
    row = as_table([comparer.row(evidence.logged[key], judgement)]).iloc[0]
    actual = evidence.device(*key)
    if actual is None or (row["status"] != COMPARED if accumulated else heard is None):
        reason = row["status"] if accumulated or key not in judgement.rulings else judgement.rulings[key].reason
        raise InspectorError(f"{row['node']} has no reference in run {row['run']}: {reason}; diagnose says what helps")
    if accumulated or heard is None:
        expected = replayed[key]
        wrong = Closeness.default(actual.dtype).mismatches(actual, expected)
        return Closeup(row, True, Contrast(actual, expected, wrong, {}), measure(actual, expected), None)
    scene, verdict = heard
    cause = likely_cause(scene, verdict, previous) if verdict.faulty else None
    return Closeup(row, False, Contrast.judged(scene, verdict), measure(actual, scene.expected), cause)


def _is_elementwise(node: Node) -> bool:
    # torch tags few activations as pointwise, and no quantizer.
    activations = ("gelu", "hardtanh", "leaky_relu", "elu", "hardswish", "hardsigmoid", "softplus", "_to_copy")
    return is_pointwise(node.op) or node.family in activations or node.op.endswith("quantize_per_tensor.default")


def _lined_up(scene: Scene) -> dict[str, torch.Tensor]:
    """The inputs of an element-wise operator, broadcast as it broadcasts them. Inside a delegate they are replayed."""
    if not _is_elementwise(scene.node):
        return {}
    inputs = {name: scene.recompute(value=name) for name in scene.node.inputs[:_MOST_INPUTS]}
    return {name: value.broadcast_to(scene.actual.shape) for name, value in inputs.items() if torch.is_tensor(value)}
