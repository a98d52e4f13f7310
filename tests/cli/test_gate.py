"""No verdict outlives the run that follows it, and an error costs no file of the user's."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest
from cases import CORPUS

from inspector.cli import diagnose, gate
from inspector.exceptions import InspectorError

RUN = CORPUS / "profile_only"


@pytest.fixture
def passed(command, tmp_path):
    """The flags that name the files of a gate that has passed."""
    flags = ["--junit", tmp_path / "junit.xml", f"--summary={tmp_path / 'summary.md'}"]
    assert command("diff", RUN, RUN, *flags)[0] == 0
    assert verdicts(tmp_path) == ("passed", "0")
    return flags


def verdicts(folder):
    heading = (folder / "summary.md").read_text().splitlines()[0]
    return heading.rpartition(": ")[2].lower(), ElementTree.parse(folder / "junit.xml").getroot().get("errors")


@pytest.mark.parametrize(
    "arguments",
    [("diagnose", "missing"), ("diff", RUN, "missing"), ("locate", "missing.pt2", "--on", "eager")],
    ids=lambda arguments: arguments[0],
)
def test_an_error_takes_the_place_of_the_last_verdict(arguments, passed, command, tmp_path):
    assert command(*arguments, *passed)[0] == 2
    assert verdicts(tmp_path) == ("error", "1")
    assert command("diff", RUN, RUN, *passed)[0] == 0
    assert verdicts(tmp_path) == ("passed", "0")


@pytest.mark.parametrize("arguments", [("diff", RUN, RUN, "--warmup", "x"), ("diagnose",), ("dif", RUN, RUN)])
def test_so_does_a_mistyped_command(arguments, passed, command, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        command(*arguments, *passed)
    assert verdicts(tmp_path) == ("error", "1")


def test_the_verdict_is_gone_before_the_work_starts_so_a_kill_cannot_keep_it(passed, command, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(diagnose, "run", lambda arguments: seen.append(verdicts(tmp_path)))
    command("diagnose", RUN, *passed)
    assert seen == [("error", "1")]


def test_one_file_has_no_pass_if_the_other_cannot_be_written(passed, command, tmp_path):
    assert command("diff", RUN, RUN, *passed[:2], "--summary", tmp_path / "nowhere" / "summary.md")[0] == 2
    assert verdicts(tmp_path)[1] == "1"


def test_a_full_disk_leaves_the_files_empty(passed, command, tmp_path, monkeypatch):
    def refuse(path, content):
        raise InspectorError("no space")

    monkeypatch.setattr(gate, "write_whole", refuse)
    assert command("diff", RUN, "missing", *passed)[0] == 2
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [0, 0]


def test_help_changes_nothing(passed, command, tmp_path):
    with pytest.raises(SystemExit, match="0"):
        command("diff", *passed, "--help")
    assert verdicts(tmp_path) == ("passed", "0")


@pytest.mark.parametrize(
    "content", ["# Notes\n### inspector diff: passed", '<?xml version="1.0"?><testsuites name="a">']
)
@pytest.mark.parametrize("flag", ["--junit", "--summary"])
def test_an_error_leaves_other_files_alone(flag, content, command, tmp_path):
    (path := tmp_path / "mine").write_text(content)
    assert command("diff", RUN, "missing", flag, path)[0] == 2
    assert path.read_text() == content


def test_a_log_that_the_output_is_added_to_stays(passed, tmp_path):
    log = tmp_path / "summary.md"
    before = log.read_text()
    with log.open("a") as output:
        arguments = ["-m", "inspector", "diff", RUN, "missing", "--summary", "/dev/stdout"]
        assert subprocess.run([sys.executable, *arguments], stdout=output, check=False).returncode == 2
    assert log.read_text() == before
