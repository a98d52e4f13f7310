"""Walks nested lists, tuples and dictionaries of tensors."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from inspector.exceptions import InspectorError
from inspector.io import limits
from inspector.numerics.blocks import numeric


class Absent:
    """Stands for the side that lacks a name."""


def paired_leaves(actual: Any, expected: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each leaf's path, such as "logits" or "hidden.0", and its two sides."""
    sides = [_branches(side) for side in (actual, expected)]
    if sides[0] is not None and sides[1] is not None and not (_is_numbers(actual) and _is_numbers(expected)):
        for key in dict.fromkeys([*sides[0], *sides[1]]):
            below = f"{path}.{key}" if path else key
            yield from paired_leaves(sides[0].get(key, Absent), sides[1].get(key, Absent), below)
    else:
        yield path, actual, expected


def named_leaves(tree: Any) -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for path, leaf, _ in paired_leaves(tree, tree):
        if path in leaves:
            raise InspectorError(f"two tensors both go by the name {path!r}; rename the key of one")
        leaves[path] = leaf
    return leaves


def is_nest(value: Any) -> bool:
    return _branches(value) is not None


def to_tensor(value: Any, path: str = "") -> torch.Tensor | None:
    """None if it is no kind of tensor. A list of plain numbers is one."""
    if is_text(value) or _is_ragged(value):
        return None
    try:
        if isinstance(value, list | tuple) and value and all(type(x) in (bool, int, float) for x in tree_leaves(value)):
            value = np.array(value)
        adapter = adapter_for(value)
        tensor = adapter.to_torch(value) if adapter else None
    except (TypeError, ValueError) as error:
        raise InspectorError(f"{path or 'a value'} cannot be made a tensor ({error}); convert it first") from None
    return None if tensor is None else _dense(tensor, path or "a value")


def _dense(tensor: torch.Tensor, name: str) -> torch.Tensor:
    if tensor.is_meta:
        raise InspectorError(f"{name} is a meta tensor, which has no values; give a real one")
    if not tensor.is_quantized and not _has_arithmetic(tensor.dtype):
        raise InspectorError(
            f"{name} is of {tensor.dtype}, which torch cannot convert; unpack it, or compare its .view(torch.uint8)"
        )
    if tensor.layout == torch.strided:
        return tensor
    if tensor.numel() * tensor.itemsize > limits.COMPUTED_BYTES:
        raise InspectorError(
            f"{name} is sparse, and its {tensor.numel():,} elements are over the limit of "
            f"{limits.COMPUTED_BYTES >> 30} GiB when dense; compare its indices() and values()"
        )
    return tensor.to_dense()


@cache
def _has_arithmetic(dtype: torch.dtype) -> bool:
    try:
        numeric(torch.empty(1, dtype=dtype)).double()
    except RuntimeError:
        return False
    return True


def is_text(value: Any) -> bool:
    """A string, or NumPy's array of them."""
    return isinstance(value, str) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "SUT")


def _is_ragged(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_nested


def _is_record(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(type(item) in (bool, int, float) for item in value)


def _branches(value: Any) -> Mapping[Any, Any] | None:
    if _is_ragged(value):
        value = value.unbind()
    if adapter_for(value):
        return None
    if isinstance(value, list | tuple):
        return {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, Mapping):
        return {field.name: getattr(value, field.name) for field in fields(value)} if _is_record(value) else None
    if len(branches := {str(key): item for key, item in value.items()}) < len(value):
        raise InspectorError(f"two of the keys {list(value)} read the same; rename one")
    return branches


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


ADAPTERS: dict[type, Adapter] = {
    torch.Tensor: Adapter(lambda tensor: tensor.detach(), _like_tensor),
    np.ndarray: Adapter(_from_numpy, lambda tensor, like: _like_tensor(tensor, _from_numpy(like)).numpy()),
    np.generic: Adapter(lambda number: _from_numpy(np.array(number)), lambda tensor, like: type(like)(tensor.item())),
    bool: Adapter(torch.tensor, lambda tensor, _: bool(tensor)),
    int: Adapter(lambda number: _from_numpy(np.array(number)), lambda tensor, _: int(tensor)),
    float: Adapter(lambda number: torch.tensor(number, dtype=torch.float64), lambda tensor, _: float(tensor)),
    complex: Adapter(lambda number: torch.tensor(number, dtype=torch.complex128), lambda tensor, _: complex(tensor)),
}


def register(kind: type, adapter: Adapter) -> None:
    ADAPTERS[kind] = adapter


def adapter_for(value: Any) -> Adapter | None:
    return next((ADAPTERS[kind] for kind in type(value).__mro__ if kind in ADAPTERS), None)
