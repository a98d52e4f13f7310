"""Two dumps lined up, and the gate for CI."""

import json
from xml.etree import ElementTree

import dump_builder as w
import numpy as np
import pytest
from cases import CORPUS, GRAPH, load, members, rewrite_record

import inspector
from inspector.diffing.intervals import relative_change


def slowed(folder, instruction, ticks):
    """The real dump, had one instruction taken so much longer in every run."""
    root = w.unpack(folder / "model.etdp")
    for run in root.runData:
        spans, started = [event.profileEvent for event in run.events if event.profileEvent], False
        for span in spans:
            span.startTime += ticks * (started and span.chainIndex == 0 and span.instructionId > instruction)
            started |= span.instructionId == instruction
            span.endTime += ticks * started
    (folder / "model.etdp").write_bytes(w.pack(root))
    return folder


def timed(*durations):
    return w.dump(*(w.block(*w.kernel(0, "add.out", 0, t), w.span("Method::execute", 0, t)) for t in durations))


def test_a_planted_slowdown_is_found_and_placed(copy_of, command):
    folder = slowed(copy_of("profile_only"), 5, 2_000_000)
    found = inspector.diff(CORPUS / "profile_only", folder)
    (run,) = found.latency.to_dict("records")
    assert (found.verdict, run["status"]) == ("regressed", "slower")
    assert run["low"] < 2 / run["baseline"] < run["high"]
    for table in (found.operators, found.modules):
        assert table[table["status"] == "slower"]["module"].tolist() == ["blocks.0.conv2"]
    assert command("diff", CORPUS / "profile_only", folder)[0] == 1
    assert command("diff", CORPUS / "profile_only", folder, "--max-slowdown", "500%")[0] == 0
    assert inspector.diff(folder, CORPUS / "profile_only").latency["status"].tolist() == ["faster"]


@pytest.mark.parametrize(
    ("baseline", "candidate", "module"),
    [
        ("cnn", "fault_channel", "blocks.0.conv2"),
        ("gpt", "fault_gelu", "blocks.0.act"),
        ("gpt", "fault_masked_xnnpack", "blocks.0.qkv"),
        ("gpt_xnnpack", "fault_masked", "blocks.0.qkv"),
    ],
)
def test_a_planted_fault_is_where_they_first_part(baseline, candidate, module):
    found = inspector.diff(load(baseline), load(candidate))
    assert (found.verdict, found.first_difference["module"]) == ("regressed", module)


def test_a_delegate_hides_which_of_its_layers_parts_first():
    first = inspector.diff(load("cnn_xnnpack"), load("fault_channel")).first_difference
    assert first["module"] == "blocks.1"
    assert "blocks.0.conv2" in first["layers"]
    assert "head" not in first["layers"]


@pytest.mark.parametrize("model", ["cnn", "gpt", "nested"])
def test_another_partition_is_no_regression_and_adds_nothing(model):
    found = inspector.diff(load(f"{model}_xnnpack"), load(model))
    assert found.first_difference is None
    # Each of the CNN's three runs takes longer on the CPU, which is too few to prove it.
    assert found.verdict == ("inconclusive" if model == "cnn" else "passed")
    assert set(found.operators["presence"]) <= {"both", "rewritten"}
    assert set(found.operators.query("moved")["candidate_backend"]) == {"cpu"}
    assert inspector.diff(load(f"{model}_xnnpack"), load(model), max_fallbacks=0).verdict == "regressed"


def test_a_linear_layer_pairs_with_what_it_is_decomposed_into():
    rows = inspector.diff(load("gpt_xnnpack"), load("gpt")).errors.query("module == 'blocks.0.qkv'")
    assert rows.set_index("op").loc["aten.addmm.default", "rel_l2"] < 1e-6


def test_quantizing_adds_quantizers_and_removes_batch_norms():
    found = inspector.diff(load("cnn"), load("cnn_int8"))
    changed = found.operators.groupby("presence")["op"].agg(set)
    assert all("quantize" in op for op in changed["added"])
    assert changed["removed"] == {"aten._native_batch_norm_legit_no_training.default"}
    assert (found.errors["status"] == "a batch norm is folded into it in one").sum() == 4
    assert not found.errors["differs"].any()
    assert "passed       values" in repr(found)


def test_names_that_shift_do_not_matter(copy_of):
    folder = copy_of("cnn")
    rewrite_record(folder, {GRAPH: members(folder)[GRAPH].replace(b"aten_relu_default", b"aten_relu_default_9")})
    assert set(inspector.diff(load("cnn"), folder).errors["status"]) == {"compared"}


def test_too_few_runs_are_not_a_regression(command, tmp_path):
    found = inspector.diff(timed(10, 11, 10, 11), timed(90, 91, 90, 91, 90))
    assert found.latency[["status", "baseline_runs"]].values.tolist() == [["may be slower", 4]]
    assert found.latency["low"].isna().all()
    assert found.verdict == "inconclusive"
    assert inspector.diff(timed(10, 11, 10, 11, 10), timed(90, 91, 90, 91, 90)).verdict == "regressed"
    assert inspector.diff(timed(*[100] * 9), timed(*[130] * 9)).verdict == "inconclusive"
    assert inspector.diff(timed(*[100] * 10), timed(*[130] * 10)).verdict == "regressed"
    assert command("diff", CORPUS / "cnn", CORPUS / "cnn_xnnpack")[0] == 0
    assert command("diff", CORPUS / "cnn", CORPUS / "cnn_xnnpack", "--max-slowdown", 0.1)[0] == 2


@pytest.mark.parametrize("runs", [5, 7, 30])
def test_the_interval_misses_the_truth_once_in_a_hundred_at_most(runs):
    old, new = np.random.default_rng(0).lognormal(0, 0.5, (2, 20_000, runs))
    _, low, high = relative_change(old, 1.3 * new).T
    assert 0.003 < np.mean((low > 0.3) | (high < 0.3)) < 0.01


def test_what_cannot_be_compared_says_why():
    cycles = inspector.load(timed(*range(10, 20)), tick_unit="cycles")
    assert inspector.diff(timed(*range(10, 20)), cycles).latency["status"].tolist() == ["only one counts cycles"]
    assert inspector.diff(load("cnn"), load("many_inputs")).outputs["status"].tolist()[1:] == ["other inputs"] * 2
    with pytest.raises(inspector.InspectorError, match="ran no method that"):
        inspector.diff(load("cnn"), load("two_methods"))


def test_ascends_tables(tmp_path, command):
    header = "OP Type,Core Type,Count,Total Time(us)\n"
    (old := tmp_path / "old.csv").write_text(f"{header}MatMul,AI_CORE,10,500\nCast,AI_CORE,5,50\n")
    (new := tmp_path / "new.csv").write_text(f"{header}MatMul,AI_CPU,20,2000\nAdd,AI_CORE,5,50\n")
    operators = inspector.diff(old, new).operators.set_index("op")
    assert operators["presence"].to_dict() == {"MatMul": "both", "Cast": "removed", "Add": "added"}
    assert operators.loc["MatMul", ["moved", "change"]].tolist() == [True, pytest.approx(1)]
    status, out, _ = command("diff", old, new)
    assert status == 2
    assert "+100.0%" in out


@pytest.mark.parametrize("arguments", [("diagnose",), ("diff", CORPUS / "cnn")], ids=lambda given: given[0])
def test_the_gate_writes_junit_and_markdown(arguments, command, copy_of, tmp_path):
    folder, junit, summary = copy_of("fault_channel"), tmp_path / "junit.xml", tmp_path / "summary.md"
    rewrite_record(folder, {GRAPH: members(folder)[GRAPH].replace(b"make_corpus.py", rb"<b>```\u001b@all.py")})
    assert command(*arguments, folder, "--junit", junit, "--summary", summary)[0] == 1
    suite = ElementTree.parse(junit).find("testsuite")
    *others, failure = suite.findall("testcase/failure")
    assert len(others) == (arguments[0] == "diff")  # the candidate also has fewer runs
    assert suite.get("failures") == str(len(others) + 1)
    assert "<b>" in failure.get("message")
    table, report = summary.read_text().split("````text")
    assert "blocks.0.conv2" in table
    assert r"\<b\>" in table
    assert "\x1b" not in report


def test_thresholds_come_from_pyproject_and_flags_win(command, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.inspector]\nmax-error = 1e-3\nallowed.blocks.0.act = 1e-3\n")
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    diff, diagnose = ("diff", CORPUS / "gpt", CORPUS / "fault_gelu"), ("diagnose", CORPUS / "fault_gelu")
    assert (command(*diff)[0], command(*diagnose)[0]) == (0, 0)
    assert command(*diff, "--max-error", 1e-5)[0] == command(*diagnose, "--allowed", "blocks.0.act=1e-5")[0] == 1
    assert len(json.loads(command(*diff, "--format", "json", "--table", "outputs")[1])) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.inspector]\nmax-slowdwn = 0.1", "did you mean max-slowdown?"),
        ("[tool.inspecter]\nwarmup = 1", "did you mean [tool.inspector]?"),
        ("[tools.inspector]\nwarmup = 1", "did you mean [tool.inspector]?"),
        ("[tool.inspector]\nwarmup = true", "is not a whole number"),
        ("[tool.inspector]\nmax-error = -1", "from 0 up"),
        ("[tool.inspector", "cannot be read as TOML"),
    ],
)
def test_a_misspelt_setting_is_an_error(text, message, command, tmp_path):
    (config := tmp_path / "pyproject.toml").write_text(text)
    status, _, err = command("diff", CORPUS / "cnn", CORPUS / "cnn", "--config", config)
    assert status == 2
    assert message in err


def test_the_headline_says_what_was_not_checked():
    assert repr(inspector.diff(load("cnn"), load("cnn_xnnpack"))).startswith(
        "PASSED, lined up by node; not checked: time"
    )


def test_a_part_that_hardly_counts_is_not_listed_as_changed():
    def runs(small):
        events = [*w.kernel(0, "add.out", 0, small), *w.kernel(1, "mm.out", 100, 10_000)]
        return w.dump(*[w.block(*events, w.span("Method::execute", 0, 10_000))] * 12)

    assert set(inspector.diff(runs(10), runs(40)).operators["status"]) == {"no clear change"}
