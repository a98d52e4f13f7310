"""How well a quantizer's grid fits a tensor, and what kind of trouble it is if it does not."""

from dataclasses import dataclass

import torch

from inspector.analysis.quantization.grid import Grid
from inspector.numerics.rounding import norm

NARROW, OUTLIERS, CHANNEL = "range too narrow", "outliers", "channel needs its own scale"

_MOSTLY = 0.75  # of the error is then clipping, which costs 6 dB
_WASTE = 8  # three bits
_SAMPLE = 1 << 16


@dataclass(frozen=True)
class Fit:
    """Sums, so that several inputs add up."""

    count: int
    clipped: int
    signal: float
    noise: float
    noise_in_steps: float
    trouble: str | None
    evidence: str | None


def measure_fit(tensor: torch.Tensor, grid: Grid, channel_dim: int) -> Fit:
    finite = tensor.isfinite()
    tensor = tensor.float().masked_fill(~finite, 0)
    levels = grid.levels(tensor)
    rounded = levels.round()
    outside = (rounded < grid.lowest) | (rounded > grid.highest)
    steps = (rounded.clamp(grid.lowest, grid.highest) - levels).masked_fill(~finite, 0)
    error = steps * grid.scale
    noise = norm(error) ** 2
    if outside.any() and norm(error[outside]) ** 2 > _MOSTLY * noise:
        ends = [grid.dequantize(torch.tensor(end)).median() for end in (grid.lowest, grid.highest)]
        spans = "values run from {:.3g} to {:.3g}, the range from {:.3g} to {:.3g}".format(*tensor.aminmax(), *ends)
        trouble: tuple[str | None, str | None] = NARROW, spans
    else:
        trouble = _wide_channel(tensor, grid, channel_dim) or _stretched(levels, grid) or (None, None)
    return Fit(int(finite.sum()), int(outside.sum()), norm(tensor) ** 2, noise, norm(steps) ** 2, *trouble)


def _wide_channel(tensor: torch.Tensor, grid: Grid, dim: int) -> tuple[str, str] | None:
    """One channel is large throughout, and sets the scale for the others."""
    if tensor.ndim < 2 or tensor.shape[dim] < 3 or grid.scale.shape[dim] > 1 or tensor.numel() < 4 * tensor.shape[dim]:
        return None
    sizes = tensor.abs().movedim(dim, 0).flatten(1)
    widest = int(sizes.amax(1).argmax())
    usual = sizes.masked_fill(sizes == 0, torch.nan).nanmedian(1).values  # a relu's zeros cost nothing
    ratio = float(usual[widest] / usual.nanmedian())
    if not ratio > _WASTE or int(sizes[widest].count_nonzero()) < 4:
        return None
    return CHANNEL, f"channel {widest} is {ratio:.0f} times the size of the median channel"


def _stretched(levels: torch.Tensor, grid: Grid) -> tuple[str, str] | None:
    reach = torch.maximum(grid.highest - grid.zero_point, grid.zero_point - grid.lowest)
    used = ((levels - grid.zero_point).abs() / reach).flatten()
    used = used[:: len(used) // _SAMPLE | 1]
    used = used[used > 0]
    if len(used) < 20 or grid.bits > 16 or (most := float(used.quantile(0.95))) > 1 / _WASTE:
        return None
    return OUTLIERS, f"95% of the values lie in {most:.1%} of the range"
