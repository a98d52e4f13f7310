"""Every real capture against its truth: the runtime's own outputs and ExecuTorch's decoder."""

import pytest
import score
from cases import CASES, load

CHECKS = ("open", "errors", "profile", "diagnose", "quantization", "kernels")


@pytest.mark.parametrize(
    ("check", "name"),
    [(check, name) for check in CHECKS for name, case in CASES.items() if score.CHECKS[check][1](case)],
)
def test_case_holds(check, name):
    score.CHECKS[check][0](CASES[name])


@pytest.mark.filterwarnings("ignore:.*without debug_buffer_path")
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if score.CHECKS["compat"][1](case)])
def test_the_drop_in_writes_executorchs_table(name):
    score.check_compat(CASES[name])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if score.comparable(case)])
def test_every_logged_output_is_compared_in_every_run(name):
    dump = load(name)
    for run in dump.runs()["run"]:
        assert set(dump.errors(run)["status"]) == {"compared"}
