"""The user's model as it is, which every other form of it is held against. Only copies of it ever run."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from inspector.comparing.transfers import copied, tensors_in
from inspector.exceptions import InspectorError
from inspector.models.running import on_host, own_random_state
from inspector.render.text import reason
from inspector.targets.calls import Call, with_tensors
from inspector.targets.converting import convert
from inspector.targets.on_torch import moved


@dataclass(frozen=True)
class EagerModel:
    module: torch.nn.Module
    calls: list[Call]  # as each run finds its arguments
    outputs: list[list[torch.Tensor]]  # by run


class ModelError(InspectorError):
    """The model raises in plain PyTorch."""


def run_eagerly(module: torch.nn.Module, calls: list[Call]) -> EagerModel:
    """An object that several calls share, such as a cache, carries its state from one to the next."""
    running, found, outputs = copy_module(module), [], []
    trees = [call.tree for call in calls]
    with torch.no_grad(), own_random_state():
        for run, tree in enumerate(with_tensors(trees, copied(tensors_in(trees), to_host=False))):
            call = Call(*copied(tree, to_host=False, shared=Call(*tree).objects))
            found.append(call.copy())
            try:
                results = results_of(running, call)
            except Exception as error:  # the model may raise any kind
                form = ". A list has one entry for each run, and a tuple has one run's arguments" * (len(calls) > 1)
                raise ModelError(
                    f"the model itself fails on the inputs of run {run}: {reason(error)}; "
                    f"give inputs that it takes{form}"
                ) from error
            outputs.append([on_host(result) for result in results])
    return EagerModel(module, found, outputs)


def in_type(model: EagerModel, dtype: torch.dtype) -> tuple[torch.nn.Module, list[Call]]:
    """Returns a copy of the module and of its calls, converted as `to(dtype)` does."""
    return convert(copy_module(model.module), dtype), [moved(call.copy(), None, dtype) for call in model.calls]


def results_of(function: Any, call: Call) -> list[Any]:
    """Makes the call, and returns its tensors and numbers in one list."""
    objects = call.objects
    before = tensors_in(objects)
    return flat_results(call.of(function), objects, before)


def flat_results(output: Any, objects: list[Any], before: list[torch.Tensor]) -> list[Any]:
    """What a model returned, and then what it put into the `objects` that it was given and did not return."""
    results = list(_leaves(output))
    known = {id(value) for value in (*results, *before)}
    return results + [tensor for tensor in tensors_in(objects) if id(tensor) not in known]


def _leaves(tree: Any) -> Iterator[Any]:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, torch.Tensor | int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            yield leaf
        elif is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _leaves([getattr(leaf, field.name) for field in fields(leaf)])
        elif isinstance(leaf, Mapping):
            yield from _leaves(list(leaf.values()))
        else:
            yield from tensors_in(leaf)


def copy_module(module: torch.nn.Module) -> torch.nn.Module:
    """Returns a deep copy. An attribute that cannot be copied, such as a lock or an open file, is shared."""
    attributes = [value for part in module.modules() for value in vars(part).values()]
    # torch will not copy what autograd has computed, such as the weight that weight_norm keeps.
    computed = [leaf for leaf in tree_leaves(attributes) if torch.is_tensor(leaf) and not leaf.is_leaf]
    memo: dict[int, Any] = {id(tensor): tensor.detach().clone() for tensor in computed}
    try:
        duplicate = copy.deepcopy(module, dict(memo))
    except TypeError:
        parts = {id(part): part for part in module.modules()} | memo
        shared = {id(value): value for value in attributes if not _can_copy(value, dict(parts))}
        duplicate = copy.deepcopy(module, memo | shared)
    for part in duplicate.modules():
        # Without grad, this encoder gives zeros for padded positions. With it, or exported, it computes them.
        if isinstance(part, torch.nn.TransformerEncoder):
            part.use_nested_tensor = False
    return duplicate


def _can_copy(value: Any, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, memo)
    except TypeError:
        return False
    return True
