"""Convolution, pooling and resizing. ONNX's own reference computes these an element at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Sizes = Sequence[int]


class UnspecifiedError(Exception):
    """Implementations disagree on a node's result, and the standard does not settle it. So none is a witness."""


@dataclass(frozen=True)
class _Axis:
    """How a window slides along one axis."""

    size: int
    span: int  # from its first element to its last
    stride: int
    dilation: int
    before: int  # of padding
    after: int

    def overhang(self, ceil_mode: int) -> int:
        """How far the last window reaches beyond the padding. No window may start in the padding at the end."""
        padded = self.size + self.before + self.after
        last = math.ceil((padded - self.span) / self.stride) * self.stride
        return last + self.span - padded if ceil_mode and last < self.size + self.before else 0


def _axes(
    x: Tensor,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> list[_Axis]:
    axes, rank = [], x.ndim - 2
    for index, (size, kernel) in enumerate(zip(x.shape[2:], kernel_shape, strict=True)):
        stride, dilation = strides[index] if strides else 1, dilations[index] if dilations else 1
        span = (kernel - 1) * dilation + 1
        before, after = (pads[index], pads[index + rank]) if pads else (0, 0)
        if auto_pad.startswith("SAME"):
            before, after = _split(max((math.ceil(size / stride) - 1) * stride + span - size, 0), auto_pad)
        axes.append(_Axis(size, span, stride, dilation, before, after))
    return axes


def _split(padding: int, auto_pad: str) -> tuple[int, int]:
    less, more = padding // 2, padding - padding // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _padded(x: Tensor, widths: Sequence[tuple[int, int]], fill: float = 0) -> Tensor:
    return functional.pad(x, [width for pair in reversed(widths) for width in pair], value=fill)


def conv(x: Tensor, w: Tensor, b: Tensor | None = None, *, group: int = 1, **sliding: Any) -> Tensor:
    axes = _axes(x, **{**sliding, "kernel_shape": w.shape[2:]})
    x, none = _padded(x, [(axis.before, axis.after) for axis in axes]), [0] * len(axes)
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    return torch.convolution(x, w, b, strides, none, dilations, False, none, group)


def _conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    **sliding: Any,
) -> Tensor:
    axes = _axes(x, **{**sliding, "kernel_shape": w.shape[2:]})
    strides, dilations, none = [axis.stride for axis in axes], [axis.dilation for axis in axes], [0] * len(axes)
    full, widths = torch.convolution(x, w, None, strides, none, dilations, True, none, group), []
    for index, axis in enumerate(axes):
        extra = output_padding[index] if output_padding else 0
        before, after = axis.before, axis.after
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[index - len(axes)] if output_shape else axis.size * axis.stride
            surplus = full.shape[2 + index] + extra - wanted
            before, after = _split(surplus, auto_pad) if surplus >= 0 else (0, surplus)
        widths.append((-before, extra - after))
    y = _padded(full, widths)
    return y if b is None else y + b.view(-1, *[1] * len(axes))


def _windows(x: Tensor, axes: list[_Axis], ceil_mode: int, padding: float, beyond: float) -> Tensor:
    """With the elements of each window along a last axis."""
    x = _padded(x, [(axis.before, axis.after) for axis in axes], padding)
    x = _padded(x, [(0, axis.overhang(ceil_mode)) for axis in axes], beyond)
    for index, axis in enumerate(axes, 2):
        x = x.unfold(index, axis.span, axis.stride)[..., :: axis.dilation]
    return x.flatten(-len(axes))


def _max_pool(x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **sliding: Any) -> list[Tensor]:
    if storage_order:
        raise NotImplementedError("indices in column-major order")
    axes = _axes(x, **sliding)
    values, chosen = _windows(x.double(), axes, ceil_mode, -math.inf, -math.inf).max(-1, keepdim=True)
    positions = _windows(torch.arange(x.numel()).view(x.shape), axes, ceil_mode, 0, 0)
    return [values[..., 0].to(x.dtype), positions.gather(-1, chosen)[..., 0]]


def average_pool(x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **sliding: Any) -> Tensor:
    axes = _axes(x, **sliding)
    if count_include_pad and any(axis.overhang(ceil_mode) > 0 for axis in axes):
        raise UnspecifiedError("ONNX's tests count what a window has beyond the padding, and PyTorch does not")
    counts = _windows(torch.ones_like(x[:1, :1]), axes, ceil_mode, count_include_pad, 0).sum(-1)
    return _windows(x, axes, ceil_mode, 0, 0).sum(-1) / counts


def _resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    opset: int,
    mode: str = "nearest",
    axes: Sizes = (),
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    exclude_outside: int = 0,
) -> Tensor:
    if antialias or exclude_outside or keep_aspect_ratio_policy != "stretch":
        raise NotImplementedError("this kind of resizing")
    if opset < 11:
        scales, coordinate_transformation_mode, nearest_mode = roi, "asymmetric", "floor"
    for index, axis in enumerate(axes or range(x.ndim)):
        old = x.shape[axis]
        if sizes is not None and sizes.numel():
            scale, length = sizes[index] / old, sizes[index].float()
        else:
            assert scales is not None
            scale, length = scales[index], (scales[index] * old).floor()
        if scale != 1:
            places = _COORDINATES[coordinate_transformation_mode](torch.arange(int(length)), scale, old, length)
            if mode == "nearest":
                rounded = places.ceil() if opset < 11 and scale < 1 else _NEAREST[nearest_mode](places)
                x = x.index_select(axis, rounded.long().clamp(0, old - 1))
            else:
                x = _interpolated(x.movedim(axis, -1), places, mode, cubic_coeff_a).movedim(-1, axis)
    return x


def _interpolated(x: Tensor, places: Tensor, mode: str, a: float) -> Tensor:
    if not x.is_floating_point():
        raise NotImplementedError("interpolating integers")
    total = x.new_zeros(())
    for offset in (-1, 0, 1, 2) if mode == "cubic" else (0, 1):
        neighbours = places.floor() + offset
        d = (places - neighbours).abs().to(x.dtype)
        cubic = torch.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2)
        total = total + x[..., neighbours.long().clamp(0, x.shape[-1] - 1)] * (cubic if mode == "cubic" else 1 - d)
    return total


def _upsample(x: Tensor, factors: Tensor | None = None, *, mode: str = "nearest", scales: Any = None) -> Tensor:
    return _resize(x, torch.tensor(scales) if factors is None else factors, opset=10, mode=mode)


def _grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return functional.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


# Where each new element lies among the old ones. That is in float32, as the scales are.
_COORDINATES: dict[str, Callable[[Tensor, Tensor, int, Tensor], Tensor]] = {
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, old, new: ((at + 0.5) / scale - 0.5) * (new > 1),
    "align_corners": lambda at, scale, old, new: (at * (old - 1) / (new - 1)).nan_to_num(0),
    "asymmetric": lambda at, scale, old, new: at / scale,
    "tf_half_pixel_for_nn": lambda at, scale, old, new: (at + 0.5) / scale,
}
_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda places: (places - 0.5).ceil(),
    "round_prefer_ceil": lambda places: (places + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}

OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": average_pool,
    "Conv": conv,
    "ConvTranspose": _conv_transpose,
    "GridSample": _grid_sample,
    "MaxPool": _max_pool,
    "Resize": _resize,
    "Upsample": _upsample,
}
