"""Dumps of live models, read back by our reader and by the generated bindings."""

import copy
import time

import dump_builder
import pytest
import torch
from cases import DATA
from torch import nn

import inspector
from inspector.runtimes.executorch.etdump.events import DTYPES


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments, **keywords):
        return self.function(*arguments, **keywords)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(), nn.Linear(32, 4)).eval()


X = inspector.testing.make_tensor((8, 32), low=-1, high=1, seed=0)


def test_outputs_and_times_by_module(model, tmp_path):
    dump = inspector.capture(model, [(X,), (-X,)], tmp_path)
    assert torch.equal(dump.outputs(1)[0], model(-X))
    assert torch.equal(dump.tensor("0.up"), model[0].up(model[0].norm(X)))
    profile = dump.profile().set_index("module")
    assert profile.loc["1.act", ["op", "backend", "count"]].tolist() == ["GELU", "cpu", 2]
    assert profile.loc["1.act", "source"].endswith(f"test_capture.py:{Block.forward.__code__.co_firstlineno + 1}")
    assert dump.profile(by="module", depth=1).set_index("module").loc["1", "self_time"] == pytest.approx(
        profile.loc["1", "mean"]
    )
    assert profile["self_time"].sum() == pytest.approx(dump.runs()["duration"].mean())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_the_clock_stands_still_while_tensors_are_written(tmp_path, monkeypatch):
    now = [0]

    def taking(ticks, function):
        return lambda *arguments: now.append(now[-1] + ticks) or function(*arguments)

    monkeypatch.setattr(time, "perf_counter_ns", lambda: now[-1])
    monkeypatch.setattr(torch.Tensor, "numpy", taking(1000, torch.Tensor.numpy))
    model = nn.Sequential(Calls(taking(7, torch.sin)), Calls(taking(5, torch.cos)))
    profile = inspector.capture(model, X, tmp_path).profile(unit="ns").set_index("module")
    assert profile.loc[["0", "1", ""], ["self_time", "mean"]].values.tolist() == [[7, 7], [5, 5], [0, 12]]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", DTYPES.values())
def test_every_element_type(name, tmp_path):
    dtype = getattr(torch, name)
    if name.startswith("q"):
        tensor = torch.quantize_per_tensor(X[:4, :4].abs(), 0.3, 0, dtype)
        expected = tensor.int_repr()
    else:
        expected = tensor = (torch.arange(6 * dtype.itemsize) % 2).to(torch.uint8).view(dtype).view(2, 3).t()
    dump = inspector.capture(Calls(lambda: tensor), (), tmp_path)
    (found,) = dump.outputs()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(found.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))
    entry = dump_builder.unpack(tmp_path / "model.etdp").runData[0].events[0].debugEvent.debugEntry
    assert DTYPES[entry.tensor.scalarType] == name


def test_nested_outputs_keywords_and_writes_in_place(tmp_path):
    def forward(x, *, gain):
        return {"y": x.mul_(gain), "rest": (3, 0.5, True, None, x[:0], x[0, 0], x[:, :1].expand(8, 2))}

    given = X.clone()
    dump = inspector.capture(Calls(forward), {"x": given, "gain": 2}, tmp_path, repeats=2)
    expected = [2 * X, 3, 0.5, True, None, X[:0], 2 * X[0, 0], 2 * X[:, :1].expand(8, 2)]
    torch.testing.assert_close(dump.outputs(1), expected, rtol=0, atol=0)
    assert torch.equal(given, X)


def test_a_module_called_twice_has_iterations(tmp_path):
    dump = inspector.capture(nn.Sequential(shared := nn.Tanh(), shared), X, tmp_path)
    assert torch.equal(dump.tensor("0", iteration=1), X.tanh().tanh())


@pytest.mark.parametrize("wanted", ["*.up", ["0.up", "1.up"], lambda path, module: path.endswith("up")])
def test_a_filter(wanted, model, tmp_path):
    dump = inspector.capture(model, X, tmp_path, modules=wanted, tensors=False)
    assert set(dump.profile()["module"].dropna()) == {"", "0.up", "1.up"}
    assert not (tmp_path / "debug.bin").exists()
    with pytest.raises(inspector.InspectorError, match=r"the nearest are .*0\.up"):
        inspector.capture(model, X, tmp_path, modules="0.upp")


def test_bfloat16_against_float32_ranks_the_layers(model, tmp_path):
    with torch.no_grad():  # bfloat16 has no digits left for what varies beside 100, and the next norm shows it
        model[0].down.bias += 100
    wide = inspector.capture(model, X, tmp_path / "float32")
    narrow = inspector.capture(copy.deepcopy(model).bfloat16(), X, tmp_path / "bfloat16")
    found = inspector.diff(wide, narrow)
    ranked = found.errors.sort_values("rel_l2", ascending=False)
    assert set(ranked["status"]) == {"compared"}
    assert set(ranked["module"][:4]) == {"1.norm", "1.up", "1.act", "1.down"}
    assert found.first_difference["module"] == "1.norm"
    witness = narrow.tensor("1.norm").double() - wide.tensor("1.norm")
    assert found.first_difference["rel_l2"] == pytest.approx(float(witness.norm() / wide.tensor("1.norm").norm()))


def test_a_failure_loses_nothing_and_other_files_are_not_replaced(model, copy_of, tmp_path):
    inspector.capture(model, X, folder := tmp_path / "capture")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(RuntimeError):
        inspector.capture(model, [X, X[:, :3]], folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert len(inspector.capture(model, X, folder, repeats=3).runs()) == 3
    with pytest.raises(inspector.InspectorError, match="would be replaced"):
        inspector.capture(model, X, copy_of("cnn"))


def test_training_mode_is_announced(tmp_path):
    with pytest.warns(inspector.InspectorWarning, match="training mode"):
        inspector.capture(nn.Sequential(nn.Dropout()), X, tmp_path)


class Subtract(nn.Module):
    def forward(self, a, b):
        return torch.relu(a - b)


A, B = torch.arange(4.0), torch.ones(4)


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ((A, B), (B, A), "other inputs"),
        ((A, A), (A, B), "other inputs"),
        ((A, 1.0), (A, 2.0), "other inputs"),
        ({"a": A, "b": B}, {"a": B, "b": A}, "other inputs"),
        ({"a": A, "b": B}, {"b": B, "a": A}, "compared"),
        ({"a": A, "b": B}, (A, B), "compared"),
    ],
)
def test_other_inputs_are_no_regression(tmp_path, old, new, status):
    found = inspector.diff(*(inspector.capture(Subtract(), run, tmp_path / str(n)) for n, run in enumerate((old, new))))
    assert found.outputs["status"].tolist() == [status]
    assert found.verdict != "regressed"


def test_a_stored_folder_of_the_first_format_opens():
    dump = inspector.load(DATA / "stored" / "capture_1")
    assert (dump.tensor("0").tolist(), dump.outputs()[0].tolist()) == ([[3, -1]], [[3, 0]])
    assert {"0", "1"} <= set(dump.profile()["module"])


def test_runs_can_be_spaced(tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    inspector.capture(torch.nn.Linear(2, 2), torch.ones(2), tmp_path, repeats=3, pause=0.1)
    assert waits == [0.1] * 3
