"""The JSON of ONNX Runtime's profiler."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from onnx_models import X, normal, parsed, perceptron, saved
from test_wrong_output import LOOP, ROWS

import inspector
from inspector import InspectorError, InspectorWarning

FUSING = """g (float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) {
    ["/stem/conv/Conv"] c = Conv<pads = [1, 1, 1, 1]>(x, w)
    ["/stem/act/Relu"] r = Relu(c)
    ["/head/act/Sigmoid"] s = Softsign(r)
    ["/head/gate/Sigmoid"] t = Sigmoid(s)
    ["/head/gate/Mul"] y = Mul(s, t)
}"""


def profiled(model, folder, feeds, runs=6):
    path, options = saved(model, folder / "model.onnx"), onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    session = onnxruntime.InferenceSession(path, options)
    for _ in range(runs):
        session.run(None, feeds)
    return Path(session.end_profiling()), path


@pytest.fixture
def files(tmp_path):
    return profiled(perceptron(), tmp_path, {"x": X})


def edited(profile, name, edit):
    events = json.loads(profile.read_text())
    for event in events:
        edit(event)
    (path := profile.with_name(name)).write_text(json.dumps(events))
    return path


def test_the_times_are_the_files(files):
    profile, model = files
    events = pd.DataFrame(json.loads(profile.read_text())).groupby("name")["dur"].mean()
    dump = inspector.load(profile, record=model)
    table = dump.profile(unit="us").set_index("name")
    assert table.loc["/layers.1/act/Tanh", ["mean", "module", "backend"]].tolist() == [
        pytest.approx(events["/layers.1/act/Tanh_kernel_time"]),
        "layers.1.act",
        "CPUExecutionProvider",
    ]
    assert (len(dump.runs()), table["self_time"].sum()) == (6, pytest.approx(events["model_run"]))
    assert set(dump.profile(by="module", depth=2)["module"]) == {"layers.0", "layers.1", "layers.2", "(framework)"}
    assert inspector.plot.timeline(dump).axes
    assert "layers.1.dense" in inspector.report(dump)._page


@pytest.mark.parametrize("has_optimized", [False, True])
def test_fused_and_added_nodes_are_tied_to_their_layers(tmp_path, has_optimized):
    profile, model = profiled(parsed(FUSING, w=normal(16, 16, 3, 3)), tmp_path, {"x": normal(1, 16, 8, 8)})
    dump = inspector.load(profile, record=model, program=tmp_path / "optimized.onnx" if has_optimized else None)
    table = dump.profile().query("kind == 'kernel'")
    assert table["module"].notna().all()
    fused = table.set_index("op").loc["QuickGelu"]
    assert (fused["module"], fused["metadata"]) == ("head.gate", ["/head/gate/Sigmoid", "/head/gate/Mul"])
    assert table.set_index("op").loc["Conv", "module"] == "stem.conv"


def test_a_loops_time_is_counted_once(tmp_path):
    profile, model = profiled(parsed(LOOP, w=normal(32, 32)), tmp_path, {"x": ROWS, "n": np.array(20)})
    table = inspector.load(profile, record=model).profile().set_index("op")
    assert (table["share"].sum(skipna=False), table.loc["Sin", "count"]) == (pytest.approx(1, abs=0.01), 6 * 20)
    assert table.loc["Loop", "self_time"] < table.loc["Loop", "mean"] - table.loc["MatMul", "mean"] / 2


def test_nodes_that_fell_back_are_ranked_and_gated(files, command):
    def placing(on_cpu):
        def edit(event):
            if event["cat"] == "Node" and event["args"]["op_name"] != on_cpu:
                event["args"]["provider"] = "CUDAExecutionProvider"

        return edit

    profile, model = files
    old, new = edited(profile, "old.json", placing(None)), edited(profile, "new.json", placing("Tanh"))
    lines = command("profile", new, "--record", model)[1].splitlines()
    assert ["Tanh in layers.*" in line and "3 calls" in line for line in lines if "falls back" in line] == [True]
    found = inspector.diff(inspector.load(old, record=model), inspector.load(new, record=model), max_fallbacks=0)
    assert (found.verdict, int(found.operators["moved"].sum())) == ("regressed", 3)


def test_a_capture_with_taps_has_the_times_of_a_session_without(tmp_path):
    model, x = parsed(FUSING, w=normal(16, 16, 3, 3)), normal(1, 16, 8, 8)
    profile = inspector.capture(model, x, tmp_path, on=inspector.targets.onnxruntime(), taps=True).profile()
    assert "stem.conv" in set(profile["module"])
    assert "Relu" not in set(profile["op"])  # which a tap would keep from being fused
    assert profile["share"].sum() == pytest.approx(1)


def test_a_slower_profile_regresses_even_without_its_model(files):
    def slowed(event):
        event.update(ts=event["ts"] * 4, dur=event["dur"] * 4)

    assert inspector.diff(files[0], edited(files[0], "slow.json", slowed)).latency["change"].item() == pytest.approx(3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_profile_that_an_editor_saved_again_is_the_same(files, encoding):
    (again := files[0].with_name("PROFILE.JSON")).write_text(
        json.dumps(json.loads(files[0].read_text()), indent="\t", sort_keys=True), encoding, newline="\r\n"
    )
    pd.testing.assert_frame_equal(*(inspector.load(one, record=files[1]).profile() for one in (files[0], again)))


def test_what_is_cut_foreign_or_of_another_model(files, tmp_path):
    profile, model = files
    text = profile.read_text()
    odd_shape = text.replace('{"float":[', '{"float":[{},')
    contents = {text[:-50]: "cut short", '{"a": 1}': "nor a profile", "[1]": "not a", odd_shape: "nor a profile"}
    for content, message in contents.items():
        (tmp_path / "bad.json").write_text(content)
        with pytest.raises(InspectorError, match=message):
            inspector.load(tmp_path / "bad.json")
    other = saved(parsed(FUSING, w=normal(16, 16, 3, 3)), tmp_path / "other.onnx")
    with pytest.warns(InspectorWarning, match="another model"):
        assert inspector.load(profile, record=other).profile()["module"].isna().all()
    alike = perceptron()
    for tensor in alike.graph.initializer:
        tensor.dims[0] = 48
    with pytest.warns(InspectorWarning, match="another model"):
        inspector.load(profile, record=saved(alike, tmp_path / "alike.onnx"))
    with pytest.raises(InspectorError, match="has only times"):
        inspector.load(profile, record=model).diagnose()


def test_times_need_no_torch(files):
    code = "import inspector, sys; inspector.load(sys.argv[1], record=sys.argv[2]).profile()"
    code += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, *files]).returncode == 0
