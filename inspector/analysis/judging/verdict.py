"""Decides whether one output is within what its operator may add."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from inspector.analysis.judging import traits
from inspector.analysis.judging.probe import probe, requantizers
from inspector.analysis.judging.scene import Scene
from inspector.numerics.blocks import numeric
from inspector.numerics.metrics import measure
from inspector.numerics.rounding import is_inexact, norm, spread, typical, widened

_WHOLE = 2  # how many times its expected error a large tensor may be off by
_ELEMENT = 8  # and one element
_WORST_STEP = 2.5  # behind quantizers, how many times a probe's worst element any element may be off by
_PROBES = 4


@dataclass(frozen=True)
class Verdict:
    introduced: float
    allowed: float
    faulty: bool
    # How far each element may be off; infinite where it is excused. Computed on request.
    limit: Callable[[], torch.Tensor]
    by_choice: bool = False  # the output is indices, and the errors are those of the values that they choose


def judge_output(scene: Scene, stated: float | None) -> Verdict:
    """`stated` is the user's bound on the relative L2 error, in place of ours."""
    choose = traits.chooser(scene.node, scene.node.outputs.index(scene.value))
    if choose is not None and not torch.equal(scene.actual, scene.expected):
        verdict = _judge_indices(scene, choose, stated)
    else:
        verdict = _judge(scene, scene.actual, scene.expected, lambda seed: probe(scene, scene.value, seed), stated)
    if verdict.faulty and not scene.evidence.graph.is_used(scene.value):
        return replace(verdict, allowed=math.inf, faulty=False)  # kernels need not fill what nothing reads
    return verdict


def errors_of(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each element's absolute error: 0 where both sides are the same NaN or Inf, infinite where only one is."""
    a, e = widened(numeric(actual)), widened(numeric(expected))
    error = (a - e).abs().nan_to_num(math.inf, math.inf).masked_fill((a == e) | (a.isnan() & e.isnan()), 0)
    # float64 cannot tell the largest integers apart.
    return error.maximum((actual != expected).to(error.dtype)) if actual.dtype == torch.int64 else error


def _judge_indices(
    scene: Scene, choose: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], stated: float | None
) -> Verdict:
    """Indices are as good as the values that they choose, so a tie is no fault."""
    source_name = scene.node.inputs[0]
    source = scene.recompute(value=source_name)
    try:
        theirs, ours = choose(source, scene.actual), choose(source, scene.expected)
    except (RuntimeError, IndexError):  # an index is out of range
        return Verdict(measure(scene.actual, scene.expected).rel_l2, 0.0, True, lambda: torch.zeros(scene.actual.shape))
    verdict = _judge(scene, theirs, ours, lambda seed: choose(probe(scene, source_name, seed), scene.expected), stated)
    tied = errors_of(theirs, ours) <= verdict.limit()
    return replace(verdict, limit=lambda: errors_of(scene.actual, scene.expected) * tied, by_choice=True)


def _judge(
    scene: Scene, actual: torch.Tensor, expected: torch.Tensor, noisy: Callable[[int], object], stated: float | None
) -> Verdict:
    metrics = measure(actual, expected)
    introduced, relative = metrics.rel_l2, math.hypot(*(scene.roundings.get(node, 0.0) for node in scene.nodes))
    whole = min(_ELEMENT, _WHOLE + _ELEMENT / math.sqrt(max(expected.numel(), 1)))
    if not is_inexact(expected):
        relative = 0.0
    wide = widened(numeric(expected))
    excused = _excused(scene, actual, expected) if metrics.mismatches else None
    # Devices flush the smallest values to zero.
    floor = torch.finfo(expected.dtype).tiny if is_inexact(expected) else 0.0

    def verdict(allowed: float, limits: Callable[[], torch.Tensor], clear: bool = False) -> Verdict:
        def limit() -> torch.Tensor:
            return limits() + floor if excused is None else (limits() + floor).masked_fill(excused, math.inf)

        too_large = introduced > allowed and metrics.max_abs > floor and not (excused is not None and excused.all())
        return Verdict(introduced, allowed, too_large or (not clear and _exceeds(actual, expected, limit())), limit)

    if stated is not None:  # the bound is on the whole, so an element may have all of it
        return verdict(stated, lambda: torch.full_like(wide, stated * norm(wide.nan_to_num(0, 0, 0))))

    # Most outputs are clear by their largest error alone, without a limit for each element.
    clear = (
        not (metrics.nonfinite and metrics.mismatches) and not metrics.max_abs > _ELEMENT * relative * typical(wide) / 2
    )
    found = verdict(whole * relative, lambda: spread(wide, _ELEMENT * relative), clear)
    quantized = bool(requantizers(scene))
    deviation, size = torch.zeros(()), 0.0
    for seed in range(_PROBES):
        if not found.faulty and (size or not quantized):
            break
        if not isinstance(result := noisy(seed), torch.Tensor) or result.shape != expected.shape:
            break
        errors = errors_of(result, expected)
        deviation, size = deviation.maximum(errors), max(size, norm(errors.nan_to_num(0, 0, 0)))
        limits = _limits(deviation, quantized, is_inexact(expected)) + spread(wide, _ELEMENT * relative)
        scale = norm(wide.nan_to_num(0, 0, 0))
        found = verdict(whole * (relative + (size / scale if scale else math.inf if size else 0.0)), limits.clone)
    return found


def _exceeds(actual: torch.Tensor, expected: torch.Tensor, limit: torch.Tensor) -> bool:
    return bool((errors_of(actual, expected) > limit).any())


def _limits(deviation: torch.Tensor, quantized: bool, continuous: bool) -> torch.Tensor:
    """From the most that probes moved each element, how far each may be off."""
    if not deviation.numel():
        return deviation
    finite = deviation.nan_to_num(0, 0, 0)
    if quantized:
        return deviation.clamp(min=_WORST_STEP * float(finite.max()))
    if not continuous or not deviation.ndim:
        return deviation * (_ELEMENT if continuous else 1)
    # A few probes say little about one element, and more about its row.
    row = torch.linalg.vector_norm(finite, dim=-1, keepdim=True, dtype=torch.float64) / math.sqrt(deviation.shape[-1])
    return _ELEMENT * deviation.maximum(row.to(deviation.dtype))


def _excused(scene: Scene, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor | None:
    """Implementations differ in what they make of a NaN or Inf that they are given. That is no fault of theirs."""
    a, e = widened(numeric(actual)), widened(numeric(expected))
    if is_inexact(expected) and a.isfinite().all() and e.isfinite().all():
        return None
    given = [widened(value) for value in scene.given().values() if torch.is_tensor(value) and value.is_floating_point()]
    if any(value.isnan().any() for value in given):
        # Made an integer, a NaN leaves no trace of where it has gone.
        is_lost = not is_inexact(expected) or any(map(traits.quantizes, scene.nodes))
        return torch.ones_like(e, dtype=torch.bool) if is_lost else ~e.isfinite()
    if any(value.isinf().any() for value in given):
        return e.isnan() | (~a.isfinite() & ~e.isfinite())
    return None
