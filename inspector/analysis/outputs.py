"""A run's outputs against a bundled program's expected ones or, failing those, against the reference."""

from typing import Any

import pandas as pd
import torch

from inspector.analysis.errors import outcome
from inspector.analysis.evidence import INPUT_UNKNOWN, Collector
from inspector.analysis.inputs import leaves, recorded_inputs
from inspector.analysis.reference import Reference
from inspector.exceptions import InspectorError
from inspector.formats.runs import Run
from inspector.numerics.metrics import identical
from inspector.numerics.names import METRIC_TYPES, METRICS, dtype_name
from inspector.replay.interpreter import resolve


def output_table(
    collector: Collector, reference: Reference, run: Run, outputs: list[Any], case: int | None
) -> pd.DataFrame:
    plan = collector.mapper.plan(run)
    cases = collector.record.reference_outputs(plan.method)
    if case is None and cases:
        case = run.bundled_input
    if case is not None and not 0 <= case < len(cases):
        raise InspectorError(
            f"{collector.record.name}: has {len(cases)} bundled test cases, and none numbered {case}; "
            "give the record of the bundled program that ran"
        )
    expected: list[Any] = []
    if case is None:
        evidence = collector.evidence(run)
        final = reference.replay(evidence)
        expected = [resolve(result, final) for result in plan.graph.results]
        # The dump names no test case. A record's own inputs are the first case's, so they can vouch for it.
        recorded = recorded_inputs(collector.record, plan) if cases else None
        if recorded and all(
            final[name] is not INPUT_UNKNOWN and identical(final[name], value) for name, value in recorded.items()
        ):
            case = 0
    if case is not None:
        # Mutated inputs come first among a run's outputs, and a test case has only the model's own.
        bundled = leaves(cases[case])
        expected = [None] * (len(outputs) - len(bundled)) + bundled
    return output_rows(collector, run, outputs, expected, "replay" if case is None else "bundled")


def output_rows(
    collector: Collector, run: Run, outputs: list[Any], expected: list[Any], reference: str
) -> pd.DataFrame:
    if len(expected) != len(outputs):
        raise InspectorError(
            f"{collector.record.name}: expects {len(expected)} outputs, and run {run.number} logged {len(outputs)}; "
            "give the record saved by the export that made the program on the device"
        )
    rows = [
        {
            "run": run.number,
            "output": index,
            "reference": reference,
            "shape": tuple(actual.shape) if torch.is_tensor(actual) else (),
            "dtype": dtype_name(actual.dtype) if torch.is_tensor(actual) else type(actual).__name__,
            **({"status": "not in the test case"} if wanted is None else outcome(actual, wanted)),
        }
        for index, (actual, wanted) in enumerate(zip(outputs, expected, strict=True))
    ]
    columns = ["run", "output", "reference", "shape", "dtype", "status", *METRICS]
    return pd.DataFrame(rows, columns=columns).astype(METRIC_TYPES)
