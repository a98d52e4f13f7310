"""locate on each runtime that has a built-in target."""

import os
import signal
import subprocess

import pytest
import torch
from backend_faults import FAULTS, faulty
from capture import quantize
from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge
from torch import nn
from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

import inspector
from inspector import targets

MISPACK = FAULTS["weight packing"][1]
X = inspector.testing.make_tensor((1, 8, 8, 8), low=-1, high=1, seed=0)


@pytest.fixture
def model():
    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 64, 4)).eval()


@pytest.fixture(scope="module")
def xnnpack():
    return targets.executorch(partitioner=[XnnpackPartitioner()])


def check(model, x, target):
    assert inspector.locate(model, x, on=target).verdict == "healthy"
    assert inspector.locate(model, x, on=faulty(target, MISPACK, "conv2d_1")).findings["module"].tolist() == ["2"]


@pytest.mark.parametrize("precision", ["float16", "static", "dynamic"])
def test_xnnpack(model, xnnpack, precision):
    if precision == "float16":
        check(model.half(), X.half(), xnnpack)
    else:
        check(quantize(model, (X,), dynamic=precision == "dynamic"), X, xnnpack)


@pytest.mark.parametrize("make", [targets.onnxruntime, targets.compiled])
def test_other_runtimes(model, make):
    check(model, X, make())


def test_a_clamp_that_the_backends_own_serializer_drops(model, xnnpack, monkeypatch):
    serialize = xnnpack_preprocess.serialize_xnnpack_binary

    def without_the_second_clamp(graph, *rest):
        [node for node in graph.xnodes if node.output_min_max][1].output_min_max = None
        return serialize(graph, *rest)

    monkeypatch.setattr(xnnpack_preprocess, "serialize_xnnpack_binary", without_the_second_clamp)
    findings = inspector.locate(model, X, on=xnnpack).findings
    assert findings[["module", "cause"]].values.tolist() == [["3", "missing clamp"]]


def test_own_lowering_keeps_the_program_and_its_timings(model, tmp_path):
    target = targets.executorch(lower=lambda program: to_edge(program).to_executorch().buffer)
    with pytest.warns(inspector.InspectorWarning, match="generate_etrecord=True"):
        dump = inspector.capture(model, [X, -X], tmp_path, on=target, taps=True)
    assert dump.diagnose().verdict == "healthy"
    timings = inspector.load(tmp_path / "timings", program=tmp_path / "model.pte")
    assert timings.runs()["tensors"].tolist() == [0, 0]
    assert timings.profile()["op"].str.contains("convolution").sum() == 3


def test_a_run_that_fails_is_a_finding_with_the_runtimes_words(xnnpack, tmp_path):
    table = torch.export.export(nn.Embedding(4, 2), (torch.tensor([1]),))
    diagnosis = inspector.capture(table, [torch.tensor([9]), torch.tensor([1])], tmp_path, on=xnnpack).diagnose()
    assert diagnosis.findings[["stage", "run"]].values.tolist() == [["failure", 0]]
    assert "op_embedding" in diagnosis.findings["evidence"][0]


def test_a_runtime_that_aborts_takes_only_its_own_process(model, xnnpack):
    def aborting(program):
        function = xnnpack(program)
        for worker in subprocess.check_output(["pgrep", "-P", str(os.getpid()), "-f", "on_executorch/server"]).split():
            os.kill(int(worker), signal.SIGABRT)
        return function

    assert "ended with status -6" in inspector.locate(model, X, on=aborting).findings["evidence"][0]
    assert inspector.locate(model, X, on=xnnpack).verdict == "healthy"


def test_a_script_that_brings_nothing_back(model):
    with pytest.raises(inspector.InspectorError, match=r"run left no output0\.bin of 16 bytes"):
        inspector.locate(model, X, on=targets.executorch(run=lambda folder: None))


def test_onnx_runtime_gets_the_model_that_torchs_exporter_sees():
    class Asking(nn.Module):
        def forward(self, x):
            return x.sin() if torch.onnx.is_in_onnx_export() else x.cos()

    findings = inspector.locate(nn.Sequential(nn.Tanh(), Asking()), X, on=targets.onnxruntime()).findings
    assert findings[["stage", "module"]].values.tolist() == [["export", "1"]]


def test_a_language_model_called_with_its_defaults():
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)).eval()
    inputs = BatchEncoding(
        {"input_ids": torch.tensor([[1, 2, 3]]), "attention_mask": torch.ones(1, 3, dtype=torch.long)}
    )
    diagnosis = inspector.locate(model, inputs, on=targets.eager(dtype=torch.bfloat16))
    assert (diagnosis.verdict, len(diagnosis.dump.outputs())) == ("healthy", 3)  # the logits, the keys and the values
