"""Converts between torch's tensors and ONNX Runtime's values, also in the types that NumPy lacks."""

import ctypes
from types import ModuleType
from typing import Any

import torch

# Their numbers in onnx.TensorProto.DataType.
_BEYOND_NUMPY = {
    torch.bfloat16: 16,
    torch.float8_e4m3fn: 17,
    torch.float8_e4m3fnuz: 18,
    torch.float8_e5m2: 19,
    torch.float8_e5m2fnuz: 20,
}
_BITS = {1: torch.uint8, 2: torch.uint16}


def to_value(runtime: ModuleType, leaf: torch.Tensor | float) -> Any:
    """A copy, since an abandoned run may still read it. A number becomes a scalar, as the exporter declares it."""
    tensor = torch.as_tensor(leaf).detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)  # the exporter gives it a last axis of two
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    if tensor.dtype in _BEYOND_NUMPY:
        bits = tensor.view(_BITS[tensor.itemsize]).numpy()
        return runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _BEYOND_NUMPY[tensor.dtype])
    return runtime.OrtValue.ortvalue_from_numpy(tensor.numpy())


def to_tensor(value: Any) -> torch.Tensor:
    """A copy, since the value may share its memory with an input or a weight."""
    for dtype, number in _BEYOND_NUMPY.items():
        if value.element_type() == number:
            tensor = torch.empty(value.shape(), dtype=dtype, device="cpu")
            if tensor.numel():
                ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)  # a run's outputs are on the host
            return tensor
    array = value.numpy()
    return torch.from_numpy(array.view(array.dtype.name).copy())  # NumPy has two uint64, and torch knows one
