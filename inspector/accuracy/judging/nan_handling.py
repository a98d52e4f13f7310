"""Implementations differ in what they make of a NaN or Inf. That is excused for as long as no output changes."""

from functools import cached_property

import torch

from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.graph import Values
from inspector.ir.trace import Trace, loaded
from inspector.numerics.magnitudes import errors_of, is_inexact, widened
from inspector.numerics.metrics import measure
from inspector.replay.interpreter import Computed, replay, resolve

_SAME = 1e-2  # a relative error in the outputs that rounding may explain, in any type


def reached_elements(subgraph: Subgraph) -> torch.Tensor | None:
    """Those of the output that a NaN or Inf among the operands decides. None if there is none."""
    given = subgraph.given()
    floats = {name: value for name, value in given.items() if torch.is_tensor(value) and is_inexact(value)}
    broken = {name: value for name, value in floats.items() if not widened(value).isfinite().all()}
    if not broken:
        return None
    reached = ~widened(subgraph.expected).isfinite() | ~widened(subgraph.actual).isfinite()
    # A comparison or a cast to integers leaves no trace of a NaN. An Inf in a mask decides nothing but its own place.
    has_trace = is_inexact(subgraph.expected) and not any(node.info.is_step for node in subgraph.ran)
    places = {name: one.isnan() if has_trace else ~one.isfinite() for name, one in broken.items() if one.itemsize > 1}
    for side in (-1, 0, 1):  # the least number of its type, zero and the greatest stand in for each
        mended = {
            name: broken[name].masked_fill(place, side * torch.finfo(broken[name].dtype).max)
            for name, place in places.items()
        }
        if changed := subgraph.changed(mended, None):
            reached |= errors_of(changed.expected, subgraph.expected) > 0
    return reached


class OutputEffects:
    """Says whether a difference in some elements of one value changes a run's outputs."""

    def __init__(self, trace: Trace, start: Values) -> None:
        self._trace, self._start = trace, start

    def are_changed_by(self, subgraph: Subgraph, elements: torch.Tensor) -> bool:
        if subgraph.value in self._trace.graph.returned:
            return True
        if not self._device_differs:
            return False

        def plant(computed: Computed) -> Values:
            sound = computed.results.get(subgraph.value)
            is_that_pass = computed.iteration == subgraph.observation.iteration
            if not (is_that_pass and torch.is_tensor(sound) and sound.shape == subgraph.actual.shape):
                return {}
            # Where the model itself has no such NaN, an earlier fault made it, and is the one to blame.
            is_models = widened(sound).isfinite() == widened(subgraph.expected).isfinite()
            chosen = elements & is_models
            return {subgraph.value: subgraph.actual.where(chosen.any(-1) if sound.is_complex() else chosen, sound)}

        final = replay(self._trace.graph, self._start, self._trace.oracle, on_node=plant)
        return any(map(_differ, self._results(final), self._sound))

    @cached_property
    def _sound(self) -> list[object]:
        return self._results(replay(self._trace.graph, self._start, self._trace.oracle))

    @cached_property
    def _device_differs(self) -> bool:
        return any(
            _differ(loaded(one), other, _SAME) for one, other in zip(self._trace.outputs, self._sound, strict=False)
        )

    def _results(self, final: Values) -> list[object]:
        return [resolve(result, final) for result in self._trace.graph.results]


def _differ(actual: object, expected: object, allowed: float = 0.0) -> bool:
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        return False
    if actual.shape != expected.shape:
        return True
    metrics = measure(actual, expected)
    if not metrics.mismatches:
        return False
    return not is_inexact(expected) or metrics.rel_l2 > allowed or bool(errors_of(actual, expected).isinf().any())
