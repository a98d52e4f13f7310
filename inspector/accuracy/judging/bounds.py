"""How far a sound device's tensor may be from the expected one: as a whole, in each element, and in each gain.

Nothing here looks at the device's tensor. The bounds start from a formula, which is quick and errs on the tight side.
Each run of the simulator then widens them to what that run shows.
"""

import math
from collections.abc import Callable
from functools import cached_property, reduce
from statistics import fmean, pstdev

import torch

from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.graph import references
from inspector.numerics.blocks import numeric
from inspector.numerics.magnitudes import errors_of, is_inexact, norm
from inspector.numerics.regions import regions

# How many deviations one number may be off by. One of a billion normal draws reaches about 6.
REACH = 6
# How many times its expected error a large tensor may be off by. The simulator adds about twice a real kernel's
# rounding, so an error of five times that rounding is found.
_WHOLE = 2


def safety_factor(elements: int) -> float:
    """For the whole of a tensor. The norm of n errors varies by 1 / sqrt(n), so a small one gets up to `REACH`."""
    return min(REACH, _WHOLE + REACH / math.sqrt(max(elements, 1)))


def real(tensor: torch.Tensor) -> torch.Tensor:
    """As real numbers, in float32 if that holds them."""
    values = numeric(tensor)
    return values.float() if values.is_floating_point() and values.itemsize <= 4 else values.double()


class Bounds:
    def __init__(self, subgraph: Subgraph, expected: torch.Tensor) -> None:
        self._subgraph, self._expected = subgraph, expected
        roundings = list(subgraph.roundings.values()) if is_inexact(expected) else []
        # Adding up a deep model's narrow roundings would hide real faults, since later layers average them away.
        self._stored = max((one.stored for one in roundings), default=0.0)
        self._wide = math.hypot(*(one.wide for one in roundings))
        self._narrow = max((one.narrow for one in roundings), default=0.0)
        self._relative = math.hypot(self._stored, self._wide)
        self._by_formula = safety_factor(expected.numel()) * self._relative

        self._norms: list[list[float]] = []  # for each plain run, its error in each region
        self._plain = torch.zeros(())  # the most that plain runs moved each element
        self._amplified = torch.zeros(())
        self._gains = torch.zeros(())

    @cached_property
    def values(self) -> torch.Tensor:
        return real(self._expected).nan_to_num(0, 0, 0)

    @cached_property
    def flushed(self) -> float:
        """The absolute error of keeping the smallest values of the type, or of flushing them to zero."""
        if not is_inexact(self._expected):
            return 0.0
        narrowed = (one.narrow_type for one in self._subgraph.roundings.values())
        dtype = max(filter(None, [self._expected.dtype, self._subgraph.cast_from, *narrowed]), key=_least_normal)
        info = torch.finfo(dtype)
        keeps_subnormals = dtype == torch.float16 and not self._subgraph.arithmetic.works_in_float16
        return info.tiny * info.eps if keeps_subnormals else info.tiny

    def add(self, result: torch.Tensor, is_amplified: bool) -> float:
        """Takes in one run of the simulator, and returns the norm of its error."""
        deviations = errors_of(real(result), self._expected).nan_to_num(0, 0, 0).to(self.values.dtype)
        if self.has_gains:
            self._gains = self._gains.maximum(self.gains_of(result))
        if is_amplified:
            self._amplified = self._amplified.maximum(deviations)
        else:
            self._plain = self._plain.maximum(deviations)
            self._norms.append([norm(deviations), *(norm(deviations[region]) for region in self._regions)])
        return norm(deviations)

    def whole(self) -> float:
        """The relative L2 error that is allowed."""
        error = self._simulated(0)
        if not error:
            return self._by_formula
        size = norm(self.values)
        return max(self._by_formula, error / size if size else math.inf)

    def small_regions(self) -> list[tuple[torch.Tensor, float]]:
        """The elements of each region that the whole would hide, and the norm of the error that it is allowed."""
        return [
            (region, max(self._simulated(index), self._by_formula * norm(self.values[region])))
            for index, region in enumerate(self._regions if self._norms else (), 1)
        ]

    def elements(self) -> torch.Tensor:
        """The absolute error that each is allowed."""
        if not self._norms:
            return self._elements_by_formula
        moved = self._amplified.maximum(self._plain)
        if not is_inexact(self._expected):
            return moved
        # A few runs say little about one element, and more about many. Its own size explains a mask's error.
        shared = self._plain.where(self._plain > self._elements_by_formula, 0)
        pooled = _WHOLE * _least_over_axes(shared, torch.amax)
        limits = self._elements_by_formula + moved.maximum(pooled)
        if not self._divides_by_its_own_result:
            return limits
        # Where noise takes much off a large quotient, its divisor is all rounding, and may as well be nearer to zero.
        sizes = self.values.abs()
        return limits.masked_fill((sizes >= sizes.median()) & (2 * moved > sizes) & (sizes > 0), math.inf)

    @cached_property
    def _divides_by_its_own_result(self) -> bool:
        ran = self._subgraph.ran
        made = {name for node in ran for name in node.outputs}
        divisors = references([node.argument(node.info.divisor) for node in ran if node.info.divisor])
        return not made.isdisjoint(divisors) and not any(node.info.is_quantized for node in ran)

    @cached_property
    def has_gains(self) -> bool:
        """Backends break the ties of a step in one direction, which is a gain that is no fault."""
        is_smooth = not any(node.info.is_step for node in self._subgraph.ran)
        return bool(self._stored) and is_smooth and self._expected.is_floating_point() and self._expected.ndim > 0

    def gains_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """By how much it is the expected tensor scaled: in each channel, and last as a whole."""
        error = (real(tensor) - self.values).nan_to_num(0, 0, 0)
        along = self._channel_sums(error.double() * self.values)
        return torch.cat([along / self._energies, (along.sum() / self._energies.sum())[None]]).nan_to_num(0, 0, 0).abs()

    def gains(self) -> torch.Tensor:
        """Those that are allowed. Rounding is incoherent, so these are far less than an element's share."""
        channels = torch.full_like(self._energies, REACH * self._stored)
        whole = channels[:1] * self._coherence
        return self._gains.maximum(torch.cat([channels, whole]) + _WHOLE * self._narrow + REACH * self._wide)

    def by_channel(self, numbers: torch.Tensor) -> torch.Tensor:
        """Shapes one number for each channel to broadcast over the tensor."""
        shape = [1] * self.values.ndim
        shape[self._subgraph.channel_axis] = -1
        return numbers.view(shape)

    def _simulated(self, region: int) -> float:
        """Where a few roundings make most of the error, its norm varies from run to run like a single number."""
        norms = [run[region] for run in self._norms]
        return max(_WHOLE * fmean(norms), fmean(norms) + REACH * pstdev(norms)) if norms else 0.0

    @cached_property
    def _regions(self) -> list[torch.Tensor]:
        return [region.elements for region in regions(self._expected)][1:]

    @cached_property
    def _elements_by_formula(self) -> torch.Tensor:
        """A sum that cancels still has the error of its terms, which are taken to be as large as its neighbours."""
        sizes = self.values.abs()
        limits = sizes * (REACH * self._relative) + self.flushed
        if self._wide and sizes.any():
            # Of n values of one scale, the least is about 1 / n of that scale. Larger values cannot raise it much.
            scale = sizes.where(sizes > 0, math.inf).min() * sizes.numel()
            neighbours = _least_over_axes(sizes, torch.mean).minimum(scale)
            limits.addcmul_(neighbours, sizes.sign(), value=REACH * self._wide)
        return limits

    @cached_property
    def _energies(self) -> torch.Tensor:
        return self._channel_sums(self.values.double().square())

    @cached_property
    def _coherence(self) -> float:
        """The share of a channel's gain that the whole can have. A layer's channels round apart, and so average out."""
        if not all(node.info.is_exact or node.info.mixes_channels for node in self._subgraph.ran):
            return 1.0
        by_channels = norm((self._energies / self._energies.sum()).nan_to_num(0))
        return max(by_channels, len(torch.unique(self.values)) ** -0.5)

    def _channel_sums(self, tensor: torch.Tensor) -> torch.Tensor:
        axis = self._subgraph.channel_axis % tensor.ndim
        others = [other for other in range(tensor.ndim) if other != axis]
        return tensor.sum(others) if others else tensor


def _least_normal(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).tiny


def _least_over_axes(tensor: torch.Tensor, summary: Callable[..., torch.Tensor]) -> torch.Tensor:
    """For each element, the least `summary` of the slices that it lies in. So a larger head does not count for it."""
    axes = [axis for axis in range(tensor.ndim) if tensor.shape[axis] > 1]
    if len(axes) < 2 or not tensor.numel():
        return tensor
    slices = (summary(tensor, [other for other in axes if other != axis], keepdim=True) for axis in axes)
    return reduce(torch.minimum, slices)
