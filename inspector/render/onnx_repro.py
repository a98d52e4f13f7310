"""One output as a small .onnx file, with its inputs and a pytest case. Text enters the code only through repr()."""

import io
import math
import re
import zipfile

import numpy as np
import torch

from inspector.accuracy.judging.output import JudgedOutput
from inspector.exceptions import InspectorError
from inspector.ir.graph import Values
from inspector.onnx.arrays import to_numpy
from inspector.onnx.protos import model_of

_CASE = '''\
"""The nodes that made one output, with the inputs that they had on the target.

Make `run` use the provider and the options that you ship with.
"""

from pathlib import Path

import numpy as np
import onnxruntime

ABOUT = {about}

HERE = Path(__file__).parent
INPUTS = dict(np.load(HERE / "{stem}.inputs.npz"))
# expected, target: the two outputs. limit: how far each element may be off.
# allowed: the relative L2 error that all may have together.
CASE = dict(np.load(HERE / "{stem}.outputs.npz"))


def run():
    session = onnxruntime.InferenceSession(HERE / "{stem}.onnx", providers=["CPUExecutionProvider"])
    return session.run(None, INPUTS)[0]


def check(output):
    assert (output.shape, output.dtype) == (CASE["expected"].shape, CASE["expected"].dtype)
    actual, expected = output.astype(float), CASE["expected"].astype(float)
    with np.errstate(all="ignore"):
        alike = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        error = np.where(alike, 0, np.nan_to_num(abs(actual - expected), nan=np.inf, posinf=np.inf))
        finite = np.isfinite(error) & np.isfinite(expected)
        relative = np.linalg.norm(error[finite]) / np.linalg.norm(expected[finite])
    wrong = error > CASE["limit"]
    assert not wrong.any(), f"{{wrong.sum()}} of {{wrong.size}} elements are wrong, by up to {{error[wrong].max():.3g}}"
    assert not relative > CASE["allowed"], f"relative error {{relative:.3g}}, allowed {{CASE['allowed']:.3g}}"


def test_the_runtime():
    check(run())


def test_what_the_target_gave():
    check(CASE["target"])
'''


def repro_files(output: JudgedOutput) -> dict[str, bytes]:
    """By file name. Weights stay initializers, since a runtime chooses its kernels by that."""
    subgraph, verdict, graph = output.subgraph, output.verdict, output.subgraph.trace.graph
    node, given = subgraph.node, subgraph.given()
    stem = re.sub(r"\W", "_", node.name, flags=re.ASCII).strip("_")[-80:] or "node"
    inputs = {name: value for name, value in given.items() if name not in graph.weights}
    model = model_of(subgraph.nodes, given, inputs, [subgraph.value], graph.specs)
    outputs = {
        "expected": subgraph.expected,
        "target": subgraph.actual,
        "limit": verdict.limit().double(),
        "allowed": torch.tensor(math.inf if verdict.by_choice else verdict.allowed),
    }
    about = {"run": subgraph.trace.run, "node": node.name, "op": node.op, "module": node.origin.module}
    listed = "{\n" + "".join(f"    {key!r}: {value!r},\n" for key, value in about.items()) + "}"
    return {
        f"{stem}.onnx": model.SerializeToString(),
        f"{stem}.inputs.npz": _archive(inputs),
        f"{stem}.outputs.npz": _archive(outputs),
        f"test_{stem}.py": _CASE.format(about=listed, stem=stem).encode(),
    }


def _archive(tensors: Values) -> bytes:
    """np.savez takes names as keywords, and so refuses an input called "file"."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, tensor in tensors.items():
            array = to_numpy(tensor)
            if not isinstance(array, np.ndarray) or array.dtype.isbuiltin != 1:
                raise InspectorError(f"{name} has a type that an .npz file cannot hold; show() has the tensors")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return content.getvalue()
