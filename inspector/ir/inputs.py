"""Fits what a user or a record offers as inputs to a graph's placeholders."""

import os
from collections.abc import Callable, Mapping
from itertools import dropwhile
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from inspector.exceptions import InspectorError
from inspector.io.source import Source
from inspector.io.tensor_files import read_tensor_file
from inspector.ir.constraints import Violation, has_no_bound, size_violation
from inspector.ir.graph import Graph, Values
from inspector.numerics.names import dtype_name


class GivenInputs:
    """A list has one entry a run. Anything else serves every run."""

    def __init__(self, inputs: Any) -> None:
        inputs = Source.at(inputs, "inputs") if isinstance(inputs, str | os.PathLike) else inputs
        self.name = inputs.name if isinstance(inputs, Source) else "inputs"
        self._inputs = read_tensor_file(inputs) if isinstance(inputs, Source) else inputs
        self.refused: dict[int, tuple[Graph, Violation]] = {}  # the entries that never ran, by their place in the list

    def match_runs(self, count: int, graphs: Callable[[], dict[Graph, Values]], was_stopped: bool) -> None:
        """Leaves one entry a run. A call that the runtime refuses leaves no run, and nor do those after a failure.

        `graphs` gives each method's graph with its example inputs.
        """
        entries = self._inputs if isinstance(self._inputs, list) else [self._inputs] * max(count, 1)
        if len(entries) == count:
            return
        methods, candidates = graphs(), entries if len(entries) > count else []
        refusals = _refusals(candidates, methods, _refusal)
        # An application may copy a tensor into a layout that the runtime takes, so strides are the last resort.
        has_failed_run = was_stopped and count > 0
        if len(entries) - len(refusals) > count and count not in refusals and not has_failed_run:
            refusals = _refusals(candidates, methods, _refusal_for_strides) | refusals
        if len(entries) - len(refusals) == count:
            self.refused = refusals
        elif count in refusals:  # and the application gave up
            self.refused = {count: refusals[count]}
        elif not (was_stopped and len(entries) > count):
            raise InspectorError(
                f"{self.name}: lists the inputs of {len(entries)} runs, and the dump has {count}; "
                "give a list with one tuple of arguments a run, or one tuple for all"
            )
        self._inputs = [entry for index, entry in enumerate(entries) if index not in self.refused][:count]

    def bind_all(self, graph: Graph) -> list[Values]:
        count = len(self._inputs) if isinstance(self._inputs, list) else 1
        if not count:
            raise InspectorError(f"{self.name}: the list is empty; give at least one tuple of arguments")
        return [self.bind(graph, run) for run in range(count)]

    def keyed(self, run: int) -> list[tuple[str, Any]]:
        """Each value with its path of keywords, which is empty for one that has only a position."""
        return _keyed_leaves(self._of(run))

    def _of(self, run: int) -> Any:
        return self._inputs[run] if isinstance(self._inputs, list) else self._inputs

    def bind(self, graph: Graph, run: int) -> Values:
        try:
            return bind(graph, self._of(run))
        except ValueError as error:
            raise InspectorError(f"{self.name}: run {run} {error}; give the inputs that the device ran") from None


def bind(graph: Graph, arguments: Any) -> Values:
    """Raises ValueError unless `arguments` are, in number, type and shape, what the graph takes."""
    names = graph.inputs
    if isinstance(arguments, Mapping) and set(names) <= set(arguments):
        arguments = {name: arguments[name] for name in names}
    keyed = _keyed_leaves(arguments)
    every = [placeholder for placeholder in graph.placeholders if placeholder.kind in ("input", "literal")]
    # Arguments that export froze may be given or left out.
    places = [placeholder.name for placeholder in every] if len(keyed) == len(every) else names
    if len(keyed) != len(places):
        raise ValueError(f"has {len(keyed)} inputs where the model takes {len(names)} ({', '.join(names)})")
    # Export names an input after its keyword, or after its argument and its key.
    bound, unnamed = {}, []
    for key, value in keyed:
        is_word = bool(key) and not key.isdecimal()  # a number is a position, and not the end of pair_0
        fitting = [key] if key in names else [name for name in names if is_word and name.endswith(f"_{key}")]
        if len(fitting) == 1 and fitting[0] not in bound:
            bound[fitting[0]] = value
        else:
            unnamed.append(value)
    bound.update(zip([name for name in places if name not in bound], unnamed, strict=True))
    return {name: _checked(graph, name, bound[name]) for name in names}


def _refusals(
    entries: list[Any], methods: dict[Graph, Values], refusal: Callable[[Graph, Values, Any], Violation | None]
) -> dict[int, tuple[Graph, Violation]]:
    """The entries that every method would refuse, by their place in the list."""
    refusals = {}
    for index, entry in enumerate(entries):
        found = [(graph, refusal(graph, examples, entry)) for graph, examples in methods.items()]
        reasons = [(graph, violation) for graph, violation in found if violation]
        if reasons and len(reasons) == len(found):
            refusals[index] = min(reasons, key=lambda reason: reason[1].cause != "strides")
    return refusals


def _refusal_for_strides(graph: Graph, examples: Values, arguments: Any) -> Violation | None:
    """As `_refusal`, for a caller that passes each tensor as it is."""
    if violation := _refusal(graph, examples, arguments):
        return violation
    for name, tensor in bind(graph, arguments).items():
        if name in graph.specs and not (
            tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
        ):
            evidence = (
                f"{name} has the shape {list(tensor.shape)} and the strides {list(tensor.stride())}, as a transposed "
                "or sliced tensor does. The runtime's Python bindings take only contiguous and channels-last ones"
            )
            return Violation(name, "strides", evidence)
    return None


def _refusal(graph: Graph, examples: Values, arguments: Any) -> Violation | None:
    """Why a runtime would not start the method on these arguments, if it would not."""
    try:
        shapes = {name: tuple(value.shape) for name, value in bind(graph, arguments).items() if name in graph.specs}
    except ValueError as error:
        return Violation(None, "wrong type or shape", f"the call {error}")
    if (violation := size_violation(graph, shapes)) and violation.cause == "size over bound":
        return violation
    for name in examples.keys() & shapes.keys():
        for dim, sizes in enumerate(zip(graph.specs[name].shape, shapes[name], examples[name].shape, strict=False)):
            if has_no_bound(graph, sizes[0]) and sizes[1] > sizes[2]:
                evidence = f"dimension {dim} of {name} is {sizes[1]}. It was exported with no bound, "
                return Violation(
                    name, "size over bound", f"{evidence}so memory is planned for the example's {sizes[2]}"
                )
    return None


def leaves(tree: Any) -> list[Any]:
    """The values in nested containers, in the order that export flattens them."""
    return [value for _, value in _keyed_leaves(tree)]


def _keyed_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Export joins the keys on the way to a value, from its keyword on, into its name."""
    keyed = []
    for path, leaf in pytree.tree_flatten_with_path(plain_containers(tree))[0]:
        from_keyword = dropwhile(lambda step: not isinstance(step, pytree.MappingKey), path)
        parts = [getattr(step, "key", getattr(step, "idx", "")) for step in from_keyword]
        keyed.append(("_".join(map(str, parts)).lower(), leaf))
    return keyed


def plain_containers(tree: Any) -> Any:
    """With dictionaries and tuples in place of all mappings and sequences, since pytree enters only types it knows."""
    if isinstance(tree, Mapping):
        return {str(key): plain_containers(item) for key, item in tree.items()}
    return tuple(map(plain_containers, tree)) if isinstance(tree, list | tuple) else tree


def _checked(graph: Graph, name: str, value: Any) -> Any:
    if name not in graph.specs:
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        value = torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"has a {type(value).__name__} for {name}, which is {graph.specs[name]}")
    if value.is_meta or value.layout != torch.strided:
        raise ValueError(f"has a meta or sparse tensor for {name}")
    dtype = dtype_name(value.dtype)
    if not graph.specs[name].admits(dtype, tuple(value.shape)):
        raise ValueError(f"has {dtype}{list(value.shape)} for {name}, which is {graph.specs[name]}")
    return value.detach().cpu()
