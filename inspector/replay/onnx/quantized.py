"""Operators on integers with scales. Sums are taken in float64, which holds them exactly."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from inspector.replay.onnx.fused import plus, product, projected_attention
from inspector.replay.onnx.standard import along_axis
from inspector.replay.onnx.windows import average_pool, conv

Optional = Tensor | None


def _by_element(numbers: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points, as they broadcast over `x`."""
    if block_size:
        return numbers.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return numbers.view(()) if numbers.numel() == 1 else numbers.view(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _centred(x: Tensor, zero_point: Optional, axis: int = -1, block_size: int = 0) -> Tensor:
    return x.double() if zero_point is None else x.double() - _by_element(zero_point.double(), x, axis, block_size)


def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Optional = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    real = _centred(x, zero_point, axis, block_size).float() * _by_element(scale, x, axis, block_size)
    return real.to(output_dtype or scale.dtype)


def _quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Optional = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: torch.dtype | None = None,
    saturate: int = 1,
) -> Tensor:
    limit = torch.iinfo(dtype := (output_dtype or torch.uint8) if zero_point is None else zero_point.dtype)
    levels = (x / _by_element(scale, x, axis, block_size)).round().double()
    if zero_point is not None:
        levels = levels + _by_element(zero_point.double(), x, axis, block_size)
    return levels.clamp(limit.min, limit.max).to(dtype)


def _dynamic_quantize(x: Tensor) -> list[Tensor]:
    least, greatest = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = ((greatest - least) / 255).where(least != greatest, 1)
    zero_point = (-least / scale).clamp(0, 255).round().to(torch.uint8)
    return [_quantize(x, scale, zero_point), scale, zero_point]


def _sums(a: Tensor, b: Tensor, a_zero: Optional = None, b_zero: Optional = None) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero)


def _conv_sums(x: Tensor, w: Tensor, x_zero: Optional = None, w_zero: Optional = None, **sliding: Any) -> Tensor:
    return conv(_centred(x, x_zero), _centred(w, w_zero, 0), **sliding)


def _matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Optional = None,
    b_zero: Optional = None,
    bias: Optional = None,
) -> Tensor:
    return plus((_sums(a, b, a_zero, b_zero) * a_scale * b_scale).float(), bias)


def _dynamic_matmul(a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Optional = None, bias: Optional = None) -> Tensor:
    levels, scale, zero_point = _dynamic_quantize(a)
    return _matmul_to_float(levels, b, scale, b_scale, zero_point, b_zero, bias)


def _q_attention(
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Optional = None,
    x_zero: Optional = None,
    w_zero: Optional = None,
    past: Optional = None,
    **options: Any,
) -> list[Tensor]:
    return projected_attention(_matmul_to_float(x, w, x_scale, w_scale, x_zero, w_zero, bias), mask, past, **options)


def _qlinear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, *result: Tensor
) -> Tensor:
    return _quantize(_sums(a, b, a_zero, b_zero) * _by_element(a_scale, a, -2) * b_scale, *result, axis=-2)


def _qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    bias: Optional = None,
    **sliding: Any,
) -> Tensor:
    sums = _conv_sums(x, w, x_zero, w_zero, **sliding)
    sums = sums if bias is None else sums + _by_element(bias, sums, 1)
    return _quantize(sums * x_scale * _by_element(w_scale, sums, 1), scale, zero_point)


def _q_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Optional = None,
    scale: Optional = None,
    zero_point: Optional = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = product(_centred(a, a_zero), _centred(b.mT if transB else b, b_zero), transA=transA)
    real = plus(sums, bias) * alpha * a_scale * b_scale
    return real.float() if scale is None else _quantize(real, scale, zero_point)


def _qlinear(function: Callable[..., Tensor], count: int, *inputs: Any, **attributes: Any) -> Tensor:
    """Of `count` operands, each with its scale and zero point. Those of the result come last."""
    operands = [_dequantize(*inputs[3 * index : 3 * index + 3]) for index in range(count)]
    return _quantize(function(*operands, **attributes), *inputs[3 * count :], output_dtype=inputs[0].dtype)


def _qlinear_concat(scale: Tensor, zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    return _qlinear(lambda *parts: torch.cat(parts, axis), len(inputs) // 3, *inputs, scale, zero_point)


def _pool(x: Tensor, *, channels_last: int = 0, **sliding: Any) -> Tensor:
    """With no window, it pools the whole."""
    x = x.movedim(-1, 1) if channels_last else x
    pooled = average_pool(x, **(sliding or {"kernel_shape": x.shape[2:]}))
    return pooled.movedim(1, -1) if channels_last else pooled


def _fields(packed: Tensor, bits: int) -> Tensor:
    """The numbers in each byte of the last axis, the lowest bits first."""
    shifted = packed[..., None].bitwise_right_shift(torch.arange(0, 8, bits, dtype=torch.uint8))
    return shifted.bitwise_and(2**bits - 1).flatten(-2)


def _matmul_n_bits(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Optional = None,
    groups: Optional = None,
    bias: Optional = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    if groups is not None or bits not in (2, 4, 8):
        raise NotImplementedError("this packing")
    levels, scales = _fields(packed.view(N, -1), bits).view(N, -1, block_size), scales.view(N, -1, 1)
    if zero_points is None:
        zero_points = torch.full_like(scales, 2 ** (bits - 1))
    elif zero_points.dtype == torch.uint8:
        zero_points = _fields(zero_points.view(N, -1), bits)[:, : scales.shape[1]]
    weights = (levels - zero_points.float().reshape(scales.shape)) * scales
    return plus(a @ weights.flatten(1)[:, :K].T, bias)


def _gather_blocks(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Optional = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """A table of uint8 is packed. One of int4 or uint4 comes as int8."""
    if (table.ndim, gather_axis, quantize_axis % 2) != (2, 0, 1):
        raise NotImplementedError("a table that is no embedding")
    rows, scales, zeros = table[indices], scales[indices], None if zero_points is None else zero_points[indices]
    if table.dtype == torch.uint8:
        rows = _fields(rows, bits)
        zeros = torch.full_like(scales, 2 ** (bits - 1)) if zeros is None else _fields(zeros, bits)
    return _dequantize(rows, scales, zeros, axis=-1, block_size=block_size)


OPERATORS: dict[str, Callable[..., Any]] = {
    "ConvInteger": lambda *inputs, **sliding: _conv_sums(*inputs, **sliding).int(),
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": lambda *inputs: _sums(*inputs).int(),
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize,
    "com.microsoft::DequantizeLinear": _dequantize,
    "com.microsoft::DynamicQuantizeMatMul": _dynamic_matmul,
    "com.microsoft::GatherBlockQuantized": _gather_blocks,
    "com.microsoft::MatMulIntegerToFloat": _matmul_to_float,
    "com.microsoft::MatMulNBits": _matmul_n_bits,
    "com.microsoft::QAttention": _q_attention,
    "com.microsoft::QGemm": _q_gemm,
    "com.microsoft::QLinearAdd": partial(_qlinear, torch.add, 2),
    "com.microsoft::QLinearAveragePool": partial(_qlinear, _pool, 1),
    "com.microsoft::QLinearConcat": _qlinear_concat,
    "com.microsoft::QLinearGlobalAveragePool": partial(_qlinear, _pool, 1),
    "com.microsoft::QLinearLeakyRelu": partial(_qlinear, lambda x, alpha=0.01: functional.leaky_relu(x, alpha), 1),
    "com.microsoft::QLinearMul": partial(_qlinear, torch.mul, 2),
    "com.microsoft::QLinearSigmoid": partial(_qlinear, torch.sigmoid, 1),
    "com.microsoft::QLinearSoftmax": partial(
        _qlinear, lambda x, opset, axis=-1: along_axis(torch.softmax, x, opset, axis), 1
    ),
    "com.microsoft::QuantizeLinear": _quantize,
}
# These read integers of under eight bits as they would int8.
WIDENING = ("DequantizeLinear", "com.microsoft::DequantizeLinear", "com.microsoft::GatherBlockQuantized")
