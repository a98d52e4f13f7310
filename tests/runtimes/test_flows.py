"""Real captures of the export flows that users ship, each with its program and without."""

import json
import shutil

import pytest
import torch
from cases import FIELD, FLOWS, GRAPH, members, rewrite_record
from planting import plant

import inspector
from inspector import InspectorWarning
from inspector.replay import operators

pytestmark = pytest.mark.filterwarnings("ignore:.* salvaged, since")

TRUTHS = {path.parent.name: json.loads(path.read_text()) for path in sorted(FLOWS.glob("*/truth.json"))}
SOUND = [name for name, truth in TRUTHS.items() if not truth["culprit"]]
SOUND = [name for name in SOUND if name not in ("dropout_in_training", "float16_run_fails")]

either_way = pytest.mark.parametrize("with_program", [True, False], ids=["program", "record"])


def load(folder, with_program=True, **options):
    files = {"record": "model.etrecord", "buffer": "debug.bin", "inputs": "inputs.pt"}
    files |= {"program": "model.pte"} if with_program else {}
    return inspector.load(folder / "model.etdp", **{role: folder / file for role, file in files.items()} | options)


def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / folder.name)


@either_way
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_run_is_healthy_with_every_kernel_placed_and_checked(name, with_program):
    dump = load(FLOWS / name, with_program)
    kernels = dump.profile().query("kind == 'kernel'")
    assert kernels["node"].notna().all()
    diagnosis = dump.diagnose()
    assert (diagnosis.verdict, len(diagnosis.unchecked)) == ("healthy", 0)
    assert dump.runs()["method"].tolist() == TRUTHS[name]["methods"]
    for run, outputs in enumerate(torch.load(FLOWS / name / "outputs.pt")):
        torch.testing.assert_close(dump.outputs(run), outputs, rtol=0, atol=0)
    last = dump.output_errors(-1)
    assert last["rel_l2"].max() < (0.05 if "int8" in name or "4bit" in name or "float16" in name else 1e-5)


@either_way
@pytest.mark.parametrize("name", [name for name, truth in TRUTHS.items() if truth["culprit"]])
def test_a_fault_is_found_in_its_layer_and_nowhere_else(name, with_program):
    diagnosis = load(FLOWS / name, with_program).diagnose()
    assert len(set(diagnosis.findings["node"])) == 1
    first = diagnosis.findings.iloc[0]
    if first["stage"] == "kernel":
        assert TRUTHS[name]["culprit"] in diagnosis.culprits["layers"][0]
    else:  # the fault is a changed weight, which a CPU kernel's program shows
        assert (with_program, first["cause"], first["module"]) == (True, "other constant", TRUTHS[name]["culprit"])


@pytest.mark.parametrize("name", SOUND)
def test_the_record_alone_pairs_as_the_program_does(name):
    exact, inferred = (load(FLOWS / name, with_program).errors() for with_program in (True, False))
    assert inferred[["instruction", "node"]].equals(exact[["instruction", "node"]])


@pytest.mark.parametrize("name", ["llama", "llama_4bit_xnnpack"])
def test_every_kernel_of_executorchs_own_model_has_a_module_and_a_line(name):
    kernels = load(FLOWS / name).profile().query("kind == 'kernel'")
    assert kernels["module"].notna().all()
    assert kernels["source"].str.startswith("executorch/examples/models/llama/").all()


def test_a_fused_kernel_goes_by_its_own_name_and_its_main_operators_place():
    row = load(FLOWS / "folded_batch_norm_faulty", with_program=False).diagnose().culprits.iloc[0]
    assert row[["op", "module", "layers"]].tolist() == ["convolution.out", "first", ["first", "norm"]]
    assert load(FLOWS / "linears_from_mm").profile().set_index("module").loc["first", "op"] == "linear.out"


def test_an_inserted_copy_is_blamed_for_its_own_fault(tmp_path):
    folder = copied(FLOWS / "inserted_copies", tmp_path)
    node = load(folder).errors().query("op == 'dim_order_ops._to_dim_order_copy.default'")["node"].iloc[0]
    assert plant(folder, node, torch.neg).diagnose().culprits["node"][0] == node


def test_a_view_that_only_its_order_places_is_marked_as_inferred():
    for with_program in (True, False):
        views = load(FLOWS / "llama", with_program).profile().query("op == 'aten.view_copy.default'")
        assert set(views["inferred"]) == {not with_program}


def test_a_late_record_has_the_layers_inside_its_delegates():
    nodes = load(FLOWS / "saved_after_to_executorch").nodes().set_index("module")
    assert nodes.loc["linear1", ["op", "backend"]].tolist() == ["aten.linear.default", "XnnpackBackend"]


@pytest.mark.parametrize("name", ["arguments_reordered", "one_handle"])
def test_arguments_in_an_unknown_order_blame_nothing_without_inputs(name):
    assert load(FLOWS / name, with_program=False, inputs=None).diagnose().culprits.empty


def test_a_logged_argument_replaces_a_given_input_only_where_it_is_certainly_that_input():
    folder = FLOWS / "arguments_reordered"
    ((x, y),) = torch.load(folder / "inputs.pt")
    findings = load(folder, inputs=(x + 1, y)).diagnose().findings
    assert findings[["stage", "cause"]].values.tolist() == [["input", "normalisation"]]
    assert "times 1, plus -1" in findings["evidence"][0]
    with pytest.warns(InspectorWarning, match="give model.pte to say which"):
        diagnosis = load(folder, with_program=False, inputs=(x + 1, y)).diagnose()
    assert diagnosis.culprits.empty
    assert set(diagnosis.unchecked["reason"]) == {"input unknown"}


def test_a_program_alone_names_methods_and_backends():
    def alone(name):
        return inspector.load(FLOWS / name / "model.etdp", program=FLOWS / name / "model.pte")

    assert alone("shared_buffer").runs()["method"].tolist() == TRUTHS["shared_buffer"]["methods"]
    assert set(alone("cache_operators").profile().query("kind == 'delegate'")["backend"]) == {"XnnpackBackend"}


@pytest.mark.parametrize("other", ["linears_from_addmm", "per_op_mode", "constants_folded"])
def test_another_program_is_named_and_left_out(other):
    dump = load(FLOWS / "linears_from_mm", program=FLOWS / other / "model.pte")
    with pytest.warns(InspectorWarning, match=r"model\.pte: not the program of run 0"):
        assert dump.diagnose().verdict == "healthy"


@pytest.mark.parametrize(("keep", "problem"), [(0, "not an ExecuTorch program"), (300, "damaged or cut short")])
def test_a_cut_program_is_named_and_left_out(keep, problem):
    folder = FLOWS / "linears_from_mm"
    with pytest.warns(InspectorWarning, match=problem):
        dump = load(folder, program=(folder / "model.pte").read_bytes()[:keep])
    assert dump.diagnose().verdict == "healthy"


def test_a_folders_program_is_found(command):
    assert "model.pte" in command("info", FLOWS / "llama")[1]


@either_way
def test_a_random_operator_is_not_judged_and_its_readers_are(with_program):
    dump = load(FLOWS / "dropout_in_training", with_program)
    diagnosis = dump.diagnose()
    assert (diagnosis.verdict, set(diagnosis.unchecked["reason"])) == (
        "healthy",
        {"random: aten.native_dropout.default"},
    )
    assert dump.errors()["rel_l2"].iloc[-1] < 1e-6


@pytest.mark.parametrize(
    ("op", "arguments", "is_random"),
    [
        ("aten.randn.default", {}, True),
        ("aten.native_dropout.default", {"p": 0.5, "train": None}, True),
        ("aten.native_dropout.default", {"p": 0.5, "train": False}, False),
        ("aten.native_dropout.default", {"p": 0.0, "train": True}, False),
        ("aten.scaled_dot_product_attention.default", {}, False),
        ("aten.scaled_dot_product_attention.default", {"dropout_p": 0.1}, True),
        ("aten.rrelu.default", {}, False),
        ("aten.rrelu.default", {"training": True}, True),
        ("aten.lstm.input", {"dropout": 0.0, "train": True}, False),
    ],
)
def test_randomness_depends_on_the_arguments(op, arguments, is_random):
    assert operators.is_random(op, arguments) is is_random


def test_a_complex_result_has_a_floats_bound(tmp_path):
    folder = copied(FLOWS / "complex_results", tmp_path)
    row = load(folder).errors().query("dtype == 'complex64'").iloc[0]
    assert 0 < row["introduced"] < row["allowed"] < 1e-5
    assert plant(folder, row["node"], lambda tensor: tensor * 1.001).diagnose().culprits["node"][0] == row["node"]


def test_an_operator_that_writes_to_its_argument_can_be_supplied_under_the_name_that_is_printed(tmp_path):
    folder = copied(FLOWS / "cache_operators", tmp_path)
    rewrite_record(folder, {GRAPH: members(folder)[GRAPH].replace(b"llama.update_cache", b"vendor.update_cache")})
    (reason,) = set(load(folder).diagnose().unchecked["reason"])

    def update_cache(value, cache, start_pos):
        cache[:, start_pos : start_pos + value.shape[1]] = value
        return torch.zeros(1)

    inspector.extend.register_operator(reason.removeprefix("no reference for "), update_cache)
    diagnosis = load(folder).diagnose()
    assert (diagnosis.verdict, len(diagnosis.unchecked)) == ("healthy", 0)


def test_wrong_attention_is_found_in_every_run():
    culprits = inspector.load(FIELD / "attention_scale").diagnose().culprits
    assert culprits[["run", "op"]].values.tolist() == [[run, "llama.custom_sdpa.default"] for run in range(3)]


def test_a_fault_in_a_method_that_shares_a_buffer_is_not_blamed_on_the_sharing(tmp_path):
    dump = plant(copied(FLOWS / "shared_buffer", tmp_path), "aten_tanh_default", torch.neg, run=1)
    assert dump.diagnose().culprits[["run", "node"]].values.tolist() == [[1, "aten_tanh_default"]]


def test_rounding_a_size_takes_ties_to_even():
    assert [operators.find("builtins.round")(a=size) for size in (0.5, 1.5, 2.5, 2.6)] == [0, 2, 2, 3]


class TestSalvage:
    @either_way
    def test_a_run_that_fails_keeps_all_that_it_logged(self, with_program):
        dump = load(FLOWS / "float16_run_fails", with_program)
        assert dump.runs()["complete"].tolist() == [True, False]
        assert dump.errors(1)["rel_l2"][0] < 1e-3

    def test_a_complex_run_that_fails_opens(self):
        assert inspector.load(FIELD / "rfft_fails").runs()["complete"].tolist() == [False]

    @pytest.mark.parametrize("name", ["relu6_float16", "max_unpool_float16_xnnpack"])
    def test_the_replay_places_what_the_buffer_leaves_open(self, name):
        dump = inspector.load(FIELD / name)
        assert dump.diagnose().verdict == "healthy"
        torch.testing.assert_close(dump.outputs(), torch.load(FIELD / name / "outputs.pt")["device"], rtol=0, atol=0)

    def test_an_order_that_nothing_confirms_is_announced(self):
        folder = FIELD / "max_unpool_float16_xnnpack"
        values, indices = torch.load(folder / "inputs.pt")
        assert "may be in the wrong order" not in inspector.load(folder).diagnose().notes[0]
        with pytest.warns(InspectorWarning, match="outputs of instruction 2 may be in the wrong order"):
            inspector.load(folder, inputs=(-values, indices))

    def test_a_buffer_that_was_given_is_never_advised(self, tmp_path):
        folder = copied(FLOWS / "float16_cache_operators", tmp_path)
        (folder / "debug.bin").write_bytes(b"\1" * 64)
        assert "with a debug buffer" not in str(load(folder).diagnose())
        with pytest.warns(InspectorWarning, match="they need the record$"):
            inspector.load(folder / "model.etdp", buffer=folder / "debug.bin")


class TestReducedPrecision:
    def test_openvino_in_bfloat16_is_healthy_with_a_note(self):
        dump = inspector.load(FIELD / "openvino")
        diagnosis = dump.diagnose()
        assert diagnosis.verdict == "healthy"
        assert "OpenvinoBackend may compute in bfloat16 by default" in diagnosis.notes[0]
        assert dump.diagnose(precision="float32").verdict == "faulty"

    def test_a_fault_on_top_of_it_is_found(self, tmp_path):
        dump = plant(copied(FIELD / "openvino", tmp_path), "aten_addmm_default", lambda tensor: tensor * 1.02)
        assert dump.diagnose().verdict == "faulty"

    @pytest.mark.parametrize(
        ("name", "verdict"), [("openvino_float32", "healthy"), ("openvino_float32_fault", "faulty")]
    )
    def test_openvino_in_float32_gets_no_note(self, name, verdict):
        diagnosis = inspector.load(FIELD / name).diagnose()
        assert (diagnosis.verdict, diagnosis.notes) == (verdict, [])

    @pytest.mark.parametrize(("backend", "verdict"), [("XnnpackBackend", "faulty"), ("VulkanBackend", "healthy")])
    def test_only_backends_that_do_so_by_default_are_excused(self, backend, verdict, tmp_path):
        folder = copied(FIELD / "openvino_float32", tmp_path)
        rewrite_record(
            folder, {"delegate_map": members(folder)["delegate_map"].replace(b"OpenvinoBackend", backend.encode())}
        )
        assert plant(folder, "aten_addmm_default", torch.Tensor.half).diagnose().verdict == verdict


@either_way
def test_a_batch_norm_in_a_delegate_of_its_own_is_a_depthwise_convolution(with_program):
    dump = load(FIELD / "per_op_delegates", with_program)
    profile = dump.profile()
    inside = profile[(profile["instruction"] == 9) & profile["name"].str.contains("DWConv")]
    assert inside["module"].tolist() == ["stages.0.bn"]
    diagnosis = dump.diagnose()
    assert (diagnosis.verdict, len(diagnosis.unchecked)) == ("healthy", 0)
