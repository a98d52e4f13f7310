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


_adapters: dict[type, Adapter] = {
    torch.Tensor: Adapter(lambda tensor: tensor.detach(), lambda tensor, like: tensor.to(like.device, like.dtype)),
    np.ndarray: Adapter(_from_numpy, lambda tensor, like: tensor.cpu().numpy().astype(like.dtype)),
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
