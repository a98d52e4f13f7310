"""As targets.py, for model files, captures and ONNX Runtime's profiles. No runtime is given a damaged model."""

import io
import json
import shutil
import tempfile
import warnings
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import onnx_models
import onnxruntime
import tflite_models
import torch
from targets import DATA, edited, question

import inspector
from inspector.io.pt2 import read_program
from inspector.io.source import Source

CAPTURES = ("capture_3", "capture_3_onnx", "capture_4")
TFLITE_FORMS = ("float", "float16", "dynamic", "int8")


class ReadError(inspector.InspectorError):
    """Ends a search once the file has been read, and handed to the target."""


def refusing(model):
    raise ReadError


def is_read(name, content, inputs):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        (path := Path(folder) / name).write_bytes(content)
        try:
            inspector.capture(path, inputs, Path(folder) / "capture", on=refusing, taps=True)
        except inspector.InspectorError as error:
            return isinstance(error, ReadError)
    raise AssertionError("the target was never asked")


def onnx(data):
    return is_read("model.onnx", data, onnx_models.X)


def tflite(data):
    return is_read("model.tflite", data, tflite_models.image_for("float"))


def pt2(data):
    """The first byte chooses a member: the rest is edits to its JSON, or else the member."""
    with warnings.catch_warnings(action="ignore"), suppress(inspector.InspectorError):
        return bool(read_program(Source.named("model.pt2", with_member(exported(), data))))
    return False


def capture(data):
    """The first byte chooses the capture, and the rest changes its model.graph as for pt2."""
    sample = DATA / "stored" / CAPTURES[data[0] % len(CAPTURES) if data else 0]
    with tempfile.TemporaryDirectory() as scratch:
        graph = shutil.copytree(sample, Path(scratch) / "capture") / "model.graph"
        graph.write_bytes(with_member(graph.read_bytes(), data[1:]))
        return question(graph.parent)


def profile(data):
    """An even first byte makes the rest edits to the JSON, and an odd one the file."""
    content = data[1:] if data and data[0] % 2 else edited(profiled(), data[1:])
    return question(content, record=onnx_models.perceptron().SerializeToString())


def with_member(original, data):
    with zipfile.ZipFile(io.BytesIO(original)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = list(members)[data[0] % len(members) if data else 0]
    members[name] = edited(members[name], data[1:]) if is_json(members[name]) else data[1:]
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    return file.getvalue()


def is_json(content):
    return content.startswith((b"{", b"[{"))


@cache
def exported():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.GELU()).eval()
    program = torch.export.export(model, (torch.ones(2, 4),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


@cache
def profiled():
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(onnx_models.perceptron().SerializeToString(), options)
        for _ in range(2):
            session.run(None, {"x": onnx_models.X})
        return json.dumps(json.loads(Path(session.end_profiling()).read_text())).encode()


def member_seeds(original):
    with zipfile.ZipFile(io.BytesIO(original)) as archive:
        contents = map(archive.read, archive.namelist())
        return [bytes([at]) + (bytes(range(160, 165)) if is_json(one) else one) for at, one in enumerate(contents)]


def seeds(target):
    if target == "onnx":
        return [onnx_models.perceptron().SerializeToString()]
    if target == "tflite":
        return list(map(tflite_models.network, TFLITE_FORMS))
    if target == "pt2":
        return member_seeds(exported())
    if target == "profile":
        return [b"\1" + profiled(), b"\0" + bytes(range(160, 165))]
    graphs = ((DATA / "stored" / name / "model.graph").read_bytes() for name in CAPTURES)
    return [bytes([at]) + seed for at, graph in enumerate(graphs) for seed in member_seeds(graph)]
