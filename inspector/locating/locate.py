"""`locate`: puts a model on a target, searches it, and keeps the captures."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from inspector.accuracy.diagnosis.findings import Findings
from inspector.accuracy.judging.policy import Allowed, Policy, Precision
from inspector.dump import Dump
from inspector.exceptions import option, public, worded
from inspector.locating.budget import BUDGET, Budget
from inspector.locating.experiments import Experiments
from inspector.locating.explaining import explained
from inspector.locating.search import Search
from inspector.locating.step import Step
from inspector.locating.trials import Subject
from inspector.models.deploying import AnyModel, deploy, quiet_export
from inspector.models.running import TIMEOUT, Pace
from inspector.progress import status
from inspector.prompting.runs import captured
from inspector.results import Diagnosis
from inspector.runtimes.captures.capture import Capture
from inspector.runtimes.captures.writing import SearchFolder
from inspector.targets.runner import Target
from inspector.targets.toolchain import toolchains_used


@public
def locate(
    model: AnyModel,
    inputs: Any = None,
    *,
    on: Target,
    folder: str | os.PathLike[str] | None = None,
    allowed: Allowed = None,
    precision: Precision = None,
    timeout: float = TIMEOUT,
    budget: float = BUDGET,
    signature: str | None = None,
) -> Diagnosis:
    """Finds the layer at which a model goes wrong on a target, also inside a delegate. The model is left as it is.

    Args:
        model: a module, quantized or not, or an ExportedProgram; the path of an .onnx or a .tflite file; or an
            onnx.ModelProto, or a .tflite file's bytes.
        inputs: a tensor, a tuple of arguments, a dictionary of keywords, or a pair of those two; or a list with one of
            those a run. For a language model, a `Prompt`. For a file, also an .npz file or Polygraphy's JSON.
        on: one of `inspector.targets`, or any function from an ExportedProgram, an onnx.ModelProto or a .tflite
            file's bytes to a function of the inputs.
        folder: where to keep the captures, one subfolder each, in place of those of an earlier search.
        allowed, precision: as for `Dump.diagnose`.
        timeout: the seconds that the target may take to compile the model, and to make each run.
        budget: the seconds for the whole search. When they end, it gives what it has. The plain run is always made.
        signature: which of a .tflite file's to run, if the inputs fit several.
    """
    return Diagnosis(*located(model, inputs, on, folder, allowed, precision, timeout, budget, signature))


@quiet_export()
def located(
    model: AnyModel,
    inputs: Any,
    target: Target,
    folder: str | os.PathLike[str] | None,
    allowed: Allowed,
    precision: Precision,
    timeout: float,
    budget: float = BUDGET,
    signature: str | None = None,
) -> tuple[Findings, Dump]:
    # What is wrong with the options is said before any work is done.
    pace = Pace(timeout)
    Policy.stated(allowed, precision)
    kept = None if folder is None else SearchFolder(Path(folder).expanduser())
    captures: list[Capture] = []
    searched: list[tuple[Step, Capture]] = []  # one for each method
    notes: list[str] = []

    def search(model: AnyModel, inputs: Any, target: Target) -> Capture:
        with toolchains_used() as used:
            deployment = deploy(model, inputs, target, pace, signature=signature)
        found = Search(
            deployment, time_left, allowed, precision, captures.append if kept else lambda capture: None
        ).run()
        toolchain, whole = used[0] if len(used) == 1 else None, Subject(model, inputs, signature)
        best, experiments = explained(
            found.best, Experiments(deployment, toolchain, target, whole, time_left, precision)
        )
        best.session.recording.experiments = experiments
        notes.extend(note for note in found.notes if note not in notes)
        searched.append((best, replace(best.capture, experiments=experiments)))
        return searched[-1][1]

    with status("locating: the plain run") as say:
        time_left = Budget(budget, pace, lambda work: say(f"locating: {work}"))
        capture = captured(model, inputs, target, search)
        best, own = searched[0]
        shown = best if capture is own else Step(capture, frozenset(), allowed, precision)
        findings = best.findings.with_experiments(own.experiments) if len(searched) == 1 else shown.findings
    notes += [note for note in capture.notes if note not in findings.notes and note not in own.notes]
    if time_left.missed:
        notes.append(f"The search ran out of its {option('budget')} of {budget:g} s at: {time_left.missed}.")
    if kept:
        notes.append(f"The capture that was diagnosed is in {kept.save(captures, capture)}.")
    rows = findings.rows
    if hint := worded(", from the diagnosis's dump", "" if kept else ", from the capture that --output keeps"):
        rows = rows.assign(remedy=rows["remedy"].mask(rows["points_to_repro"], rows["remedy"].astype(str) + hint))
    return replace(findings, notes=[*findings.notes, *notes], rows=rows), Dump(shown.session)
