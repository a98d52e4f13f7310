"""Moves the tensors in a call's arguments and results between an implementation and its reference."""

import copy
import dataclasses
import inspect
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten

from inspector.comparing.trees import adapter_for
from inspector.exceptions import InspectorError


class _Walk:
    """Finds the tensors in containers of any class, dataclasses and other objects, but not in `shared`."""

    def __init__(self, tree: Any, shared: Collection[Any], in_modules: bool = False) -> None:
        self._closed = (ModuleType, type) if in_modules else (ModuleType, type, torch.nn.Module)
        self.tensors: list[Any] = []  # each once, in order
        self.tensorless = {id(value): value for value in shared}
        self._holders: dict[int, Any] = {}
        self._holds_tensors(tree)

    def _holds_tensors(self, value: Any) -> bool:
        if id(value) in self.tensorless or id(value) in self._holders:
            return id(value) in self._holders
        self._holders[id(value)] = value
        if adapter_for(value) and not isinstance(value, int | float | complex | np.generic):
            self.tensors.append(value)
        elif isinstance(value, self._closed) or not sum(map(self._holds_tensors, _members(value))):
            self.tensorless[id(value)] = self._holders.pop(id(value))
        return id(value) in self._holders


def _members(value: Any) -> Iterable[Any]:
    if inspect.isroutine(value):
        return ()
    if isinstance(value, torch.jit.ScriptModule):
        return [*value.parameters(), *value.buffers()]
    items = (
        value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple | set | deque) else ()
    )
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    return [*items, *getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]


def tensors_in(tree: Any, shared: Collection[Any] = (), in_modules: bool = False) -> list[Any]:
    return _Walk(tree, shared, in_modules).tensors


def copied(tree: Any, to_host: bool, dtype: torch.dtype | None = None, shared: Collection[Any] = ()) -> Any:
    """Copies that no later write can reach, and that overlap as the originals do.

    On the host, other libraries' tensors become torch's. Objects that hold no tensor are passed on as they are.
    """
    walk = _Walk(tree, shared)
    # deepcopy rebuilds the containers around whatever its memo has for their members.
    memo = {key: value for key, value in walk.tensorless.items() if type(value) not in (list, dict, tuple)}
    return copy.deepcopy(tree, memo | tensor_copies(walk.tensors, to_host, dtype))


def tensor_copies(tensors: Iterable[Any], to_host: bool, dtype: torch.dtype | None) -> dict[int, Any]:
    """A copy of each, by the original's id. They overlap as the originals do."""
    by_id: dict[int, Any] = {}
    by_storage: dict[Any, list[Any]] = {}
    for value in tensors:
        by_storage.setdefault(_storage(value), []).append(value)
    for values in by_storage.values():
        copies = _copied_views(values, to_host, dtype) if len(values) > 1 else [_copy(values[0], to_host, dtype)]
        by_id.update(zip(map(id, values), copies, strict=True))
    return by_id


def _storage(value: Any) -> Any:
    """Equal for tensors that may overlap."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    if is_plain and not (value.is_quantized or value.is_nested or value.is_conj() or value.is_neg()) and value.numel():
        return value.untyped_storage(), value.dtype
    return id(value)


def _copied_views(views: list[torch.Tensor], to_host: bool, dtype: torch.dtype | None) -> list[torch.Tensor]:
    start = min(int(view.storage_offset()) for view in views)
    lasts = (int(view.storage_offset()) + np.dot(np.subtract(view.shape, 1), view.stride()) for view in views)
    span = _copy(views[0].detach().as_strided((int(max(lasts)) + 1 - start,), (1,), start), to_host, dtype)
    return [span.as_strided(view.shape, view.stride(), view.storage_offset() - start) for view in views]


def _copy(value: Any, to_host: bool, dtype: torch.dtype | None) -> Any:
    adapter = adapter_for(value)
    if isinstance(value, np.ndarray) or adapter is None:
        return value.copy()
    tensor = adapter.to_torch(value)
    device = "cpu" if to_host else tensor.device
    dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    if tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested) and all(tensor.stride()):
        # With its strides, since a kernel's fault may depend on them.
        tensor = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=device).copy_(tensor)
    else:
        tensor = tensor.to(device, dtype, copy=True)
    if to_host or isinstance(value, torch.Tensor):
        return tensor
    return adapter.from_torch(tensor, value) if adapter.from_torch else value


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


def synchronize(leaves: list[Any]) -> None:
    """Waits for the devices that hold any of the tensors."""
    for device in {leaf.device for leaf in leaves if torch.is_tensor(leaf) and leaf.device.type not in ("cpu", "meta")}:
        torch.accelerator.synchronize(device)
    for leaf in leaves:
        if (adapter := adapter_for(leaf)) and adapter.synchronize:
            adapter.synchronize(leaf)


def signature(leaves: list[Any]) -> str:
    """The shapes and types of the tensors: calls that share it do the same work."""
    tensors = (leaf for leaf in leaves if hasattr(leaf, "shape") and not getattr(leaf, "is_nested", False))
    return ", ".join(f"{str(getattr(leaf, 'dtype', '')).rpartition('.')[2]}{list(leaf.shape)}" for leaf in tensors)
