"""Builds each fix on the real target, runs it and measures it."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import starmap
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from inspector.comparing.transfers import synchronize
from inspector.exceptions import InspectorError
from inspector.ir.change import Fix
from inspector.ir.finding import Finding
from inspector.locating.budget import Budget
from inspector.models.running import Pace, attempt_runs, prepare
from inspector.repairing.choosing import LayerChoice
from inspector.repairing.goal import Goal, Values
from inspector.repairing.repairable import Built, Repairable

# A search fits the inputs that it sees, so it aims inside the goal: by their spread, up to this share of the loss.
_WIDEST_MARGIN = 0.2
# Times that differ by less than this factor count as the same, since one machine's runs do.
_SAME_TIME = 1.25
_RUNS_TO_RANK = 3
_MOST_REPEATS, _TIMING_SECONDS = 100, 1.0


@dataclass
class Trial:
    fix: Fix
    values: Values = field(default_factory=dict)  # of all runs, or of none if it failed
    errors: Values = field(default_factory=dict)  # relative ones, whatever the measure is
    nbytes: float = math.nan
    milliseconds: float = math.nan
    backend: str | None = None
    has_other_integers: bool = False  # in an output that the measure leaves out
    failure: str | None = None
    predicted: float = math.nan  # by a simulation, on the search's runs
    objection: str | None = None  # why it will not do, even if its figure meets the goal


class Bench:
    """Every trial makes all runs, in order. A search sees only the figures of `seen`, and the others check it."""

    def __init__(self, model: Repairable, goal: Goal, unseen: list[int], budget: Budget, pace: Pace) -> None:
        self.model, self.goal, self.budget = model, goal, budget
        self.seen, self.unseen = [run for run in range(len(model.samples)) if run not in unseen], unseen
        self.notes: list[str] = []
        self.baseline = self._measured(Fix(), pace)
        self.trials = {Fix(): self.baseline}

    def trial(self, fix: Fix) -> Trial:
        if fix not in self.trials:
            work = f"building with {fix.name}"
            try:
                trial = self._measured(fix, self.budget.start(work))
            except _RefusedError as error:
                trial = Trial(fix, failure=str(error))
            if trial.failure:
                self.budget.check(work)
            self.trials[fix] = trial
        return self.trials[fix]

    def figure(self, trial: Trial, runs: list[int]) -> float:
        return self.goal.figure(_of(trial.values, runs))

    def loss(self, trial: Trial) -> float:
        return self.goal.loss(self.figure(trial, self.seen), self.seen)

    def simulated(self, results: Callable[[int], list[torch.Tensor]], runs: list[int], work: str) -> float:
        """The figure of something that stands in for a build. NaN if it fails."""
        outputs: list[Any] = attempt_runs(lambda index: results(runs[index]), len(runs), self.budget.start(work))
        if any(isinstance(own, Finding) for own in outputs):
            self.budget.check(work)
            return math.nan
        return self.goal.figure({run: self.goal.value(run, own) for run, own in zip(runs, outputs, strict=True)})

    def quick_loss(self, fix: Fix, runs: list[int]) -> float:
        """Of a build that is only a step in choosing layers, and so is neither timed nor kept as a trial."""
        built = cache(partial(self.model.build, fix))
        return self.goal.loss(self.simulated(lambda run: built().results(run), runs, "choosing layers"), runs)

    def layer_choice(
        self, added_bytes: dict[str, int], loss: Callable[[frozenset[str], list[int]], float]
    ) -> LayerChoice:
        """Layers are ranked on the first few runs, if those show most of today's loss. `loss` takes the runs."""
        few = self.seen[:_RUNS_TO_RANK]
        is_typical = 2 * self.goal.loss(self.figure(self.baseline, few), few) >= self.loss(self.baseline)
        on_all = cache(lambda layers: loss(layers, self.seen))
        on_few = cache(lambda layers: loss(layers, few))
        return LayerChoice(added_bytes, on_all, on_few if is_typical and few != self.seen else on_all)

    @property
    def aim(self) -> float:
        """The loss that a search is to get under."""
        spread = self.goal.spread(_of(self.baseline.values, self.seen))
        margin = spread if spread < _WIDEST_MARGIN else _WIDEST_MARGIN
        return self.goal.allowed_loss(self.seen) * (1 - margin if self.unseen else 1)

    def meets_goal(self, trial: Trial, runs: list[int]) -> bool:
        return self.goal.is_met_by(_of(trial.values, runs), _of(trial.errors, runs))

    def will_do(self, trial: Trial) -> bool:
        """A deployment that meets the goal as it is needs no margin."""
        is_near_enough = trial is self.baseline or self.loss(trial) <= self.aim
        return is_near_enough and not trial.objection and self.meets_goal(trial, self.seen)

    def assume_goal(self, allowed_error: float) -> None:
        today = self.baseline
        errors = {run: today.errors.get(run, math.inf) for run in self.seen}
        self.goal.assume(allowed_error, errors, {run: today.values.get(run, math.nan) for run in self.seen})

    @property
    def best(self) -> Trial:
        """The cheapest that will do. Otherwise the most exact, unless that is hardly better than today."""
        if self.will_do(self.baseline):
            return self.baseline
        if good := [trial for trial in self.trials.values() if self.will_do(trial)]:
            return by_cost(good)[0]
        today = self.loss(self.baseline)
        better = [trial for trial in self.trials.values() if is_clearly_less(self.loss(trial), today)]
        if not better:
            return self.baseline
        least = min(map(self.loss, better))
        return by_cost([trial for trial in better if not is_clearly_less(least, self.loss(trial))])[0]

    def _measured(self, fix: Fix, pace: Pace) -> Trial:
        built: list[Built] = []

        def target(fix: Fix) -> Callable[[int], list[torch.Tensor]]:
            built.append(self.model.build(fix))
            return built[0].results

        try:
            results = prepare(target, fix, pace)
            runs = attempt_runs(results, len(self.model.samples), pace)
        except InspectorError as error:
            raise (_RefusedError(str(error)) if fix.changes else error) from None
        if failure := next((run for run in runs if isinstance(run, Finding)), None):
            return Trial(fix, failure=failure.evidence)
        outputs: list[Any] = runs
        return Trial(
            fix,
            values={run: self.goal.value(run, own) for run, own in enumerate(outputs)},
            errors={run: self.goal.error(run, own) for run, own in enumerate(outputs)},
            has_other_integers=any(starmap(self.goal.ignores_a_difference, enumerate(outputs))),
            nbytes=built[0].nbytes,
            milliseconds=_milliseconds(built[0], pace),
            backend=getattr(built[0].runner, "backend", None),
        )


class Search(ABC):
    """It adds trials to a bench, for one kind of trouble."""

    @abstractmethod
    def run(self) -> None:
        """It may be run again, once the bench has let it see more inputs."""

    def objection(self, trial: Trial, runs: list[int]) -> str | None:
        """What speaks against a trial in these runs, besides its figure."""
        return None


class _RefusedError(Exception):
    """A target will not take the model with some change, as it did without."""


def _of(values: Values, runs: list[int]) -> Values:
    return {run: values[run] for run in runs if run in values}


def is_clearly_less(loss: float, other: float) -> bool:
    """Any change reshuffles the rounding after it, which moves a loss by a few percent either way."""
    return loss < 0.9 * other


def by_cost(trials: list[Trial]) -> list[Trial]:
    """Bytes and time count alike, each as a multiple of the least. Of two that cost the same, the earlier is first."""

    def multiples(figures: list[float], same: float) -> list[float]:
        if not all(figure > 0 for figure in figures):  # it is not known for all
            return [same] * len(figures)
        return [max(figure / min(figures), same) for figure in figures]

    sizes = multiples([trial.nbytes for trial in trials], 1.01)
    times = multiples([trial.milliseconds for trial in trials], _SAME_TIME)
    return [trials[index] for index in sorted(range(len(trials)), key=lambda index: sizes[index] + times[index])]


def _milliseconds(built: Built, pace: Pace) -> float:
    """The fastest of some more runs of the first input. NaN if the model cannot run again, as when a cache is full."""
    times, end = list[float](), time.monotonic() + _TIMING_SECONDS
    while len(times) < _MOST_REPEATS and time.monotonic() < end:
        (timed,) = attempt_runs(partial(_nanoseconds, built), 1, pace)
        if isinstance(timed, Finding):
            break
        times.append(timed / 1e6)
    return min(times, default=math.nan)


def _nanoseconds(built: Built, run: int) -> int:
    call = built.first_call.copy()
    start = time.perf_counter_ns()
    results = call.of(built.runner)
    synchronize([leaf for leaf in tree_leaves(results) if torch.is_tensor(leaf)])
    return getattr(built.runner, "nanoseconds", None) or time.perf_counter_ns() - start
