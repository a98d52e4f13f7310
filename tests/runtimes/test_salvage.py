"""Real captures in float16 and bfloat16, whose dumps the runtime left malformed."""

import os

import pytest
import score
import torch
from cases import CASES, CORPUS, load

import inspector

MALFORMED = [name for name, case in CASES.items() if case.malformed]
pytestmark = pytest.mark.filterwarnings("ignore:.*salvaged")


@pytest.mark.parametrize("name", MALFORMED)
def test_every_runs_outputs_are_the_runtimes_and_the_verdict_is_right(name):
    score.check_open(CASES[name])
    score.check_diagnose(CASES[name])
    assert "salvaged" in load(name).diagnose().notes[0]


def test_the_corpus_check():
    score.check_salvage(CASES["half"])


def test_float32_and_float16_tensors_of_one_run_are_all_compared():
    errors = load("mixed_float16").errors(2)
    assert {"float16", "float32", "int64"} <= set(errors["dtype"])
    assert set(errors["status"]) <= {"compared", "not logged"}
    assert errors["rel_l2"].max() < 5e-3


def test_the_dump_alone_gives_timings_and_says_what_tensors_need():
    with pytest.warns(inspector.InspectorWarning, match="only its timings were salvaged"):
        dump = inspector.load(CORPUS / "half" / "model.etdp")
    assert (dump.events()["kind"] == "profile").sum() == 13
    assert dump.profile()["self_time"].sum() == pytest.approx(dump.runs()["duration"].mean())
    with pytest.raises(inspector.InspectorError, match="need the record and the debug buffer"):
        dump.outputs()


@pytest.mark.parametrize(
    "wrong",
    [
        {"buffer": CORPUS / "cnn" / "debug.bin"},
        {"buffer": CORPUS / "mixed_bfloat16_xnnpack" / "debug.bin"},
        {"buffer": bytes(64) + (CORPUS / "mixed_float16" / "debug.bin").read_bytes()},
        {"buffer": (CORPUS / "mixed_float16" / "debug.bin").read_bytes()[:2000]},
        {"record": CORPUS / "half" / "model.etrecord"},
    ],
    ids=["another model's buffer", "another build's buffer", "a shifted buffer", "a cut buffer", "another record"],
)
def test_evidence_that_does_not_fit_gives_no_tensors(wrong):
    with pytest.warns(inspector.InspectorWarning, match="only its timings"):
        dump = load("mixed_float16", **wrong)
    with pytest.raises(inspector.InspectorError, match="Its tensors were not"):
        dump.outputs()


def test_a_malformed_dump_that_is_also_cut_is_refused(copy_of):
    os.truncate((folder := copy_of("half")) / "model.etdp", 600)
    with pytest.raises(inspector.InspectorError, match="cut short"):
        inspector.load(folder)


def test_the_command_says_that_it_salvaged(command):
    status, out, err = command("errors", CORPUS / "half")
    assert status == 0
    assert "salvaged" in err
    assert "addmm" in out
    assert load("half").outputs()[0].dtype == torch.float16
