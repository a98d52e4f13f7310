"""Reads an ONNX model's constants as torch's tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from onnx import TensorProto, numpy_helper

from inspector.exceptions import InspectorError
from inspector.numerics.arrays import to_torch
from inspector.onnx.types import TORCH_NAMES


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
