import math

import pytest
import torch
from cases import CASES, load, load_without_inputs, trace_of
from planting import at, plant

from inspector import InspectorError

GELU = "aten_gelu_default"


def row(dump, node, output=0, **options):
    return dump.errors(**options).set_index(["node", "output"]).loc[node, output]


def test_introduced_error_is_at_the_faults_and_accumulated_error_in_their_wake():
    errors = load("fault_masked").errors()
    assert (errors["rel_l2"] > 1e-4).sum() > 50
    assert errors[errors["faulty"]]["module"].tolist() == ["blocks.0.qkv", "blocks.1.down"]
    assert errors[errors["faulty"]]["introduced"].tolist() == pytest.approx([0.2, 0.01], rel=0.02)
    assert errors[~errors["faulty"]]["introduced"].max() < 1e-6


def test_introduced_is_the_error_on_the_devices_own_input():
    dump = load("fault_gelu")
    expected = torch.nn.functional.gelu(dump.tensor("aten_addmm_default_2")).double().flatten()
    error = (dump.tensor(GELU).double().flatten() - expected).norm() / expected.norm()
    assert row(dump, GELU)["introduced"] == pytest.approx(error.item(), rel=1e-9)


def test_what_is_allowed_follows_the_operator():
    allowed = load("cnn").errors().groupby("op")["allowed"].max()
    assert allowed["aten.relu.default"] == 0
    assert 0 < allowed["aten.add.Tensor"] < allowed["aten.convolution.default"] < 2e-5
    assert 1e-3 < load("cnn_int8_xnnpack").errors()["allowed"][0] < 3e-2


def test_dynamic_quantization_is_replayed_by_row_and_needs_no_wider_tolerance():
    errors = load("gpt_dynamic_int8").errors()
    assert errors["introduced"].max() < 1e-6
    assert errors["allowed"].max() < 1e-4


def test_one_wrong_element_is_a_fault_though_the_whole_is_within_bounds(copy_of):
    node = "aten_convolution_default"
    found = row(plant(copy_of("fault_channel"), node, at((0, 3, 8, 8), lambda x: x + 8e-5)), node)
    assert found["introduced"] < found["allowed"]
    assert found["faulty"]


def test_a_nan_on_the_device_alone_is_a_fault(copy_of):
    assert row(plant(copy_of("gpt"), GELU, at((0, 0, 0), lambda _: math.nan)), GELU)["faulty"]


def test_what_an_operator_makes_of_a_nan_that_it_is_given_is_not_its_fault(copy_of):
    dump = plant(
        copy_of("cnn"), "aten__native_batch_norm_legit_no_training_default", at((0, 0, 0, 0), lambda _: math.nan)
    )
    assert not row(dump, "aten_relu_default")["faulty"]


def test_a_mask_does_not_hide_errors_beside_it(copy_of):
    node = "aten_add_tensor"
    assert row(plant(copy_of("gpt"), node, at((0, 0, 3, 1), lambda x: x + 1e-3)), node)["faulty"]


def test_an_output_that_nothing_reads_may_hold_anything(copy_of):
    dump = plant(copy_of("cnn"), "aten_native_layer_norm_default", torch.zeros_like, output=2)
    assert dump.diagnose().verdict == "healthy"


def test_indices_may_break_a_tie_either_way_but_must_choose_the_best(copy_of):
    folder, node = copy_of("ranking"), "aten_topk_default"
    values = load("ranking").tensor(node)
    item = int((values[:, -2] == 0).nonzero()[0])  # its last two are tied at relu's zero

    def swap(first, second):
        return at((item, [first, second]), lambda pair: pair.flip(0))

    tied = row(plant(folder, node, swap(-1, -2), output=1), node, 1)
    assert (tied["mismatches"] > 0, tied["introduced"], tied["faulty"]) == (True, 0, False)
    assert row(plant(folder, node, swap(0, -1), output=1), node, 1)["faulty"]
    assert row(plant(folder, node, lambda indices: indices + 99, output=1), node, 1)["faulty"]


def test_a_quantizer_may_round_a_tie_either_way_and_nothing_else(copy_of):
    folder, source = copy_of("cnn_int8"), "aten_convolution_default"
    node, index = "quantized_decomposed_quantize_per_tensor_default_1", (0, 0, 4, 4)
    dump = load("cnn_int8")
    arguments = dict(trace_of(dump).graph.producers[node].arguments)
    level = int(dump.tensor(node)[index]) - arguments["zero_point"]
    plant(folder, source, at(index, lambda _: (level + 0.5) * arguments["scale"]))
    for step, faulty in ((0, False), (1, False), (2, True)):
        changed = plant(folder, node, at(index, lambda _, step=step: level + step + arguments["zero_point"]))
        assert row(changed, node)["faulty"] == faulty


@pytest.mark.parametrize("allowed", [1e-3, {"gelu": 1e-3}, {"aten.gelu.default": 1e-3}, {"Blocks.0": 1e-3, "gelu": 0}])
def test_users_can_allow_more(allowed):
    dump = load("fault_gelu")
    assert row(dump, GELU, allowed=allowed)[["allowed", "faulty"]].tolist() == [1e-3, False]
    assert dump.diagnose().verdict == "faulty"


def test_a_module_covers_its_own_children_only():
    assert load("fault_masked").diagnose(allowed={"blocks.1": 0.5}).culprits["module"].tolist() == ["blocks.0.qkv"]


def test_a_backend_can_be_said_to_compute_in_float16(copy_of):
    node = "aten__softmax_default"
    dump = plant(copy_of("cnn_xnnpack"), node, torch.Tensor.half)
    assert row(dump, node)["faulty"]
    for precision in ("float16", torch.float16, {"XnnpackBackend": "float16"}):
        assert not row(dump, node, precision=precision)["faulty"]
    assert load("fault_masked_xnnpack").diagnose(precision="float16").culprits["module"][0] == "blocks.0.qkv"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed": {"gleu": 1}}, "no operator, module or backend 'gleu'; the nearest are gelu"),
        ({"allowed": -1}, "not an allowed error"),
        ({"precision": "int8"}, "not a precision"),
    ],
)
def test_settings_that_cannot_be_meant_are_refused(options, message):
    with pytest.raises(InspectorError, match=message):
        load("gpt").diagnose(**options)


@pytest.mark.parametrize("name", ["many_inputs", "dynamic_shapes", "kv_cache"])
def test_with_unknown_inputs_only_their_first_readers_go_unjudged(name):
    errors = load_without_inputs(name).errors(1)
    assert 1 <= errors["faulty"].isna().sum() <= 3
    assert not errors["faulty"].any()


def test_a_fault_is_found_with_unknown_inputs(copy_of):
    folder = copy_of("many_inputs")
    (folder / "inputs.pt").unlink()
    culprits = plant(folder, "aten__softmax_default", lambda x: x * 1.01, run=2).diagnose().culprits
    assert culprits[["run", "node"]].values.tolist() == [[2, "aten__softmax_default"]]
    assert math.isnan(culprits["impact"][0])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.control_flow and case.has_record])
def test_branches_and_loops_are_healthy(name):
    for dump in (load(name), load_without_inputs(name)):
        assert dump.diagnose().verdict == "healthy"
