"""Turns arrays, numbers and other libraries' tensors into torch's, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Adapter:
    to_torch: Callable[[Any], torch.Tensor]
    from_torch: Callable[[torch.Tensor, Any], Any] | None = None  # given a tensor, and a value to be like
    synchronize: Callable[[Any], object] | None = None


def _from_numpy(array: Any) -> torch.Tensor:
    # torch shares only memory that is writable, in the machine's byte order and without negative strides.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "E"]))


def _like_tensor(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if like.is_quantized:
        return torch.quantize_per_tensor(
            tensor.float().to(like.device), like.q_scale(), like.q_zero_point(), like.dtype
        )
    if tensor.is_floating_point() and not (like.is_floating_point() or like.is_complex() or like.dtype == torch.bool):
        tensor = tensor.double().round().clamp(torch.iinfo(like.dtype).min, torch.iinfo(like.dtype).max)
    return tensor.to(like.device, like.dtype)


_adapters: dict[type, Adapter] = {
    torch.Tensor: Adapter(lambda tensor: tensor.detach(), _like_tensor),
    np.ndarray: Adapter(_from_numpy, lambda tensor, like: _like_tensor(tensor, _from_numpy(like)).numpy()),
    np.generic: Adapter(lambda number: _from_numpy(np.array(number)), lambda tensor, like: type(like)(tensor.item())),
    bool: Adapter(torch.tensor, lambda tensor, _: bool(tensor)),
    int: Adapter(lambda number: _from_numpy(np.array(number)), lambda tensor, _: int(tensor)),
    float: Adapter(lambda number: torch.tensor(number, dtype=torch.float64), lambda tensor, _: float(tensor)),
    complex: Adapter(lambda number: torch.tensor(number, dtype=torch.complex128), lambda tensor, _: complex(tensor)),
}


def register(kind: type, adapter: Adapter) -> None:
    _adapters[kind] = adapter


def adapter_for(value: Any) -> Adapter | None:
    return next((_adapters[kind] for kind in type(value).__mro__ if kind in _adapters), None)
