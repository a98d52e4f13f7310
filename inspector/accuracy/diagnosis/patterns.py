"""Patterns in a wrong tensor that point to a cause. Each claims one only on evidence that chance would not give."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch

from inspector.numerics.magnitudes import norm

_CHANCE = 1e-3  # how unlikely a pattern must be among errors strewn at random
_UNEXPLAINED = 0.1  # the share of the error that an explanation may leave
_MOST_OF = 0.7  # of an error's norm, which is half of its square
_MOST_SHIFT = 8
_LEAST_RANGE = 128  # no type overflows below it. The logarithm of a number that became 0 is smaller

SATURATING_SUM = "saturating sum"


@dataclass(frozen=True)
class Cause:
    name: str
    evidence: str


@dataclass(frozen=True)
class Mismatch:
    """A wrong tensor and the right one, in float64, and which elements are beyond their limits."""

    actual: torch.Tensor
    expected: torch.Tensor
    wrong: torch.Tensor
    channel_dim: int
    is_channels_last: bool = False

    @property
    def error(self) -> torch.Tensor:
        return (self.actual - self.expected).nan_to_num(0, 0, 0)

    def explained_by(self, guess: torch.Tensor) -> bool:
        if guess.shape != self.actual.shape or (guess.isfinite() != self.actual.isfinite()).any():
            return False
        return norm((self.actual - guess).nan_to_num(0, 0, 0)) < _UNEXPLAINED * norm(self.error)


def distinct(tensor: torch.Tensor) -> int:
    return len(np.unique(tensor.numpy()))


def all_zeros(mismatch: Mismatch) -> Cause | None:
    if mismatch.actual.any() or mismatch.actual.numel() < 2:
        return None
    return Cause("all zeros", f"all {mismatch.actual.numel():,} elements are 0")


def infinite_where_largest(mismatch: Mismatch) -> Cause | None:
    blown = mismatch.actual.isinf() & mismatch.expected.isfinite()
    if not blown.any() or not torch.equal(mismatch.actual[blown].sign(), mismatch.expected[blown].sign()):
        return None
    least = float(mismatch.expected[blown].abs().min())
    may_be_log_of_zero = least < _LEAST_RANGE and bool((mismatch.actual[blown] < 0).all())
    if may_be_log_of_zero or (mismatch.expected[mismatch.actual.isfinite()].abs() > 1.01 * least).any():
        return None
    return Cause("overflow", f"the {int(blown.sum()):,} elements of size {least:.3g} and over are Inf")


def wrapped_around(mismatch: Mismatch) -> Cause | None:
    error, expected = mismatch.error[mismatch.wrong], mismatch.expected[mismatch.wrong]
    for bits in (32, 16, 8):
        outside = (expected >= 2 ** (bits - 1)) | (expected < 0)
        if len(error) and outside.all() and error.all() and not (error % 2**bits).any():
            return Cause("overflow", f"{len(error):,} elements have wrapped around {bits} bits")
    return None


def axes_permuted(mismatch: Mismatch) -> Cause | None:
    """The right values, stored in one order and read in another."""
    expected = mismatch.expected
    for order in itertools.permutations(range(expected.ndim)) if 2 <= expected.ndim <= 5 else ():
        moved = expected.permute(order)
        undone = [order.index(dim) for dim in range(expected.ndim)]
        for guess in (moved.reshape(expected.shape), expected.reshape(moved.shape).permute(undone)):
            if mismatch.explained_by(guess):
                return Cause("permuted layout", f"the values are right if dimensions are taken in the order {order}")
    return None


def shifted(mismatch: Mismatch) -> Cause | None:
    """The right values, a few places along one axis from where they belong."""
    actual, expected = mismatch.actual, mismatch.expected
    for axis, size in enumerate(expected.shape):
        for places in range(1, min(size // 2, _MOST_SHIFT) + 1):
            for shift in (places, -places):
                start, count = max(shift, 0), size - places
                moved, kept = actual.narrow(axis, start, count), expected.narrow(axis, start - shift, count)
                error = mismatch.error.narrow(axis, start, count)
                if norm(moved - kept) < _UNEXPLAINED * min(norm(error), norm(kept) / 10) and distinct(kept) >= 4:
                    source = f"i {'-' if shift > 0 else '+'} {places}"
                    return Cause("shifted rows", f"along dimension {axis}, index i holds what belongs at {source}")
    return None


def stuck_in_float16(mismatch: Mismatch, is_a_sum: bool) -> Cause | None:
    """A GPU stops at float16's largest number. A sum stops sooner, at a power of two whose steps outgrow its terms."""
    sizes, largest = mismatch.actual.abs(), torch.finfo(torch.float16).max
    falls_short = mismatch.wrong & (mismatch.expected.abs() > sizes) & (mismatch.expected * mismatch.actual > 0)

    def holds_the_error(stuck: torch.Tensor) -> bool:
        return bool(stuck.any()) and norm(mismatch.error[~stuck]) < _UNEXPLAINED * norm(mismatch.error)

    if holds_the_error(stuck := falls_short & (sizes == largest)):
        wanted = float(mismatch.expected[stuck].abs().max())
        evidence = (
            f"{int(stuck.sum()):,} elements stop at {largest:.0f}, the largest float16, short of up to {wanted:.4g}"
        )
        return Cause(SATURATING_SUM if is_a_sum else "overflow", evidence)
    if is_a_sum and holds_the_error(stuck := falls_short & (torch.frexp(sizes).mantissa == 0.5)) and stuck.sum() > 1:
        evidence = (
            f"{int(stuck.sum()):,} sums stop at a power of two, {float(sizes[stuck].max()):g}, as a float16 total does"
        )
        return Cause(SATURATING_SUM, f"{evidence} once each term is under half its step")
    return None


def shuffled(mismatch: Mismatch) -> Cause | None:
    actual, expected = (side.flatten().sort().values for side in (mismatch.actual, mismatch.expected))
    if distinct(expected) < 8 or not norm((actual - expected).nan_to_num(0, 0, 0)) < 1e-4 * norm(mismatch.error):
        return None
    return Cause("permuted layout", "the device has the reference's values, in another order")


def saturation(mismatch: Mismatch) -> Cause | None:
    low, high = (float(bound) for bound in mismatch.actual.aminmax())
    stuck = {
        f"{side} {bound:.4g}": int(((mismatch.actual == bound) & mismatch.wrong & beyond).sum())
        for side, bound, beyond in (("under", low, mismatch.expected < low), ("over", high, mismatch.expected > high))
    }
    if low == high or max(stuck.values()) < 2 or not mismatch.explained_by(mismatch.expected.clamp(low, high)):
        return None
    counts = " and ".join(f"{count:,} that should be {side}" for side, count in stuck.items() if count)
    return Cause("saturation", f"elements stop at a bound: {counts}")


def missing_clamp(mismatch: Mismatch) -> Cause | None:
    """The reference stops at a bound, and the device goes on."""
    low, high = (float(bound) for bound in mismatch.expected.aminmax())
    beyond = mismatch.wrong & ((mismatch.actual < low) | (mismatch.actual > high))
    left = (mismatch.actual.clamp(low, high) - mismatch.expected).nan_to_num(0, 0, 0)
    if distinct(mismatch.expected) < 4 or distinct(mismatch.actual[beyond]) < 4:
        return None
    at_bound = (mismatch.expected[beyond] == low) | (mismatch.expected[beyond] == high)
    if norm(left) > _UNEXPLAINED * norm(mismatch.error) or at_bound.double().mean() < 1 - _UNEXPLAINED:
        return None
    bounds = " and ".join(f"{bound:.4g}" for bound in (low, high) if (mismatch.expected[beyond] == bound).any())
    return Cause("missing clamp", f"{int(beyond.sum()):,} elements go past {bounds}, where the reference stops")


def confined(mismatch: Mismatch) -> Cause | None:
    """Errors that keep to a few channels, to a border or to one batch item."""
    count = int(mismatch.wrong.sum())
    if not mismatch.wrong.ndim or not count or norm(mismatch.error[mismatch.wrong]) < _MOST_OF * norm(mismatch.error):
        return None
    found = [place for place in (_channels(mismatch), _border(mismatch), _batch_item(mismatch)) if place]
    # Each place is its share of the tensor, and the log of how many such places there are.
    total = mismatch.wrong.numel()
    chances = [ways + _log_ways(round(share * total), count) - _log_ways(total, count) for share, ways, _ in found]
    if not found or min(chances) > math.log(_CHANCE):
        return None
    cause = found[chances.index(min(chances))][2]
    line = _line(mismatch.actual[mismatch.wrong], mismatch.expected[mismatch.wrong])
    return Cause(cause.name, f"{cause.evidence}, where {line.evidence}") if line else cause


def scale_or_offset(mismatch: Mismatch) -> Cause | None:
    everywhere = torch.ones_like(mismatch.wrong)
    return _fit(mismatch, everywhere) or _fit(mismatch, _unclamped(mismatch))


def _unclamped(mismatch: Mismatch) -> torch.Tensor:
    """Behind an activation such as ReLU, a line can only fit the elements that neither side has at its bound."""
    free = torch.ones_like(mismatch.wrong)
    for bound in mismatch.expected.aminmax():
        if (mismatch.expected == bound).sum() > 1 and (mismatch.actual == bound).sum() > 1:
            free &= (mismatch.expected != bound) & (mismatch.actual != bound)
    holds_the_error = norm(mismatch.error[free]) > _MOST_OF * norm(mismatch.error)
    return free if holds_the_error and not free.all() else torch.zeros_like(free)


def _fit(mismatch: Mismatch, chosen: torch.Tensor) -> Cause | None:
    if line := _line(mismatch.actual[chosen], mismatch.expected[chosen]):
        return line
    # A bias shifts each channel by its own amount, whether it is the bias or the weights that are wrong.
    if not chosen.ndim or chosen.sum() < 4 * chosen.shape[mismatch.channel_dim]:
        return None
    *sides, mask = (
        side.movedim(mismatch.channel_dim, 0).flatten(1) for side in (mismatch.actual, mismatch.expected, chosen)
    )
    means = [(side * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1) for side in sides]
    actual, expected = ((side - mean)[mask] for side, mean in zip(sides, means, strict=True))
    bound = _UNEXPLAINED * norm(mismatch.error[chosen])
    if norm(actual - expected) < bound:
        largest = float((means[0] - means[1]).abs().max())
        return Cause("wrong offset", f"each channel is off by its own constant, up to {largest:.3g}")
    factor = float((actual * expected).sum() / expected.square().sum())
    if abs(factor) > 0.01 and norm(actual - factor * expected) < bound * min(1, abs(factor)):
        return Cause("wrong scale", f"device = {_near_one(factor)} * reference, but for a constant in each channel")
    return None


def _line(actual: torch.Tensor, expected: torch.Tensor) -> Cause | None:
    if not torch.equal(finite := actual.isfinite(), expected.isfinite()):
        return None
    actual, expected = actual[finite], expected[finite]
    if distinct(expected) < 4:
        return None
    bound, offset = _UNEXPLAINED * norm(actual - expected), float((actual - expected).mean())
    if norm(actual - expected - offset) < bound:
        return Cause("wrong offset", f"device = reference {_signed(offset)}")
    centred = expected - expected.mean()
    slope = float(actual @ centred / (centred @ centred))
    for factor, offset in (
        (float(actual @ expected / (expected @ expected)), 0.0),
        (slope, float((actual - slope * expected).mean())),
    ):
        if abs(factor) > 1e-6 and norm(actual - factor * expected - offset) < bound * min(1, abs(factor)):
            return Cause("wrong scale", f"device = {_near_one(factor)} * reference {_signed(offset)}".rstrip())
    return None


def _near_one(factor: float) -> str:
    return f"{factor:.{max(4, 2 - math.floor(math.log10(abs(factor - 1) or 1)))}g}"


def _signed(offset: float) -> str:
    return f"{'+' if offset > 0 else '-'} {abs(offset):.3g}" if offset else ""


Region = tuple[float, float, Cause]


def _log_ways(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)


def _hit(wrong: torch.Tensor, dim: int) -> list[int]:
    return wrong.movedim(dim, 0).reshape(wrong.shape[dim], -1).any(1).nonzero().flatten().tolist()


def _channels(mismatch: Mismatch) -> Region | None:
    hit, total = _hit(mismatch.wrong, mismatch.channel_dim), mismatch.wrong.shape[mismatch.channel_dim]
    if len(hit) > max(1, total // 4) or total == 1:
        return None
    listed = ", ".join(map(str, hit[:8])) + (f" and {len(hit) - 8} more" if len(hit) > 8 else "")
    evidence = f"every wrong element is in {'channels' if len(hit) > 1 else 'channel'} {listed} of {total}"
    return len(hit) / total, _log_ways(total, len(hit)), Cause("few channels", evidence)


def _batch_item(mismatch: Mismatch) -> Region | None:
    hit, total = _hit(mismatch.wrong, 0), mismatch.wrong.shape[0]
    if len(hit) > 1 or total == 1 or mismatch.wrong.ndim < 2:
        return None
    return 1 / total, math.log(total), Cause("one batch item", f"every wrong element is in item {hit[0]} of {total}")


def _border(mismatch: Mismatch) -> Region | None:
    wrong = mismatch.wrong.movedim(-1, 1) if mismatch.is_channels_last and mismatch.wrong.ndim > 3 else mismatch.wrong
    spatial = wrong.shape[2:] if mismatch.channel_dim == 1 or wrong is not mismatch.wrong else ()
    for width in (1, 2, 3):
        inner = [slice(width, -width) if size > 1 else slice(None) for size in spatial]
        interior = wrong[(..., *inner)]
        if 0 < interior.numel() < mismatch.wrong.numel() and not interior.any():
            evidence = f"every wrong element is within {width} of the edge"
            return 1 - interior.numel() / mismatch.wrong.numel(), math.log(3), Cause("spatial border", evidence)
    return None
