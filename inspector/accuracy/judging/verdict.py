"""Decides whether one output is within what its operators may add."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from inspector.accuracy.judging.bounds import REACH, Bounds, real
from inspector.accuracy.judging.simulator import simulate
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.graph import HALF_TYPES
from inspector.ir.op_info import Indices
from inspector.numerics.magnitudes import errors_of, finite_norm, norm, typical
from inspector.numerics.metrics import measure
from inspector.numerics.regions import regions, scaled_error

# The relative error from which a user would call an output wrong, whatever rounded on the way. Sound int8 recipes and
# deep bfloat16 models lose a few percent. It is a cosine of 0.995, or 20 dB.
SPOILT = 0.1
# Pairs of a plain and an amplified run. A sound element is beyond all of so many amplified ones once in a billion.
_PAIRS = 16
# A gross fault need not wait for them all. After n pairs, an error of this over n squared times the amplified runs' is
# one. Even if a single rounding makes all of its error, that befalls a sound tensor less than once in a thousand.
_HOPELESS = 32

Simulate = Callable[[int, float], Any]  # given a seed and a strength, the expected tensor as a device might make it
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
    is_too_wide: bool = False  # it passes only by a bound that would let a spoilt output pass too


def check_output(subgraph: Subgraph, stated: float | None = None, *, simulates: bool = True) -> Verdict:
    """`stated` is a bound on the relative L2 error, in place of ours. Without `simulates`, the formula decides."""
    indices, output = subgraph.node.info.indices, subgraph.node.outputs.index(subgraph.value)
    has_leeway = indices and indices.output == output and not (indices.settles_ties and _is_on_exact_values(subgraph))
    if indices and has_leeway and not torch.equal(subgraph.actual, subgraph.expected):
        return _check_indices(subgraph, partial(_chosen, indices), stated)
    trial = _Trial(subgraph, subgraph.actual, subgraph.expected)
    if stated is not None:
        return trial.by_stated_bound(stated)
    return trial.by_simulation(partial(simulate, subgraph, subgraph.value)) if simulates else trial.verdict()


class _Trial:
    """Holds one tensor to its bounds."""

    def __init__(self, subgraph: Subgraph, actual: torch.Tensor, expected: torch.Tensor) -> None:
        self._subgraph, self._actual, self._expected = subgraph, actual, expected
        self._metrics, self._bounds = measure(actual, expected), Bounds(subgraph, expected)
        self._may_be_nonfinite = torch.zeros((), dtype=torch.bool)

    @cached_property
    def errors(self) -> torch.Tensor:
        return errors_of(self._actual, self._expected)

    def by_stated_bound(self, allowed: float) -> Verdict:
        """The bound is on the whole, and on each region that the whole would hide. An element may have all of it."""

        def limit() -> torch.Tensor:
            limits = torch.full_like(self._bounds.values, allowed * norm(self._bounds.values))
            for region in list(regions(self._expected))[1:]:
                if region.error(self._actual, self._expected) > region.allowed(allowed):
                    limits[region.elements] = region.allowed(allowed) * region.scale
            return limits + self._bounds.flushed

        return self._decided(allowed, limit)

    def by_simulation(self, simulate: Simulate) -> Verdict:
        """Widens the bounds run by run, until the tensor passes or cannot."""
        verdict, farthest = self.verdict(), 0.0
        for seed in range(2 * _PAIRS):
            if not verdict.faulty:
                break
            is_amplified = seed % 2 == 1
            result = simulate(seed, REACH if is_amplified else 1)
            if not torch.is_tensor(result) or result.shape != self._expected.shape:
                # Rounding decides a size on the way, so the simulator has no bound to give.
                return replace(verdict, faulty=False, is_too_wide=True) if self._subgraph.has_many_layers else verdict
            farthest = max(farthest, self._bounds.add(result, is_amplified))
            if not is_amplified:  # rounding can take a value to the edge of a function's domain
                self._may_be_nonfinite = self._may_be_nonfinite | (errors_of(real(result), self._expected) == math.inf)
            verdict, pairs = self.verdict(), (seed + 1) // 2
            is_gross = verdict.introduced > verdict.allowed and pairs > 1
            if is_gross and finite_norm(self.errors) > farthest * _HOPELESS / pairs**2:
                break
        if not verdict.faulty:
            return self._within_reason(verdict)
        # Where rounding grows so much, a few runs cannot show how far each element may go, as from behind a ReLU.
        is_chaotic = self._subgraph.has_many_layers and verdict.allowed > max(SPOILT, verdict.introduced)
        if is_chaotic and self.errors.isfinite().all():
            return replace(verdict, faulty=False, is_too_wide=True)
        return verdict

    def verdict(self) -> Verdict:
        """By the bounds as they are now."""
        return self._decided(self._bounds.whole(), self._limits)

    def _decided(self, allowed: float, limit: Callable[[], torch.Tensor]) -> Verdict:
        metrics = self._metrics
        has_errors = metrics.max_abs > self._bounds.flushed
        faulty = has_errors and metrics.rel_l2 > allowed
        if not faulty and (has_errors or (metrics.nonfinite and metrics.mismatches)):
            faulty = bool((self.errors > limit()).any())
        return Verdict(metrics.rel_l2, allowed, faulty, limit, has_nonfinite=metrics.nonfinite > 0)

    def _limits(self) -> torch.Tensor:
        """Where a region or a gain is out of bounds, its elements are held to their share of that bound."""
        bounds = self._bounds
        limits = bounds.elements()
        for region, allowed in bounds.small_regions():
            if finite_norm((self.errors[region] - bounds.flushed).clamp(min=0)) > allowed:
                share = allowed / math.sqrt(int(region.sum())) + bounds.flushed
                limits = limits.clamp(max=share).where(region, limits)
        if bounds.has_gains:
            allowed_gains = bounds.gains()
            is_wrong = bounds.gains_of(self._actual) > allowed_gains
            if is_wrong.any():
                held = allowed_gains.where(is_wrong, math.inf)
                gains = bounds.by_channel(held[:-1] if is_wrong[:-1].any() else held[-1:])
                shares = (gains * bounds.values.abs() + bounds.flushed).nan_to_num(math.inf, math.inf)
                limits = limits.minimum(shares.to(limits.dtype))
        if self._may_be_nonfinite.any():
            limits = limits.masked_fill(self._may_be_nonfinite & self.errors.isinf(), math.inf)
        return limits

    def _within_reason(self, verdict: Verdict) -> Verdict:
        """Many layers can amplify their rounding until anything passes. Then the bounds are cut to `SPOILT`.

        A few layers get there only if their result cancels to nearly nothing, and no tap could tell more of those.
        """
        if not (self._subgraph.has_many_layers and self._metrics.max_abs):
            return verdict
        if scaled_error(self._actual, self._expected) > SPOILT:
            return replace(verdict, is_too_wide=True)
        if verdict.allowed <= SPOILT:
            return verdict
        widest = self._bounds.values.abs().clamp(min=typical(self._bounds.values)) * (REACH * SPOILT)
        cut = self._decided(SPOILT, lambda: verdict.limit().minimum(widest))
        return replace(verdict, is_too_wide=True) if cut.faulty else cut


def _is_on_exact_values(subgraph: Subgraph) -> bool:
    """Whether values that are equal for us were so on the device."""
    spec = subgraph.trace.graph.specs.get(subgraph.node.inputs[0])
    if spec is None or spec.dtype in HALF_TYPES or ("float" in spec.dtype and subgraph.arithmetic.narrow_type):
        return False
    return all(node.info.is_exact for node in subgraph.ran)


def _check_indices(subgraph: Subgraph, choose: Choose, stated: float | None) -> Verdict:
    """Indices are as good as the values that they choose, so a tie is no fault."""
    actual, expected, source_name = subgraph.actual, subgraph.expected, subgraph.node.inputs[0]
    source = subgraph.recompute(value=source_name)
    try:
        trial = _Trial(subgraph, choose(source, actual), choose(source, expected))
    except (RuntimeError, IndexError):  # an index is out of range
        return Verdict(measure(actual, expected).rel_l2, 0.0, True, lambda: torch.zeros(actual.shape))

    def simulate_chosen(seed: int, strength: float) -> Any:
        return choose(simulate(subgraph, source_name, seed, strength), expected)

    verdict = trial.by_simulation(simulate_chosen) if stated is None else trial.by_stated_bound(stated)
    tied = trial.errors <= verdict.limit()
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
