"""tests/live/test_keep_float.py pastes the advice, and runs the result."""

import pytest
import torch
from cases import DATA, QUANTIZED, load
from torch.utils._pytree import tree_leaves

import inspector


def changes(case):
    return inspector.load(QUANTIZED / case).suggest_quantization()


@pytest.mark.parametrize("case", ["troubled", "troubled_xnnpack", "badly_calibrated", "int4_by_channel"])
def test_every_change_helps_and_its_code_is_python(case):
    table = changes(case)
    assert len(table)
    assert (table["output_error"] < table["error_now"]).all()
    for code in table["code"]:
        compile(code, case, "exec")


def test_scales_by_channel_come_first_for_their_few_bytes():
    first = changes("troubled_xnnpack").iloc[0]
    assert first["change"] == "per-channel weights"
    assert "torch.per_channel_symmetric" in first["code"]
    assert first["added_bytes"] < 200


def test_float_layers_are_predicted_as_the_device_ran_them():
    table = changes("troubled_xnnpack")
    (row,) = (row for row in table.itertuples() if row.layers == ["wide", "spiky"])
    exact = torch.cat(tree_leaves(torch.load(QUANTIZED / "troubled_kept" / "float_outputs.pt")))
    kept = inspector.load(QUANTIZED / "troubled_kept")
    device = torch.cat([kept.outputs(run)[0] for run in kept.runs()["run"]])
    assert row.output_error == pytest.approx(float((device - exact).norm() / exact.norm()), rel=0.05)


def test_a_change_that_the_backend_cannot_run_comes_last_and_says_so():
    last = changes("troubled_xnnpack").iloc[-1]
    assert last["change"] == "16-bit activations"
    assert last["code"].startswith("# XNNPACK has no 16-bit kernels")


def test_recalibration_is_advised_only_for_bad_ranges():
    assert changes("badly_calibrated")["change"][0] == "recalibrate"
    assert "recalibrate" not in set(changes("troubled")["change"])


def test_a_range_is_too_narrow_only_where_it_clips():
    narrow = inspector.load(QUANTIZED / "badly_calibrated").quantization().query("trouble == 'range too narrow'")
    assert len(narrow)
    assert (narrow["clipped"] > 0).all()


def test_headroom_is_how_far_each_layer_is_from_overflow():
    dump = load("cnn")
    table = dump.headroom()
    largest = [max(float(dump.tensor(row.node, row.run).abs().max()), 1e-30) for row in table.itertuples()]
    assert table["headroom"].tolist() == pytest.approx([65504 / size for size in largest], rel=1e-4)
    assert table["headroom"].is_monotonic_increasing


def test_a_float16_model_has_its_headroom_in_the_command(command):
    status, out, _ = command("quantization", DATA / "arm64" / "cnn_float16", "--headroom")
    assert status == 0
    assert "No layer overflows float16" in out
    assert "pointwise" in out
