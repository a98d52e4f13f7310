"""The user's model as it is, which every other form of it is held against. Only copies of it ever run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from inspector.comparing.transfers import copied, tensors_in
from inspector.exceptions import InspectorError
from inspector.models.running import on_host, own_random_state
from inspector.models.torch.copying import copy_module, never_running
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
    with torch.no_grad(), own_random_state(), never_running(module):
        for run, tree in enumerate(with_tensors(trees, copied(tensors_in(trees), to_host=False))):
            call = Call(*copied(tree, to_host=False, shared=Call(*tree).objects))
            found.append(call.copy())
            try:
                results = results_of(running, call)
            except InspectorError:
                raise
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
    before = tensors_in(call.tree)
    return flat_results(call.of(function), call.tree, before)


def flat_results(output: Any, arguments: Any, before: list[torch.Tensor]) -> list[Any]:
    """What a model returned, and then the tensors that it added to its arguments, such as a cache or a dictionary."""
    results = list(_leaves(output))
    known = {id(value) for value in (*results, *before)}
    return results + [tensor for tensor in tensors_in(arguments) if id(tensor) not in known]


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
