"""The C++ program of docs/capturing.md, built with the page's command and run on an emulated Cortex-A76."""

import subprocess

import arm64
import pytest
import torch
from backend_faults import faulty, scale
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

import inspector


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return arm64.build(tmp_path_factory.mktemp("runner"))


def test_a_sound_model_is_healthy(runner, tmp_path):
    truth = arm64.capture(arm64.CASES["transformer_float32"], runner, tmp_path)
    assert truth["off_from_eager"] < 1e-5
    diagnosis = inspector.load(tmp_path).diagnose()
    assert diagnosis.verdict == "healthy"
    assert diagnosis.unchecked.empty


def test_a_planted_fault_is_found(runner, tmp_path):
    arm64.capture(arm64.with_fault(arm64.CASES["transformer_float32"], "up"), runner, tmp_path)
    diagnosis = inspector.load(tmp_path).diagnose()
    assert diagnosis.verdict == "faulty"
    (modules,) = diagnosis.culprits["modules"]
    assert "up" in modules


def test_locate_finds_in_int8_what_one_dump_cannot(runner, tmp_path):
    def on_the_board(folder):
        command = [*arm64.qemu("cortex-a76"), "-E", "TIMINGS_ONLY=1", runner, "model.pte", "input0.bin"]
        subprocess.run(command, cwd=folder, check=True)

    torch.manual_seed(0)
    model, x = arm64.cnn()
    model = arm64.convert(model.eval(), x, "static int8")
    target = inspector.targets.executorch(partitioner=[XnnpackPartitioner()], run=on_the_board)
    assert inspector.capture(model, x, tmp_path, on=target, taps=True).diagnose().verdict == "healthy"
    assert "XnnpackBackend" in set(
        inspector.load(tmp_path / "timings", program=tmp_path / "model.pte").profile()["backend"]
    )
    wrong = faulty(target, lambda program, node: scale(program, node, 0.95), "conv2d_2")
    assert inspector.locate(model, x, on=wrong).findings["module"].tolist() == ["pointwise"]
