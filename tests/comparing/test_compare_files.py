import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from cases import DATA
from polygraphy.comparator import IterationResult, RunResults

import inspector

X, Y = torch.arange(6.0).reshape(2, 3), torch.tensor([1, 2])


def results(*runners):
    stored = RunResults()
    for name, iterations in runners:
        stored.append((name, [IterationResult(outputs, runner_name=name) for outputs in iterations]))
    return stored


@pytest.fixture
def files(tmp_path):
    named = {"x": X, "y": Y}
    torch.save(named, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", x=X.numpy(), y=Y.numpy())
    safetensors.torch.save_file(named, tmp_path / "a.safetensors")
    results(("trt", [{"x": X.numpy(), "y": Y}])).save(str(tmp_path / "a.json"))
    (tmp_path / "a").mkdir()
    np.save(tmp_path / "a" / "x.npy", X.numpy())
    torch.save(Y, tmp_path / "a" / "y.PT")
    return tmp_path


def table(command, *arguments):
    status, out, _ = command("compare", *arguments, "--format", "json")
    return status, {
        row["name"]: row["status"] if row["mismatches"] is None else row["mismatches"] for row in json.loads(out)
    }


@pytest.mark.parametrize("other", ["a.npz", "a.safetensors", "a.json", "a"])
def test_every_kind_of_file_pairs_by_name(other, files, command):
    assert table(command, files / other, files / "a.pt") == (0, {"x": 0, "y": 0})


def test_names_on_one_side_are_listed(files, command):
    torch.save({"x": X + 0.01, "z": Y}, files / "b.pt")
    assert table(command, files / "a.npz", files / "b.pt", "--atol", 0.1) == (
        *(1, {"x": 0, "y": "only in actual", "z": "only in expected"}),
    )
    torch.save({"p": X, "q": X}, files / "c.pt")
    assert command("compare", files / "a.npz", files / "c.pt")[0] == 2


def test_raw_bytes_need_their_shape_and_type(files, command):
    X.numpy().tofile(files / "x.bin")
    pair = files / "x.bin", files / "a" / "x.npy"
    assert table(command, *pair, "--shape", "2x3", "--dtype", "Float32") == (0, {"": 0})
    assert "give --shape and --dtype" in command("compare", *pair)[2]
    assert (
        "has 24 bytes, and float16[2, 3] takes 12"
        in command("compare", *pair, "--shape", "2,3", "--dtype", "float16")[2]
    )


def test_polygraphys_two_runners_over_several_iterations(files, command):
    runs = [{"x": X.numpy()}, {"x": X.numpy() * 2}]
    results(("trt", runs), ("onnxrt", runs[:1] * 2)).save(str(files / "both.json"))
    assert table(command, files / "both.json") == (1, {"0.x": 0, "1.x": 5})


def test_a_saved_failure_reopens_with_its_tolerance(tmp_path, command):
    path = tmp_path / "failure.pt"
    inspector.assert_close({"x": X}, {"x": X}, save=path)
    assert not path.exists()
    with pytest.raises(AssertionError, match="inspector compare"):
        inspector.assert_close({"x": X + X / 10}, {"x": X}, atol=0.25, saturate=torch.float16, save=path)
    assert table(command, path) == (1, {"x": 3})
    assert table(command, path, "--atol", 1) == (0, {"x": 0})
    assert "Actual - expected, in units of 1e-2" in command("compare", path, "--map")[1]


def test_a_failure_saved_in_format_1_still_opens(command):
    assert table(command, DATA / "stored" / "comparison_1.pt") == (1, {"logits": 1, "hidden.0": 0})


class Touch:
    def __reduce__(self):
        return open, ("touched", "w")


def test_nothing_is_unpickled_without_restriction(files, command, monkeypatch):
    monkeypatch.chdir(files)
    torch.save(Touch(), "saved.pt")
    Path("plain.pt").write_bytes(pickle.dumps(Touch()))
    np.save("objects.npy", np.array([Touch()]), allow_pickle=True)
    np.savez("objects.npz", x=np.array([Touch()]))
    for name in ("saved.pt", "plain.pt", "objects.npy", "objects.npz"):
        assert command("compare", name, "a.pt")[0] == 2
    assert not Path("touched").exists()


@pytest.mark.parametrize("name", ["a.pt", "a.npz", "a.safetensors", "a.json", "a/x.npy"])
@pytest.mark.parametrize("keep", [0, 50])
def test_unreadable_files_get_one_line(name, keep, files, command):
    (files / name).write_bytes((files / name).read_bytes()[:keep])
    status, _, err = command("compare", files / name, files / "a" / "y.PT")
    assert (status, len(err.splitlines()), name in err) == (2, 1, True)


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_quantized_failure_reopens_with_its_scale(command, tmp_path):
    actual = torch.quantize_per_tensor(torch.tensor([1.0, 2.0]), 0.1, 0, torch.qint8)
    assert not inspector.compare(actual, torch.tensor([1.0, 2.5]), qtol=1, save=tmp_path / "failure.pt")
    assert command("compare", tmp_path / "failure.pt")[0] == 1
    assert command("compare", tmp_path / "failure.pt", "--qtol", 6)[0] == 0


def test_a_failure_that_cannot_be_checked_again_does_not_pass(command, tmp_path):
    assert not inspector.compare({"x": 1.0, "word": "a"}, {"x": 1.0, "word": "b"}, save=tmp_path / "failure.pt")
    assert command("compare", tmp_path / "failure.pt")[0] == 2


def test_files_as_they_come_from_a_mac_and_from_old_torch(command, tmp_path):
    for side in "ab":
        (tmp_path / side).mkdir()
        np.save(tmp_path / side / "x.npy", np.ones(2, "f2"))
    (tmp_path / "a" / "._x.npy").write_bytes(b"\0\5\x16\7" + bytes(200))
    np.ones(2, "f2").tofile(tmp_path / "x.bin")
    torch.save(torch.ones(2), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    golden = tmp_path / "b" / "x.npy"
    assert command("compare", tmp_path / "a", tmp_path / "b")[0] == 0
    assert command("compare", tmp_path / "x.bin", golden, "--shape", "2", "--dtype", "fp16")[0] == 0
    assert command("compare", tmp_path / "old.pt", golden)[0] == 0
