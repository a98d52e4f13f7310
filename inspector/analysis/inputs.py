"""Fits what a user or a record offers as inputs to a graph's placeholders."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from inspector.exceptions import InspectorError
from inspector.formats.graph import Graph
from inspector.formats.source import Source
from inspector.formats.tensor_files import read_tensor_file
from inspector.replay.interpreter import Values


class GivenInputs:
    """A list has one entry a run. Anything else serves every run."""

    def __init__(self, inputs: Any, run_count: int) -> None:
        self.name = inputs.name if isinstance(inputs, Source) else "inputs"
        self._inputs = read_tensor_file(inputs) if isinstance(inputs, Source) else inputs
        if isinstance(self._inputs, list) and len(self._inputs) != run_count:
            raise InspectorError(
                f"{self.name}: lists the inputs of {len(self._inputs)} runs, and the dump has {run_count}; "
                "give a list with one tuple of arguments a run, or one tuple for all"
            )

    def bind(self, graph: Graph, run: int) -> Values:
        try:
            return bind(graph, self._inputs[run] if isinstance(self._inputs, list) else self._inputs)
        except ValueError as error:
            raise InspectorError(f"{self.name}: run {run} {error}; give the inputs that the device ran") from None


def bind(graph: Graph, arguments: Any) -> Values:
    """Raises ValueError unless `arguments` are, in number, type and shape, what the graph takes."""
    names = graph.inputs
    if isinstance(arguments, Mapping) and set(names) <= set(arguments):
        values = [arguments[name] for name in names]
    else:
        values = leaves(arguments)
    every = [placeholder for placeholder in graph.placeholders if placeholder.kind in ("input", "literal")]
    if len(values) == len(every):  # arguments that export froze may be given or left out
        values = [value for value, placeholder in zip(values, every, strict=True) if placeholder.kind == "input"]
    if len(values) != len(names):
        raise ValueError(f"has {len(values)} inputs where the model takes {len(names)} ({', '.join(names)})")
    return {name: _checked(graph, name, value) for name, value in zip(names, values, strict=True)}


def leaves(tree: Any) -> list[Any]:
    """The values in nested containers, in the order that export flattens them."""
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    return [leaf for branch in tree for leaf in leaves(branch)] if isinstance(tree, list | tuple) else [tree]


def _checked(graph: Graph, name: str, value: Any) -> Any:
    if name not in graph.specs:
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"has a {type(value).__name__} for {name}, which is {graph.specs[name]}")
    dtype = str(value.dtype).removeprefix("torch.")
    if not graph.specs[name].admits(dtype, tuple(value.shape)):
        raise ValueError(f"has {dtype}{list(value.shape)} for {name}, which is {graph.specs[name]}")
    return value.detach().cpu()
