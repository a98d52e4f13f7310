"""The values that a quantizer can represent."""

from dataclasses import dataclass
from typing import Any

import torch

from inspector.formats.graph import Node
from inspector.replay.affine import by_element
from inspector.replay.interpreter import Values, resolve


@dataclass(frozen=True)
class Grid:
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


def grid_of(node: Node, values: Values, shape: torch.Size) -> Grid | None:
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
    return Grid(
        by_element(scale, block, shape),
        by_element(zero_point, block, shape),
        int(torch.iinfo(dtype).min if lowest is None else lowest),
        int(torch.iinfo(dtype).max if highest is None else highest),
        granularity,
    )
