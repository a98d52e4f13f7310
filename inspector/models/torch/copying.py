"""Copies a user's module so wholly that running the copy cannot touch the original."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from inspector.exceptions import InspectorError

Copies = dict[int, Any]  # by the id of the original, as in deepcopy's memo


def copy_module(module: torch.nn.Module) -> torch.nn.Module:
    """Returns a deep copy. An attribute that cannot be copied, such as a lock or an open file, is shared."""
    attributes = [value for part in module.modules() for value in vars(part).values()]
    # torch will not copy what autograd has computed, such as the weight that weight_norm keeps.
    computed = [leaf for leaf in tree_leaves(attributes) if torch.is_tensor(leaf) and not leaf.is_leaf]
    given: Copies = {id(tensor): tensor.detach().clone() for tensor in computed}
    try:
        duplicate = copy.deepcopy(module, copies := dict(given))
    except (TypeError, RuntimeError):
        parts = {id(part): part for part in module.modules()} | given
        shared = {id(value): value for value in attributes if not _can_copy(value, dict(parts))}
        duplicate = copy.deepcopy(module, copies := given | shared)

    originals = [*module.modules(), *module.parameters(), *module.buffers()]
    copies = {id(original): copies[id(original)] for original in originals if id(original) in copies}
    for part in duplicate.modules():
        holders: list[dict[Any, Any]] = [vars(part), part._forward_pre_hooks, part._forward_hooks]  # noqa: SLF001
        for holder in holders:
            holder.update({key: _rebound(one, copies) for key, one in holder.items() if isinstance(one, FunctionType)})
        # Without grad, this encoder gives zeros for padded positions. With it, or exported, it computes them.
        if isinstance(part, torch.nn.TransformerEncoder):
            part.use_nested_tensor = False
    return duplicate


@contextmanager
def never_running(module: torch.nn.Module) -> Iterator[None]:
    """Stops a copy that still reaches the original, through a global variable for example, before that runs."""
    paths = {id(part): path for path, part in module.named_modules() if part.state_dict()}
    thread = threading.get_ident()  # another may be serving the original

    def refuse(called: torch.nn.Module, _: Any) -> None:
        if id(called) in paths and threading.get_ident() == thread:
            raise InspectorError(
                f"a copy of the model still calls the original's {paths[id(called)] or 'forward'}, so it cannot be "
                "tested without changing yours; have its code reach its modules through self"
            )

    with torch.nn.modules.module.register_module_forward_pre_hook(refuse):
        yield


def _can_copy(value: Any, copies: Copies) -> bool:
    try:
        copy.deepcopy(value, copies)
    except (TypeError, RuntimeError):
        return False
    return True


def _rebound(value: Any, copies: Copies) -> Any:
    """Returns the value with copies in place of the originals that it holds.

    deepcopy leaves functions alone, so after `model.forward = wrap(model.forward)` a copy would run the original.
    """
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if not isinstance(value, FunctionType):
        return value

    copies[id(value)] = value  # a function may hold itself
    cells = tuple(_rebound_cell(cell, copies) for cell in value.__closure__ or ())
    if all(new is old for new, old in zip(cells, value.__closure__ or (), strict=True)):
        return value
    function = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
    function.__kwdefaults__, copies[id(value)] = value.__kwdefaults__, function
    vars(function).update({name: _rebound(attribute, copies) for name, attribute in vars(value).items()})
    return function


def _rebound_cell(cell: CellType, copies: Copies) -> CellType:
    with suppress(ValueError):  # it is empty
        if (content := _rebound(cell.cell_contents, copies)) is not cell.cell_contents:
            return CellType(content)
    return cell
