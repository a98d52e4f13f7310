"""The error tables: each logged output, and each of the model's, against a reference."""

from dataclasses import asdict
from typing import Any

import pandas as pd
import torch

from inspector.accuracy.judging.check import Check
from inspector.exceptions import InspectorError
from inspector.ir.graph import outside_inputs
from inspector.ir.recording import Recording
from inspector.ir.trace import DELEGATE, Observation, Trace, ValueKey
from inspector.ir.unknown import Unknown
from inspector.ir.words import words_of
from inspector.numerics.blocks import as_tensor
from inspector.numerics.layouts import shaped_like
from inspector.numerics.metrics import measure
from inspector.numerics.names import COMPARED, METRIC_TYPES, METRICS, dtype_name

_LABELS = (
    *("run", "instruction", "iteration", "debug_handle", "node", "output", "op", "kind"),
    *("module", "modules", "source", "backend", "shape", "dtype"),
)
_JUDGED = {"introduced": "float64", "allowed": "float64", "faulty": "boolean"}
_NOT_REACHED = "not reached by the reference"

Row = dict[str, Any]


def compared(actual: Any, expected: Any) -> Row:
    """The status of one comparison and, if it could be made, its metrics."""
    if unknown := next((side for side in (expected, actual) if isinstance(side, Unknown)), None):
        return {"status": unknown.reason}
    if not all(isinstance(side, torch.Tensor | int | float) for side in (actual, expected)):
        return {"status": "not a tensor or a number"}
    actual, expected = as_tensor(actual), as_tensor(expected)
    if actual.shape != expected.shape:
        return {"status": f"shape differs: the reference is {list(expected.shape)}"}
    return {"status": COMPARED, **asdict(measure(actual, expected))}


def compared_as(trace: Trace, name: str, actual: Any, expected: Any) -> Row:
    """As `compared`, for a value of the trace's graph. In our own trace, a tensor of another type is never cast."""
    if not (trace.is_own and torch.is_tensor(actual)):
        return compared(actual, expected)
    spec = trace.graph.specs.get(name)
    if spec and spec.dtype != dtype_name(actual.dtype):
        return {"status": f"type differs: the reference is {spec.dtype}"}
    return compared(shaped_like(actual, expected), expected)


def error_growth(trace: Trace, accumulated: dict[int, Row]) -> dict[Observation, tuple[float, float]]:
    """For each compared output: the largest accumulated error among the logged values that it reads, and its own."""
    errors = {trace.observations[at]: row["rel_l2"] for at, row in accumulated.items() if row.get("rel_l2", -1) >= 0}
    by_value = {one.key[0]: error for one, error in errors.items()}
    growth = {}
    for one, error in errors.items():
        read = outside_inputs(trace.graph.upstream([one.key[0]], stop=by_value))
        growth[one] = max((by_value.get(name, 0.0) for name in read), default=0.0), error
    return growth


def error_table(trace: Trace, checks: dict[ValueKey, Check], accumulated: dict[int, Row]) -> pd.DataFrame:
    """A row for each of the trace's observations. `accumulated` has their comparisons by position."""
    return as_table([error_row(trace, one, checks, accumulated.get(at)) for at, one in enumerate(trace.observations)])


def as_table(rows: list[Row]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=[*_LABELS, "status", *METRICS, *_JUDGED])
    return table.astype({"debug_handle": "Int64", **METRIC_TYPES, **_JUDGED})


def error_row(trace: Trace, observation: Observation, checks: dict[ValueKey, Check], accumulated: Row | None) -> Row:
    check = check_of(trace, observation, checks)
    judged = {name: getattr(check, name) for name in _JUDGED}
    return labels(trace, observation) | (accumulated or {"status": observation.problem or _NOT_REACHED}) | judged


def check_of(trace: Trace, observation: Observation, checks: dict[ValueKey, Check]) -> Check:
    if trace.observed.get(observation.key) is observation and observation.key in checks:
        return checks[observation.key]
    return Check(unknown=Unknown(observation.problem or _NOT_REACHED))


def labels(trace: Trace, observation: Observation) -> Row:
    node, tensor = observation.node, observation.tensor
    return {
        "run": trace.run,
        "instruction": observation.instruction,
        "iteration": observation.iteration,
        "debug_handle": observation.debug_handle,
        "node": node and node.name,
        "output": observation.output,
        "op": observation.op,
        "kind": words_of(trace.graph).delegate if observation.kind == DELEGATE else observation.kind,
        "module": observation.origin.module,
        "modules": trace.modules_behind(observation),
        "source": observation.origin.source,
        "backend": observation.backend,
        "shape": tensor and tensor.shape,
        "dtype": tensor and tensor.dtype,
    }


def output_table(
    recording: Recording, run: int, outputs: list[Any], comparisons: list[Row], reference: str
) -> pd.DataFrame:
    if len(comparisons) != len(outputs):
        raise InspectorError(
            f"{recording.graph_name}: expects {len(comparisons)} outputs, and run {run} logged {len(outputs)}; "
            "give the record saved by the export that made the program on the device"
        )
    rows = [
        {
            "run": run,
            "output": index,
            "reference": reference,
            "shape": tuple(actual.shape) if torch.is_tensor(actual) else (),
            "dtype": dtype_name(actual.dtype) if torch.is_tensor(actual) else type(actual).__name__,
            **comparison,
        }
        for index, (actual, comparison) in enumerate(zip(outputs, comparisons, strict=True))
    ]
    columns = ["run", "output", "reference", "shape", "dtype", "status", *METRICS]
    return pd.DataFrame(rows, columns=columns).astype(METRIC_TYPES)
