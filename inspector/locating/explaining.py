"""Has each finding of a search explained by experiment, and puts what was learnt into its capture."""

from dataclasses import replace

import pandas as pd

from inspector.accuracy.diagnosis.findings import Findings
from inspector.ir.experiment import Experiment
from inspector.ir.finding import EXPORT, KERNEL, OUTPUT, PRECISION, TIME_LIMIT, Finding, Place
from inspector.ir.graph import Origin
from inspector.locating.budget import OutOfTimeError
from inspector.locating.experiments import Experiments
from inspector.locating.step import Step

_MOST_FINDINGS = 4  # each costs several compilations
# These were found by running the model after that very step.
_STEPS_OF_CAUSES = {"tracing": "export", "quantizer pass": "quantizer"}
_REPORT = "write this layer another way, or keep it off the target; report it with the test that repro writes"


def explained(best: Step, experiments: Experiments) -> tuple[Step, tuple[Experiment, ...]]:
    """A failure gets its place too, so the step that is returned may be another."""
    found: list[Experiment] = []
    try:
        for number, run in enumerate(best.capture.runs):
            if run.failure and run.failure.cause != TIME_LIMIT:
                trace = best.session.recording.trace(number, tensors=False)
                if experiment := experiments.explain_failure(run.failure, trace):
                    best = _with_place(best, run.failure, experiment.place)
                    found.append(experiment)
                break
        for stage, run_number, place, cause in _faults(best.findings):
            if stage == EXPORT:
                found.append(Experiment(stage, place, _STEPS_OF_CAUSES.get(cause, "")))
            elif experiment := experiments.explain_fault(stage, place, best.session.recording.trace(run_number)):
                found.append(experiment)
    except OutOfTimeError:
        pass
    return best, tuple(found)


def _faults(findings: Findings) -> list[tuple[str, int, Place, str]]:
    """The first few, each in the first run that has it."""
    rows = (rows.astype(object).where(pd.notna, None).iloc[0] for rows in findings.grouped)
    faults = [
        (
            row["stage"],
            row["run"],
            Place(row["instruction"], row["node"], row["op"], Origin(row["module"])),
            row["cause"],
        )
        for row in rows
        if row["stage"] in (EXPORT, KERNEL, OUTPUT, PRECISION) and row["run"] is not None
    ]
    return faults[:_MOST_FINDINGS]


def _with_place(step: Step, failure: Finding, place: Place) -> Step:
    """Later runs that fail with the same words fail at the same place."""
    placed = replace(failure, place=place, remedy=_REPORT, points_to_repro=True)
    runs = [replace(run, failure=placed) if run.failure == failure else run for run in step.capture.runs]
    return replace(step, capture=replace(step.capture, runs=runs))
