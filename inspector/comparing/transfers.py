"""Moves the tensors in a call's arguments and results between an implementation and its reference."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from inspector.comparing.trees import adapter_for
from inspector.exceptions import InspectorError


def copied(tree: Any, to_host: bool, dtype: torch.dtype | None = None) -> Any:
    """Copies that no later write can reach. On the host, other libraries' tensors become torch's."""

    def copy(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.copy()
        if isinstance(value, int | float | complex | np.generic) or (adapter := adapter_for(value)) is None:
            return value
        tensor = adapter.to_torch(value)
        device, kind = (
            "cpu" if to_host else tensor.device,
            dtype if dtype and tensor.is_floating_point() else tensor.dtype,
        )
        if tensor.layout == torch.strided and not tensor.is_quantized and all(tensor.stride()):
            # With its strides, since a kernel's fault may depend on them.
            tensor = torch.empty_strided(tensor.shape, tensor.stride(), dtype=kind, device=device).copy_(tensor)
        else:
            tensor = tensor.to(device, kind, copy=True)
        if to_host or isinstance(value, torch.Tensor):
            return tensor
        return adapter.from_torch(tensor, value) if adapter.from_torch else value

    return tree_map(copy, tree, is_leaf=lambda value: isinstance(value, torch.Size))


def in_form_of(output: Any, reference: Any) -> Any:
    """The reference's values in the output's containers, types and devices."""
    if adapter := adapter_for(output):
        source = adapter_for(reference)
        if adapter.from_torch is None or source is None:
            raise InspectorError(
                f"a {type(reference).__name__} cannot be made a {type(output).__name__}; "
                "register from_torch for that type, or give return_reference a function"
            )
        return adapter.from_torch(source.to_torch(reference), output)
    if isinstance(output, Mapping) and type(output) is not dict:
        return type(output)(**in_form_of(dict(output), reference))
    if dataclasses.is_dataclass(output) and not isinstance(output, type):
        names = [field.name for field in dataclasses.fields(output)]
        return dataclasses.replace(output, **{n: in_form_of(getattr(output, n), getattr(reference, n)) for n in names})
    members, container = tree_flatten(output, is_leaf=lambda value: value is not output)
    if container.is_leaf():
        return output
    theirs = [reference[key] for key in output] if isinstance(output, dict) else reference
    return container.unflatten([in_form_of(*pair) for pair in zip(members, theirs, strict=True)])


def synchronize(tree: Any) -> None:
    """Waits for the devices that hold any of the tensors."""
    leaves = tree_leaves(tree)
    for device in {leaf.device for leaf in leaves if torch.is_tensor(leaf) and leaf.device.type not in ("cpu", "meta")}:
        torch.accelerator.synchronize(device)
    for leaf in leaves:
        if (adapter := adapter_for(leaf)) and adapter.synchronize:
            adapter.synchronize(leaf)


def signature(tree: Any) -> str:
    """The shapes and types of the tensors: calls that share it do the same work."""
    tensors = (leaf for leaf in tree_leaves(tree) if adapter_for(leaf) and hasattr(leaf, "shape"))
    return ", ".join(f"{str(getattr(leaf, 'dtype', '')).rpartition('.')[2]}{list(leaf.shape)}" for leaf in tensors)
