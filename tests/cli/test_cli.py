import csv
import io
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from cases import CORPUS, edit_nodes, load

from inspector import progress
from inspector.cli.main import main


@pytest.mark.parametrize("verb", ["info", "profile", "profile --by module", "errors", "errors --outputs"])
@pytest.mark.parametrize("name", ["gpt_dynamic_int8", "cnn_int8", "nan"])
def test_tables_fit_the_terminal(verb, name, command, monkeypatch):
    monkeypatch.chdir(CORPUS)
    status, out, err = command(*verb.split(), name, "--top", 0)
    assert (status, err) == (0, "")
    assert max(map(len, out.splitlines())) <= 100


def test_the_worst_row_comes_first_and_the_rest_are_counted(command):
    _, out, _ = command("errors", CORPUS / "fault_channel", "--top", 1)
    *_, row, footer = out.splitlines()
    assert "blocks.0.conv2" in row or "blocks.0.bn2" in row
    assert footer == "… and 23 more; --top 0 shows all"


@pytest.mark.parametrize(("form", "separator"), [("csv", ","), ("tsv", "\t")])
def test_exports_are_whole_and_unrounded(form, separator, command):
    _, out, _ = command("errors", CORPUS / "gpt", "--format", form)
    rows, errors = list(csv.DictReader(io.StringIO(out), delimiter=separator)), load("gpt").errors()
    assert [row["node"] for row in rows] == errors["node"].tolist()
    for column in ("mse", "snr_db"):
        np.testing.assert_array_equal([float(row[column] or "nan") for row in rows], errors[column])


def test_json_is_strict_and_keeps_infinity_apart_from_missing(command):
    _, out, _ = command("errors", CORPUS / "nan", "--format", "json")
    rows = json.loads(out, parse_constant=pytest.fail)
    assert (rows[0]["snr_db"], rows[-1]["snr_db"], rows[-1]["shape"]) == ("Infinity", None, [2, 4])


def test_text_from_a_file_stays_text(command, copy_of):
    folder = copy_of("nan")
    stack = {"nn_module_stack": "key,=cmd|<b>\x1b[2J,Class"}
    edit_nodes(folder, lambda nodes: nodes["aten_log_default"]["metadata"].update(stack))
    outputs = {form: command("profile", folder, "--format", form)[1] for form in ("table", "csv", "markdown")}
    assert not any("\x1b" in out for out in outputs.values())
    assert ",'=cmd" in outputs["csv"]
    assert r"=cmd\|\<b\>" in outputs["markdown"]


def test_nothing_compared_is_inconclusive(command, copy_of):
    folder = copy_of("many_inputs")
    (folder / "inputs.pt").unlink()
    status, out, _ = command("errors", folder, "--run", 1, "--outputs")
    assert status == 2
    assert "input unknown" in out


@pytest.mark.parametrize("name", ["fault_channel", "profile_only"])
def test_plot_writes_a_picture(name, command, tmp_path):
    assert command("plot", CORPUS / name, "-o", tmp_path / "bars.png")[0] == 0
    assert [file.read_bytes()[1:4] for file in tmp_path.iterdir()] == [b"PNG"]


def test_plot_says_why_it_cannot_write(command, tmp_path):
    status, _, err = command("plot", CORPUS / "nan", "-o", tmp_path / "absent" / "bars.svg")
    assert status == 2
    assert "cannot be written" in err


def test_demo_shows_its_fault(command):
    status, out, _ = command("demo")
    assert status == 0
    assert any("blocks.0.conv2" in line and "0.311" in line for line in out.splitlines())
    assert command("info", command("demo", "--path")[1].strip())[0] == 0


@pytest.mark.parametrize("watched", [True, False])
def test_progress_is_drawn_only_on_a_terminal(watched, command, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: watched)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    assert ("run 0" in command("errors", CORPUS / "nan")[2]) == watched


def test_a_terminal_without_unicode_still_gets_the_table():
    command = [sys.executable, "-m", "inspector", "profile", CORPUS / "gpt", "--top", "1"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0
    assert "more; --top 0 shows all" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "--to", "model-explorer", "--table", "runs", "--column", "duration", "-o", "x"], "has no nodes"),
        (["errors", "--outputs", "--allowed", "1"], "leave out --outputs"),
    ],
)
def test_options_that_do_not_go_together_are_refused(command, arguments, message):
    status, _, error = command(*arguments, CORPUS / "cnn")
    assert (status, message in error) == (2, True)


def said_on_exit(capsys, *words):
    with pytest.raises(SystemExit):
        main(list(words))
    return "".join(capsys.readouterr())


def test_the_help_leads_with_the_three_ways_in_and_lists_every_verb(capsys):
    text = said_on_exit(capsys, "--help")
    assert re.findall("^From an? (dump|PyTorch model|.onnx)", text, re.MULTILINE) == ["dump", "PyTorch model", ".onnx"]
    listed = re.findall(r"^  (\w+)  ", text, re.MULTILINE)
    assert listed[:5] == ["diagnose", "profile", "report", "locate", "repair"]
    assert listed == re.findall(r"\w+", said_on_exit(capsys, "nothing").partition("choose from")[2])
    assert said_on_exit(capsys) == text
    for verb in listed:
        assert set(re.findall(r"--output (\w+)", said_on_exit(capsys, verb, "--help"))) <= {"FILE", "FOLDER"}


@pytest.mark.parametrize("verb", ["show", "repro"])
def test_an_outputs_index_is_not_taken_for_a_path(verb, capsys):
    assert "--output-index" in said_on_exit(capsys, verb, "folder", "node", "--output", "1").splitlines()[-1]
