"""Whether a model that was converted to another float type still gives what it did in its own.

The judge holds the target to the converted graph, in which an overflow is no fault. So this stage holds the outputs
to those of the user's model, and then asks where the type loses them.
"""

import math
from typing import Any

import torch

from inspector.accuracy.accumulated import Accumulated
from inspector.accuracy.judging.masks import unmasked_error
from inspector.accuracy.stages.precision import RANGE_REMEDY, growth_finding, most_rounding, out_of_range_finding
from inspector.ir.finding import PRECISION, Finding, Place
from inspector.ir.graph import Graph, Values, references
from inspector.ir.trace import Observation, Trace, loaded
from inspector.numerics.magnitudes import is_inexact
from inspector.numerics.metrics import identical
from inspector.numerics.names import dtype_name
from inspector.replay.interpreter import in_float32, replay


def conversion_finding(
    trace: Trace, start: Values, expected: list[Any], accumulated: Accumulated, allowed: float | None
) -> Finding | None:
    """`expected` has the outputs of the user's model. `allowed` is the user's bound on their error, if any."""
    limit = most_rounding(
        [*trace.graph.dtypes, *(dtype_name(output.dtype) for output in filter(torch.is_tensor, expected))]
    )
    limit = limit if allowed is None else max(limit, allowed)
    actual, right = _float_results(trace, start, expected)
    errors = {name: unmasked_error(actual[name], right[name]) for name in right}
    wrong = {name: right[name] for name, error in errors.items() if error > limit}
    if not wrong:
        return None

    error = max(errors.values())
    effect = (
        f"An output is off by {error:.3g} from the model's" if math.isfinite(error) else "An output gets NaN or Inf"
    )
    finding = _too_large_to_convert(trace, start, effect) or out_of_range_finding(trace, start, wrong, effect, limit)
    finding = finding or _first_nonfinite(trace, accumulated, effect)
    if finding:
        return finding
    if math.isinf(error):
        return Finding(PRECISION, Place(), "unknown", f"{effect}, and no layer shows why", RANGE_REMEDY)
    if trace.graph.has_dataflow and _is_lost_before_any_operator(trace, start, actual, wrong, error):
        evidence = f"{effect}, and rounding the weights and the inputs alone does that"
        return Finding(PRECISION, Place(), "rounding", evidence, "keep the weights and the inputs in float32")
    return growth_finding(trace, accumulated.observations, effect)


def _is_lost_before_any_operator(trace: Trace, start: Values, actual: Values, names: Values, error: float) -> bool:
    """A replay in float32 has the converted weights and inputs too. If the target is near that, they lose it all."""
    wide = replay(trace.graph, start, in_float32(trace.oracle), keep=names)
    if not all(torch.is_tensor(wide[name]) for name in names):
        return False
    return max(unmasked_error(actual[name], wide[name]) for name in names) <= min(error, 1) / 4


def module_finding(observation: Observation, cause: str, evidence: str) -> Finding:
    """For a module of a converted model with no graph, whose result is not what it is in the model's own type."""
    evidence = f"{evidence}. On the same inputs, the module is right in the model's own type"
    return Finding(PRECISION, Place.observed(observation), cause, evidence, RANGE_REMEDY)


def _float_results(trace: Trace, start: Values, expected: list[Any]) -> tuple[Values, Values]:
    """Returns the target's values and the right ones, by name.

    A near tie may turn an index or a truth value either way. So one that differs is judged by the floats behind it.
    """
    actual, right, decided = Values(), Values(), list[str]()
    for name, output, own in zip(references(list(trace.graph.results)), trace.outputs, expected, strict=True):
        if not torch.is_tensor(own):
            continue
        if is_inexact(own):
            actual[name], right[name] = loaded(output), own
        elif not identical(loaded(output), own):
            decided.append(name)
    if floats := _floats_behind(trace.graph, decided):
        narrow, wide = (
            replay(trace.graph, start, oracle, keep=floats) for oracle in (trace.oracle, in_float32(trace.oracle))
        )
        known = [name for name in floats if torch.is_tensor(narrow[name]) and torch.is_tensor(wide[name])]
        actual, right = {name: narrow[name] for name in known} | actual, {name: wide[name] for name in known} | right
    return actual, right


def _floats_behind(graph: Graph, names: list[str]) -> list[str]:
    floats = {name for name, spec in graph.specs.items() if "float" in spec.dtype}
    return [name for node in graph.upstream(names, stop=floats) for name in node.inputs if name in floats]


def _too_large_to_convert(trace: Trace, start: Values, effect: str) -> Finding | None:
    """Finds a weight or an input that became Inf. A negative one is most often a mask, which does no harm."""
    for given in trace.graph.placeholders:
        value, readers = start.get(given.name), trace.graph.consumers.get(given.name)
        if readers and torch.is_tensor(value) and value.dtype == torch.float16 and value.isposinf().any():
            evidence = f"{given.key or given.name} has elements over float16's largest, 65,504. {effect}"
            return Finding(PRECISION, Place.of(readers[0], trace.observations), "overflow", evidence, RANGE_REMEDY)
    return None


def _first_nonfinite(trace: Trace, accumulated: Accumulated, effect: str) -> Finding | None:
    """Finds an operator whose result would fit the type, while something on the way to it does not."""
    for key, observation in trace.observed.items():
        is_masked = (value := trace.device(*key)) is not None and not (value.isnan() | value.isposinf()).any()
        if accumulated.nonfinite.get(key) is False and not is_masked:
            evidence = f"this is the first result with a NaN or Inf that it lacks in float32. {effect}"
            return Finding(PRECISION, Place.observed(observation), "overflow", evidence, RANGE_REMEDY)
    return None
