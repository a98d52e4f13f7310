"""Files and inputs as they come, and those that must be refused."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import X, parsed, perceptron, runtime, saved
from polygraphy.comparator import IterationResult
from polygraphy.json import to_json

import inspector
from inspector import InspectorError
from inspector.targets.on_onnxruntime import handover


def verdict(model, inputs=X):
    return inspector.locate(model, inputs, on=runtime()).verdict


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    return saved(perceptron(), tmp_path / "model" / "model.onnx", **options)


def pointing_at(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_is_read_and_a_large_model_is_handed_over_in_files(external, monkeypatch):
    monkeypatch.setattr(handover, "_MOST_BYTES", 100)
    assert verdict(external) == "healthy"


def test_a_large_constant_is_handed_over_in_a_file_too(tmp_path, monkeypatch):
    monkeypatch.setattr(handover, "_MOST_BYTES", 1000)
    model = perceptron()
    weight = model.graph.initializer.pop(0)
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [weight.name], value=weight))
    assert handover.write_files(model, tmp_path).stat().st_size < len(weight.raw_data)
    assert verdict(model) == "healthy"


def test_weights_that_are_handed_over_in_a_file_give_the_same_bits(monkeypatch):
    model = perceptron()
    (in_memory,) = runtime()(model)(X)
    monkeypatch.setattr(handover, "_WORTH_A_FILE", 0)
    assert handover.needs_files(model, {})
    assert np.array_equal(runtime()(model)(X)[0], in_memory)
    assert model == perceptron()


def test_an_optimized_model_that_the_session_saves_has_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(handover, "_WORTH_A_FILE", 0)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    (expected,) = inspector.targets.onnxruntime(sess_options=options)(perceptron())(X)
    assert np.allclose(runtime()(onnx.load(options.optimized_model_filepath))(X)[0], expected)


def test_a_model_and_its_data_may_both_be_links_into_one_folder(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(external.with_name(name))
    assert verdict(tmp_path / "snapshot" / "model.onnx") == "healthy"


def test_external_data_outside_the_folder_is_not_read(external, tmp_path):
    outside = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external.with_name("link.bin").symlink_to(outside)
    for location in ("../weights.bin", str(outside), "link.bin"):
        with pytest.raises(InspectorError, match="outside its own folder"):
            verdict(pointing_at(external, location))


def test_external_data_that_is_cut_or_missing(external):
    data = external.with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(InspectorError, match=r"weights\.bin: has .* copy the file again"):
        verdict(external)
    data.unlink()
    with pytest.raises(InspectorError, match=r"weights\.bin: No such file"):
        verdict(external)
    with pytest.raises(InspectorError, match="external data is not loaded"):
        verdict(onnx.load(external, load_external_data=False))


def test_a_file_that_is_cut_anywhere_or_foreign(tmp_path):
    whole = parsed("g (float[2, 6, 32] x) => (float[2, 6, 32] y) { y = Sin(x) }")
    del whole.opset_import[1:]
    content, path = whole.SerializeToString(), tmp_path / "model.onnx"
    for damaged in (*(content[:end] for end in range(len(content))), b"PK\x03\x04" * 9, b"<html>Not found</html>"):
        path.write_bytes(damaged)
        with pytest.raises(InspectorError, match="not an ONNX model, or cut short"):
            verdict(path)


@pytest.mark.parametrize("body", ["y = Add(x, z)", "y = Add(x, z)  z = Sin(y)", "y = Sin(x)  y = Cos(x)"])
def test_a_graph_that_is_not_valid(body):
    with pytest.raises(InspectorError, match="not a valid ONNX model"):
        verdict(parsed(f"g (float[2, 6, 32] x) => (float[2, 6, 32] y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (None, r"needs x as float32\[batch, tokens, 32\]; give"),
        ({"y": X}, "a run has no x"),
        ({"x": X, "mask": X}, "has no input mask"),
        ((X, X), "a run has 2 of those"),
        (X.astype(float), r"was given float64\[2, 6, 32\]"),
        (X[..., :3], r"was given float32\[2, 6, 3\]"),
        ({"x": "text"}, "was given a str"),
    ],
)
def test_inputs_that_do_not_fit(inputs, message):
    with pytest.raises(InspectorError, match=message):
        verdict(perceptron(), inputs)


def test_inputs_from_files(tmp_path, command):
    model = saved(perceptron(), tmp_path / "MODEL.ONNX")
    np.savez(tmp_path / "named.npz", x=X)
    np.savez(tmp_path / "unnamed.npz", X)
    (tmp_path / "saved.json").write_text(to_json([IterationResult({"x": X})]))
    (tmp_path / "edited.json").write_text(to_json([{"x": X}]), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "typed.json").write_text(json.dumps({"x": X.tolist()}), encoding="utf-16")
    outputs = [
        inspector.locate(model, path, on=runtime()).dump.outputs()[0]
        for path in (X, *tmp_path.glob("*.npz"), *tmp_path.glob("*.json"))
    ]
    assert [output.equal(outputs[0]) for output in outputs] == [True] * 6
    assert command("locate", model, "--on", "onnxruntime", "--inputs", tmp_path / "saved.json")[0] == 0
    status, _, error = command("locate", model, "--on", "onnxruntime")
    assert (status, "needs x as float32[batch, tokens, 32]" in " ".join(error.split())) == (2, True)


def test_a_target_for_pytorch_says_so():
    with pytest.raises(InspectorError, match=r"use inspector\.targets\.onnxruntime"):
        inspector.locate(perceptron(), X, on=inspector.targets.eager())
