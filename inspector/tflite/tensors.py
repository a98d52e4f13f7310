"""A file's tensors: their types, their scales and their stored elements."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from inspector.io import limits
from inspector.tflite.files import FlatModel, listed, names_in, pack, schema
from inspector.tflite.runtime import on_reference_kernels

_PACKED = {"int2": (2, "int8"), "int4": (4, "int8"), "uint4": (4, "uint8")}  # their bits, and the type that holds them


@dataclass(frozen=True)
class Scales:
    """A quantized tensor's real values are (integers - zero point) * scale."""

    scale: torch.Tensor
    zero_point: torch.Tensor
    axis: int = 0  # along which they run, if there are several
    block_size: int = 0  # if instead each run of so many elements of a row has its own

    @property
    def is_single(self) -> bool:
        return self.scale.numel() == 1 and not self.block_size


def dtype_of(tensor: Any) -> str:
    """By torch's name, where it has the type."""
    return names_in("TensorType").get(tensor.type, f"type {tensor.type}").lower()


def type_number(dtype: str) -> int:
    return int(getattr(schema().TensorType, dtype.upper()))


def bits_of(dtype: str) -> int:
    return _PACKED[dtype][0] if dtype in _PACKED else 8 * int(getattr(torch, dtype).itemsize)


def scales_of(model: FlatModel, subgraph: Any, tensor: Any) -> Scales | None:
    quantization = tensor.quantization
    if quantization is None or "int" not in dtype_of(tensor):
        return None
    if blocks := getattr(quantization.details, "blockSize", 0):
        scale = stored_elements(model, subgraph.tensors[quantization.details.scales])
        if scale is None:
            raise ValueError("a tensor has no scales for its blocks")
        return Scales(scale.float(), torch.zeros((), dtype=torch.int64), block_size=blocks)
    scales, zero_points = listed(quantization.scale), listed(quantization.zeroPoint) or [0]
    if not any(scales):
        return None
    return Scales(torch.tensor(scales), torch.tensor(zero_points), quantization.quantizedDimension)


def stored_elements(model: FlatModel, tensor: Any) -> torch.Tensor | None:
    """None unless it is a constant, of a type that torch can hold. Raises ValueError if its bytes do not fit it."""
    data, dtype, shape = model.buffers[tensor.buffer].data, dtype_of(tensor), listed(tensor.shape)
    count, held_in = math.prod(shape), _PACKED[dtype][1] if dtype in _PACKED else dtype
    if not isinstance(getattr(torch, held_in, None), torch.dtype):
        return None
    if min(shape, default=0) < 0 or count > limits.COMPUTED_BYTES:
        raise ValueError(f"a tensor has the shape {shape}")
    if data is None or not len(data):
        return None if count else torch.zeros(shape, dtype=getattr(torch, held_in))
    if tensor.sparsity is not None:
        return _densified(tensor, data)
    if len(data) < (needed := math.ceil(count * bits_of(dtype) / 8)):
        raise ValueError(f"a tensor of the shape {shape} has only {len(data):,} bytes")
    raw = torch.from_numpy(np.array(data[:needed], np.uint8))
    elements = _unpacked(raw, dtype) if dtype in _PACKED else raw.view(getattr(torch, dtype))
    return elements[:count].view(shape)


def as_bytes(elements: torch.Tensor, dtype: str) -> Any:
    raw = elements.contiguous().flatten().view(torch.uint8)
    if dtype not in _PACKED:
        return raw.numpy()
    bits = _PACKED[dtype][0]
    groups = torch.nn.functional.pad(raw & (2**bits - 1), (0, -len(raw) % (8 // bits))).view(-1, 8 // bits)
    return (groups << torch.arange(0, 8, bits, dtype=torch.uint8)).sum(-1, dtype=torch.uint8).numpy()


def _unpacked(raw: torch.Tensor, dtype: str) -> torch.Tensor:
    """The lowest bits of a byte come first. Shifting each to the top and back restores its sign."""
    bits, held_in = _PACKED[dtype]
    at_top = raw[:, None] << torch.arange(8 - bits, -1, -bits, dtype=torch.uint8)
    return (at_top.view(getattr(torch, held_in)) >> (8 - bits)).flatten()


def _densified(tensor: Any, data: Any) -> torch.Tensor:
    flat, sparse, dense = schema(), copy.copy(tensor), copy.copy(tensor)
    sparse.buffer, dense.buffer, dense.sparsity = 1, 0, None
    code = flat.OperatorCodeT(flat.BuiltinOperator.DENSIFY, builtinCode=flat.BuiltinOperator.DENSIFY)
    subgraph = flat.SubGraphT([sparse, dense], [], [1], [flat.OperatorT(0, [0], [1])])
    model = flat.ModelT(3, [code], [subgraph], buffers=[flat.BufferT(), flat.BufferT(data)])
    try:
        return torch.from_numpy(on_reference_kernels(pack(model), [])[0])
    except RuntimeError as error:
        raise ValueError(f"a sparse tensor cannot be unpacked ({error})") from None
