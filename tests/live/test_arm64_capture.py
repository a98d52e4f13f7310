"""The C++ program of docs/capturing.md, built with the page's command and run on an emulated Cortex-A76."""

import arm64
import pytest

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
