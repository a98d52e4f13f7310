import math
import os
import random

import pytest
import torch
from cases import CORPUS, edit_nodes, load, trace_of
from planting import at, plant
from torch.utils._python_dispatch import TorchDispatchMode

import inspector
from inspector.replay.interpreter import replay

STEM = "aten_convolution_default"


def noisy(tensor):
    return tensor + 0.1 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))


def with_wrong_border(tensor):
    wrong = noisy(tensor)
    wrong[..., 1:-1, 1:-1] = tensor[..., 1:-1, 1:-1]
    return wrong


@pytest.mark.parametrize(
    ("change", "cause", "evidence"),
    [
        (lambda x: x * 1.5, "wrong scale", "device = 1.5 * reference"),
        (lambda x: x * 1.0002, "wrong scale", "device = 1.0002 * reference"),
        (lambda x: x - 0.25, "wrong offset", "device = reference - 0.25"),
        (lambda x: x + torch.arange(1, 9).view(8, 1, 1), "wrong offset", "each channel"),
        (at((0, [2, 6]), noisy), "few channels", "channels 2, 6 of 8"),
        (with_wrong_border, "spatial border", "within 1 of the edge"),
        (lambda x: x.permute(0, 2, 3, 1).reshape(x.shape), "permuted layout", "(0, 2, 3, 1)"),
        (lambda x: x.flatten().flip(0).view(x.shape), "permuted layout", "in another order"),
        (lambda x: x.clamp(max=0.75), "saturation", "should be over 0.75"),
        (torch.Tensor.half, "reduced precision", "every element is a float16"),
        (torch.Tensor.bfloat16, "reduced precision", "every element is a bfloat16"),
        (torch.zeros_like, "all zeros", "all 2,048 elements"),
        (lambda x: (x * 6e4).half() / 6e4, "overflow", "and over are Inf"),
        (lambda x: x * math.nan, "unknown", "2,048 of 2,048 elements are NaN"),
        (lambda x: (2 * x).masked_fill(x > 0.5, math.nan), "unknown", "are NaN or Inf"),
        (noisy, "unknown", "no known pattern"),
        (at((0, 1, 2, 3), noisy), "unknown", "1 of 2,048 elements"),
        (lambda x: x + 2e-4 * x.sin(), "unknown", "no known pattern"),
        (at((0, 1, 2, 3), lambda _: math.nan), "unknown", "NaN or Inf where the reference is not"),
    ],
)
def test_causes(change, cause, evidence, copy_of):
    first = plant(copy_of("example_inputs_only"), STEM, change).diagnose().culprits.iloc[0]
    assert (first["node"], first["cause"]) == (STEM, cause)
    assert evidence in first["evidence"]


def test_one_batch_item(copy_of):
    dump = plant(copy_of("release_0_7_xnnpack"), "aten_tanh_default", at(1, noisy))
    assert dump.diagnose().culprits[["cause", "evidence"]].values.tolist() == [
        ["one batch item", "every wrong element is in item 1 of 2"]
    ]


def test_integers_that_wrap_have_overflowed(copy_of):
    dump = plant(copy_of("gpt"), "aten_sub_tensor", lambda x: x.to(torch.uint8))
    assert dump.diagnose().culprits.iloc[0][["cause", "evidence"]].tolist() == [
        *("overflow", "28 elements have wrapped around 8 bits")
    ]


def test_stale_data_of_the_run_before_or_of_an_earlier_operator(copy_of):
    node, dump = "aten_convolution_default_2", load("many_inputs")
    folder = copy_of("many_inputs")
    first = plant(folder, node, lambda _: dump.tensor(node, 0), run=1).diagnose().culprits.iloc[0]
    assert (first["run"], first["cause"]) == (1, "stale data")
    assert first["evidence"].endswith("same output of run 0")
    first = plant(folder, node, lambda _: dump.tensor("aten_relu_default")).diagnose().culprits.iloc[0]
    assert (first["cause"], "convolution skipped" in first["evidence"]) == ("dropped operator", True)
    first = plant(folder, node, lambda _: dump.tensor("aten_convolution_default_1")).diagnose().culprits.iloc[0]
    assert (first["cause"], "the earlier output of" in first["evidence"]) == ("stale data", True)


def test_impact_tells_a_large_fault_from_a_small_one():
    large, small = load("fault_masked").diagnose().culprits["impact"]
    assert (large, small) == pytest.approx((1, 0.054), abs=0.01)
    assert load("fault_channel").diagnose().culprits["impact"][0] == pytest.approx(1, abs=1e-4)


def test_a_delegates_culprit_names_the_layers_behind_it():
    culprit = load("fault_masked_xnnpack").diagnose().culprits.iloc[1]
    assert culprit["layers"] == ["blocks.1.up", "blocks.1.act", "blocks.1.down", "blocks.1", "head"]


def test_a_nan_is_followed_back_to_its_start():
    diagnosis = load("nan").diagnose()
    start = diagnosis.first_nonfinite
    assert (diagnosis.verdict, start["module"], start["faulty"], start["in_reference"]) == ("healthy", "1", False, True)


def test_a_nan_of_the_devices_own(copy_of):
    folder = copy_of("nan")
    start = plant(folder, "aten_addmm_default", at((0, 0), lambda _: math.nan)).diagnose().first_nonfinite
    assert (start["module"], start["faulty"], start["in_reference"]) == ("0", True, False)


def test_a_masks_infinity_is_no_finding():
    assert load("gpt").errors()["nonfinite"].any()
    assert load("gpt").diagnose().first_nonfinite is None


def test_runs_that_should_agree_and_do_not(copy_of):
    assert load("cnn").diagnose().unstable.empty
    assert load("kv_cache").diagnose().unstable.empty
    folder = copy_of("cnn")
    (folder / "inputs.pt").unlink()
    node = "aten_addmm_default"
    diagnosis = plant(folder, node, lambda x: x.nextafter(x + 1), run=2).diagnose()
    assert diagnosis.verdict == "healthy"
    assert diagnosis.unstable[["run", "same_as", "node"]].values.tolist() == [[2, 0, node]]
    assert "Not repeatable: run 2" in str(diagnosis)


@pytest.mark.parametrize("filler", ["another model's", "zeros", "noise"])
def test_a_foreign_buffer_is_suspected_before_the_operators(filler, copy_of):
    folder = copy_of("example_inputs_only")
    size = os.path.getsize(folder / "debug.bin")
    foreign = (CORPUS / "dynamic_shapes" / "debug.bin").read_bytes() * 2
    contents = {"another model's": foreign, "zeros": bytes(size), "noise": random.Random(0).randbytes(size)}
    (folder / "debug.bin").write_bytes(contents[filler])
    diagnosis = inspector.load(folder).diagnose()
    assert (diagnosis.verdict, len(diagnosis.culprits)) == ("inconclusive", 0)
    assert "from another run" in diagnosis.notes[0]
    with pytest.warns(inspector.InspectorWarning, match="from another run"):
        assert diagnosis.dump.errors()["faulty"].isna().all()
    assert "FAULTY" not in str(diagnosis.dump.show(0))


def test_another_runs_buffer_of_the_same_model_is_suspected_too():
    diagnosis = load("cnn", buffer=CORPUS / "many_inputs" / "debug.bin").diagnose()
    assert "from this very run" in diagnosis.notes[0]


def test_what_was_not_checked_is_listed(copy_of):
    folder = copy_of("fault_channel")
    edit_nodes(folder, lambda nodes: nodes["aten_relu_default"].update(target="torch.ops.vendor.relu.default"))
    diagnosis = inspector.load(folder).diagnose()
    assert diagnosis.culprits["module"].tolist() == ["blocks.0.conv2"]
    assert diagnosis.unchecked[["instruction", "reason"]].values.tolist() == [
        [4, "no reference for vendor.relu.default"]
    ]


def test_nothing_checked_is_inconclusive():
    diagnosis = load("profile_only").diagnose()
    assert (diagnosis.verdict, len(diagnosis.unchecked)) == ("inconclusive", 20)
    assert list(diagnosis.culprits.columns) == list(load("fault_channel").diagnose().culprits.columns)


class Convolutions(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
        self.count += function is torch.ops.aten.convolution.default
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize(("name", "replays"), [("example_inputs_only", 2), ("cnn_int8_xnnpack", 3)])
def test_a_healthy_run_costs_a_replay_for_the_judge_the_export_and_any_quantizers(name, replays):
    with Convolutions() as seen:
        load(name).diagnose()
    assert seen.count == 5 * replays


def test_an_error_in_a_callback_is_not_taken_for_a_failure_of_the_loop_around_it():
    trace = trace_of(load("loop"))

    def fail_inside(computed):
        if computed.node not in trace.graph.nodes:
            raise ValueError("the caller's")

    with pytest.raises(ValueError, match="the caller's"):
        replay(trace.graph, trace.given, on_node=fail_inside)


def test_a_replay_lets_go_of_each_tensor_after_its_last_use():
    trace = trace_of(load("gpt"))
    held = []
    replay(trace.graph, trace.given, on_node=lambda computed: held.append(len(computed.at_hand) - len(trace.given)))
    assert max(held) < 12 < len(held) / 10


@pytest.mark.parametrize(
    ("name", "status", "opening"),
    [
        ("cnn", 0, "HEALTHY"),
        ("fault_masked_xnnpack", 1, "FAULTY: 2"),
        ("nan", 1, "NAN IN THE OUTPUT"),
        ("profile_only", 2, "INC"),
    ],
)
def test_the_command_exits_with_its_finding(name, status, opening, command):
    found, out, _ = command("diagnose", CORPUS / name)
    assert (found, out[: len(opening)]) == (status, opening)
    assert max(map(len, out.splitlines())) <= 100


def test_the_command_takes_what_is_allowed(command):
    assert command("diagnose", CORPUS / "fault_gelu", "--allowed", "gelu=1e-3")[0] == 0
    assert command("diagnose", CORPUS / "fault_gelu", "--precision", "cpu=float16")[0] == 0
    with pytest.raises(SystemExit, match="2"):
        command("diagnose", CORPUS / "fault_gelu", "--allowed", "gelu")


def test_the_same_instruction_of_two_methods_is_two_culprits(copy_of):
    folder = copy_of("two_methods")
    for run in (0, 1):
        dump = plant(folder, "aten_addmm_default", lambda tensor: tensor + 1, run=run)
    assert "4 culprits" in repr(dump.diagnose())
