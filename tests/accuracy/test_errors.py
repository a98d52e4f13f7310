import io
import pickle
import zipfile

import dump_builder as w
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from cases import CORPUS, GRAPH, edit_nodes, load, load_without_inputs, rewrite_record

import inspector
from inspector import InspectorError, InspectorWarning
from inspector.replay import operators


def inputs_of(name):
    return torch.load(CORPUS / name / "inputs.pt")


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_columns():
    assert " ".join(load("cnn").errors().columns).startswith(
        "run instruction iteration debug_handle node output op kind module modules source backend shape dtype status "
        "max_abs mean_abs max_rel mse rel_l2 snr_db cosine pcc mismatches nonfinite"
    )


def test_a_row_is_the_comparison_of_its_two_tensors():
    dump, node = load("fault_channel"), "aten_convolution_default_2"
    difference = dump.tensor(node).double() - dump.reference(node).double()
    assert (difference.abs().amax((0, 2, 3)) > 1e-4).nonzero().flatten().tolist() == [5]
    assert dump.errors().set_index("node").loc[node, "mse"] == pytest.approx(
        difference.square().mean().item(), rel=1e-12
    )


def test_the_reference_is_what_the_model_computes_in_eager_torch():
    with io.BytesIO((CORPUS / "channels_last" / "model.etrecord").read_bytes()) as file:
        weights = torch.load(io.BytesIO(zipfile.ZipFile(file).read(f"{GRAPH}_state_dict")))
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Conv2d(4, 6, 3))
    model.load_state_dict(weights)
    reference = load("channels_last").reference("aten_convolution_default_1")
    torch.testing.assert_close(reference, model(*inputs_of("channels_last")[0]))


def test_state_is_carried_whatever_order_runs_are_asked_for_in():
    dump = load("kv_cache")
    for run in (3, 1, 1, 2, 0):
        assert dump.errors(run)["rel_l2"].max() < 1e-5
        assert dump.reference("b_cache.written", run).any(1).sum() == run + 1


@pytest.mark.parametrize("name", ["many_inputs", "dynamic_shapes", "kv_cache"])
def test_assumed_inputs_count_only_where_the_device_bears_them_out(name):
    dump = load_without_inputs(name)
    assert set(dump.errors(0)["status"]) == {"compared"}
    later = dump.errors(1)
    assert later["status"].iloc[-1] == "input unknown"
    assert not later["rel_l2"].max() > 1e-5
    assert dump.output_errors(1)["status"].tolist() == ["input unknown"]


def test_a_delegates_log_supplies_the_inputs(copy_of):
    folder = copy_of("cnn_xnnpack")
    (folder / "inputs.pt").unlink()
    rewrite_record(folder, {"representative_inputs": None, f"{GRAPH}_example_inputs": b""})
    assert set(inspector.load(folder).errors()["status"]) == {"compared"}
    with pytest.warns(InspectorWarning, match="had another x on the device"):
        assert inspector.load(folder, inputs=(torch.ones(1, 3, 16, 16),)).errors()["rel_l2"].max() < 1e-5


def test_inputs_in_every_form(tmp_path):
    ((x,),) = inputs_of("fault_channel")
    np.savez(tmp_path / "named.npz", x=x.numpy())
    np.savez(tmp_path / "unnamed.NPZ.npz", x.numpy())
    safetensors.torch.save_file({"x": x}, tmp_path / "inputs.safetensors")
    torch.save(x, tmp_path / "bare.pt")
    expected = load("fault_channel").errors()
    for inputs in (x, (x,), [(x,)], {"x": x}, (x.numpy(),), *tmp_path.iterdir()):
        pd.testing.assert_frame_equal(load("fault_channel", inputs=inputs).errors(), expected)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([(torch.ones(1, 3, 16, 16),)] * 2, "inputs of 2 runs, and the dump has 3"),
        ((torch.ones(1, 3, 8, 8),), r"has float32\[1, 3, 8, 8\] for x, which is float32\[1, 3, 16, 16\]"),
        ((np.ones((1, 3, 16, 16)),), "has float64"),
        ((1, 2), "has 2 inputs where the model takes 1"),
    ],
)
def test_inputs_that_do_not_fit(inputs, message):
    with pytest.raises(InspectorError, match=message):
        load("cnn", inputs=inputs).errors()


@pytest.fixture
def vendor(copy_of):
    folder = copy_of("cnn")
    edit_nodes(folder, lambda nodes: nodes["aten_relu_default"].update(target="torch.ops.vendor.relu.default"))
    return folder


def test_an_operator_with_no_reference_takes_the_devices_value(vendor):
    errors = inspector.load(vendor).errors().set_index("node")
    assert errors.loc["aten_relu_default", "status"] == "no reference for vendor.relu.default"
    assert (errors["status"] != "compared").sum() == 1
    assert errors["rel_l2"].max() < 1e-5


def test_users_can_supply_an_operator(vendor):
    inspector.extend.register_operator("vendor::relu", lambda self: self.clamp(min=0))
    assert inspector.load(vendor).errors().set_index("node").loc["aten_relu_default", "rel_l2"] < 1e-6


@pytest.mark.parametrize("op", ["aten.from_file.default", "aten.save.default", "aten._print.default", "os.system"])
def test_names_from_a_file_reach_only_arithmetic(op):
    assert operators.find(op) is None


@pytest.mark.parametrize("name", ["release_0_5", "release_1_0", "release_1_6"])
def test_outputs_against_a_bundled_programs_own(name):
    (row,) = load(name).output_errors().to_dict("records")
    assert (row["reference"], row["status"]) == ("bundled", "compared")
    assert row["rel_l2"] < 1e-5


def test_a_run_is_held_to_the_test_case_that_it_names(copy_of):
    folder = copy_of("release_1_6")
    ((output,),) = torch.load(folder / "outputs.pt")
    rewrite_record(folder, {"reference_outputs": saved({"forward": [[output], [output + 2]]})})
    root = w.unpack(folder / "model.etdp")
    root.runData[-1].bundledInputIndex = 1
    (folder / "model.etdp").write_bytes(w.pack(root))
    dump = inspector.load(folder)
    assert dump.output_errors()["max_abs"].tolist() == pytest.approx([2])
    assert dump.output_errors(case=0)["max_abs"].tolist() == [0]


def test_a_bundled_case_is_not_used_for_other_inputs():
    other = tuple(tensor + 1 for tensor in inputs_of("release_1_6")[0])
    assert load("release_1_6", inputs=other).output_errors()["reference"].tolist() == ["replay"]


def test_scalar_and_mutated_outputs_have_rows():
    assert load("nested").output_errors()[["dtype", "max_abs"]].values.tolist()[-1] == ["int", 0]
    assert load("mutating").output_errors(2)["rel_l2"].tolist() == pytest.approx([0, 0], abs=1e-6)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class Nested(Touch):
    def __reduce__(self):
        return torch.storage._load_from_bytes, (saved(Touch(self.path)),)


@pytest.mark.parametrize(
    "write", [lambda p: pickle.dumps(Touch(p)), lambda p: pickle.dumps(Nested(p)), lambda p: saved(Touch(p))]
)
def test_a_pickle_in_a_record_runs_no_code(write, copy_of, tmp_path):
    folder = copy_of("release_0_5")
    rewrite_record(folder, {"reference_outputs": write(tmp_path / "touched")})
    with pytest.raises(InspectorError, match="member reference_outputs"):
        inspector.load(folder).output_errors()
    assert not (tmp_path / "touched").exists()


def test_a_misspelt_node_gets_a_suggestion():
    with pytest.raises(InspectorError, match="the nearest are aten_mean_dim"):
        load("cnn").tensor("aten_mean_din")
