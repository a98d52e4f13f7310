"""A crash fails, a check that should have been made is no pass, and a limit means one thing."""

import itertools
import shutil

import pytest
import torch
from cases import CORPUS, DATA, load
from torch import nn

import inspector

INPUTS = [torch.full((4, 16), float(number)) for number in range(3)]


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    """Captures a model on a target that raises in the runs named."""
    model = nn.Linear(16, 16).eval()

    def capture(*runs, inputs=INPUTS):
        def target(program):
            module, calls = program.module(), itertools.count()
            return lambda x: 1 / 0 if next(calls) in runs else module(x)

        return inspector.capture(model, inputs, tmp_path_factory.mktemp("capture"), on=target)

    return capture


@pytest.mark.parametrize("runs", [(2,), (0,), (0, 1, 2)])
def test_a_crash_fails_under_any_options(failing, runs):
    good, bad = failing(), failing(*runs)
    for options in ({}, {"max_error": 1e9}, {"max_fallbacks": 0}, {"warmup": 5}, {"max_memory_growth": 0.5}):
        found = inspector.diff(good, bad, **options)
        assert found.verdict == "regressed"
        assert f"It failed in run {runs[0]}" in " ".join(repr(found).split())


def test_a_crash_fails_though_the_candidate_finished_as_many_runs(failing):
    assert inspector.diff(failing(0), failing(1)).verdict == "regressed"
    assert inspector.diff(failing(inputs=INPUTS[:2]), failing(2)).verdict == "regressed"


def test_fewer_runs_fail_and_more_do_not(failing):
    assert inspector.diff(failing(), failing(inputs=INPUTS[:1])).verdict == "regressed"
    assert inspector.diff(failing(inputs=INPUTS[:1]), failing()).verdict == "passed"


def test_runs_after_a_cured_crash_meet_their_twins(failing):
    found = inspector.diff(failing(0), failing())
    assert found.outputs[["run", "differs"]].values.tolist() == [[1, False], [2, False]]
    assert found.verdict != "regressed"


def test_a_method_that_does_not_load_fails(command):
    status, out, _ = command("diff", CORPUS / "cnn", DATA / "bugs" / "method_does_not_load_xnnpack")
    assert (status, "the candidate finished 0 runs, and the baseline 3" in out) == (1, True)


def test_two_builds_that_never_finish_do_not_pass():
    crash = DATA / "bugs" / "gather_out_of_range"
    assert inspector.diff(crash, crash, max_fallbacks=0).verdict == "inconclusive"


def test_runs_with_other_inputs_are_inconclusive():
    found = inspector.diff(load("cnn"), load("many_inputs"))
    assert found.outputs["status"].tolist() == ["compared", "other inputs", "other inputs"]
    assert found.verdict == "inconclusive"


def test_a_missing_buffer_is_inconclusive(copy_of):
    (copy_of_cnn := copy_of("cnn")).joinpath("debug.bin").unlink()
    found = inspector.diff(load("cnn"), copy_of_cnn, max_fallbacks=0)
    assert (found.verdict, "a debug buffer is missing" in repr(found)) == ("inconclusive", True)


@pytest.mark.filterwarnings("ignore::inspector.InspectorWarning")
def test_a_record_that_does_not_fit_is_inconclusive(copy_of):
    shutil.copy(CORPUS / "gpt" / "model.etrecord", folder := copy_of("cnn"))
    assert "inconclusive operators" in repr(inspector.diff(load("cnn"), folder))


@pytest.mark.parametrize("name", ["max_slowdown", "max_error", "max_memory_growth"])
@pytest.mark.parametrize("value", [1, 5, 5.0, "5", 200])
def test_a_bare_number_that_could_be_a_percentage_is_refused(name, value):
    with pytest.raises(inspector.InspectorError, match=rf'in {name}, .*write "{float(value):g}%" or'):
        inspector.diff(load("cnn"), load("cnn"), **{name: value})


def test_a_report_refuses_it_too():
    with pytest.raises(inspector.InspectorError, match="a bare 5"):
        inspector.report(load("cnn"), baseline=load("cnn"), max_slowdown=5)


@pytest.mark.parametrize(("value", "shown"), [(0.05, "+5.0%"), ("5%", "+5.0%"), ("500%", "+500.0%")])
def test_a_share_in_python_may_be_a_percentage(value, shown):
    found = inspector.diff(load("profile_only"), load("profile_only"), max_slowdown=value)
    assert f"where {shown} is allowed" in " ".join(repr(found).split())
