"""Reads the results that `polygraphy run --save-outputs` writes, without Polygraphy."""

import base64
import io
import json
from typing import Any

import numpy as np

from inspector.exceptions import InspectorError
from inspector.formats.pickles import load_tensors


def read_results(data: bytes, name: str) -> list[tuple[str, Any]]:
    """Each runner with its outputs by name; with several iterations, a list of those."""
    try:
        runners = []
        for runner, iterations in json.loads(data)["lst"]:
            outputs = [
                {key: _array(value["values"], name) for key, value in one["outputs"].items()} for one in iterations
            ]
            runners.append((str(runner), outputs[0] if len(outputs) == 1 else outputs))
        return runners
    except (ValueError, LookupError, TypeError, AttributeError, EOFError, RecursionError) as error:
        raise InspectorError(
            f"{name}: not Polygraphy's results ({type(error).__name__}: {error}); give a file from --save-outputs"
        ) from None


def _array(values: dict[str, str], name: str) -> Any:
    if "tensor" in values:
        return load_tensors(base64.b64decode(values["tensor"]), f"{name}: an output")
    return np.lib.format.read_array(io.BytesIO(base64.b64decode(values["array"])), allow_pickle=False)
