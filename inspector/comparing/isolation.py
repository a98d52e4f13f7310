"""Copies a call's arguments for its reference, so that neither side sees what the other changes."""

import copy
import copyreg
import inspect
import weakref
from collections.abc import Collection, Iterator
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import torch

from inspector.comparing.transfers import copied, tensor_copies, tensors_in
from inspector.comparing.trees import adapter_for, to_tensor
from inspector.exceptions import InspectorError, warn
from inspector.numerics.metrics import identical

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range, type(...), CodeType, property, weakref.ref)


class Isolated:
    """The reference's `arguments`, copied with all that they hold.

    Tensors inside a module or inside one of the `owners` keep their device and type, since code of theirs may rely
    on that. The others go to the host and to `dtype`, if that is asked for.
    """

    def __init__(self, arguments: Any, to_host: bool, dtype: torch.dtype | None, owners: Collection[Any]) -> None:
        given = tensors_in(arguments, owners)
        contents = _Contents(arguments, given)
        moving = {id(tensor): tensor for tensor in given if _moves(tensor, to_host, dtype)}
        staying = [tensor for tensor in contents.tensors if id(tensor) not in moving]
        # deepcopy rebuilds each object around whatever its memo has for the members.
        memo = tensor_copies(moving.values(), to_host, dtype) | tensor_copies(staying, False, None)
        memo |= {id(value): value for value in contents.kept}
        given_ids = set(map(id, given))
        for tensor in staying:
            if isinstance(tensor, torch.Tensor) and id(tensor) not in given_ids:
                memo[id(tensor)] = _dressed_as(tensor, memo[id(tensor)], memo)
        for method in contents.methods:
            memo[id(method)] = getattr(copy.deepcopy(method.__self__, memo), method.__name__)
        self.arguments = copy.deepcopy(arguments, memo)

        shared = [value for value in contents.uncopyable if not _only_synchronizes(value)]
        self._names = ", ".join(dict.fromkeys(type(value).__name__ for value in shared))
        self._shared_tensors = [tensor for value in shared for tensor in tensors_in(value, in_modules=True)]
        self._before = copied(self._shared_tensors, to_host=True)
        if shared:
            warn(
                f"{self._names} cannot be copied, so the reference shares it with the function; "
                "give it a __deepcopy__, or leave it out with map_inputs"
            )

    def check_unshared(self) -> None:
        """Refuses a call in which a tensor that both sides have was written to."""
        for tensor, before in zip(self._shared_tensors, self._before, strict=True):
            if not identical(to_tensor(tensor), to_tensor(before)):
                raise InspectorError(
                    f"the call changed a tensor in {self._names}, which cannot be copied for the reference; "
                    "give it a __deepcopy__, or pass its tensors with map_inputs"
                )


class _Contents:
    """Sorts all that `copy.deepcopy` would meet, by what must be done with it."""

    def __init__(self, tree: Any, given: list[Any]) -> None:
        self.tensors = list(given)
        self.kept: list[Any] = []  # passed on as they are
        self.uncopyable: list[Any] = []  # those of them that may have state
        self.methods: list[Any] = []  # of built-in objects
        self._seen = {id(tensor): tensor for tensor in given}  # which also keeps temporary objects' ids their own
        pending = [tree]
        while pending:
            value = pending.pop()
            if type(value) not in _IMMUTABLE and id(value) not in self._seen:
                self._seen[id(value)] = value
                pending += self._sort(value)

    def _sort(self, value: Any) -> list[Any]:
        """Returns its members."""
        if type(value) in (list, tuple):
            return list(value)
        if type(value) is dict:
            return [*value, *value.values()]
        if inspect.ismethod(value):
            return [value.__self__]
        if _is_method_of_object(value):  # deepcopy would leave it bound to the original
            self.methods.append(value)
            return [value.__self__]
        if type(value) is object or isinstance(value, ModuleType | type) or inspect.isroutine(value):
            self.kept.append(value)
            return []
        if _is_plain_tensor(value):
            self.tensors.append(value)
            return list(vars(value).values()) if isinstance(value, torch.Tensor) else []
        if hasattr(type(value), "__deepcopy__"):  # it copies itself, though a module may need help with its tensors
            is_python_module = isinstance(value, torch.nn.Module) and not isinstance(value, torch.jit.ScriptModule)
            return list(vars(value).values()) if is_python_module else []
        members = _reduced(value)
        if members is None:
            self.kept.append(value)
            self.uncopyable.append(value)
        return members or []


def _reduced(value: Any) -> list[Any] | None:
    """What deepcopy would rebuild it from, or None if it must not try."""
    if inspect.isfunction(getattr(type(value), "__del__", None)):  # a copy would release what the original owns
        return None
    reducer = copyreg.dispatch_table.get(type(value))
    try:
        parts = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # each class refuses in its own way
        return None
    if isinstance(parts, str):  # the name of a global
        return []
    return [list(part) if isinstance(part, Iterator) else part for part in parts[1:]]


def _only_synchronizes(value: Any) -> bool:
    """Locks and streams cannot be copied, and hold nothing that a result depends on."""
    return type(value).__module__ in ("_thread", "threading") or isinstance(value, torch.Stream | torch.Event)


def _is_method_of_object(value: Any) -> bool:
    """Such as `tensor.add_` or `items.pop`."""
    if not inspect.isbuiltin(value) or isinstance(value.__self__, ModuleType | type | None):
        return False
    return hasattr(value.__self__, value.__name__)


def _is_plain_tensor(value: Any) -> bool:
    """Whether a copy of its elements can take its place."""
    if isinstance(value, torch.Tensor):
        return type(value) in (torch.Tensor, torch.nn.Parameter)
    adapter = adapter_for(value)
    return adapter is not None and adapter.from_torch is not None and not isinstance(value, np.generic | int | float)


def _moves(tensor: Any, to_host: bool, dtype: torch.dtype | None) -> bool:
    """Whether its copy differs in kind. One that does not goes on sharing memory with the copies inside modules."""
    if not isinstance(tensor, torch.Tensor):
        return True
    is_converted = dtype is not None and tensor.is_floating_point() and tensor.dtype != dtype
    return is_converted or (to_host and not tensor.is_cpu)


def _dressed_as(original: torch.Tensor, elements: torch.Tensor, memo: dict[int, Any]) -> torch.Tensor:
    """A copy of a tensor's elements, with its class, its gradient and its attributes."""
    if isinstance(original, torch.nn.Parameter):
        elements = torch.nn.Parameter(elements, original.requires_grad)
    if original.is_leaf and original.grad is not None:
        elements.grad = original.grad.detach().clone()
    vars(elements).update(copy.deepcopy(vars(original), memo))
    return elements
