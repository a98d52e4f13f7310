"""Whether a model survives the range of float16. Its graph is replayed in float32, with and without that range."""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import torch

from inspector.accuracy.judging.masks import masked_values, unmasked_error, without_mask
from inspector.accuracy.judging.verdict import SPOILT
from inspector.accuracy.tables import Row, error_growth
from inspector.ir.finding import PRECISION, Finding, Note, Place
from inspector.ir.graph import Node, Ref, Values
from inspector.ir.trace import Trace, loaded
from inspector.numerics.magnitudes import widened
from inspector.replay.interpreter import in_float32, replay

_HALF = torch.finfo(torch.float16)
# The relative error from which an output counts as wrong: forty of float16's roundings. The range alone must cause
# that much, so a deep model's rounding never does.
_WRONG = 0.02
# The same for bfloat16, in which deep models lose a few percent: a dozen of its roundings.
_WRONG_IN_BFLOAT16 = 0.05

RANGE_REMEDY = "compute this part in float32, with a cast before it and one after it, or rescale what it reads"


def most_rounding(dtypes: Iterable[str]) -> float:
    """The relative error beyond which the output of a model in these types is wrong, and not just rounded."""
    return _WRONG_IN_BFLOAT16 if "bfloat16" in dtypes else _WRONG


def precision_finding(trace: Trace, start: Values) -> Finding | None:
    """For a float16 graph. An output that has NaN or Inf is left to the search for where that starts."""
    if "float16" not in trace.graph.dtypes or len(trace.outputs) != len(trace.graph.results):
        return None
    exact, errors = _RangeReplay(trace, start, limited=(), keep=()).final, {}
    for result, output in zip(trace.graph.results, map(loaded, trace.outputs), strict=True):
        if isinstance(result, Ref) and torch.is_tensor(output) and widened(output).isfinite().all():
            errors[result.name] = unmasked_error(output, exact[result.name])
    wrong = {name: exact[name] for name, error in errors.items() if error > _WRONG}
    if not wrong:
        return None
    effect = f"The output is finite, but off by {max(errors.values()):.3g} from the same graph in float32"
    return out_of_range_finding(trace, start, wrong, effect, _WRONG)


def out_of_range_finding(trace: Trace, start: Values, right: Values, effect: str, limit: float) -> Finding | None:
    """Finds the first value that takes the results beyond `limit` by leaving float16's range.

    `right` has what the wrong results should be, by name. `effect` says in a sentence how wrong they are.
    """

    def damage(limited: list[str]) -> float:
        final = _RangeReplay(trace, start, limited, keep=right).final
        return max(unmasked_error(final[name], value) for name, value in right.items())

    out_of_range = _RangeReplay(trace, start, limited=(), keep=()).out_of_range
    suspects = list(out_of_range)
    if not suspects or damage(suspects) <= limit:
        return None
    if damage([]) > limit:
        # The graph is wrong even in float32, as it has the model's own answer to an overflow in it, such as a clamp.
        suspects = [name for name in suspects if out_of_range[name][0] == "overflow"][:1]
    else:
        first = bisect_left(range(1, len(suspects)), True, key=lambda count: damage(suspects[:count]) > limit)
        suspects = suspects[first:]
    if not suspects:
        return None
    (cause, fact), node = out_of_range[suspects[0]], trace.graph.producers[suspects[0]]
    return Finding(PRECISION, Place.of(node, trace.observations), cause, f"{fact}. {effect}", RANGE_REMEDY)


def rounding_finding(trace: Trace, accumulated: dict[int, Row], outputs: list[Row]) -> Finding | None:
    """For a backend that computes in a narrower type than the graph: every operator is sound, and yet an output is far
    off."""
    if (error := max((row.get("rel_l2", 0.0) for row in outputs), default=0.0)) <= SPOILT or math.isnan(error):
        return None
    return growth_finding(trace, accumulated, f"An output is off by {error:.3g}")


def quantizing_finding(trace: Trace, accumulated: dict[int, Row], outputs: list[Row], is_sound: bool) -> Finding | Note:
    """For a target that quantizes what it is given. That is no fault, unless it spoils an output."""
    error = max((row.get("rel_l2", math.nan) for row in outputs), default=math.nan)
    advice = "save the quantized model as a file, and give that to locate"
    if is_sound and (finding := rounding_finding(trace, accumulated, outputs)):
        remedy = f"keep this layer in float. To rank all layers, {advice}, and its dump to quantization()"
        return replace(
            finding, cause="quantization", evidence=f"the target quantizes, and {finding.evidence}", remedy=remedy
        )
    loss = "" if math.isnan(error) else f", and its outputs are off by up to {error:.3g}"
    bits = min(arithmetic.weight_bits for arithmetic in trace.arithmetic.values())
    note = (
        f"The target quantizes the model to {bits} bits{loss}. Its layers are allowed that much rounding, which hides "
        f"smaller faults. To judge them exactly, {advice}."
    )
    if not is_sound and any(arithmetic.saturates for arithmetic in trace.arithmetic.values()):
        note += (
            " A test program shows that its 8-bit products saturate, as on x86 CPUs without VNNI. That may be the "
            "fault below; try weights of 7 bits, as reduce_range=True gives."
        )
    return note


def growth_finding(trace: Trace, accumulated: dict[int, Row], effect: str) -> Finding:
    """Blames rounding, at the place where the accumulated error grows most."""
    remedy = "compute this part, and what it reads, in float32"
    soundness = f"{effect}, although no operator is faulty for so narrow a type"
    if not (growth := error_growth(trace, accumulated)):
        return Finding(PRECISION, Place(), "rounding", soundness, remedy)
    worst = max(growth, key=lambda one: growth[one][1] - growth[one][0])
    evidence = f"the error grows most here, from {growth[worst][0]:.3g} to {growth[worst][1]:.3g}. {soundness}"
    return Finding(PRECISION, Place.observed(worst), "rounding", evidence, remedy)


class _RangeReplay:
    """In float32. The `limited` values overflow and underflow as in float16, but keep their other digits."""

    def __init__(self, trace: Trace, start: Values, limited: Collection[str], keep: Collection[str]) -> None:
        self._graph, self._limited = trace.graph, set(limited)
        self._masked = masked_values(trace.graph, start)
        self._evaluate = in_float32(trace.oracle)
        self.out_of_range: dict[str, tuple[str, str]] = {}  # in order: the cause, and the fact in words
        self.final = replay(trace.graph, start, self._node, keep=keep)

    def _node(self, node: Node, values: Values) -> list[Any]:
        results = self._evaluate(node, values)
        if node.info.is_exact and node.info.is_elementwise and node.inputs and node.outputs[0] not in self._masked:
            results = [_without_guard(values[node.inputs[0]], results[0])]
        return [self._value(*output) for output in zip(node.outputs, results, strict=True)]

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


def _without_guard(operand: Any, result: Any) -> Any:
    """Undoes a clamp near float16's largest value. A model such as T5 has one to hide an overflow."""
    if not (torch.is_tensor(operand) and torch.is_tensor(result) and operand.shape == result.shape):
        return result
    if not (result.dtype == operand.dtype == torch.float32 and result.numel() and operand.isfinite().all()):
        return result
    bound = float(result.abs().max())
    is_guard = _HALF.max / 2 < bound <= _HALF.max and torch.equal(operand.clamp(-bound, bound), result)
    return operand if is_guard else result
