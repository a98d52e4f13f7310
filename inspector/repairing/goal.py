"""What a repair must reach, and how far some outputs are from that."""

import math
from statistics import fmean, stdev

import torch

from inspector.accuracy.judging.masks import unmasked_error
from inspector.exceptions import InspectorError, option
from inspector.numerics.user_metric import Metric, Sample, UserMetric

Values = dict[int, float]  # by run, in the measure's own units


class Goal:
    """Without a metric, the measure is the worst relative error of any output in any run. A metric is averaged.

    A *figure* is in the measure's own units. A *loss* is how far a figure is from the reference's own, from 0 up.
    """

    def __init__(self, samples: list[Sample], metric: Metric | None, bound: float | None, is_lossy: bool) -> None:
        """`is_lossy` says that the target is meant to round. Its integer outputs may then flip at near ties."""
        self._samples, self._is_lossy = samples, is_lossy
        self._metric = None if metric is None else UserMetric(metric, samples)
        self._ideals = [self._metric.ideal([sample]) if self._metric else 0.0 for sample in samples]
        self.higher_is_better = self._metric is not None and self._metric.higher_is_better
        self.is_stated, self.bound = bound is not None, math.nan if bound is None else float(bound)
        self.needs_locate = bound is None and not is_lossy  # no figure then says that the target is right
        ideal = fmean(self._ideals)
        if bound is not None and not self.is_met_by(ideal) and not math.isclose(ideal, bound, rel_tol=1e-6):
            side = "most" if self.higher_is_better else "least"
            raise InspectorError(
                f"{option('goal')} is {bound:g}, and the reference itself has {ideal:g}; give at {side} that"
            )

    @property
    def has_metric(self) -> bool:
        return self._metric is not None

    def assume(self, allowed: float, error: float, today: Values) -> None:
        """Sets the bound, if the user has not, from the relative error that is `allowed` and the one that it has.

        A metric's loss must shrink by the same factor as that error.
        """
        if self.is_stated:
            return
        ideal, figure = fmean(self._ideals[run] for run in today), self.figure(today)
        if self._metric is None:
            self.bound = allowed
        elif not math.isfinite(figure - ideal):
            raise InspectorError(f"the metric is {figure:g} today, so no goal follows from it; give {option('goal')}")
        else:
            self.bound = ideal + (figure - ideal) * (allowed / error if error else 1)

    def value(self, run: int, outputs: list[torch.Tensor]) -> float:
        """NaN if they have another shape than the reference's, which a metric need not expect."""
        expected = self._samples[run].expected
        if self._metric is None:
            return self.error(run, outputs)
        if [one.shape for one in outputs] != [one.shape for one in expected]:
            return math.nan
        typed = [one.to(own.dtype) for one, own in zip(outputs, expected, strict=True)]
        return self._metric.value(self._samples[run], typed)

    def error(self, run: int, outputs: list[torch.Tensor]) -> float:
        """The relative L2 error of the worst output, each part of which is held to its own scale."""
        expected = self._samples[run].expected
        if len(outputs) != len(expected):
            return math.inf
        pairs = list(zip(outputs, expected, strict=True))
        floats = [pair for pair in pairs if pair[1].is_floating_point()] if self._is_lossy else []
        return max(unmasked_error(*pair) for pair in floats or pairs)

    def figure(self, values: Values) -> float:
        if not values or any(map(math.isnan, values.values())):
            return math.nan
        return sum(values.values()) / len(values) if self._metric else max(values.values())

    def loss(self, figure: float, runs: list[int]) -> float:
        if self._metric is None:
            return math.inf if math.isnan(figure) else figure
        return self._metric.loss(figure, fmean(self._ideals[run] for run in runs))

    def spread(self, values: Values) -> float:
        """By what share the loss may differ on other inputs: its standard error. NaN if that cannot be told."""
        losses = [self.loss(value, [run]) for run, value in values.items()]
        if len(losses) < 2 or not 0 < sum(losses) < math.inf:
            return math.nan
        return stdev(losses) / fmean(losses) / (math.sqrt(len(losses)) if self._metric else 1)

    def is_met_by(self, figure: float) -> bool:
        return figure >= self.bound if self.higher_is_better else figure <= self.bound
