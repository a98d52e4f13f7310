"""The operators that ExecuTorch adds to torch's `quantized_decomposed` namespace.

Generated tests embed these functions' source, so they may use nothing but torch, math and each other.
"""

import math
from collections.abc import Callable
from typing import Any

import torch


def check_result_size(*shape: int) -> None:
    """Two small arguments can ask for a huge product. An embedded function cannot import the limit, so it is here."""
    limit_gib = 4  # limits.COMPUTED_BYTES
    if math.prod(max(size, 1) for size in shape) * torch.float32.itemsize > limit_gib << 30:
        raise ValueError(f"a tensor of {list(shape)} is over the limit of {limit_gib} GiB")


def check_indices(indices: torch.Tensor, rows: int) -> None:
    """torch would count a negative index from the end, and take bytes or booleans for a mask."""
    if indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"indices must be int32 or int64, not {indices.dtype}")
    outside = indices[(indices < 0) | (indices >= rows)]
    if outside.numel():
        raise ValueError(f"index {int(outside[0])} is outside the {rows} rows")


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def unpack_levels(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """The signed levels in each row of bytes. 4-bit levels fill a byte from the top, 2-bit ones from the bottom."""
    if packed.dtype != torch.uint8:
        raise ValueError(f"{bits}-bit weights must be packed in uint8, not {packed.dtype}")
    shifts = torch.tensor([4, 0] if bits == 4 else [0, 2, 4, 6], dtype=torch.uint8)
    unsigned = (packed.unsqueeze(-1) >> shifts) & (2**bits - 1)
    levels: torch.Tensor = unsigned.flatten(-2).to(torch.int8) - 2 ** (bits - 1)
    return levels


def look_up_rows(
    bits: int,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    indices: torch.Tensor,
    weight_zero_points: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    **unused: Any,
) -> torch.Tensor:
    """Dequantizes only the rows asked for. A row is split evenly among its scales."""
    rows, stored_width = weight.shape
    width = stored_width * 8 // bits
    groups = weight_scales.shape[1] if weight_scales.ndim == 2 else 1
    if weight_scales.shape not in ((rows,), (rows, groups)) or not groups or width % groups:
        raise ValueError(f"scales {list(weight_scales.shape)} do not fit a table of {[rows, width]}")
    if weight_zero_points is not None and weight_zero_points.shape != weight_scales.shape:
        raise ValueError(f"zero points {list(weight_zero_points.shape)} do not match the scales")
    check_indices(indices, rows)
    check_result_size(*indices.shape, max(width, groups))

    wanted = indices.flatten()
    levels = weight[wanted] if bits == 8 else unpack_levels(weight[wanted], bits)
    levels = widened(levels).reshape(len(wanted), groups, width // groups)
    if weight_zero_points is not None:
        levels = levels - weight_zero_points[wanted].reshape(len(wanted), groups, 1)
    values = levels * weight_scales[wanted].reshape(len(wanted), groups, 1)
    return values.reshape(*indices.shape, width).to(dtype or weight_scales.dtype)


def embedding_byte(**given: Any) -> torch.Tensor:
    return look_up_rows(8, **given)


def embedding_4bit(**given: Any) -> torch.Tensor:
    return look_up_rows(4, **given)


def embedding_2bit(**given: Any) -> torch.Tensor:
    return look_up_rows(2, **given)


def dequantized(levels: torch.Tensor, scale: float, zero_point: int) -> torch.Tensor:
    return (levels.float() - zero_point) * scale


def requantized(
    values: torch.Tensor,
    dtype: torch.dtype,
    out_scale: float,
    out_zero_point: int,
    out_quant_min: int,
    out_quant_max: int,
    **unused: Any,
) -> torch.Tensor:
    # The kernel multiplies by a float32 reciprocal. Dividing would round some ties the other way.
    reciprocal = torch.tensor(out_scale, dtype=torch.float32).reciprocal()
    return ((values * reciprocal).round() + out_zero_point).clamp(out_quant_min, out_quant_max).to(dtype)


def dequantized_sum(a: torch.Tensor, b: torch.Tensor, **given: Any) -> torch.Tensor:
    """The kernel wants equal shapes, but the exporter also fuses sums that broadcast."""
    check_result_size(*torch.broadcast_tensors(a, b)[0].shape)  # type: ignore[no-untyped-call]
    left = dequantized(a, given["a_scale"], given["a_zero_point"])
    return left + dequantized(b, given["b_scale"], given["b_zero_point"])


def quantized_add(a: torch.Tensor, b: torch.Tensor, **given: Any) -> torch.Tensor:
    return requantized(dequantized_sum(a, b, **given), a.dtype, **given)


def quantized_add_relu(a: torch.Tensor, b: torch.Tensor, **given: Any) -> torch.Tensor:
    return requantized(dequantized_sum(a, b, **given).relu(), a.dtype, **given)


def quantized_add_scalar(qa: torch.Tensor, b: float, out_dtype: torch.dtype, **given: Any) -> torch.Tensor:
    return requantized(dequantized(qa, given["a_scale"], given["a_zero_point"]) + b, out_dtype, **given)


def scaled_weight(weight: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None) -> torch.Tensor:
    """Each row has one scale, or one for each group of its columns. The last group may be short."""
    if zero_points is not None:
        raise ValueError("ExecuTorch's mixed products take no zero points")
    rows, columns = weight.shape
    groups = scales.shape[1] if scales.ndim == 2 else 1
    if scales.shape not in ((rows,), (rows, groups)) or not scales.numel() or not columns:
        raise ValueError(f"scales {list(scales.shape)} do not fit a weight of {[rows, columns]}")
    group_size = math.ceil(columns / groups)
    if math.ceil(columns / group_size) != groups:
        raise ValueError(f"{columns} columns cannot be split into {groups} groups")
    return weight * widened(scales).reshape(rows, groups)[:, torch.arange(columns) // group_size]


def mixed_mm(
    input: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    weight_zero_points: torch.Tensor | None = None,
) -> torch.Tensor:
    """The weight is [in, out], so its scales belong to the input's features."""
    check_result_size(*input.shape[:-1], weight.shape[-1])
    return (widened(input) @ scaled_weight(weight, weight_scales, weight_zero_points)).to(input.dtype)


def mixed_linear(
    input: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    weight_zero_points: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    check_result_size(*input.shape[:-1], weight.shape[0])
    return (widened(input) @ scaled_weight(weight, weight_scales, weight_zero_points).T).to(dtype or input.dtype)


def dequantize_per_token(input: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor, **given: Any) -> Any:
    """torch's own subtracts in int8 if the zero points are int8, as a quantized cache's are, and wraps around."""
    return ((input.int() - zero_points.int()) * scales).to(given.get("output_dtype") or torch.float32)


OPERATORS: dict[str, Callable[..., Any]] = {
    "quantized_decomposed.dequantize_per_token.default": dequantize_per_token,
    "quantized_decomposed.add.default": quantized_add,
    "quantized_decomposed.add.scalar": quantized_add_scalar,
    "quantized_decomposed.add_relu.default": quantized_add_relu,
    "quantized_decomposed.embedding_2bit.default": embedding_2bit,
    "quantized_decomposed.embedding_2bit.dtype": embedding_2bit,
    "quantized_decomposed.embedding_4bit.default": embedding_4bit,
    "quantized_decomposed.embedding_4bit.dtype": embedding_4bit,
    "quantized_decomposed.embedding_byte.default": embedding_byte,
    "quantized_decomposed.embedding_byte.dtype": embedding_byte,
    "quantized_decomposed.mixed_linear.default": mixed_linear,
    "quantized_decomposed.mixed_mm.default": mixed_mm,
}
