"""`locate`: puts a model on a target, searches it, and keeps the captures."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from inspector.accuracy.diagnosis.findings import Findings
from inspector.accuracy.judging.policy import Allowed, Policy, Precision
from inspector.dump import Dump
from inspector.exceptions import public, worded
from inspector.locating.search import Search
from inspector.models.deploying import AnyModel, deploy, quiet_export
from inspector.models.running import TIMEOUT, Pace
from inspector.progress import counter
from inspector.results import Diagnosis
from inspector.runtimes.captures.capture import Capture
from inspector.runtimes.captures.writing import SearchFolder
from inspector.targets.runner import Target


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
    signature: str | None = None,
) -> Diagnosis:
    """Finds the layer at which a model goes wrong on a target, also inside a delegate. The model is left as it is.

    Args:
        model: a module, quantized or not, or an ExportedProgram; the path of an .onnx or a .tflite file; or an
            onnx.ModelProto, or a .tflite file's bytes.
        inputs: a tensor, a tuple of arguments, a dictionary of keywords, or a pair of those two; or a list with one of
            those a run. For a file, also an .npz file or Polygraphy's JSON.
        on: one of `inspector.targets`, or any function from an ExportedProgram, an onnx.ModelProto or a .tflite
            file's bytes to a function of the inputs.
        folder: where to keep the captures, one subfolder each, in place of those of an earlier search.
        allowed, precision: as for `Dump.diagnose`.
        timeout: the seconds that the target may take to compile the model, and to make each run.
        signature: which of a .tflite file's to run, if the inputs fit several.
    """
    return Diagnosis(*located(model, inputs, on, folder, allowed, precision, timeout, signature))


@quiet_export()
def located(
    model: AnyModel,
    inputs: Any,
    target: Target,
    folder: str | os.PathLike[str] | None,
    allowed: Allowed,
    precision: Precision,
    timeout: float,
    signature: str | None = None,
) -> tuple[Findings, Dump]:
    # What is wrong with the options is said before any work is done.
    pace = Pace(timeout)
    Policy.stated(allowed, precision)
    kept = None if folder is None else SearchFolder(Path(folder).expanduser())
    captures: list[Capture] = []
    with counter("locating", "capture") as count:

        def made(capture: Capture) -> None:
            count()
            if kept:
                captures.append(capture)

        deployment = deploy(model, inputs, target, pace, signature=signature)
        found = Search(deployment, pace, allowed, precision, made).run()
    findings, notes = found.best.findings, found.notes
    if kept:
        saved = kept.save(captures, found.best.capture)
        notes.append(f"The capture that was diagnosed is in {saved}.")
    rows = findings.rows
    if hint := worded(", from the diagnosis's dump", "" if kept else ", from the capture that --output keeps"):
        rows = rows.assign(remedy=rows["remedy"].mask(rows["points_to_repro"], rows["remedy"].astype(str) + hint))
    return replace(findings, notes=[*findings.notes, *notes], rows=rows), Dump(found.best.session)
