"""Captures made now, on the real runtime. These need ExecuTorch: `make test-runtime`."""

import copy

import make_corpus
import narrow
import pytest
import score
import torch
import zoo
from capture import capture
from documents import blocks
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import BundledProgram, generate_etrecord
from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.pass_base import ExportPass
from executorch.runtime import Runtime

import inspector

CHECKS = ("open", "errors", "profile", "diagnose")


@pytest.mark.parametrize("name", ["llama", "llama_xnnpack", "unet_xnnpack", "lstm_xnnpack", "encoder_xnnpack"])
def test_a_fresh_capture_holds(name, tmp_path):
    torch.manual_seed(1)
    capture(zoo.CASES[name](), tmp_path)
    for check in CHECKS:
        score.CHECKS[check][0](score.read_case(tmp_path))
    assert set(inspector.load(tmp_path).errors()["status"]) == {"compared"}


@pytest.mark.filterwarnings("ignore:.*salvaged")
@pytest.mark.parametrize("name", ["gpt_bfloat16", "cnn_float16_xnnpack", "kv_cache_float16"])
def test_a_fresh_malformed_capture_is_salvaged(name, tmp_path):
    torch.manual_seed(1)
    capture(narrow.CASES[name](), tmp_path)
    score.check_open(score.read_case(tmp_path))
    score.check_diagnose(score.read_case(tmp_path))


def test_the_readmes_capture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, inputs = make_corpus.Cnn().eval(), make_corpus.image()
    (example,) = (block for block in blocks("docs/capturing.md", "python") if "executorch" in block)
    exec(example, {"model": model, "inputs": inputs})
    dump = inspector.load(tmp_path)
    assert dump.errors()["rel_l2"].max() < 1e-5
    torch.testing.assert_close(dump.reference("aten__softmax_default"), model(*inputs))


def run(program, inputs, folder):
    loaded = Runtime.get().load_program(program.buffer, enable_etdump=True, debug_buffer_size=1 << 20)
    loaded.load_method("forward").execute(inputs)
    loaded.write_etdump_result_to_file(str(folder / "model.etdp"), str(folder / "debug.bin"))
    return inspector.load(folder)


def test_a_bundled_program_lowered_in_two_steps(tmp_path):
    model, inputs = make_corpus.mlp().eval(), (torch.randn(2, 8),)
    edge = to_edge(torch.export.export(model, inputs))
    recorded = copy.deepcopy(edge)
    program = edge.to_backend(XnnpackPartitioner()).to_executorch()
    suite = MethodTestSuite("forward", [MethodTestCase(inputs, model(*inputs).detach() + 1)])
    generate_etrecord(tmp_path / "model.etrecord", recorded, BundledProgram(program, [suite]))
    (row,) = run(program, inputs, tmp_path).output_errors().to_dict("records")
    assert (row["reference"], row["max_abs"]) == ("bundled", pytest.approx(1))


@pytest.mark.parametrize("lowered", [False, True])
def test_a_record_made_without_a_copy_works(lowered, tmp_path):
    inputs = (torch.randn(2, 8),)
    edge = to_edge(torch.export.export(make_corpus.mlp().eval(), inputs))
    edge = edge.to_backend(XnnpackPartitioner()) if lowered else edge
    program = edge.to_executorch()
    generate_etrecord(tmp_path / "model.etrecord", edge, program)
    torch.save(inputs, tmp_path / "inputs.pt")
    diagnosis = run(program, inputs, tmp_path).diagnose()
    assert (diagnosis.verdict, len(diagnosis.unchecked)) == ("healthy", 0)


class ReluToTanh(ExportPass):
    def call_operator(self, op, *rest):
        from executorch.exir.dialects._ops import ops

        return super().call_operator(ops.edge.aten.tanh.default if op == ops.edge.aten.relu.default else op, *rest)


def test_the_graph_after_transform_passes_is_the_one_replayed(tmp_path):
    inputs = (torch.randn(2, 8),)
    exported = torch.export.export(make_corpus.mlp().eval(), inputs)
    program = to_edge_transform_and_lower(exported, [ReluToTanh()], generate_etrecord=True).to_executorch()
    program.get_etrecord().save(tmp_path / "model.etrecord")
    errors = run(program, inputs, tmp_path).errors()
    assert "aten.tanh.default" in set(errors["op"])
    assert set(errors["status"]) == {"compared"}
    assert errors["rel_l2"].max() < 1e-5


@pytest.mark.parametrize("with_program", [False, True])
def test_each_time_step_of_a_long_lstm_is_paired_with_its_own_nodes(with_program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, inputs = torch.nn.LSTM(4, 4).eval(), (torch.randn(40, 1, 4),)
    exec(blocks("docs/capturing.md", "python")[0], {"model": model, "inputs": inputs})
    if not with_program:
        (tmp_path / "model.pte").unlink()
    diagnosis = inspector.load(tmp_path).diagnose()
    assert (diagnosis.verdict, len(diagnosis.unchecked)) == ("healthy", 0)
