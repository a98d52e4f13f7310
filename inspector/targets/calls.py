"""Turns inputs, in the forms that users give them, into calls of a model."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from inspector.comparing.transfers import copied, tensors_in
from inspector.comparing.trees import to_tensor
from inspector.exceptions import InspectorError


@dataclass(frozen=True)
class Call:
    """The arguments of one run."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def tree(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.arguments, self.keywords

    @property
    def objects(self) -> list[Any]:
        """The arguments that are no tensor, constant or container that export knows: a dataclass, a cache."""
        return [leaf for leaf in tree_leaves(self.tree) if is_object(leaf)]

    def of(self, function: Callable[..., Any]) -> Any:
        return function(*self.arguments, **self.keywords)

    def copy(self) -> "Call":
        """Returns a copy that a model may write to. Its tensors overlap, and are strided, as the originals are."""
        return self.with_tensors(copied(tensors_in(self.tree), to_host=False))

    def unpacked(self) -> "Call":
        """Returns the call with a tuple of its tensors in place of each object, which is how export takes it."""
        return Call(*tree_map(lambda leaf: tuple(tensors_in(leaf)) if is_object(leaf) else leaf, self.tree))

    def with_tensors(self, tensors: list[torch.Tensor]) -> "Call":
        """Returns a copy with these in place of its own, which are in the order of `tensors_in`."""
        return Call(*with_tensors(self.tree, tensors))


def is_object(leaf: Any) -> bool:
    return not isinstance(leaf, torch.Tensor | int | float | str | None)


def with_tensors(tree: Any, tensors: list[torch.Tensor]) -> Any:
    """Copies containers and objects of any class, with other tensors in them."""
    return copy.deepcopy(tree, dict(zip(map(id, tensors_in(tree)), tensors, strict=True)))


def as_calls(inputs: Any, model: torch.nn.Module | ExportedProgram) -> list[Call]:
    """Returns a call for each run. All pass the same arguments by position, and have their keywords in one order."""
    runs = inputs if isinstance(inputs, list) else [inputs]
    if not runs:
        raise InspectorError("there is nothing to run; give at least one input")
    if any(type(run).__name__ == "Prompt" for run in runs):
        raise InspectorError(
            "a Prompt calibrates only a built-in target that is given as on=, with prompts for the inputs too"
        )
    signature = _signature(model)
    calls = [_call(tree_map_only((np.ndarray, np.generic), to_tensor, run), signature) for run in runs]
    if isinstance(model, ExportedProgram):
        positional, keywords = _exported_form(model)
    else:
        positional, keywords = len(calls[0].arguments), list(calls[0].keywords)
    return [_arranged(call, signature, positional, keywords) for call in calls]


def _call(run: Any, signature: Signature) -> Call:
    """Of the ways to read a run, takes the first that the model's signature accepts."""
    readings = []
    if isinstance(run, Mapping):
        readings.append(Call((), dict(run)))
    if isinstance(run, tuple):
        if len(run) == 2 and type(run[0]) is tuple and isinstance(run[1], Mapping):
            readings.append(Call(run[0], dict(run[1])))
        readings.append(Call(tuple(run), {}))
    if type(run) is not tuple:
        readings.append(Call((run,), {}))
    return next((call for call in readings if _binds(call, signature)), readings[0])


def _binds(call: Call, signature: Signature) -> bool:
    try:
        call.of(signature.bind)
    except TypeError:
        return False
    return True


def _arranged(call: Call, signature: Signature, positional: int, keywords: list[str]) -> Call:
    """Returns the same call with so many `positional` arguments, if it can be made so, and the `keywords` in order."""
    names = [name for name, given in signature.parameters.items() if given.kind is Parameter.POSITIONAL_OR_KEYWORD]
    by_name = dict(zip(names, call.arguments, strict=False)) | call.keywords
    are_all_named = max(positional, len(call.arguments)) <= len(names) and _binds(call, signature)
    if are_all_named and all(name in by_name for name in names[:positional]):
        call = Call(tuple(by_name.pop(name) for name in names[:positional]), by_name)
    ordered = {name: call.keywords[name] for name in keywords if name in call.keywords}
    return Call(call.arguments, ordered | call.keywords)


def _signature(model: torch.nn.Module | ExportedProgram) -> Signature:
    if isinstance(model, torch.jit.ScriptModule):
        return inspect.signature(model.__call__)
    if isinstance(model, torch.nn.Module):
        return inspect.signature(model.forward)
    positional, keywords = _exported_form(model)
    entry = model.module_call_graph[0].signature
    names = (entry.forward_arg_names if entry else None) or [f"argument_{index}" for index in range(positional)]
    return Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in (*names[:positional], *keywords)])


def _exported_form(program: ExportedProgram) -> tuple[int, list[str]]:
    """How many positional arguments the program takes, and which keywords."""
    structure = program.call_spec.in_spec
    arguments, keywords = structure.unflatten([None] * structure.num_leaves)
    return len(arguments), list(keywords)
