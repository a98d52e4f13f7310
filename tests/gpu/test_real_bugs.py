"""Bugs of LiteRT 2.3's GPU accelerator and of its converter. If one of these fails, see first if the bug was fixed."""

import subprocess
import sys

import litert_torch
import numpy as np
import pytest
import torch
from tflite_models import Builder, schema
from torch import nn
from torch.nn import functional

import inspector
from inspector.ir.change import Fault


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function, *shape):
    torch.manual_seed(0)
    layers = nn.Linear(shape[-1], shape[-1]), nn.Tanh(), Apply(function), nn.Sigmoid()
    return nn.Sequential(*layers).eval(), 3 * torch.randn(shape)


def padded(*shape):
    """google-ai-edge/LiteRT#9272."""
    return around(lambda x: functional.pad(x, (0, 0, 0, 3)), *shape)


def is_off(model, x, target):
    """The witness."""
    (output,) = target(torch.export.export(model, (x,)))(x)
    return not torch.allclose(output, model(x), atol=0.02)


def found(diagnosis):
    return diagnosis.findings[["module", "cause"]].to_numpy().tolist()


@pytest.mark.parametrize("target", ["gpu32", "gpu16"])
def test_the_padding_is_pinned_from_the_model_and_from_its_file(on, target):
    model, x = padded(4, 5, 8)
    assert is_off(model, x, on[target])
    for subject in (model, litert_torch.convert(model, (x,)).model_content()):
        diagnosis = inspector.locate(subject, x, on=on[target])
        assert found(diagnosis) == [["2", "shifted rows"]]
        assert diagnosis.findings["evidence"][0] == "along dimension 0, index i holds what belongs at i - 1"


@pytest.mark.parametrize(("target", "shape"), [("cpu", (4, 5, 8)), ("webgpu", (4, 5, 8)), ("gpu16", (1, 4, 5, 8))])
def test_the_padding_is_sound_elsewhere_and_at_another_rank(on, target, shape):
    assert inspector.locate(*padded(*shape), on=on[target]).verdict == "healthy"


def test_the_repro_of_the_padding_fails_on_the_gpu(on, tmp_path):
    model, x = padded(4, 5, 8)
    diagnosis = inspector.locate(litert_torch.convert(model, (x,)).model_content(), x, on=on["gpu32"])
    diagnosis.dump.repro(diagnosis.findings["node"][0], tmp_path)
    done = subprocess.run([sys.executable, "-m", "pytest", "-k", "runtime", tmp_path], capture_output=True, text=True)
    assert "AssertionError: output 0 is wrong" in done.stdout


@pytest.mark.parametrize(
    ("function", "shape"),
    [(lambda x: x.cumsum(0), (16, 2)), (lambda x: x.flip(3), (8, 2, 2, 7))],
    ids=["cumsum", "flip"],
)
def test_other_operators_that_the_gpu_gets_wrong(on, function, shape):
    model, x = around(function, *shape)
    assert is_off(model, x, on["gpu32"])
    assert inspector.locate(model, x, on=on["gpu32"]).findings["module"].tolist() == ["2"]


def test_a_resize_that_the_converter_gets_wrong_is_no_fault_of_its_file(on):
    model, x = around(lambda x: functional.interpolate(x, scale_factor=1.5, mode="bilinear"), 1, 4, 5, 3)
    assert is_off(model, x, on["cpu"])
    assert inspector.locate(model, x, on=on["cpu"]).findings["module"].tolist() == ["2"]
    assert inspector.locate(litert_torch.convert(model, (x,)).model_content(), x, on=on["cpu"]).verdict == "healthy"


@pytest.mark.parametrize(
    ("op", "shape", "result", "size", "evidence"),
    [("SUM", [4, 1000], [4], 200, "stop at 65504"), ("CUMSUM", [1, 1, 4, 6000], [1, 1, 4, 6000], 1, "two, 2048")],
)
def test_a_sum_saturates_in_float16_alone(on, op, shape, result, size, evidence):
    b, x = Builder(), size * np.random.default_rng(0).random(shape, dtype=np.float32)
    options = schema.ReducerOptionsT() if op == "SUM" else schema.CumsumOptionsT()
    content = b.returns(b.op(op, [b.input("x", shape), b.constant(len(shape) - 1)], "total", result, options=options))
    diagnosis = inspector.locate(content, x, on=on["gpu16"])
    assert found(diagnosis) == [["total", "saturating sum"]]
    assert evidence in diagnosis.findings["evidence"][0]
    assert inspector.locate(content, x, on=on["gpu32"]).verdict == "healthy"


def test_an_operator_that_the_gpu_gets_wrong_is_not_called_repaired_unless_it_is(on):
    model, x = padded(4, 5, 8)
    repaired = inspector.repair(model, x, on=on["gpu32"])
    is_right = torch.allclose(repaired.build()(x), model(x), atol=1e-4)
    assert repaired.verdict == ("repaired" if is_right else "not repaired")


def test_a_sum_that_saturates_is_repaired_by_float32(on):
    b, x = Builder(), 200 * np.random.default_rng(0).random((4, 1000), dtype=np.float32)
    content = b.returns(
        b.op("SUM", [b.input("x", [4, 1000]), b.constant(1)], "total", [4], options=schema.ReducerOptionsT())
    )
    repaired = inspector.repair(content, x, on=on["gpu16"])
    assert (repaired.verdict, repaired.code.splitlines()[-1]) == ("repaired", "enforce_f32 = True")
    np.testing.assert_allclose(repaired.build()(x)[0], x.sum(1), rtol=1e-5)


@pytest.mark.parametrize(("size", "verdict"), [(1, "healthy"), (1e-3, "faulty")])
def test_a_float16_erf_may_not_swamp_small_results(on, size, verdict):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8, bias=False), Apply(lambda x: torch.erf(x) * 1000)).half().eval()
    assert inspector.locate(model, (torch.randn(4, 8) * size).half(), on=on["webgpu"]).verdict == verdict


def test_the_code_that_keeps_a_node_off_a_provider_does_so(on):
    model, x = around(lambda x: x.softmax(-1), 4, 8)
    workarounds = on["webgpu"].toolchain.workarounds
    (change,) = workarounds.changes([Fault("provider", (), ("2",), "softmax")])
    exec(change.code, variables := {})
    function = workarounds.target(variables)(torch.export.export(model, (x,)))
    assert function.notes == ("1 node stayed on CPUExecutionProvider: 1 Softmax.",)
    torch.testing.assert_close(function(x)[0], model(x))
