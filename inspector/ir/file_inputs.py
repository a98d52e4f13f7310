"""Fits the inputs that a user gives to what a model file declares."""

import base64
import io
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from inspector.exceptions import InspectorError, option, worded
from inspector.io.source import Source
from inspector.io.tensor_files import read_tensor_file
from inspector.ir.graph import TensorSpec, Values
from inspector.numerics.arrays import to_torch
from inspector.numerics.names import dtype_name


@dataclass(frozen=True)
class Declared:
    name: str
    spec: TensorSpec
    has_shape: bool = True

    @property
    def form(self) -> str:
        return str(self.spec) if self.has_shape else self.spec.dtype


def runs_of(inputs: Any) -> list[Any]:
    """One entry a run. An entry that names a file stands for the runs in that."""
    entries = inputs if isinstance(inputs, list) else [inputs]
    runs = []
    for entry in entries:
        content = _read(Source.at(entry, "inputs")) if isinstance(entry, str | os.PathLike) else [entry]
        runs += content if isinstance(content, list) else [content]
    if not runs:
        raise InspectorError("there is nothing to run; give at least one input")
    return runs


def bound(run: Any, declared: list[Declared], model_name: str) -> Values:
    """A dictionary binds by name, and anything else by position."""
    names, needs = [value.name for value in declared], ", ".join(f"{one.name} as {one.form}" for one in declared)
    if run is None and declared:
        how = worded("as a dictionary of arrays, or in", f"with {option('inputs')}, in")
        raise InspectorError(f"{model_name}: needs {needs}; give those {how} an .npz file or Polygraphy's JSON")
    if not isinstance(run, Mapping):
        given = () if run is None else run if isinstance(run, tuple) else (run,)
        if len(given) != len(names):
            raise InspectorError(
                f"{model_name}: needs {needs}, and a run has {len(given)} of those; give all in a dictionary"
            )
        run = dict(zip(names, given, strict=True))
    if missing := [name for name in names if name not in run]:
        raise InspectorError(f"{model_name}: needs {needs}, and a run has no {missing[0]}; give it under that name")
    if surplus := [name for name in run if name not in names]:
        raise InspectorError(
            f"{model_name}: has no input {surplus[0]}, only {', '.join(names) or 'none'}; leave it out"
        )
    return {value.name: _tensor(run[value.name], value, model_name) for value in declared}


def _tensor(given: Any, declared: Declared, model_name: str) -> torch.Tensor:
    """Plain numbers have no type of their own, and get the model's."""
    spec, tensor = declared.spec, to_torch(given) if isinstance(given, np.ndarray | np.generic) else given
    if isinstance(given, list | tuple | int | float):
        try:
            tensor = torch.tensor(given, dtype=getattr(torch, spec.dtype))
            tensor = tensor if tensor.is_floating_point() or (tensor == torch.tensor(given)).all() else given
        except (TypeError, ValueError, RuntimeError):
            tensor = given
    if not torch.is_tensor(tensor):
        found = f"an array of {given.dtype}" if isinstance(given, np.ndarray) else f"a {type(given).__name__}"
    else:
        found = str(own := TensorSpec(dtype_name(tensor.dtype), tuple(tensor.shape)))
        sizes_fit = len(spec.shape) == tensor.ndim and spec.admits(spec.dtype, tuple(tensor.shape))
        if own.dtype == spec.dtype and (sizes_fit or not declared.has_shape):
            return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    raise InspectorError(f"{model_name}: needs {declared.name} as {declared.form}, and was given {found}; convert it")


def _read(source: Source) -> Any:
    if not source.name.lower().removesuffix(".gz").endswith(".json"):
        content = read_tensor_file(source)
        is_unnamed = isinstance(content, dict) and all(re.fullmatch(r"arr_\d+", str(key)) for key in content)
        return tuple(content.values()) if is_unnamed else content
    try:
        return json.loads(source.head(source.size), object_hook=_from_polygraphy)
    except (ValueError, LookupError, TypeError, EOFError, RecursionError, MemoryError) as error:
        raise InspectorError(
            f"{source.name}: not JSON with Polygraphy's arrays ({error}); write it with polygraphy run --save-inputs"
        ) from None


def _from_polygraphy(entry: dict[str, Any]) -> Any:
    """It stores an array as an .npy file in base64, and wraps that in objects that name their classes."""
    match entry.get("polygraphy_class"):
        case None:
            return entry
        case "ndarray":
            return np.lib.format.read_array(io.BytesIO(base64.b64decode(entry["array"])), allow_pickle=False)
        case "LazyArray" | "LazyNumpyArray":
            return entry["values"]
        case "IterationResult":
            return entry["outputs"]
    raise ValueError(f"it holds a {entry['polygraphy_class']}")
