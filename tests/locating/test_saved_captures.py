"""What `capture(on=)` and `locate(folder=)` leave on disk, and what they leave alone."""

import json
import shutil
import subprocess
import sys
import zipfile

import pandas as pd
import pytest
import torch
from cases import CORPUS, DATA
from torch import nn

import inspector
from inspector import InspectorError, InspectorWarning
from inspector.targets import compiled, eager

X = inspector.testing.make_tensor((4, 256), low=-1, high=1, seed=0)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 8)).eval()


def scaling(program):
    program.state_dict["2.weight"].data.mul_(1.5)
    program.state_dict["2.bias"].data.mul_(1.5)
    return eager()(program)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class TestTheDiagnosedDump:
    def test_it_needs_no_folder(self, model, tmp_path):
        dump = inspector.locate(model, X, on=scaling).dump
        assert dump.errors().query("faulty")["module"].tolist() == ["2"]
        assert torch.equal(dump.tensor("0"), model[0](X))
        assert "FAULTY" in repr(dump.show("2"))
        assert dump.nodes()["instruction"].tolist() == [0, 1, 2, 3, 4]
        assert len(dump.profile()) == len(dump.runs()) == 1
        assert len(dump.repro("2", tmp_path)) == 2
        inspector.report(dump).save(tmp_path / "report.html")

    def test_it_does_not_follow_the_model(self, model):
        dump = inspector.locate(model, X, on=eager()).dump
        model[0].weight.data.zero_()
        assert dump.diagnose(allowed=1e-4).verdict == "healthy"

    def test_of_any_dump(self):
        dump = inspector.demo()
        assert dump.diagnose().dump is dump

    @pytest.mark.parametrize("target", ["a program", "a type", "modules"])
    def test_the_saved_one_gives_the_same_answers(self, model, tmp_path, target):
        if target == "modules":
            model[1].forward = lambda x: x * 2 if torch.compiler.is_dynamo_compiling() else x
        on = {"a program": scaling, "a type": eager(dtype=torch.float16), "modules": compiled(backend="eager")}[target]
        diagnosis = inspector.locate(model, X * (1e5 if target == "a type" else 1), on=on, folder=tmp_path)
        saved = inspector.load(diagnosis.notes[-1].removeprefix("The capture that was diagnosed is in ")[:-1])
        assert diagnosis.verdict == "faulty"
        pd.testing.assert_frame_equal(pd.DataFrame(saved.errors()), pd.DataFrame(diagnosis.dump.errors()))
        columns = ["stage", "module", "source", "cause", "evidence"]
        assert saved.diagnose().findings[columns].equals(diagnosis.findings[columns])
        inspector.report(saved)
        if target == "modules":
            with pytest.raises(InspectorError, match="no operators to write a test of"):
                saved.repro("1", tmp_path / "repro")


class TestASearchsFolder:
    def test_the_weights_are_there_once(self, model, tmp_path):
        inspector.locate(model, X, on=scaling, folder=tmp_path)
        weights = sum(weight.nbytes for weight in model.parameters())
        assert weights < sum(map(len, contents(tmp_path).values())) < 1.2 * weights
        verdicts = {path.name: inspector.load(path).diagnose().verdict for path in tmp_path.iterdir()}
        assert verdicts == {"1-0-taps": "faulty", "2-4-taps": "faulty"}

    def test_the_diagnosed_capture_stands_alone_and_another_says_what_it_needs(self, model, tmp_path):
        inspector.locate(model, X, on=scaling, folder=tmp_path / "search")
        alone = shutil.move(tmp_path / "search" / "2-4-taps", tmp_path / "alone")
        assert inspector.load(alone).diagnose().findings["module"].tolist() == ["2"]
        with pytest.raises(InspectorError, match="this capture's are in 2-4-taps"):
            inspector.load(tmp_path / "search" / "1-0-taps").diagnose()

    def test_a_second_search_replaces_the_first(self, model, tmp_path):
        inspector.locate(model, X, on=scaling, folder=tmp_path)
        (tmp_path / "notes.txt").write_text("mine")
        inspector.locate(model, X, on=eager(), folder=tmp_path)
        assert sorted(path.name for path in tmp_path.iterdir()) == ["1-0-taps", "notes.txt"]
        assert inspector.load(tmp_path / "1-0-taps").diagnose().verdict == "healthy"

    def test_a_search_that_fails_leaves_the_first(self, model, tmp_path):
        inspector.locate(model, X, on=scaling, folder=tmp_path)
        before = contents(tmp_path)
        with pytest.raises(InspectorError):
            inspector.locate(model, X, on=lambda program: 1 / 0, folder=tmp_path)
        assert contents(tmp_path) == before


@pytest.mark.parametrize("on", [None, eager()], ids=["modules", "target"])
class TestTheUsersFiles:
    @pytest.mark.parametrize("name", ["model.etdp", "debug.bin", "inputs.pt"])
    def test_one_that_was_copied_over_ours(self, model, tmp_path, on, name):
        inspector.capture(model, X, tmp_path, on=on)
        shutil.copy(CORPUS / "cnn" / name, tmp_path)
        before = contents(tmp_path)
        with pytest.raises(InspectorError, match=f"{name}: would be replaced"):
            inspector.capture(model, X, tmp_path, on=on)
        assert contents(tmp_path) == before

    def test_one_with_a_name_that_we_use_at_other_times(self, model, tmp_path, on):
        (tmp_path / "timings").mkdir()
        shutil.copy(CORPUS / "cnn" / "model.etdp", tmp_path / "timings")
        before = contents(tmp_path)
        for target in (eager(), on):
            inspector.capture(model, X, tmp_path, on=target)
        assert before.items() < contents(tmp_path).items()
        assert (tmp_path / "model.graph").exists() == (on is not None)

    def test_a_list_that_names_a_file_outside(self, model, tmp_path, on):
        inspector.capture(model, X, folder := tmp_path / "capture", on=on)
        listed = json.loads((folder / ".inspector-files").read_text())
        outside = shutil.copy(folder / "inputs.pt", tmp_path / "mine.pt")
        listed |= dict.fromkeys(["../mine.pt", str(outside)], listed["inputs.pt"])
        (folder / ".inspector-files").write_text(json.dumps(listed))
        inspector.capture(model, X, folder, on=on)
        assert outside.exists()


class TestOpening:
    @pytest.mark.parametrize("sample", ["capture_2", "capture_3"])
    def test_the_stored_sample_of_each_format(self, sample):
        dump = inspector.load(DATA / "stored" / sample)
        assert dump.diagnose().findings[["module", "cause"]].values.tolist() == [["2", "wrong scale"]]
        assert dump.output_errors()["reference"].tolist() == ["bundled"]

    @pytest.mark.parametrize(
        ("sample", "change", "message"),
        [
            ("capture_3", {"version": 5}, "update inspector"),
            ("capture_3", {"runs": []}, "damaged"),
            ("capture_3", {"graphs": [{}]}, "damaged"),
            ("capture_3", {"weights": ["0", "../elsewhere"]}, "stores its weights once"),
            ("capture_2", {"logged": [-99]}, "damaged"),
            ("capture_2", {"taps": "x"}, "model.graph"),
        ],
    )
    def test_a_damaged_manifest(self, tmp_path, command, sample, change, message):
        folder = shutil.copytree(DATA / "stored" / sample, tmp_path / sample)
        with zipfile.ZipFile(folder / "model.graph") as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        members["inspector_capture"] = json.dumps(json.loads(members["inspector_capture"]) | change)
        with zipfile.ZipFile(folder / "model.graph", "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        status, _, error = command("diagnose", folder)
        assert (status, message in error) == (2, True), error

    def test_files_of_two_captures_blame_no_operator(self, model, tmp_path):
        for name, x in (("one", X), ("other", -X)):
            inspector.capture(model, x, tmp_path / name, on=eager(), taps=True)
        shutil.copy(tmp_path / "other" / "debug.bin", tmp_path / "one")
        with pytest.raises(InspectorError, match="of another capture"):
            inspector.load(tmp_path / "one").diagnose()
        shutil.copy(CORPUS / "cnn" / "model.etdp", tmp_path / "other")
        with pytest.warns(InspectorWarning, match="of another capture"):
            inspector.load(tmp_path / "other")

    def test_the_timings_below_a_capture_are_a_dump_of_their_own(self, tmp_path, command):
        folder = shutil.copytree(DATA / "stored" / "capture_3", tmp_path / "farm" / "capture")
        (folder / "timings").mkdir()
        shutil.copy(CORPUS / "profile_only" / "model.etdp", folder / "timings")
        command("batch", tmp_path / "farm", "-o", tmp_path / "tables")
        assert pd.read_parquet(tmp_path / "tables" / "dumps.parquet")["error"].isna().tolist() == [True, True]
        assert inspector.load(shutil.make_archive(tmp_path / "zipped", "zip", folder)).diagnose().verdict == "faulty"

    def test_timings_need_no_torch(self):
        code = "import sys, inspector; inspector.load(sys.argv[1]).profile(); assert 'torch' not in sys.modules"
        subprocess.run([sys.executable, "-c", code, DATA / "stored" / "capture_3"], check=True)
