"""Converts between ONNX's values, which are NumPy's, and torch's. What torch has no type for stays an array."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper

from inspector.exceptions import InspectorError
from inspector.numerics.names import dtype_name
from inspector.onnx.types import NUMBERS, TORCH_NAMES


def to_torch(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(to_torch, value))
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.name not in NUMBERS:
        return value
    array = np.require(value, value.dtype.newbyteorder("="), ["C_CONTIGUOUS", "WRITEABLE", "ALIGNED"])
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))


def to_numpy(value: Any) -> Any:
    """It shares the tensor's memory."""
    if isinstance(value, list):
        return list(map(to_numpy, value))
    if not torch.is_tensor(value):
        return value
    bits = value.view(getattr(torch, f"uint{8 * value.itemsize}")).numpy()
    return bits.view(helper.tensor_dtype_to_np_dtype(NUMBERS[dtype_name(value.dtype)]))


def weights_of(constants: Mapping[str, TensorProto], model_name: str) -> dict[str, torch.Tensor]:
    weights = {}
    for name, tensor in constants.items():
        try:
            weights[name] = _weight(tensor)
        except (ValueError, TypeError) as error:
            raise InspectorError(f"{model_name}: {name} is damaged ({error}); save the model again") from None
    return weights


def _weight(tensor: TensorProto) -> torch.Tensor:
    """For a type that torch lacks, the bytes of the proto, which the node `UNPACK` reads."""
    if tensor.data_type in TORCH_NAMES:
        weight: torch.Tensor = to_torch(numpy_helper.to_array(tensor))
        return weight
    return torch.frombuffer(bytearray(tensor.SerializeToString()), dtype=torch.uint8)


def unpacked(weight: torch.Tensor) -> Any:
    tensor = TensorProto.FromString(weight.numpy().tobytes())
    if tensor.data_location == TensorProto.EXTERNAL:  # a saved capture must not name a file to read
        raise ValueError("its data is in another file")
    return numpy_helper.to_array(tensor)
