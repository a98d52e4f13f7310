"""The rows of the error table: each logged output against the reference."""

from dataclasses import asdict
from typing import Any

import pandas as pd
import torch

from inspector.analysis.evidence import Evidence, Key
from inspector.analysis.judging.judge import Judgement, Ruling
from inspector.formats.buffer import can_inflate
from inspector.formats.graph import Origin
from inspector.mapping.links import CPU, kernel_op, modules_behind
from inspector.mapping.slots import Slot
from inspector.numerics.blocks import as_tensor
from inspector.numerics.metrics import measure
from inspector.numerics.names import COMPARED, METRIC_TYPES, METRICS
from inspector.replay.interpreter import Unknown

_LABELS = (
    *("run", "instruction", "iteration", "debug_handle", "node", "output", "op", "kind"),
    *("module", "modules", "source", "backend", "shape", "dtype"),
)
_JUDGED = {"introduced": "float64", "allowed": "float64", "faulty": "boolean"}


def as_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=[*_LABELS, "status", *METRICS, *_JUDGED])
    return table.astype({"debug_handle": "Int64", **METRIC_TYPES, **_JUDGED})


class Comparer:
    """Watches a replay of the reference, and compares what the device logged as it goes by."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._outcomes: dict[Key, dict[str, Any]] = {}

    def observe(self, name: str, iteration: int, expected: Any) -> None:
        if (name, iteration) in self._evidence.logged:
            self.compare((name, iteration), self._evidence.device(name, iteration), expected)

    def compare(self, key: Key, actual: Any, expected: Any) -> None:
        self._outcomes[key] = outcome(actual, expected)

    def row(self, slot: Slot, judgement: Judgement) -> dict[str, Any]:
        key = self._evidence.key(slot)
        found = self._outcomes.get(key) if key else None
        ruling = ruling_of(self._evidence, slot, judgement)
        judged = {name: getattr(ruling, name) for name in _JUDGED}
        return labels(self._evidence, slot) | (found or {"status": _why_not(self._evidence, slot)}) | judged


def ruling_of(evidence: Evidence, slot: Slot, judgement: Judgement) -> Ruling:
    key = evidence.key(slot)
    return judgement.rulings[key] if key in judgement.rulings else Ruling(reason=_why_not(evidence, slot))


def outcome(actual: Any, expected: Any) -> dict[str, Any]:
    """The status of one comparison and, if it could be made, its metrics."""
    if unknown := next((side for side in (expected, actual) if isinstance(side, Unknown)), None):
        return {"status": unknown.reason}
    if not all(isinstance(side, torch.Tensor | int | float) for side in (actual, expected)):
        return {"status": "not a tensor or a number"}
    actual, expected = as_tensor(actual), as_tensor(expected)
    if actual.shape != expected.shape:
        return {"status": f"shape differs: the reference is {list(expected.shape)}"}
    return {"status": COMPARED, **asdict(measure(actual, expected))}


def labels(evidence: Evidence, slot: Slot) -> dict[str, Any]:
    node, link, step = slot.node, slot.link, slot.step
    fused = link.main if link else None  # it goes by its own name, and its main operator's place
    origin = fused.origin if fused else node.origin if node else link.origin if link else Origin()
    return {
        "run": evidence.run.number,
        "instruction": step.instruction,
        "iteration": step.iteration,
        "debug_handle": node.handle if node else evidence.plan.method.kernels.get(step.instruction),
        "node": node and node.name,
        "output": slot.output,
        "op": node.op if node and not (fused and step.kernel) else step.kernel and kernel_op(step.kernel),
        "kind": "delegate" if slot.is_delegate else "kernel",
        "module": origin.module,
        "modules": modules_behind(evidence.graph, link, slot.value) if link else [],
        "source": origin.source,
        "backend": (link and link.backend) if slot.is_delegate else CPU,
        "shape": slot.tensor and slot.tensor.shape,
        "dtype": slot.tensor and slot.tensor.dtype,
    }


def _why_not(evidence: Evidence, slot: Slot) -> str:
    if slot.value is None:
        return "node uncertain" if slot.link and not slot.link.certain else "no node in the graph"
    if slot.tensor is None:
        return "not logged"
    if not can_inflate(slot.tensor):
        return "unknown element type"
    if evidence.logged[slot.value, slot.step.iteration] is not slot:
        return "computed again by a later instruction"
    return "not reached by the reference"
