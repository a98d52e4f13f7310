"""`repair`: measures a model on a target, searches for the cheapest change that reaches a goal, and checks it."""

import math
import os
from numbers import Real
from typing import Any

import pandas as pd
import torch
from torch.export import ExportedProgram

from inspector.exceptions import InspectorError, option, public
from inspector.ir.file_inputs import runs_of
from inspector.locating.budget import BUDGET, Budget, OutOfTimeError
from inspector.locating.trials import Subject
from inspector.models.deploying import AnyModel, check_arguments, quiet_export
from inspector.models.running import TIMEOUT, Pace
from inspector.numerics.user_metric import Metric
from inspector.progress import status
from inspector.quantization.two_files import TwoFiles
from inspector.render.text import counted, layer_list, number
from inspector.repairing.bench import Bench
from inspector.repairing.bugs import objection_of_locate, work_round_bugs
from inspector.repairing.goal import Goal
from inspector.repairing.half import HalfSearch
from inspector.repairing.model_file import RepairableFile
from inspector.repairing.quantized import QuantizedSearch
from inspector.repairing.repairable import Repairable
from inspector.repairing.result import Repair
from inspector.repairing.torch_model import RepairableModel, call_digest
from inspector.targets.calls import as_calls
from inspector.targets.on_torch import TorchTarget
from inspector.targets.quantizing import QuantizingTarget
from inspector.targets.runner import Target

# The relative errors that are aimed at without a goal. In half types that is some six roundings.
_GOALS = {"float16": 0.003, "bfloat16": 0.02}
_OTHER_GOAL = 0.05  # a cosine of 0.999, which a good int8 model has
_FEWEST_TO_SPLIT = 4


@public
@quiet_export()
def repair(
    model: AnyModel,
    inputs: Any = None,
    *,
    on: Target,
    metric: Metric | None = None,
    goal: float | None = None,
    check_inputs: Any = None,
    float_model: "str | os.PathLike[str] | Any" = None,
    timeout: float = TIMEOUT,
    budget: float = BUDGET,
    signature: str | None = None,
) -> Repair:
    """Finds the cheapest change that makes a model right on a target, and builds, runs and measures it there.

    The model and the target are left as they are.

    Args:
        model, inputs, on, timeout, budget, signature: as for `locate`.
        metric: a function of the outputs, the reference's outputs and the inputs of one run, which returns a number.
            Higher or lower may be better. It is averaged over the runs. By default, the worst relative error counts.
        goal: the metric's bound. By default, `locate` must find no fault, or a narrow model be near its float one.
        check_inputs: inputs that the search does not see, and that give the reported figure. By default, the last
            third of `inputs` if there are four or more.
        float_model: for a quantized or float16 file, the file that it was made from. That is then the reference.
    """
    check_arguments(model, on, signature)
    if goal is not None and not (isinstance(goal, Real) and math.isfinite(goal)):
        raise InspectorError(
            f"{option('goal')} is {goal!r}; give the bound of the error, or of the metric, as a number"
        )
    pace = Pace(timeout)
    with status("repairing: the model as it is") as say:
        time_left = Budget(budget, pace, lambda work: say(f"repairing: {work}"))
        subject, given = _repairable(Subject(model, inputs, signature), check_inputs, float_model, on, pace)
        narrowing = _narrowing(subject)
        measure = Goal(subject.samples, metric, goal, is_lossy=narrowing is not None)
        bench = Bench(subject, measure, _unseen(subject, given), time_left, pace)
        objection = None
        try:
            objection = _search_and_check(bench, narrowing)
        except OutOfTimeError:
            bench.notes.append(f"The search ran out of its {option('budget')} of {budget:g} s at: {time_left.missed}.")
            objection = "the search did not finish" if bench.goal.needs_locate and bench.unseen else None
    bench.notes += _doubts_of_inputs(bench)
    return Repair(bench, objection, [model, float_model])


def _repairable(
    subject: Subject, check_inputs: Any, float_model: Any, target: Target, pace: Pace
) -> tuple[Repairable, int]:
    """Returns it with the number of runs that are the user's `inputs`. Those that check come after."""
    if not isinstance(subject.model, torch.nn.Module | ExportedProgram):
        runs, checks = runs_of(subject.inputs), [] if check_inputs is None else runs_of(check_inputs)
        whole = Subject(subject.model, runs + checks, subject.signature)
        return RepairableFile(whole, float_model, target, pace), len(runs)
    if float_model is not None:
        raise InspectorError(
            f"{option('float_model')} is for a file. Give the float model itself, and a target that narrows it: "
            "executorch(quantizer=, calibration=) or eager(dtype=)"
        )
    runs, checks = (
        [] if one is None else one if isinstance(one, list) else [one] for one in (subject.inputs, check_inputs)
    )
    if not runs:
        raise InspectorError("there is nothing to run; give the model's inputs")
    return RepairableModel(subject.model, runs + checks, target), len(runs)


def _narrowing(model: Repairable) -> str | None:
    """What the deployment does to lose precision on purpose: a half type's name, or "quantized"."""
    if isinstance(model, RepairableFile):
        if model.float_model is None:
            return None
        return "quantized" if model.model.graph.is_quantized else "float16"
    assert isinstance(model, RepairableModel)
    if isinstance(model.target, QuantizingTarget):
        return "quantized"
    return model.half_type


def _unseen(model: Repairable, given: int) -> list[int]:
    """A run that repeats one of the search's checks nothing."""
    count = len(model.samples)
    first = given if given < count else count - count // 3 if count >= _FEWEST_TO_SPLIT else count
    return [run for run in range(first, count) if model.digests[run] not in model.digests[:first]]


def _search_and_check(bench: Bench, narrowing: str | None) -> str | None:
    """Returns what speaks against the best trial on the unseen inputs, besides its figure."""
    while True:
        _search(bench, narrowing)
        best, objection = bench.best, None
        if not (bench.unseen and bench.will_do(best)):
            return None
        if bench.goal.needs_locate:
            objection = objection_of_locate(bench, best, bench.unseen)
        if best is not bench.baseline or (not objection and bench.goal.is_met_by(bench.figure(best, bench.unseen))):
            return objection
        bench.notes.append(
            "The trouble shows only on the inputs that were kept for the check, so the search took those too."
        )
        bench.seen, bench.unseen = sorted(bench.seen + bench.unseen), []


def _search(bench: Bench, narrowing: str | None) -> None:
    model, today = bench.model, bench.baseline
    errors = [today.errors.get(run, math.inf) for run in bench.seen]
    bench.goal.assume(
        _GOALS.get(narrowing or "", _OTHER_GOAL),
        max(errors),
        {run: today.values.get(run, math.nan) for run in bench.seen},
    )
    if narrowing is None:
        if bench.goal.needs_locate or not bench.will_do(today):
            work_round_bugs(bench, bench.baseline)
    elif isinstance(model, RepairableFile):
        _search_file(bench, model)
    elif isinstance(model, RepairableModel) and isinstance(model.target, QuantizingTarget):
        QuantizedSearch(bench, model, model.target).run()
    elif isinstance(model, RepairableModel) and isinstance(model.target, TorchTarget) and model.target.dtype:
        HalfSearch(bench, model, model.target.device, model.target.dtype).run()


def _search_file(bench: Bench, file: RepairableFile) -> None:
    assert isinstance(file.files, TwoFiles)
    if file.is_onnx:
        from inspector.repairing.splicing import SplicingSearch

        SplicingSearch(bench, file, file.files).run()
    elif not bench.will_do(bench.baseline):
        work_round_bugs(bench, bench.baseline)
        if not bench.will_do(bench.best):
            bench.notes.append(_what_to_change(bench, file.files))


def _what_to_change(bench: Bench, files: TwoFiles) -> str:
    """We cannot write a .tflite file, so this is only predicted."""
    rows = files.suggest_float(None if bench.goal.has_metric else bench.goal.bound, None, pd.DataFrame({"unit": []}))
    if rows.empty:
        return "No layers in float are predicted to help. Calibrate on other inputs, or try dynamic quantization."
    return (
        f"Quantize the model again with these layers in float: {layer_list(rows['layer'].tolist())}. That was not run, "
        f"and is predicted to leave a relative error of {number(rows['output_error'].iloc[-1])}. "
        "suggest_quantization, on a capture of this file, has code for ai-edge-quantizer."
    )


def _doubts_of_inputs(bench: Bench) -> list[str]:
    model = bench.model
    if not bench.unseen:
        return [
            f"No input was left unseen, so the figure is from the {counted(len(bench.seen), 'input')} that the search "
            f"used. Give {option('check_inputs')}, or at least {_FEWEST_TO_SPLIT} different inputs."
        ]
    if not (isinstance(model, RepairableModel) and model.calibration):
        return []
    calibrated = set(map(call_digest, as_calls(model.calibration, model.original)))
    count = sum(model.digests[run] in calibrated for run in bench.unseen)
    note = f"The quantizer was calibrated on {count} of the {len(bench.unseen)} inputs that check it."
    return [f"{note} Give others as {option('check_inputs')}."] if count else []
