"""Decides whether one output is within what its operator may add."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from inspector.accuracy.judging.probe import probe, requantizers
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.op_info import Indices
from inspector.numerics.magnitudes import errors_of, finite_norm, is_inexact, spread, typical, widened
from inspector.numerics.metrics import measure

# How many times its expected error one element may be off by. Errors are close to normal, and one of a billion
# normal draws reaches about 6 deviations.
_ELEMENT = 8
# And a whole tensor. The norm of n such errors varies by 1 / sqrt(n), so a small tensor gets up to `_ELEMENT`.
_WHOLE = 2
# Behind quantizers, how many times a probe's worst element any element may be off by. Errors there come in whole
# steps: where a probe happened to move an output by one, a sound device may move it by two.
_WORST_STEP = 2.5
# The worst of four probes is under half the true deviation about once in fifty, which `_WHOLE` then covers.
_PROBES = 4

Choose = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # given a tensor and indices into it, their values


@dataclass(frozen=True)
class Verdict:
    introduced: float
    allowed: float
    faulty: bool
    # How far each element may be off; infinite where it is excused. Computed on request.
    limit: Callable[[], torch.Tensor]
    has_nonfinite: bool = False  # on either side
    by_choice: bool = False  # the output is indices, and the errors are those of the values that they choose


def check_output(subgraph: Subgraph, stated: float | None = None) -> Verdict:
    """`stated` is the user's bound on the relative L2 error, in place of ours."""
    indices, output = subgraph.node.info.indices, subgraph.node.outputs.index(subgraph.value)
    if indices and indices.output == output and not torch.equal(subgraph.actual, subgraph.expected):
        return _check_indices(subgraph, partial(_chosen, indices), stated)
    noisy = partial(probe, subgraph, subgraph.value)
    return _check(ErrorBounds(subgraph, subgraph.actual, subgraph.expected), noisy, stated)


class ErrorBounds:
    """Holds one pair of tensors to bounds on the whole and on each element."""

    def __init__(self, subgraph: Subgraph, actual: torch.Tensor, expected: torch.Tensor) -> None:
        self.subgraph, self.actual, self.expected = subgraph, actual, expected
        self.metrics = measure(actual, expected)
        self.values = widened(expected)
        # Devices flush the smallest values to zero.
        self._floor = torch.finfo(expected.dtype).tiny if is_inexact(expected) else 0.0

    @cached_property
    def typical_size(self) -> float:
        return typical(self.subgraph.unmasked(self.values))

    def element_errors(self, relative: float) -> torch.Tensor:
        """The error to expect in each element, given that of the whole."""
        return spread(self.values, relative, self.typical_size)

    def verdict(self, allowed: float, limits: Callable[[], torch.Tensor], least_limit: float = 0.0) -> Verdict:
        """No limit is under `least_limit`, so most outputs pass by their largest error, without the others."""

        def limit() -> torch.Tensor:
            return limits() + self._floor

        metrics = self.metrics
        whole_is_off = metrics.rel_l2 > allowed and metrics.max_abs > self._floor
        may_have_wrong_element = metrics.max_abs > least_limit or bool(metrics.nonfinite and metrics.mismatches)
        faulty = whole_is_off or (
            may_have_wrong_element and bool((errors_of(self.actual, self.expected) > limit()).any())
        )
        return Verdict(metrics.rel_l2, allowed, faulty, limit, has_nonfinite=metrics.nonfinite > 0)


def _check(bounds: ErrorBounds, noisy: Callable[[int], object], stated: float | None) -> Verdict:
    """`noisy` computes the expected tensor again, with the noise of a given seed."""
    subgraph, expected = bounds.subgraph, bounds.expected
    if stated is not None:  # the bound is on the whole, so an element may have all of it
        return bounds.verdict(stated, lambda: torch.full_like(bounds.values, stated * finite_norm(bounds.values)))

    roundings = [subgraph.roundings.get(node, 0.0) for node in subgraph.ran] if is_inexact(expected) else []
    rounding_error = math.hypot(*roundings)
    factor = safety_factor(expected.numel())
    rounding_limits = partial(bounds.element_errors, _ELEMENT * rounding_error)
    least_limit = _ELEMENT * rounding_error * bounds.typical_size / 2
    verdict = bounds.verdict(factor * rounding_error, rounding_limits, least_limit)

    # Sums cancel and functions amplify. Probes measure that, until the output passes. Quantizers always get one.
    is_quantized = bool(requantizers(subgraph))
    deviations, probe_error = torch.zeros(()), 0.0
    for seed in range(_PROBES):
        if not verdict.faulty and (probe_error or not is_quantized):
            break
        if not isinstance(result := noisy(seed), torch.Tensor) or result.shape != expected.shape:
            break
        errors = errors_of(result, expected)
        deviations, probe_error = deviations.maximum(errors), max(probe_error, finite_norm(errors))
        conditioning = _ratio(probe_error, finite_norm(bounds.values))
        limits = _probed_limits(deviations, is_quantized, is_inexact(expected)) + rounding_limits()
        verdict = bounds.verdict(factor * (rounding_error + conditioning), limits.clone)
    return verdict


def safety_factor(elements: int) -> float:
    """How many times its expected error a whole tensor may be off by."""
    return min(_ELEMENT, _WHOLE + _ELEMENT / math.sqrt(max(elements, 1)))


def _ratio(error: float, size: float) -> float:
    if not error:
        return 0.0
    return error / size if size else math.inf


def _probed_limits(deviations: torch.Tensor, is_quantized: bool, is_continuous: bool) -> torch.Tensor:
    """From the most that probes moved each element, how far each may be off."""
    if not deviations.numel():
        return deviations
    if is_quantized:
        return deviations.clamp(min=_WORST_STEP * float(deviations.nan_to_num(0, 0, 0).max()))
    if not is_continuous:
        return deviations
    return _ELEMENT * with_neighbours(deviations)


def with_neighbours(deviations: torch.Tensor) -> torch.Tensor:
    """Each is raised to the root mean square of its row. A few draws say little about one element, and more of many."""
    if not (deviations.ndim and deviations.numel()):
        return deviations
    rows = torch.linalg.vector_norm(deviations.nan_to_num(0, 0, 0), dim=-1, keepdim=True, dtype=torch.float64)
    return deviations.maximum((rows / math.sqrt(deviations.shape[-1])).to(deviations.dtype))


def _check_indices(subgraph: Subgraph, choose: Choose, stated: float | None) -> Verdict:
    """Indices are as good as the values that they choose, so a tie is no fault."""
    actual, expected, source_name = subgraph.actual, subgraph.expected, subgraph.node.inputs[0]
    source = subgraph.recompute(value=source_name)
    try:
        bounds = ErrorBounds(subgraph, choose(source, actual), choose(source, expected))
    except (RuntimeError, IndexError):  # an index is out of range
        return Verdict(measure(actual, expected).rel_l2, 0.0, True, lambda: torch.zeros(actual.shape))
    verdict = _check(bounds, lambda seed: choose(probe(subgraph, source_name, seed), expected), stated)
    tied = errors_of(bounds.actual, bounds.expected) <= verdict.limit()
    return replace(verdict, limit=lambda: errors_of(actual, expected) * tied, by_choice=True)


def _chosen(indices: Indices, source: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """The values of `source` that `index` points to."""
    if indices.plane_rank:
        values = source.flatten(-indices.plane_rank).gather(-1, index.flatten(-indices.plane_rank))
    elif indices.axis is None:
        values = source.flatten().gather(0, index.flatten())
    else:
        values = source.gather(indices.axis, index if index.ndim == source.ndim else index.unsqueeze(indices.axis))
    return values.view(index.shape)
