"""Whether a model survives the range of float16. Its graph is replayed in float32, with and without that range."""

import math
from bisect import bisect_left
from collections.abc import Collection
from typing import Any

import torch

from inspector.accuracy.judging.masks import masked_values, without_mask
from inspector.accuracy.tables import error_growth
from inspector.ir.finding import PRECISION, Finding, Place
from inspector.ir.graph import Node, Values
from inspector.ir.trace import Trace, loaded
from inspector.numerics.metrics import relative_error
from inspector.replay.interpreter import in_float32, replay, resolve

_HALF = torch.finfo(torch.float16)
# The relative error from which an output counts as wrong: forty of float16's roundings. The range alone must cause
# that much, so a deep model's rounding never does.
_WRONG = 0.02
# Rounding alone counts from here. Sound deep models in bfloat16 are off by a few percent.
_SPOILT = 0.1


def precision_finding(trace: Trace, start: Values) -> Finding | None:
    """An output that has NaN or Inf is left to the search for where that starts."""
    if "float16" not in trace.graph.dtypes or len(trace.outputs) != len(trace.graph.results):
        return None
    exact = _RangeReplay(trace, start, limited=())
    actual = [loaded(output) for output in trace.outputs]
    wrong = [
        position
        for position, output in enumerate(actual)
        if torch.is_tensor(output)
        and output.isfinite().all()
        and relative_error(output, exact.results[position]) > _WRONG
    ]
    suspects = list(exact.out_of_range)

    def damage(count: int) -> float:
        """With the first `count` suspects held to the range."""
        results = _RangeReplay(trace, start, suspects[:count]).results
        return max(relative_error(results[position], exact.results[position]) for position in wrong)

    if not wrong or not suspects or damage(len(suspects)) <= _WRONG:
        return None
    name = suspects[bisect_left(range(1, len(suspects)), True, key=lambda count: damage(count) > _WRONG)]
    cause, fact = exact.out_of_range[name]
    error = max(relative_error(actual[position], exact.results[position]) for position in wrong)
    evidence = f"{fact}. The output is finite, but off by {error:.3g} from the same graph in float32"
    remedy = "compute this part in float32, with .float() before it and .half() after it, or rescale what it reads"
    return Finding(PRECISION, Place.of(trace.graph.producers[name], trace.observations), cause, evidence, remedy)


def rounding_finding(
    trace: Trace, accumulated: dict[int, dict[str, Any]], outputs: list[dict[str, Any]]
) -> Finding | None:
    """For a backend that computes in a narrower type than the graph: every operator is sound, and yet an output is far
    off. The place is where the accumulated error grows most."""
    if (error := max((row.get("rel_l2", 0.0) for row in outputs), default=0.0)) <= _SPOILT or math.isnan(error):
        return None
    if not (growth := error_growth(trace, accumulated)):
        return None
    worst = max(growth, key=lambda one: growth[one][1] - growth[one][0])
    evidence = (
        f"the error grows most here, from {growth[worst][0]:.3g} to {growth[worst][1]:.3g}, and an output is "
        f"off by {error:.3g}. No operator is faulty for a type as narrow as that of {worst.backend}"
    )
    remedy = "compute this part, and what it reads, in float32"
    return Finding(PRECISION, Place.observed(worst), "rounding", evidence, remedy)


class _RangeReplay:
    """In float32. The `limited` values overflow and underflow as in float16, but keep their other digits."""

    def __init__(self, trace: Trace, start: Values, limited: Collection[str]) -> None:
        self._graph, self._limited = trace.graph, set(limited)
        self._masked = masked_values(trace.graph, start)
        self._evaluate = in_float32(trace.oracle)
        self.out_of_range: dict[str, tuple[str, str]] = {}  # in order: the cause, and the fact in words
        final = replay(trace.graph, start, self._node)
        self.results = [resolve(result, final) for result in trace.graph.results]

    def _node(self, node: Node, values: Values) -> list[Any]:
        return [self._value(*output) for output in zip(node.outputs, self._evaluate(node, values), strict=True)]

    def _value(self, name: str, value: Any) -> Any:
        spec = self._graph.specs.get(name)
        if not (spec and spec.dtype == "float16" and torch.is_tensor(value) and value.numel()):
            return value
        sizes = (without_mask(value) if name in self._masked else value).abs()
        over = (sizes > _HALF.max) & sizes.isfinite()
        under = (sizes < _HALF.smallest_normal) & (sizes > 0)
        under &= under.any() and (value.half() - value).abs() > _WRONG * sizes
        if self._graph.is_quantized:  # there, the least change can move a step, so a lone tiny element says nothing
            under &= sizes.nan_to_num(0).amax(-1, keepdim=True) < _HALF.smallest_normal
        of_all = f"of its {value.numel():,} elements"
        if over.any():
            fact = f"{int(over.sum()):,} {of_all} are over float16's largest, 65,504, up to {sizes[over].max():.3g}"
            self.out_of_range[name] = "overflow", fact
        elif under.any():
            fact = f"{int(under.sum()):,} {of_all} are too small for float16, at {sizes[under].max():.3g} and less"
            self.out_of_range.setdefault(name, ("underflow", fact))
        return value.where(~(over | under), value.half().float()) if name in self._limited else value
