"""What a repair must reach, and how far some outputs are from that."""

import math
from itertools import starmap
from statistics import fmean, stdev

import torch

from inspector.accuracy.judging.masks import unmasked_error
from inspector.exceptions import InspectorError, option
from inspector.numerics.metrics import identical
from inspector.numerics.user_metric import Metric, Sample, UserMetric
from inspector.repairing.prompted import kl_divergence

Values = dict[int, float]  # by run, in the measure's own units


class Goal:
    """Without a metric, the measure is the worst relative error of any output in any run. A metric is averaged.

    A *figure* is in the measure's own units. A *loss* is how far a figure is from the reference's own, from 0 up.
    """

    def __init__(self, samples: list[Sample], metric: Metric | None, bound: float | None, is_lossy: bool) -> None:
        """`is_lossy` says that the target is meant to round. Its integer outputs may then flip at near ties."""
        self._samples, self._is_lossy = samples, is_lossy
        self.name = "relative error" if metric is None else "KL divergence" if metric is kl_divergence else "metric"
        for run, sample in enumerate(samples):
            if any(output.isnan().any() for output in sample.expected):
                raise InspectorError(
                    f"the reference itself gives NaN in run {run}, so nothing can be held against it; "
                    f"give the model in float32, with eager(dtype=) for a module or {option('float_model')} for a file"
                )
        self._metric = None if metric is None else UserMetric(metric, samples)
        self._ideals = [self._metric.ideal([sample]) if self._metric else 0.0 for sample in samples]
        self.higher_is_better = self._metric is not None and self._metric.higher_is_better
        self.needs_locate = bound is None and not is_lossy  # no figure then says that the target is right
        self._stated = None if bound is None else float(bound)
        self._allowed_error = self._allowed_loss = math.nan  # in place of a stated bound
        ideal = fmean(self._ideals)
        if bound is not None and not self._is_within(ideal, bound) and not math.isclose(ideal, bound, rel_tol=1e-6):
            side = "most" if self.higher_is_better else "least"
            raise InspectorError(
                f"{option('goal')} is {bound:g}, and the reference itself has {ideal:g}; give at {side} that"
            )

    @property
    def has_metric(self) -> bool:
        return self._metric is not None

    def assume(self, allowed: float, errors: Values, values: Values) -> None:
        """Without a stated bound, a relative error is `allowed`. A metric's loss must shrink as much as that error."""
        self._allowed_error = self._allowed_loss = allowed
        if self._stated is None and self._metric:
            error, loss = max(errors.values()), self.loss(self.figure(values), list(values))
            if math.isinf(loss):
                raise InspectorError(
                    f"the metric has no value today, so no goal follows from it; give {option('goal')}"
                )
            self._allowed_loss = loss * allowed / error if error else 0.0

    def allowed_loss(self, runs: list[int]) -> float:
        return self._allowed_loss if self._stated is None else self.loss(self._stated, runs)

    def bound(self, runs: list[int]) -> float:
        """In the measure's own units. One that is assumed follows what the reference scores in those runs."""
        if self._stated is not None:
            return self._stated
        ideal = fmean(self._ideals[run] for run in runs)
        if math.isinf(ideal):
            return math.copysign(-20 * math.log10(self._allowed_loss), ideal) if self._allowed_loss else ideal
        return ideal - self._allowed_loss if self.higher_is_better else ideal + self._allowed_loss

    def is_met_by(self, values: Values, errors: Values) -> bool:
        """Both are of the same runs."""
        if not values:
            return False
        is_near = self._stated is None and max(errors.values()) <= self._allowed_error
        return is_near or self._is_within(self.figure(values), self.bound(list(values)))

    def _is_within(self, figure: float, bound: float) -> bool:
        return figure >= bound if self.higher_is_better else figure <= bound

    def value(self, run: int, outputs: list[torch.Tensor]) -> float:
        """A metric is not asked about outputs of another shape, or with a NaN or an Inf. It might overlook those."""
        error = self.error(run, outputs)
        if self._metric is None:
            return error
        if math.isinf(error):
            return math.nan
        typed = [one.to(own.dtype) for one, own in zip(outputs, self._samples[run].expected, strict=True)]
        return self._metric.value(self._samples[run], typed)

    def ignores_a_difference(self, run: int, outputs: list[torch.Tensor]) -> bool:
        """Whether an integer output that `error` leaves out is not the reference's."""
        pairs = list(zip(outputs, self._samples[run].expected, strict=False))
        integers = [pair for pair in pairs if not pair[1].is_floating_point()]
        are_left_out = self._is_lossy and not self._metric and len(integers) < len(pairs)
        return are_left_out and not all(starmap(identical, integers))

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
