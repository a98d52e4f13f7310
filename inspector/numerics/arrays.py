"""Converts between NumPy's arrays and torch's tensors. What torch has no type for stays an array."""

from typing import Any

import numpy as np
import torch

from inspector.numerics.names import dtype_name

# They have the same names in both. NumPy knows the last ones from ml_dtypes, which ONNX and LiteRT import.
_NAMES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64
    bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
"""
SHARED_TYPES = frozenset(_NAMES.split())


def to_torch(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(to_torch, value))
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.name not in SHARED_TYPES:
        return value
    array = np.require(value, value.dtype.newbyteorder("="), ["C_CONTIGUOUS", "WRITEABLE", "ALIGNED"])
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))


def to_numpy(value: Any) -> Any:
    """It shares the tensor's memory."""
    if isinstance(value, list):
        return list(map(to_numpy, value))
    if not torch.is_tensor(value):
        return value
    return value.view(getattr(torch, f"uint{8 * value.itemsize}")).numpy().view(dtype_name(value.dtype))
