"""The profile of a capture on a target that runs here."""

import itertools
import json
import shutil
import time
import zipfile

import pytest
import torch
from cases import DATA
from torch import nn

import inspector
from inspector import targets


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(self.layer(x))


@pytest.mark.parametrize("taps", [None, True])
def test_eager_has_modules_and_lines(tmp_path, command, taps):
    dump = inspector.capture(Net().eval(), torch.ones(2, 8), tmp_path, on=targets.eager(), taps=taps, repeats=3)
    profile = dump.profile(warmup=1)
    assert profile[["module", "count"]].values.tolist() == [["layer", 2], ["norm", 2]]
    assert profile["source"].str.contains("test_operator_times.py").all()
    assert profile["share"].sum() == pytest.approx(1)
    assert "Note" not in command("profile", tmp_path)[1]


def test_the_targets_steps_cannot_be_taken_for_those_of_the_errors(tmp_path):
    dump = inspector.capture(nn.Linear(4, 4), torch.ones(1, 4), tmp_path, on=targets.eager(), taps=True)
    assert dump.errors().merge(dump.profile(), on="instruction").empty


def test_a_tapped_run_that_is_all_there_is_says_so(tmp_path, command):
    inspector.capture(Net().eval(), torch.ones(2, 8), tmp_path, on=lambda program: program.module(), taps=True)
    assert "inflates the timings" in command("profile", tmp_path)[1]


def test_compiling_is_no_part_of_a_runs_time(tmp_path, monkeypatch):
    ticks, hours = itertools.count(), []
    monkeypatch.setattr(time, "perf_counter_ns", lambda: next(ticks) + len(hours) * 3600 * 10**9)

    def taking_an_hour(graph, inputs):
        hours.append(graph)
        return graph

    dump = inspector.capture(Net().eval(), torch.ones(2, 8), tmp_path, on=targets.compiled(backend=taking_an_hour))
    assert len(hours) == 1
    assert dump.runs()["duration"].item() < 1


class TestTheStoredSample:
    """A small BART on XNNPACK, from a prompt."""

    FOLDER = DATA / "stored" / "capture_4"

    def test_it_opens_whole(self):
        dump = inspector.load(self.FOLDER)
        assert dump.diagnose().verdict == "healthy"
        assert dump.runs()["method"].tolist() == ["encoder", "decoder", "decoder", "decoder"]
        assert dump.tokens()["top1_agrees"].tolist() == [True] * 3
        fallbacks = dump.profile(by="fallback").set_index(["method", "op"]).sort_index()
        assert fallbacks.loc["encoder", "layer_norm"]["reason"].str.contains("no rule").all()

    def test_damaged_times(self, tmp_path):
        folder = shutil.copytree(self.FOLDER, tmp_path / "capture")
        with zipfile.ZipFile(folder / "model.graph") as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        times = json.loads(members["times"])
        times[0]["samples"]["item"][0] = -1
        with zipfile.ZipFile(folder / "model.graph", "w") as archive:
            for name, content in (members | {"times": json.dumps(times)}).items():
                archive.writestr(name, content)
        with pytest.warns(inspector.InspectorWarning, match="damaged"):
            inspector.load(folder)
