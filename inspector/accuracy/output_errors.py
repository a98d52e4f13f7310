"""Holds a run's outputs against a stored test case, or else against the reference."""

from itertools import zip_longest

import pandas as pd

from inspector.accuracy.run_results import RunResults
from inspector.accuracy.tables import compared, output_table
from inspector.exceptions import InspectorError
from inspector.ir.inputs import leaves
from inspector.ir.trace import Trace
from inspector.numerics.metrics import identical


def output_errors(results: RunResults, run: int, case: int | None) -> pd.DataFrame:
    """A row for each output. With no `case`, the run's own stored test case is used if it has one."""
    recording, trace = results.recording, results.trace(run)
    outputs, (cases, _) = recording.outputs(run), recording.test_cases(run)
    if case is None:
        case = stored_case_of(results, trace)
    if case is None:
        return output_table(recording, run, outputs, results.accumulated(run).outputs, "replay")
    if not 0 <= case < len(cases):
        raise InspectorError(
            f"{recording.graph_name}: has {len(cases)} bundled test cases, and none numbered {case}; "
            "give the record of the bundled program that ran"
        )
    # Mutated inputs come first among a run's outputs, and a test case has only the model's own.
    expected = leaves(cases[case])
    mutated = max(len(outputs) - len(expected), 0)
    comparisons = [{"status": "not in the test case"}] * mutated
    comparisons += [compared(*sides) for sides in zip_longest(outputs[mutated:], expected)]
    return output_table(recording, run, outputs, comparisons, "bundled")


def stored_case_of(results: RunResults, trace: Trace) -> int | None:
    """The stored test case that a run names, or the first if the run had its inputs."""
    cases, first_inputs = results.recording.test_cases(trace.run)
    named = results.recording.runs[trace.run].test_case if cases else None
    if named is not None or not first_inputs:
        return named
    refuted = results.refuted(trace)
    same = (name not in refuted and identical(trace.given[name], value) for name, value in first_inputs.items())
    return 0 if all(same) else None
