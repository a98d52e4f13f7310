"""Holds one pair of tensors to a tolerance."""

import math
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from functools import cached_property
from typing import Any

import numpy as np
import torch

from inspector.comparing import tolerance as rules
from inspector.comparing.tolerance import Tolerance
from inspector.comparing.trees import Absent, is_nest, is_text, to_tensor
from inspector.exceptions import InspectorError
from inspector.numerics.blocks import difference, numeric
from inspector.numerics.closeness import Closeness
from inspector.numerics.metrics import Scan, measure
from inspector.numerics.names import COMPARED, METRICS, ONLY_ACTUAL, ONLY_EXPECTED

WORST = 10
_TINY = 4096  # elements; so few are copied sooner than listed

Worst = dict[str, list[dict[str, Any]]]  # the elements with the largest errors, by "abs" and by "rel"


@dataclass(frozen=True)
class Outcome:
    """`failures` has a phrase for each way in which the pair falls short."""

    status: str
    failures: list[str]
    metrics: dict[str, float] = field(default_factory=lambda: dict.fromkeys(METRICS, math.nan))
    count: int = 0
    listed: Worst | None = None
    remedies: list[dict[str, float]] = field(default_factory=list)  # each is a change under which it would pass
    actual: torch.Tensor | None = None
    expected: torch.Tensor | None = None  # as given
    reference: torch.Tensor | None = None  # after saturating and cleaning
    closeness: Closeness | None = None
    quantized: torch.Tensor | None = None  # `actual` as given, if it came with its scale
    owns_tensors: bool = False  # they are copies, which no later write can reach

    @cached_property
    def worst(self) -> Worst:
        if self.listed or self.actual is None or self.reference is None or self.closeness is None:
            return self.listed or {"abs": [], "rel": []}
        return _worst(Scan(self.actual, self.reference, self.closeness), numeric(self.actual).shape, {})


def hold(path: str, actual: Any, expected: Any, tolerance: Tolerance, inputs: dict[str, torch.Tensor]) -> Outcome:
    a, e = to_tensor(actual, path), to_tensor(expected, path)
    if a is None or e is None:
        return replace(_unlike(path, actual, expected), actual=a, expected=e)
    if a.is_quantized and a.qscheme() == torch.per_tensor_affine and tolerance.scale is None:
        tolerance = replace(tolerance, scale=a.q_scale(), zero_point=a.q_zero_point())
    if a.is_quantized and tolerance.saturate is True:
        tolerance = replace(tolerance, saturate=a.dtype)
    if a.numel() == 1 and tolerance.pcc is not None:
        tolerance = replace(tolerance, pcc=None)  # one number has no correlation; the rest, or the default, judges it
    quantized = a if a.is_quantized else None
    a, e = (side.dequantize() if side.is_quantized else side for side in (a, e))
    if a.shape != e.shape:
        return Outcome("shapes differ", [f"the shape is {list(a.shape)}, not {list(e.shape)}"], actual=a, expected=e)
    if a.is_complex() != e.is_complex():
        a, e = (side if side.is_complex() else side.to(torch.complex128) for side in (a, e))
    closeness, reference = rules.closeness(tolerance, a.dtype, e.dtype), rules.prepared(tolerance, a.dtype, e)
    scan = Scan(a, reference, closeness)
    metrics = dict(vars(scan.metrics()))
    metrics |= {bound.name: float(bound.function(a, reference)) for bound in rules.bounds(tolerance) if bound.function}
    failures, remedies = _judge(scan, metrics, tolerance, a.dtype)
    is_wrong = bool(failures or scan.mismatches)
    # For a small tensor, listing its worst elements costs more than the scan, and few of thousands are ever shown.
    is_tiny = a.numel() <= _TINY and a.is_cpu and e.is_cpu
    can_wait = (is_wrong or is_tiny) and len(scan.blocks) == 1 and not inputs
    listed = None if can_wait else _worst(scan, numeric(a).shape, inputs)
    count = len(scan.blocks.sides[0])
    outcome = Outcome(COMPARED, failures, metrics, count, listed, remedies, a, e, reference, closeness, quantized)
    return with_copies(outcome) if is_wrong or can_wait else outcome


def _unlike(path: str, actual: Any, expected: Any) -> Outcome:
    if actual is Absent or expected is Absent:
        status = ONLY_EXPECTED if actual is Absent else ONLY_ACTUAL
        return Outcome(status, [f"it is {status}"])
    for side in (actual, expected):
        if not (side is None or is_text(side) or is_nest(side) or to_tensor(side) is not None):
            raise InspectorError(
                f"{path or 'a value'} is a {type(side).__name__}, which we cannot compare; "
                "teach its type with inspector.extend.register_tensor"
            )
    if is_text(actual) and is_text(expected) and np.ndim(actual) + np.ndim(expected):
        return Outcome(COMPARED, [] if np.array_equal(actual, expected) else ["its strings differ"])
    if type(actual) is type(expected):
        return Outcome(COMPARED, [] if actual == expected else [f"it is {actual!r}, not {expected!r}"])
    return Outcome("kinds differ", [f"it is a {type(actual).__name__}, not a {type(expected).__name__}"])


def _judge(
    scan: Scan, metrics: dict[str, float], tolerance: Tolerance, dtype: torch.dtype
) -> tuple[list[str], list[dict[str, float]]]:
    failures, count, rule = [], len(scan.blocks.sides[0]), scan.closeness
    finite_mismatches = scan.mismatches - scan.nonfinite_mismatches
    options: list[dict[str, float]] = [{}]
    if finite_mismatches and rules.judges_elements(tolerance):
        atol, rtol = f"{rule.atol:.3g}", f"{rule.rtol:.3g} * |expected|"
        allowed = f"both {atol} and {rtol}" if rule.either else f"{atol} + {rtol}"
        failures.append(
            f"{finite_mismatches:,} of {count:,} elements ({finite_mismatches / count * 100:.3g}%) are off by more "
            f"than {allowed}"
        )
        options = _looser(scan, tolerance, dtype)
    looser_bounds, hopeless = {}, False
    for bound in rules.bounds(tolerance):
        value = metrics[bound.name]
        # Where no pair is finite the built-in metrics are NaN, and only NaN and Inf themselves are left to judge.
        if not bound.admits(value) and (bound.function or scan.nonfinite < count or value == value):
            failures.append(
                f"{bound.name} is {value:.7g}, and must be at {'least' if bound.at_least else 'most'} {bound.limit:g}"
            )
            hopeless |= not math.isfinite(value)
            looser_bounds[bound.name] = _rounded(value, up=not bound.at_least, digits=6 if bound.at_least else 3)
    if scan.nonfinite_mismatches:
        where = "on one side only, or not the same one" if rule.equal_nan else "on a side"
        failures.append(f"{scan.nonfinite_mismatches:,} of {count:,} elements have NaN or Inf {where}")
    if hopeless or scan.nonfinite_mismatches or not failures:
        return failures, []
    return failures, [option | looser_bounds for option in options]


def _looser(scan: Scan, tolerance: Tolerance, dtype: torch.dtype) -> list[dict[str, float]]:
    """The least that each knob would have to be turned, with the others as they are."""
    rule = scan.closeness
    if tolerance.qtol:
        steps = (scan.needed_atol - (tolerance.atol or 0)) / rules.step(tolerance, dtype, "qtol")
        return [{"qtol": _rounded(steps, up=True)}]
    options = [{"atol": _rounded(scan.needed_atol, up=True), "rtol": rule.rtol}]
    rtol = needed_rtol(scan)
    return options + ([{"atol": rule.atol, "rtol": _rounded(rtol * (1 + 1e-12), up=True)}] if rtol < math.inf else [])


def _rounded(value: float, up: bool, digits: int = 3) -> float:
    """Towards passing, so that the number can be copied as it is printed."""
    if not math.isfinite(value) or isinstance(value, int):
        return value
    return float(Context(digits, ROUND_CEILING if up else ROUND_FLOOR).create_decimal(repr(value)))


def _worst(scan: Scan, shape: torch.Size, inputs: dict[str, torch.Tensor]) -> Worst:
    return {by: _elements(scan, shape, by == "rel", inputs) for by in ("abs", "rel")}


def _elements(scan: Scan, shape: torch.Size, relative: bool, inputs: dict[str, torch.Tensor]) -> list[dict[str, Any]]:
    rows = []
    for place in worst_places(scan, WORST, relative):
        a, e = (side[place : place + 1].cpu() for side in scan.blocks.sides)
        index = tuple(int(part) for part in np.unravel_index(place, shape))
        error = float((difference(a, e) if scan.blocks.wide_integers else a.double() - e.double()).abs())
        rows.append(
            {"index": index, "actual": a.item(), "expected": e.item(), "abs_error": error}
            | {"rel_error": error / abs(e.item()) if e.item() else math.inf * error}
            | {"mismatch": bool(scan.closeness.mismatches(a, e))}
            | {
                name: tensor.broadcast_to(shape)[index].item()
                for name, tensor in inputs.items()
                if _fits(tensor, shape)
            }
        )
    return rows


def _fits(tensor: torch.Tensor, shape: torch.Size) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(ours in (1, theirs) for ours, theirs in sizes)


def worst_places(scan: Scan, count: int, relative: bool) -> list[int]:
    """Flat indices, worst first. A mismatch of NaN or Inf is worse than any number; equal elements are not listed."""
    peaks = scan.rel_peaks if relative else scan.abs_peaks
    ranked = sorted(range(len(peaks)), key=lambda index: (index not in scan.broken_blocks, -peaks[index]))
    found: list[tuple[bool, float, int]] = []
    for index in ranked[:count]:
        if not peaks[index] and index not in scan.broken_blocks:
            break
        block, first = scan.blocks.widened(index), index * scan.blocks.length
        errors = block.error.div_(block.size) if relative else block.error
        if scan.nonfinite:
            errors.masked_fill_(~(block.actual.isfinite() & block.expected.isfinite()), 0)
        if index in scan.broken_blocks:
            broken = scan.closeness.nonfinite_mismatches(block.actual, block.expected).nonzero().flatten()
            found += [(True, math.inf, first + place) for place in broken[:count].tolist()]
        top = errors.nan_to_num_(0, math.inf).topk(min(count, len(errors)))
        found += [
            (False, error, first + place) for error, place in zip(*map(torch.Tensor.tolist, top), strict=True) if error
        ]
    return [place for _, _, place in sorted(found, key=lambda item: (not item[0], -item[1], item[2]))[:count]]


def needed_rtol(scan: Scan) -> float:
    """The smallest rtol under which, with the scan's atol, no finite pair is a mismatch."""
    needed = 0.0
    for index in sorted(range(len(scan.rel_peaks)), key=lambda index: -scan.rel_peaks[index]):
        if scan.rel_peaks[index] <= needed:
            break
        if scan.abs_peaks[index] > scan.closeness.atol:
            block = scan.blocks.widened(index)
            ratios = scan.closeness.needed_rtol(block.error, block.size)
            needed = max(needed, float(ratios.masked_fill_(~block.error.isfinite(), 0).amax()))
    return needed


def first_mismatches(outcomes: dict[str, Outcome]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Both sides and the wrong elements, of the first tensor that has any."""
    for outcome in sorted(outcomes.values(), key=lambda outcome: not outcome.metrics["mismatches"] > 0):
        if outcome.closeness and outcome.actual is not None and outcome.reference is not None:
            _check_unchanged(outcome, outcome.actual, outcome.reference)
            actual, expected = numeric(outcome.actual).cpu(), numeric(outcome.reference).cpu()
            return actual, expected, outcome.closeness.mismatches(actual, expected)
    raise InspectorError("no pair of tensors was compared, so there is nothing to map; the report says why")


def _check_unchanged(outcome: Outcome, actual: torch.Tensor, reference: torch.Tensor) -> None:
    """Tensors that agreed are not copied, as that would double the cost of every passing test."""
    if not outcome.owns_tensors:
        now, then = measure(actual, reference), outcome.metrics
        if not np.allclose([now.max_abs, now.mse], [then["max_abs"], then["mse"]], atol=0, equal_nan=True):
            raise InspectorError("the tensors have changed since they were compared; compare them again")


def with_copies(outcome: Outcome) -> Outcome:
    """The owner of the tensors may go on to change them. The copies are on the host, to spare a device's memory."""
    if outcome.owns_tensors:
        return outcome
    tensors = {name: getattr(outcome, name) for name in ("actual", "expected", "reference", "quantized")}
    distinct = {id(tensor): tensor for tensor in tensors.values() if tensor is not None}
    copies: dict[int, Any] = {key: tensor.to("cpu", copy=True) for key, tensor in distinct.items()}
    return replace(
        outcome, owns_tensors=True, **{name: copies[id(one)] for name, one in tensors.items() if one is not None}
    )
