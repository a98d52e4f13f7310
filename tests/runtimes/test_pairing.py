import itertools
import json

import dump_builder as w
import pytest
import torch
from cases import CASES, CORPUS, GRAPH, edit_nodes, load, members, rewrite_record

import inspector
from inspector import InspectorError, InspectorWarning
from inspector.aten.origins import read_origin
from inspector.ir.graph import Origin
from inspector.runtimes.executorch.pairing.schedule import Schedule


def test_a_row_knows_its_handle_operator_module_and_line():
    row = load("cnn").errors().set_index("node").loc["aten_convolution_default_2"]
    assert row[["instruction", "debug_handle", "op", "module", "source"]].tolist() == [
        *(5, 6, "aten.convolution.default", "blocks.0.conv2", "make_corpus.py:17")
    ]


def test_a_delegates_outputs_come_in_order_of_making_each_with_its_own_layers():
    errors = load("four_outputs_xnnpack").errors()
    assert errors["op"].str.split(".").str[1].tolist() == ["relu", "sigmoid", "linear", "tanh"]
    assert [set(modules) - {""} for modules in errors["modules"]] == [
        *({"trunk"}, {"trunk", "scores"}, {"trunk", "boxes"}, {"trunk", "masks"})
    ]


def test_a_large_fault_upstream_does_not_swap_look_alikes():
    sound, faulty = (load(name).errors() for name in ("gpt_xnnpack", "fault_masked_xnnpack"))
    assert faulty["node"].tolist() == sound["node"].tolist()


@pytest.mark.parametrize("name", ["gpt_xnnpack", "gru_xnnpack", "release_1_1_xnnpack"])
def test_structure_alone_pairs_shared_handles(name):
    dump = load(name)
    by_structure, errors = dump.nodes().set_index("node")["instruction"], dump.errors()
    assert by_structure[errors["node"]].tolist() == errors["instruction"].tolist()
    assert errors["rel_l2"].max() < 1e-5


@pytest.mark.parametrize("name", ["gpt_xnnpack", "fault_masked_xnnpack"])
def test_values_mend_an_order_that_structure_gets_wrong(name, monkeypatch):
    def tensors():
        dump = load(name)
        return [dump.tensor(node) for node in ("aten_mul_scalar", "aten_mul_scalar_1", "scalar_tensor_1")]

    expected, turn = tensors(), Schedule.turn
    monkeypatch.setattr(
        Schedule,
        "turn",
        lambda self, node: tuple(-part if node.family == "scalar_tensor" else part for part in turn(self, node)),
    )
    torch.testing.assert_close(tensors(), expected, rtol=0, atol=0)


def test_a_guess_that_values_do_not_confirm_is_not_compared(monkeypatch):
    monkeypatch.setattr(Schedule, "_due_dates", lambda self: dict.fromkeys(self.graph.nodes, 0))
    monkeypatch.setattr("inspector.runtimes.executorch.pairing.delegates.MAX_TRIES", 1)
    errors = load("release_1_1_xnnpack").errors()
    assert set(errors["status"]) == {"compared", "node uncertain"}
    assert errors["rel_l2"].max() < 1e-5


def test_loop_passes_are_rows_of_their_own():
    dump = load("loop")
    rows, bias = torch.load(CORPUS / "loop" / "inputs.pt")[0]
    for index, row in enumerate(rows):
        torch.testing.assert_close(dump.tensor("submodule_0.aten_tanh_default", iteration=index), (row + bias).tanh())
    assert dump.errors().query("op == 'aten.tanh.default'")["iteration"].tolist() == [0, 1, 2]


def test_each_run_is_linked_to_the_branch_that_it_took():
    dump = load("branches")
    inside = [dump.errors(run)["node"].str.extract(r"(.*)\.")[0].dropna() for run in (0, 1)]
    assert [(len(nodes), nodes.nunique()) for nodes in inside] == [(2, 1), (3, 1)]
    assert inside[0].iloc[0] != inside[1].iloc[0]


def test_nodes_list_their_instructions():
    nodes = load("cnn_xnnpack").nodes().set_index("node")
    assert nodes.loc["aten_convolution_default_3", ["instruction", "backend"]].tolist() == [0, "XnnpackBackend"]
    assert nodes.loc["aten_mean_dim", ["instruction", "backend", "outputs"]].tolist() == [1, "cpu", ["float32[1, 8]"]]
    assert set(load("two_methods").nodes()["method"]) == {"encode", "decode"}


def test_nodes_of_early_releases_get_the_names_that_later_ones_store():
    assert load("release_0_5").nodes()["node"].tolist() == load("release_1_6").nodes()["node"].tolist()


def test_quantizers_take_their_neighbours_modules():
    errors = load("cnn_int8").errors().set_index("node")
    assert errors.loc["quantized_decomposed_quantize_per_tensor_default_1", "module"] == "stem"
    assert errors.loc["quantized_decomposed_dequantize_per_tensor_default_2", "module"] == "blocks.0.conv2"


@pytest.fixture
def twins(copy_of):
    """A record with two methods that no dump can tell apart."""
    folder = copy_of("four_outputs_xnnpack")
    old = members(folder)
    new = {name.replace("/forward", "/twin"): data for name, data in old.items() if name.startswith(GRAPH)}
    for name in ("debug_handle_map", "delegate_map", "instruction_id_to_num_outs_map"):
        new[name] = json.dumps(dict.fromkeys(["forward", "twin"], json.loads(old[name])["forward"])).encode()
    rewrite_record(folder, new)
    return folder


def test_a_tie_between_methods_is_the_users_to_settle(twins):
    dump = inspector.load(twins)
    with pytest.warns(InspectorWarning, match="'forward' or 'twin'"):
        assert dump.runs()["method"].isna().all()
    with pytest.raises(InspectorError, match="say which with method="):
        dump.errors()
    for method in ("twin", ["twin"]):
        assert inspector.load(twins, method=method).runs()["method"].tolist() == ["twin"]
    with pytest.raises(InspectorError, match="has no method 'Twin'"):
        inspector.load(twins, method="Twin")


def test_a_named_method_does_not_override_the_evidence():
    assert load("two_methods", method="decode").runs()["method"].tolist() == ["encode", "decode", "encode"]


DISTINCT = ["cnn", "cnn_xnnpack", "cnn_int8", "cnn_int8_xnnpack", "gpt", "gpt_xnnpack", "dynamic_shapes", "kv_cache"]
DISTINCT += ["nan", "loop", "scan", "branches", "two_methods", "release_0_5", "four_outputs_xnnpack", "channels_last"]


def test_no_other_models_record_is_accepted():
    for dump, record in itertools.permutations(DISTINCT, 2):
        opened = load(dump, record=CASES[record].path / "model.etrecord")
        with pytest.warns(InspectorWarning, match="not the record of run 0"):
            assert opened.profile()[["node", "module", "source"]].isna().all(axis=None)
        with pytest.raises(InspectorError, match="not the record of run 0"):
            opened.nodes()


def test_timings_alone_expose_another_models_record():
    with pytest.warns(InspectorWarning, match="not the record"):
        load("profile_only", record=CORPUS / "release_1_6" / "model.etrecord").profile()


def test_one_operator_that_differs_is_announced_and_left_unlabelled(copy_of):
    folder = copy_of("cnn")
    edit_nodes(folder, lambda nodes: nodes["aten_relu_default"].update(target="torch.ops.aten.tanh.default"))
    with pytest.warns(InspectorWarning, match=r"not account for instruction 4 \(relu.out\)"):
        row = inspector.load(folder).errors().set_index("instruction").loc[4]
    assert row["status"] == "no node in the graph"
    assert row[["node", "module", "rel_l2"]].isna().all()


def test_values_are_linked_when_instructions_were_not_timed():
    root = w.unpack(CORPUS / "gpt" / "model.etdp")
    for block in root.runData:
        block.events = [event for event in block.events if event.debugEvent or event.profileEvent.chainIndex == -1]
    files = {role: CORPUS / "gpt" / name for role, name in (("record", "model.etrecord"), ("buffer", "debug.bin"))}
    dump = inspector.load(w.pack(root), **files)
    assert dump.errors()["node"].tolist() == load("gpt").errors()["node"].tolist()
    assert dump.profile()["name"].tolist() == ["untimed operators"]


@pytest.mark.parametrize(
    ("files", "source"),
    [
        (["/a/net.py", "/env/site-packages/torch/nn/modules/conv.py"], "/a/net.py:1"),
        (
            ["/a/net.py", "/env/site-packages/transformers/bert.py", "torch/nn/x.py"],
            "/env/site-packages/transformers/bert.py:2",
        ),
        (["/a/torch/net.py", "/src/pytorch/torch/nn/functional.py"], "/a/torch/net.py:1"),
        ([r"C:\a\net.py", r"C:\env\Lib\site-packages\torch\_ops.py", "<eval_with_key>.4"], r"C:\a\net.py:1"),
        (["torch/nn/modules/container.py"], None),
        (["/a/net.py", "/env/site-packages/executorch/exir/pass_base.py"], "/a/net.py:1"),
        (["/a/net.py", "executorch/examples/models/llama/norm.py"], "executorch/examples/models/llama/norm.py:2"),
    ],
)
def test_the_source_is_the_innermost_line_outside_torch(files, source):
    trace = "\n".join(f'  File "{file}", line {line}, in forward\n    code()' for line, file in enumerate(files, 1))
    assert read_origin({"stack_trace": trace}).source == source


def test_a_module_key_may_hold_commas():
    stack = "L__self__,,m.Net;getattr(L['self'].layers, '10'),layers.10,m.Layer"
    assert read_origin({"nn_module_stack": stack}) == Origin("layers.10")
