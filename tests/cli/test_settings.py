"""A setting is read as its flag is, and nothing disarms a gate in silence."""

from xml.etree import ElementTree

import pytest
from cases import CORPUS

RUN = CORPUS / "profile_only"


@pytest.fixture
def gate(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(settings, *arguments):
        (tmp_path / "pyproject.toml").write_text(settings)
        status, output, error = command(*(arguments or ("diff", RUN, RUN)))
        return status, " ".join(output.split()), error

    return run


@pytest.mark.parametrize("written", ['max-slowdown = "5%"', "max-slowdown = 0.05", 'Max_Slowdown = "5 %"'])
def test_a_share_may_be_a_percentage(gate, written):
    status, output, error = gate(f"[tool.inspector]\n{written}")
    assert (status, "where +5.0% is allowed" in output, error) == (0, True, "")


@pytest.mark.parametrize("name", ["max-slowdown", "max-error", "max-memory-growth"])
def test_a_bare_five_is_refused_as_a_setting_and_as_a_flag(gate, name, capsys):
    status, _, error = gate(f"[tool.inspector]\n{name} = 5")
    assert (status, 'write "5%" or "500%"' in error) == (2, True)
    with pytest.raises(SystemExit, match="2"):
        gate("", "diff", RUN, RUN, f"--{name}", "5")
    assert 'write "5%" or "500%"' in capsys.readouterr().err


def test_five_hundred_percent_can_be_said(gate):
    status, output, error = gate('[tool.inspector]\nmax-slowdown = "500%"')
    assert (status, "where +500.0% is allowed" in output, error) == (0, True, "")


def test_a_bare_five_warns_as_an_allowed_error(gate):
    assert "a limit of 5 allows 500%" in gate("[tool.inspector]\nallowed = 5", "diagnose", CORPUS / "cnn")[2]


@pytest.mark.parametrize("written", ["max-slowdown = true", "allowed = { gelu = true }", "warmup = 1.5"])
def test_what_is_no_number_is_refused(gate, written):
    status, _, error = gate(f"[tool.inspector]\n{written}")
    assert (status, "is not a" in error) == (2, True)


def test_a_similar_heading_matters_only_if_it_has_our_settings(gate):
    assert gate("[tool.injector]\nscope = 1")[0] == 0
    assert "did you mean [tool.inspector]" in gate("[tool.inspecter]\nmax-slowdown = 0.05")[2]


def test_junit_counts_skipped_cases_only_where_jenkins_allows_it(gate, tmp_path):
    gate("", "diff", RUN, RUN, "--junit", "diff.xml")
    root = ElementTree.parse(tmp_path / "diff.xml").getroot()
    assert ("skipped" in root.attrib, root[0].get("skipped")) == (False, "1")


def test_usual_spellings_of_a_rate_and_a_type(command):
    assert command("profile", RUN, "--clock-rate", "400MHz") == command("profile", RUN, "--clock-rate", "400e6")
    short, long = (command("diagnose", CORPUS / "cnn_xnnpack", "--precision", name) for name in ("FP16", "float16"))
    assert short == long
