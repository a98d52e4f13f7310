"""Reads whatever holds saved tensors: one file of any kind that we know, or a folder of them."""

import base64
import io
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from inspector.exceptions import InspectorError, warn
from inspector.io.pickles import load_tensors
from inspector.io.source import Source, is_hidden
from inspector.io.tensor_files import SUFFIXES, read_raw, read_tensor_file
from inspector.numerics.names import dtype_spelled

_RAW, _JSON = (".bin", ".raw"), ".json"


@dataclass(frozen=True)
class RawLayout:
    shape: tuple[int, ...] | None
    dtype: str | None


def read_saved(path: Path, raw: RawLayout) -> Any:
    """A tensor, or nested containers of them. In a folder, each file goes by its path without its suffix."""
    if not path.is_dir() or _iterations(path):
        return _read_file(path, raw)
    found, skipped = {}, []
    files: dict[str, str] = {}
    for file in sorted(file for file in path.rglob("*") if file.is_file() and not is_hidden(file.relative_to(path))):
        name = file.relative_to(path).with_suffix("").as_posix()
        if file.suffix.lower() not in (*SUFFIXES, *_RAW):
            skipped.append(file.name)
        elif name in files:
            raise InspectorError(f"{path}: {files[name]} and {file.name} have one name; compare the one you mean")
        else:
            found[name], files[name] = _read_file(file, raw), file.name
    if skipped:
        warn(f"{path}: passed over {len(skipped)} files that are not tensors, such as {skipped[0]}")
    if not found:
        raise InspectorError(f"{path}: has no tensor files; give a folder with {', '.join((*SUFFIXES, *_RAW))} files")
    return found


def read_runners(path: Path) -> list[tuple[str, Any]] | None:
    """Polygraphy's runners, each with its outputs by name, or a list of those for several iterations.

    None unless the path is its file of results, or its folder with a numbered file for each iteration.
    """
    if not (files := _iterations(path) if path.is_dir() else [path] if path.suffix.lower() == _JSON else []):
        return None
    runners: dict[tuple[int, str], list[Any]] = {}
    for file in files:
        source = Source.at(file, "results")
        for position, (runner, iterations) in enumerate(_read_results(source.head(source.size), str(file))):
            runners.setdefault((position, runner), []).extend(iterations)
    return [(runner, outputs[0] if len(outputs) == 1 else outputs) for (_, runner), outputs in runners.items()]


def _iterations(folder: Path) -> list[Path]:
    files = [file for file in folder.iterdir() if not is_hidden(Path(file.name))]
    is_polygraphys = all(file.suffix == _JSON and file.stem.isdecimal() for file in files)
    return sorted(files, key=lambda file: int(file.stem)) if is_polygraphys else []


def _read_file(path: Path, raw: RawLayout) -> Any:
    if (runners := read_runners(path)) is not None:
        return (
            runners[0][1]
            if len(runners) == 1
            else {f"{index}:{name}": runs for index, (name, runs) in enumerate(runners)}
        )
    source = Source.at(path, "tensor file")
    return _read_raw(source, raw) if path.suffix.lower() in _RAW else read_tensor_file(source)


def _read_raw(source: Source, raw: RawLayout) -> torch.Tensor:
    if raw.shape is None or raw.dtype is None:
        raise InspectorError(f"{source.name}: raw bytes do not say what they hold; give --shape and --dtype")
    dtype = vars(torch).get(dtype_spelled(raw.dtype))
    if not isinstance(dtype, torch.dtype) or str(dtype).startswith("torch.q"):
        raise InspectorError(f"{raw.dtype!r} is not an element type; give one of torch's, such as float32 or int8")
    if (needed := math.prod(raw.shape) * dtype.itemsize) != source.size:
        raise InspectorError(
            f"{source.name}: has {source.size:,} bytes, and {raw.dtype}{list(raw.shape)} takes {needed:,}; "
            "check --shape and --dtype"
        )
    return torch.reshape(read_raw(source, 0, math.prod(raw.shape), dtype), raw.shape)


def _read_results(data: bytes, name: str) -> list[tuple[str, list[Any]]]:
    try:
        runners = []
        for runner, iterations in json.loads(data)["lst"]:
            outputs = [
                {key: _array(value["values"], name) for key, value in one["outputs"].items()} for one in iterations
            ]
            runners.append((str(runner), outputs))
        return runners
    except (ValueError, LookupError, TypeError, AttributeError, EOFError, RecursionError) as error:
        raise InspectorError(
            f"{name}: not Polygraphy's results ({type(error).__name__}: {error}); give a file from --save-outputs"
        ) from None


def _array(values: dict[str, str], name: str) -> Any:
    if "tensor" in values:
        return load_tensors(base64.b64decode(values["tensor"]), f"{name}: an output")
    return np.lib.format.read_array(io.BytesIO(base64.b64decode(values["array"])), allow_pickle=False)
