"""One output as a small model file, with its inputs and a pytest case. Text enters the code only through repr()."""

import io
import math
import re
import zipfile

import numpy as np
import torch

from inspector.accuracy.judging.output import JudgedOutput
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.exceptions import InspectorError
from inspector.ir.graph import ONNX, Values
from inspector.ir.part import Part
from inspector.numerics.arrays import to_numpy
from inspector.render.part_files import as_onnx, as_tflite, conversions

_CASE = '''\
"""The operators that made one output, with the inputs that they had on the target.

Make `run` use the {place} and the options that you ship with.
"""

from pathlib import Path

import numpy as np
{imports}

ABOUT = {about}

HERE = Path(__file__).parent
INPUTS = dict(np.load(HERE / "{stem}.inputs.npz"))
# expected, target: the two outputs. limit: how far each element may be off.
# allowed: the relative L2 error that all may have together.
CASE = dict(np.load(HERE / "{stem}.outputs.npz"))


def run():
{run}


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
_ON_ONNX_RUNTIME = """\
    session = onnxruntime.InferenceSession(HERE / "{stem}.onnx", providers=["CPUExecutionProvider"])
    return session.run(None, INPUTS)[0]"""
_ON_LITERT = """\
    options = {options}
    model = litert.CompiledModel.from_file(str(HERE / "{stem}.tflite"), options=options)
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    for buffer, array in zip(inputs, INPUTS.values()):
        buffer.write(array.reshape(-1).view(np.uint8))
    model.run_by_index(0, inputs, outputs)
    dtype = np.dtype(outputs[0].get_tensor_details()["dtype"])
    output = outputs[0].read(CASE["expected"].size * dtype.itemsize, np.uint8).view(dtype)
    output = output.reshape(CASE["expected"].shape)
    return {output}"""
_ON_GPU = """litert.Options(
        litert.HardwareAccelerator.GPU | litert.HardwareAccelerator.CPU,
        gpu_options=litert.GpuOptions(enforce_f32={in_float32}),
    )"""


def repro_files(output: JudgedOutput) -> dict[str, bytes]:
    """By file name. Weights stay constants, since a runtime chooses its kernels by that."""
    subgraph, verdict, graph = output.subgraph, output.verdict, output.subgraph.trace.graph
    node = next((node for node in reversed(subgraph.nodes) if node.info.is_layer), subgraph.node)
    stem = re.sub(r"\W", "_", node.name, flags=re.ASCII).strip("_")[-80:] or "node"
    part = Part(graph, subgraph.nodes, subgraph.given(), [subgraph.value])
    model, inputs, passages = _as_onnx(part, stem) if graph.operators == ONNX else _as_tflite(part, stem, subgraph)
    outputs = {
        "expected": subgraph.expected,
        "target": subgraph.actual,
        "limit": verdict.limit().double(),
        "allowed": torch.tensor(math.inf if verdict.by_choice else verdict.allowed),
    }
    about = {"run": subgraph.trace.run, "node": node.name, "op": node.op, "module": node.origin.module}
    listed = "{\n" + "".join(f"    {key!r}: {value!r},\n" for key, value in about.items()) + "}"
    return {
        f"{stem}.{graph.operators}": model,
        f"{stem}.inputs.npz": archive(inputs),
        f"{stem}.outputs.npz": archive(outputs),
        f"test_{stem}.py": _CASE.format(about=listed, stem=stem, **passages).encode(),
    }


def _as_onnx(part: Part, stem: str) -> tuple[bytes, Values, dict[str, str]]:
    """The model, its inputs, and its passages of the test."""
    passages = {"place": "provider", "imports": "import onnxruntime", "run": _ON_ONNX_RUNTIME.format(stem=stem)}
    return as_onnx(part).SerializeToString(), part.inputs, passages


def _as_tflite(part: Part, stem: str, subgraph: Subgraph) -> tuple[bytes, Values, dict[str, str]]:
    (content, inputs), output = as_tflite(part), "output"
    if (node := conversions(part).get(subgraph.value)) and (grid := node.info.grid):
        output = f"(output.astype(np.float32) - {grid.zero_point!r}) * np.float32({grid.scale!r})"
    options = "litert.Options(litert.HardwareAccelerator.CPU)"
    if "gpu" in (subgraph.observation.backend or ""):
        options = _ON_GPU.format(in_float32=subgraph.arithmetic.narrow_type is None)
    passages = {
        "place": "accelerator",
        "imports": "from ai_edge_litert import compiled_model as litert",
        "run": _ON_LITERT.format(options=options, stem=stem, output=output),
    }
    return content, {f"input {at}": value for at, value in enumerate(inputs.values())}, passages


def archive(tensors: Values) -> bytes:
    """np.savez takes names as keywords, and so refuses an input called "file"."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as members:
        for name, tensor in tensors.items():
            array = to_numpy(tensor)
            if not isinstance(array, np.ndarray) or array.dtype.isbuiltin != 1:
                raise InspectorError(f"{name} has a type that an .npz file cannot hold; show() has the tensors")
            with members.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return content.getvalue()
