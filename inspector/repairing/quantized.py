"""Searches the recipes of a PT2E quantizer by simulation, and builds those that may do."""

import math
import warnings
from collections.abc import Iterable
from functools import lru_cache

import torch

from inspector.ir.change import Change, Fix
from inspector.quantization.recipe_code import DYNAMIC_SCALES, KEEP_FLOAT, recipe_of
from inspector.render.text import reason
from inspector.repairing.bench import Bench, Search, Trial, is_clearly_less
from inspector.repairing.bugs import work_round_bugs
from inspector.repairing.outliers import smaller_masks, smoothing
from inspector.repairing.simulation import Simulation
from inspector.repairing.torch_model import RepairableModel
from inspector.targets.quantizing import QuantizingTarget

_MOST_BUILDS = 2  # of those that one round of simulations says will do
_MOST_AIMS = 3  # a build may lose more than its simulation, and the next then aims lower
_BEYOND_SIMULATION = 2  # a target that has so many times the error of its simulation may have a bug


class QuantizedSearch(Search):
    def __init__(self, bench: Bench, model: RepairableModel, target: QuantizingTarget) -> None:
        self._bench, self._model, self._target = bench, model, target
        self._recipe = recipe_of(target.quantizer, bench.baseline.backend)
        self._figures: dict[Fix, float] = {}
        self._simulation = lru_cache(2)(self._new_simulation)  # each holds the weights twice

    def run(self) -> None:
        bench, start = self._bench, self._bench.baseline
        self._figures.clear()
        if bench.will_do(start):
            return
        if start.failure and self._simulation(start.fix) is None:  # the quantizer's failure, and not the backend's
            fixes = (start.fix.plus(self._recipe.change(name)) for name in self._recipe.workarounds)
            start = next((self._built(fix) for fix in fixes if self._simulation(fix)), None) or start
        start.predicted = self._figure(start.fix)
        is_beyond = start.failure or bench.loss(start) > _BEYOND_SIMULATION * self._loss(start.fix)
        if is_beyond and not bench.will_do(start) and self._simulation(start.fix):
            start = work_round_bugs(bench, start)
        self._recipe = recipe_of(self._target.quantizer, start.backend)
        if start.failure or bench.will_do(start):
            return
        recipe = self._with_best_recipe(start.fix)
        if not any(map(bench.will_do, bench.trials.values())):
            self._with_float_layers(recipe, math.inf)
        if recipe != start.fix and bench.will_do(best := bench.best):  # a few small layers alone may cost less
            self._with_float_layers(start.fix, self._bytes_to_beat(best, start))

    def _with_best_recipe(self, fix: Fix) -> Fix:
        """Adds the change that helps most, until some will do or none helps."""
        bench, changes = self._bench, self._changes(fix)
        while changes:
            losses = {change: self._loss(fix.plus(change)) for change in changes}
            enough = [change for change in changes if losses[change] <= bench.aim][:_MOST_BUILDS]
            if good := [change for change in enough if bench.will_do(self._built(fix.plus(change)))]:
                return fix.plus(good[0])
            helpful = [fix.plus(change) for change in changes if is_clearly_less(losses[change], self._loss(fix))]
            best = self._first_that_builds(sorted(helpful, key=self._loss))
            if best is None:
                break
            fix = best
            if bench.will_do(bench.trials[fix]):
                break
            changes = [change for change in self._changes(fix) if change not in fix.changes]
        return fix

    def _first_that_builds(self, fixes: list[Fix]) -> Fix | None:
        return next((fix for fix in fixes if not self._built(fix).failure), None)

    def _changes(self, fix: Fix) -> list[Change]:
        """Those that cost nothing come first."""
        simulation = self._simulation(fix)
        names = [name for name in self._recipe.offers if simulation and name in simulation.open_changes]
        changes = [self._recipe.change(name) for name in names if name not in self._recipe.lacks]
        changes += smaller_masks(self._model.program(fix))
        if isinstance(self._model.original, torch.nn.Module):
            changes += smoothing(self._model.original, self._model.calibration)
        return sorted(changes, key=lambda change: change.name == DYNAMIC_SCALES)

    def _with_float_layers(self, fix: Fix, most_bytes: float) -> None:
        bench, simulation = self._bench, self._simulation(fix)
        if simulation is None:
            return

        def figure(layers: Iterable[str], runs: list[int]) -> float:
            return self._simulated(simulation, frozenset(layers), runs, "choosing layers")

        def loss(layers: Iterable[str], runs: list[int] = bench.seen) -> float:
            return bench.goal.loss(figure(layers, runs), runs)

        affordable = {layer: size for layer, size in simulation.added_bytes.items() if size <= most_bytes}
        if most_bytes < math.inf and loss(affordable) > bench.aim:
            return
        choice, aim = bench.layer_choice(affordable, loss), bench.aim
        for _ in range(_MOST_AIMS):
            layers = choice.layers(aim)
            if not layers or sum(affordable[layer] for layer in layers) > most_bytes:
                return
            trial = bench.trial(fix.plus(self._recipe.change(KEEP_FLOAT, layers)))
            trial.predicted = figure(layers, bench.seen)
            if trial.failure or bench.will_do(trial):
                return
            aim = 0.9 * loss(layers) * min(bench.aim / bench.loss(trial), 1)

    def _bytes_to_beat(self, best: Trial, start: Trial) -> float:
        """Layers in float make nothing faster, so they may add what the best adds in bytes, and in time."""
        slower = best.milliseconds / start.milliseconds - 1
        most = best.nbytes - start.nbytes + (start.nbytes * slower if slower > 0 else 0)
        return 0.0 if math.isnan(most) else most

    def _built(self, fix: Fix) -> Trial:
        trial = self._bench.trial(fix)
        trial.predicted = self._figure(fix)
        return trial

    def _loss(self, fix: Fix) -> float:
        return self._bench.goal.loss(self._figure(fix), self._bench.seen)

    def _figure(self, fix: Fix) -> float:
        if fix not in self._figures:
            simulation, work = self._simulation(fix), f"simulating {fix.name}"
            self._figures[fix] = (
                self._simulated(simulation, frozenset(), self._bench.seen, work) if simulation else math.nan
            )
        return self._figures[fix]

    def _simulated(self, simulation: Simulation, in_float: frozenset[str], runs: list[int], work: str) -> float:
        simulation.restart(in_float)
        return self._bench.simulated(lambda run: simulation.results(self._model.calls[run]), runs, work)

    def _new_simulation(self, fix: Fix) -> Simulation | None:
        """None if the quantizer cannot take the model so."""
        self._bench.budget.start(f"simulating {fix.name}")
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                target = self._model.target_with(fix)
                assert isinstance(target, QuantizingTarget)
                return Simulation(self._model.program(fix), target, self._recipe.scales_each_row)
        except Exception as error:  # a quantizer raises every kind
            if fix.changes or not self._bench.baseline.failure:  # which has said so
                self._bench.notes.append(f"The recipe with {fix.name} could not be simulated: {reason(error)}.")
            return None
