"""`repair`: measures a model on a target, searches for the cheapest change that reaches a goal, and checks it."""

import math
import os
from numbers import Real
from typing import Any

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
from inspector.prompting.prompt import prompts_in
from inspector.repairing.bench import Bench, Search
from inspector.repairing.bugs import BugSearch
from inspector.repairing.doubts import doubts
from inspector.repairing.goal import Goal
from inspector.repairing.half import HalfSearch
from inspector.repairing.model_file import RepairableFile
from inspector.repairing.prompted import PromptedRuns, kl_divergence
from inspector.repairing.quantized import QuantizedSearch
from inspector.repairing.repairable import Repairable
from inspector.repairing.result import Repair
from inspector.repairing.torch_model import RepairableModel
from inspector.targets.on_torch import TorchTarget
from inspector.targets.quantizing import QuantizingTarget
from inspector.targets.runner import Target

# The relative errors that are aimed at without a goal. In half types that is some six roundings.
_GOALS = {"float16": 0.003, "bfloat16": 0.02}
_OTHER_GOAL = 0.05  # a cosine of 0.999, which a good int8 model has
# For a Prompt, in nats. At 0.01, a likely token's probability is typically off by a seventh.
_KL_GOALS, _OTHER_KL_GOAL = {"float16": 0.001}, 0.01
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
            Higher or lower may be better. It is averaged over the runs. By default, the worst relative error counts;
            for a `Prompt`, the KL divergence of the next token.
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
        prompted = None
        if prompts := prompts_in(inputs):
            prompted = PromptedRuns(model, prompts, _as_list(check_inputs), on)
            model, inputs, check_inputs, on = prompted.arguments
        subject, given = _repairable(Subject(model, inputs, signature), check_inputs, float_model, on, pace)
        narrowing = _narrowing(subject)
        if prompted and metric is None and (narrowing or goal is not None):
            metric, goal = kl_divergence, _KL_GOALS.get(narrowing or "", _OTHER_KL_GOAL) if goal is None else goal
        measure = Goal(subject.samples, metric, goal, is_lossy=narrowing is not None)
        bench = Bench(subject, measure, _unseen(subject, given), time_left, pace)
        search, objection = _search_for(bench, narrowing), None
        try:
            objection = _search_and_check(bench, search, _GOALS.get(narrowing or "", _OTHER_GOAL))
        except OutOfTimeError:
            bench.notes.append(f"The search ran out of its {option('budget')} of {budget:g} s at: {time_left.missed}.")
            objection = bench.best.objection or ("the search did not finish" if bench.unseen else None)
    bench.notes += [*doubts(bench), *(prompted.notes if prompted else ())]
    return Repair(bench, objection, [model, float_model, *_as_list(inputs), *_as_list(check_inputs)], prompted)


def _repairable(
    subject: Subject, check_inputs: Any, float_model: Any, target: Target, pace: Pace
) -> tuple[Repairable, int]:
    """Returns it with the number of runs that are the user's `inputs`. Those that check come after."""
    if not isinstance(subject.model, torch.nn.Module | ExportedProgram):
        runs, checks = runs_of(subject.inputs), runs_of(check_inputs) if _as_list(check_inputs) else []
        whole = Subject(subject.model, runs + checks, subject.signature)
        return RepairableFile(whole, float_model, target, pace), len(runs)
    if float_model is not None:
        raise InspectorError(
            f"{option('float_model')} is for a file. Give the float model itself, and a target that narrows it: "
            "executorch(quantizer=, calibration=) or eager(dtype=)"
        )
    runs, checks = _as_list(subject.inputs), _as_list(check_inputs)
    if not runs:
        raise InspectorError("there is nothing to run; give the model's inputs")
    return RepairableModel(subject.model, runs + checks, target), len(runs)


def _as_list(inputs: Any) -> list[Any]:
    return inputs if isinstance(inputs, list) else [] if inputs is None else [inputs]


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


def _search_for(bench: Bench, narrowing: str | None) -> Search:
    model = bench.model
    if isinstance(model, RepairableFile) and model.files and model.is_onnx:
        from inspector.repairing.splicing import SplicingSearch

        return SplicingSearch(bench, model, model.files)
    if isinstance(model, RepairableModel) and isinstance(model.target, QuantizingTarget):
        return QuantizedSearch(bench, model, model.target)
    if (
        narrowing
        and isinstance(model, RepairableModel)
        and isinstance(model.target, TorchTarget)
        and model.target.dtype
    ):
        return HalfSearch(bench, model, model.target.device, model.target.dtype)
    return BugSearch(bench)


def _search_and_check(bench: Bench, search: Search, allowed_error: float) -> str | None:
    """Returns what speaks against the best trial, besides its figure.

    A figure that just misses on the unseen inputs stands. A trouble that only they show must be searched on them.
    """
    bench.assume_goal(allowed_error)
    search.run()
    best = bench.best
    if not (bench.unseen and bench.meets_goal(best, bench.seen) and not best.objection):
        return best.objection
    is_broken = any(math.isinf(best.errors[run]) for run in bench.unseen)
    is_needed = best is bench.baseline and not bench.meets_goal(best, bench.unseen)
    if not (is_broken or is_needed or search.objection(best, bench.unseen)):
        return None
    bench.notes.append("A trouble shows only on the inputs that were kept for the check, so the search took those too.")
    bench.seen, bench.unseen = sorted(bench.seen + bench.unseen), []
    return _search_and_check(bench, search, allowed_error)
