"""`show` and `repro` agree with the diagnosis, in whichever run its finding lies."""

import re
import shlex
from functools import partial

import pytest
import torch
from cases import BUGS, CORPUS, DATA, load
from planting import plant
from torch import nn

import inspector
from inspector import InspectorError, targets

CONVOLUTION = "aten_convolution_default_2"


def words(closeup):
    return " ".join(repr(closeup).split())


@pytest.mark.filterwarnings("ignore::inspector.InspectorWarning")
@pytest.mark.parametrize(("case", "stage"), [("late_operator", "export"), ("delegate_returns_error", "input")])
def test_a_finding_that_left_no_output_is_told_by_its_node_and_by_its_number(case, stage, tmp_path):
    dump = inspector.load(BUGS / case)
    finding = dump.diagnose().findings.iloc[0]
    for name in (finding["node"], int(finding["instruction"])):
        for ask in (dump.show, partial(dump.repro, folder=tmp_path)):
            with pytest.raises(InspectorError, match=f"has a finding of stage {stage}.*{finding['cause']}"):
                ask(name)


def test_a_node_that_only_an_earlier_graph_has_leads_to_its_finding():
    assert "EXPORT FINDING" in words(inspector.load(BUGS / "pass_loses_alpha").show("aten_addmm_default"))


def test_a_name_leads_to_the_run_of_its_fault(copy_of, command, tmp_path):
    folder = copy_of("many_inputs")
    dump = plant(folder, CONVOLUTION, lambda tensor: -tensor, run=1)
    culprit = dump.diagnose().culprits.iloc[0]
    for name in (CONVOLUTION, culprit["module"], int(culprit["instruction"])):
        assert re.search(r"run 1 .* FAULTY", words(dump.show(name)))
        assert re.search(r"run 0 .* Sound in this run", words(dump.show(name, 0)))
    assert "FAULTY" in command("show", folder, CONVOLUTION)[1]
    assert ", run 0 " in words(dump.show(0))
    assert dump.repro(CONVOLUTION, tmp_path / "case")  # with no warning that its test passes


@pytest.mark.parametrize(
    ("bug", "arguments", "message"),
    [
        ("input_wrong_shape", ["first"], "stage input in run 1, .* The run never began"),
        ("cache_overrun", ["aten_index_put_default"], "stage failure in run 1, .* index out of range"),
        ("cache_overrun", ["aten_index_put_default", 1], "stage failure in run 1"),
        ("integer_division_by_zero", [1], "stage failure in run 0, .* ZeroDivisionError"),
    ],
)
def test_a_finding_that_left_no_output_is_repeated(bug, arguments, message):
    with pytest.raises(InspectorError, match=message):
        inspector.load(DATA / "bugs" / bug).show(*arguments)


def test_a_dropped_operator_stands_for_what_it_spoils():
    closeup = inspector.load(DATA / "bugs" / "late_dropped_operator").show("aten_relu_default")
    assert "EXPORT FINDING: dropped operator" in words(closeup)


def test_the_start_of_a_nan_is_not_called_sound():
    dump = load("nan")
    text = words(dump.show(dump.diagnose().first_nonfinite["node"]))
    assert "starts here" in text
    assert "Sound" not in text


def test_a_reports_command_states_what_was_allowed(command, tmp_path):
    inspector.report(CORPUS / "cnn", allowed={"convolution": 1e-9}, run=0).save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    arguments = re.search(r'"(0 [^"]*--allowed [^"]*)"', page)[1]
    assert "FAULTY" in command("show", CORPUS / "cnn", *shlex.split(arguments))[1]


class Squares(nn.Module):
    def forward(self, x):
        return x.square().sum(-1).log1p()


def test_an_inf_starts_at_the_first_of_two_operators_that_overflow(tmp_path):
    x = torch.tensor([[300.0, 250, 250]])
    dump = inspector.capture(Squares(), x, tmp_path, on=targets.eager(dtype=torch.float16), taps=True)
    diagnosis = dump.diagnose()
    assert diagnosis.first_nonfinite["first_node"] == diagnosis.findings["node"][0] == "square"
    assert "No element is finite" in words(dump.show("log1p"))
    with pytest.raises(InspectorError, match="give its attribute dump"):
        inspector.report(diagnosis)
