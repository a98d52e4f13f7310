"""The user's own measure of a model's outputs, whichever way it runs: an error, a cosine or an accuracy."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from inspector.exceptions import InspectorError

Metric = Callable[[Any, Any, Any], Any]  # of the outputs, the reference's outputs and the inputs


def one_or_tuple(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


class NamedInputs(tuple[Any, ...]):
    """A graph's inputs, which a metric can take by position or by name."""

    names: list[str]

    @classmethod
    def of(cls, values: dict[str, Any]) -> "NamedInputs":
        inputs = cls(values.values())
        inputs.names = list(values)
        return inputs

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise KeyError(f"the inputs are {', '.join(self.names)}, and not {key}")
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)


@dataclass(frozen=True)
class Sample:
    """One run of the reference."""

    inputs: Any
    expected: list[Any]
    arranged: Callable[[list[Any]], Any] = one_or_tuple  # puts outputs in the form that the metric takes


class UserMetric:
    def __init__(self, metric: Metric, samples: Sequence[Sample]) -> None:
        """It finds out which way is worse by measuring outputs that are plainly wrong."""
        if not callable(metric):
            raise InspectorError(
                f"metric is {metric!r}; give a function of the outputs, the reference's and the inputs"
            )
        self._metric = metric
        ideal = self.ideal(samples)
        if math.isnan(ideal):
            raise InspectorError("the metric is NaN for the reference's own outputs; correct it, or the inputs")
        for spoil in (_shuffled, _reversed):
            wrong = fmean(self.value(sample, list(spoil(sample.expected))) for sample in samples)
            if wrong < ideal or wrong > ideal:
                self.higher_is_better = wrong < ideal
                return
        raise InspectorError(
            f"the metric is {ideal:g} for random outputs too, so no model could fail it; "
            "it must compare its first argument with its second"
        )

    def value(self, sample: Sample, outputs: list[Any]) -> float:
        """The metric gets copies, which it may change."""
        sides = ([one.clone() if torch.is_tensor(one) else one for one in side] for side in (outputs, sample.expected))
        actual, expected = map(sample.arranged, sides)
        try:
            with torch.no_grad():
                return float(self._metric(actual, expected, sample.inputs))
        except Exception as error:  # the user's function may raise any kind
            raise InspectorError(
                f"metric(outputs, reference, inputs) must return one number, and raised {type(error).__name__}: "
                f"{error}. The outputs were a {type(actual).__name__}, and the inputs a {type(sample.inputs).__name__}"
            ) from error

    def ideal(self, samples: Sequence[Sample]) -> float:
        """What the reference itself scores."""
        return fmean(self.value(sample, sample.expected) for sample in samples)

    def loss(self, value: float, ideal: float) -> float:
        """How much worse than the ideal it is. Where that is infinite, the value is taken for decibels."""
        shortfall = ideal - value if self.higher_is_better else value - ideal
        if math.isinf(ideal):
            shortfall = 10 ** min((-value if self.higher_is_better else value) / 20, 300)
        return math.inf if math.isnan(shortfall) else max(shortfall, 0.0)

    def loss_on(self, sample: Sample, outputs: list[Any]) -> float:
        return self.loss(self.value(sample, outputs), self.ideal([sample]))


def _shuffled(outputs: list[Any]) -> Iterator[Any]:
    """Floats are magnified too, or a model that is near chance could score better so."""
    generator = torch.Generator().manual_seed(0)
    for one in outputs:
        if torch.is_tensor(one):
            shuffled = one.flatten()[torch.randperm(one.numel(), generator=generator)].view(one.shape)
            yield 8 * shuffled if one.is_floating_point() else shuffled
        else:
            yield one


def _reversed(outputs: list[Any]) -> Iterator[Any]:
    """The largest values become the smallest, and none stays what it was."""
    for one in outputs:
        yield ~one if getattr(one, "dtype", None) == torch.bool else -1 - one
