"""The values that a quantizer can represent."""

from dataclasses import dataclass
from typing import Any

import torch

from inspector.ir.graph import Node, Values
from inspector.numerics.magnitudes import norm
from inspector.replay.affine import by_element
from inspector.replay.interpreter import resolve


@dataclass(frozen=True)
class QParams:
    """`scale` and `zero_point` broadcast against the tensor."""

    scale: torch.Tensor
    zero_point: torch.Tensor
    lowest: int
    highest: int
    granularity: str  # what shares a scale: "tensor", "channel", "row" or "group"

    @property
    def bits(self) -> int:
        return (self.highest - self.lowest).bit_length()

    def levels(self, tensor: torch.Tensor) -> torch.Tensor:
        """Where each element lies among the integers, before rounding and clipping."""
        return tensor.float() / self.scale + self.zero_point

    def dequantize(self, levels: torch.Tensor) -> torch.Tensor:
        return (levels.float() - self.zero_point) * self.scale


def qparams_of(node: Node, values: Values, shape: torch.Size) -> QParams | None:
    """Of a quantize or dequantize node. None if its parameters are not known, or not in a form that we know."""

    def argument(*names: str) -> Any:
        return resolve(next((node.argument(name) for name in names if node.argument(name) is not None), None), values)

    given = argument("scale", "scales"), argument("zero_point", "zero_points")
    if not isinstance(given[0], torch.Tensor | float) or not isinstance(given[1], torch.Tensor | int | None):
        return None
    scale = torch.as_tensor(given[0]).float()
    zero_point = torch.zeros_like(scale) if given[1] is None else torch.as_tensor(given[1]).float()
    block, granularity = list(shape), "tensor"
    if (axis := argument("axis")) is not None:
        block[axis], granularity = 1, "channel"
    elif scale.numel() > 1 and argument("group_size", "block_size") is not None:
        block = argument("block_size") or [*[1] * (len(shape) - 1), argument("group_size")]
        granularity = "group" if 1 < block[-1] < shape[-1] else "row"
    elif scale.numel() > 1:
        block, granularity = [1 if size > 1 else whole for size, whole in zip(scale.shape, shape, strict=True)], "row"
    dtype = argument("dtype", "input_dtype", "output_dtype")
    lowest, highest = argument("quant_min"), argument("quant_max")
    return QParams(
        by_element(scale, block, shape),
        by_element(zero_point, block, shape),
        int(torch.iinfo(dtype).min if lowest is None else lowest),
        int(torch.iinfo(dtype).max if highest is None else highest),
        granularity,
    )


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


def measure_fit(tensor: torch.Tensor, qparams: QParams, channel_dim: int) -> Fit:
    finite = tensor.isfinite()
    tensor = tensor.float().masked_fill(~finite, 0)
    levels = qparams.levels(tensor)
    rounded = levels.round()
    outside = (rounded < qparams.lowest) | (rounded > qparams.highest)
    steps = (rounded.clamp(qparams.lowest, qparams.highest) - levels).masked_fill(~finite, 0)
    error = steps * qparams.scale
    noise = norm(error) ** 2
    if outside.any() and norm(error[outside]) ** 2 > _MOSTLY * noise:
        ends = [qparams.dequantize(torch.tensor(end)).median() for end in (qparams.lowest, qparams.highest)]
        spans = "values run from {:.3g} to {:.3g}, the range from {:.3g} to {:.3g}".format(*tensor.aminmax(), *ends)
        trouble: tuple[str | None, str | None] = NARROW, spans
    else:
        trouble = _wide_channel(tensor, qparams, channel_dim) or _stretched(levels, qparams) or (None, None)
    return Fit(int(finite.sum()), int(outside.sum()), norm(tensor) ** 2, noise, norm(steps) ** 2, *trouble)


def _wide_channel(tensor: torch.Tensor, qparams: QParams, dim: int) -> tuple[str, str] | None:
    """One channel is large throughout, and sets the scale for the others."""
    if (
        tensor.ndim < 2
        or tensor.shape[dim] < 3
        or qparams.scale.shape[dim] > 1
        or tensor.numel() < 4 * tensor.shape[dim]
    ):
        return None
    sizes = tensor.abs().movedim(dim, 0).flatten(1)
    widest = int(sizes.amax(1).argmax())
    usual = sizes.masked_fill(sizes == 0, torch.nan).nanmedian(1).values  # a relu's zeros cost nothing
    ratio = float(usual[widest] / usual.nanmedian())
    if not ratio > _WASTE or int(sizes[widest].count_nonzero()) < 4:
        return None
    return CHANNEL, f"channel {widest} is {ratio:.0f} times the size of the median channel"


def _stretched(levels: torch.Tensor, qparams: QParams) -> tuple[str, str] | None:
    reach = torch.maximum(qparams.highest - qparams.zero_point, qparams.zero_point - qparams.lowest)
    used = ((levels - qparams.zero_point).abs() / reach).flatten()
    used = used[:: len(used) // _SAMPLE | 1]
    used = used[used > 0]
    if len(used) < 20 or qparams.bits > 16 or (most := float(used.quantile(0.95))) > 1 / _WASTE:
        return None
    return OUTLIERS, f"95% of the values lie in {most:.1%} of the range"
