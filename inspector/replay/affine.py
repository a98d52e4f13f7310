"""torchao's affine quantization, in which each block of a tensor has its own scale and zero point.

Generated tests embed these functions' source, so they may use nothing but torch and each other.
"""

from typing import Any

import torch


def by_element(parameter: torch.Tensor, block_size: list[int], shape: torch.Size) -> torch.Tensor:
    """One number a block, spread so that it broadcasts against the tensor."""
    parameter = parameter.reshape([size // block for size, block in zip(shape, block_size, strict=True)])
    for dim, block in enumerate(block_size):
        if block > 1 and parameter.shape[dim] > 1:
            parameter = parameter.repeat_interleave(block, dim)
    return parameter


def choose_affine(input: torch.Tensor, mapping_type: str, block_size: list[int], **given: Any) -> tuple[Any, Any]:
    limits = torch.iinfo(given["target_dtype"])
    lowest = limits.min if given.get("quant_min") is None else given["quant_min"]
    highest = limits.max if given.get("quant_max") is None else given["quant_max"]
    counts = [size // block for size, block in zip(input.shape, block_size, strict=True)]
    blocks = input.reshape([size for pair in zip(counts, block_size, strict=True) for size in pair])
    within = tuple(range(1, blocks.ndim, 2))
    low, high = blocks.amin(within).clamp(max=0), blocks.amax(within).clamp(min=0)
    least = given.get("eps") or torch.finfo(input.dtype).smallest_normal
    if mapping_type == "ASYMMETRIC":
        scale = ((high - low) / (highest - lowest)).clamp(min=least)
        zero_point = (lowest - (low / scale).round()).clamp(lowest, highest)
    else:
        down, up = ((highest - lowest) / 2,) * 2 if mapping_type == "SYMMETRIC" else (-lowest, highest)
        scale = torch.maximum(-low / down, high / up).clamp(min=least)
        zero_point = torch.full_like(scale, int((lowest + highest + 1) / 2))
    # A dimension that one block spans is dropped, unless the block is one element wide.
    shape = [
        count
        for count, block in zip(counts, block_size, strict=True)
        if given.get("keepdim") or count > 1 or block == 1
    ]
    scale = scale.reshape(shape).to(given.get("scale_dtype") or input.dtype)
    return scale, zero_point.reshape(shape).to(given.get("zero_point_dtype") or torch.int32)


def quantize_affine(input: torch.Tensor, block_size: list[int], scale: torch.Tensor, **given: Any) -> torch.Tensor:
    levels = (input * (1 / by_element(scale, block_size, input.shape))).round()
    if given.get("zero_point") is not None:
        levels = levels + by_element(given["zero_point"], block_size, input.shape)
    limits = torch.iinfo(given["output_dtype"])
    lowest = limits.min if given.get("quant_min") is None else given["quant_min"]
    highest = limits.max if given.get("quant_max") is None else given["quant_max"]
    quantized: torch.Tensor = levels.clamp(lowest, highest).to(given["output_dtype"])
    return quantized


def dequantize_affine(input: torch.Tensor, block_size: list[int], scale: torch.Tensor, **given: Any) -> torch.Tensor:
    levels = input.to(torch.int32)
    if given.get("zero_point") is not None:
        levels = levels - by_element(given["zero_point"], block_size, input.shape).to(torch.int32)
    return (levels * by_element(scale, block_size, input.shape)).to(given.get("output_dtype") or torch.float32)
