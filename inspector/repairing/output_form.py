"""Puts a flat list of results into the form that a module returns, whatever classes that has."""

import copy
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map

from inspector.comparing.transfers import tensors_in
from inspector.exceptions import InspectorError
from inspector.models.running import own_random_state
from inspector.models.torch.copying import copy_module
from inspector.models.torch.eager import flat_results
from inspector.targets.calls import Call


class OutputForm:
    def __init__(self, module: torch.nn.Module, call: Call) -> None:
        call, self._numbers = call.copy(), set[int]()
        before = tensors_in(call.tree)
        with torch.no_grad(), own_random_state():
            self._example = tree_map(self._marked, call.of(copy_module(module)))
        self._places = flat_results(self._example, call.tree, before)
        if not self._places:
            raise InspectorError("the model returns no tensor or number, so nothing can be measured")

    def arranged(self, results: list[Any]) -> Any:
        if len(results) != len(self._places) or not all(map(torch.is_tensor, self._places)):
            return tuple(results)  # as with a cache that grows from run to run
        pairs = zip(map(id, self._places), results, strict=True)
        return copy.deepcopy(self._example, {key: one.item() if key in self._numbers else one for key, one in pairs})

    def _marked(self, leaf: Any) -> Any:
        """A tensor stands for each number, which could not be told from an equal one."""
        if isinstance(leaf, int | float):
            leaf = torch.tensor(leaf)
            self._numbers.add(id(leaf))
        elif is_dataclass(leaf) and not isinstance(leaf, type):
            for field in fields(leaf := copy.copy(leaf)):
                object.__setattr__(leaf, field.name, tree_map(self._marked, getattr(leaf, field.name)))
        return leaf
