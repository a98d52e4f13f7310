"""The witnesses are the logits that the runtime returned, and those of the eager float model."""

import shutil
from dataclasses import replace

import pytest
import torch
from cases import CORPUS, LANGUAGE
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import inspector
from inspector import InspectorError, InspectorWarning
from inspector.dump import session_of
from inspector.ir.finding import FAILURE, Finding, Place
from inspector.replay.interpreter import _Walk
from inspector.runtimes.executorch.recording import ETDumpRecording

MODELS = ["one_method", "two_methods", "transformers_cache"]


def last_logits(case, file):
    return torch.stack([tree_leaves(run)[-1][0, -1] for run in torch.load(LANGUAGE / case / file)]).double()


@pytest.mark.filterwarnings("ignore:.*has no quantizers")
@pytest.mark.parametrize("case", MODELS)
def test_tokens_and_divergence_are_those_of_the_eager_model(case):
    device, exact = last_logits(case, "outputs.pt"), last_logits(case, "float_outputs.pt")
    table = inspector.load(LANGUAGE / case).tokens(reference="float")
    divergence = F.kl_div(device.log_softmax(1), exact.log_softmax(1), log_target=True, reduction="none").sum(1)
    assert table["kl"].tolist() == pytest.approx(divergence.tolist(), rel=1e-3, abs=1e-9)
    assert table["device_token"].tolist() == device.argmax(1).tolist()
    assert table["reference_token"].tolist() == exact.argmax(1).tolist()
    assert table["top1_agrees"].tolist() == (device.argmax(1) == exact.argmax(1)).tolist()


@pytest.mark.parametrize("case", MODELS)
def test_a_sound_device_follows_the_replay_from_its_prompt_on(case):
    table = inspector.load(LANGUAGE / case).tokens(unit="s")
    steps = len(table) - 1
    assert table["phase"].tolist() == ["prefill", *["decode"] * steps]
    assert table["position"].tolist() == [0, *range(4, 4 + steps)]
    assert table["tokens_per_s"].tolist() == pytest.approx(([4, *[1] * steps] / table["duration"]).tolist())
    assert table["top1_agrees"].all()
    assert table["kl"].max() < 1e-4


def test_the_command_names_the_first_token_that_differs(command):
    status, out, _ = command("tokens", LANGUAGE / "one_method", "--reference", "float")
    assert status == 0
    assert "run 1, for position 5: the device chooses token 17, and the float model 20" in " ".join(out.split())


def test_each_module_has_an_error_in_each_run():
    table = inspector.load(LANGUAGE / "one_method").tokens(by="layer", reference="float")
    errors = table.pivot(index="run", columns="module", values="rel_l2")
    assert errors.shape[0] == 8
    assert (errors["embed"] == 0).all()  # it is not quantized
    assert (errors["head"] > 0.01).all()


def test_a_dump_without_tensors_gives_times_and_no_errors():
    folder = LANGUAGE / "one_method"
    files = {"record": folder / "model.etrecord", "inputs": folder / "inputs.pt"}
    table = inspector.load(folder / "timings", **files).tokens()
    assert table["tokens"].tolist() == [4, *[1] * 7]
    assert (table["tokens_per_s"] > 0).all()
    assert table[["kl", "top1_agrees"]].isna().all(axis=None)
    assert set(table["status"]) == {"no tensors were logged"}


def test_phases_that_are_only_assumed_come_with_a_warning():
    with pytest.warns(InspectorWarning, match="taken for the prefill"):
        table = inspector.load(LANGUAGE / "one_method" / "timings").tokens()
    assert table["tokens_per_s"].isna().tolist() == [True, *[False] * 7]


def test_logits_with_nan_choose_no_token(tmp_path):
    folder = shutil.copytree(LANGUAGE / "two_methods", tmp_path / "run")
    sound = inspector.load(folder).outputs(2)[-1].numpy().tobytes()
    buffer = (folder / "debug.bin").read_bytes()
    (folder / "debug.bin").write_bytes(buffer.replace(sound, b"\xff" * 4 + sound[4:]))
    row = inspector.load(folder).tokens().iloc[2]
    assert (row["status"], row["top1_agrees"]) == ("NaN or Inf in the logits", False)
    assert row[["kl", "rel_l2", "device_token"]].isna().all()


@pytest.mark.parametrize("reference", ["replay", "float"])
def test_no_run_is_replayed_again_for_a_later_one(reference, monkeypatch):
    replays, start = [], _Walk.run
    monkeypatch.setattr(_Walk, "run", lambda *args, **kwargs: replays.append(args[1]) or start(*args, **kwargs))
    table = inspector.load(LANGUAGE / "one_method").tokens(reference=reference)
    whole = [graph for graph in replays if len(graph.nodes) > 50]
    assert len(table) <= len(whole) <= 3 * len(table)


def test_the_profile_keeps_prefill_and_decode_apart():
    dump = inspector.load(LANGUAGE / "one_method")
    totals, durations = dump.profile().groupby("phase")["self_time"].sum(), dump.runs()["duration"]
    assert totals.to_dict() == pytest.approx({"prefill": durations[0], "decode": durations[1:].mean()})


def test_another_kind_of_model_is_refused():
    with pytest.raises(InspectorError, match="a question for a language model"):
        inspector.load(CORPUS / "cnn").tokens()


def test_times_alone_are_an_answer(command):
    assert command("tokens", LANGUAGE / "one_method" / "timings")[0] == 0


def test_a_crash_in_a_run_of_no_known_method_has_its_row():
    recording = session_of(dump := inspector.load(LANGUAGE / "two_methods")).recording
    recording.runs[-1] = replace(recording.runs[-1], complete=False, graph=None, method=None)
    assert dump.tokens()["status"].tolist() == [*["compared"] * (len(recording.runs) - 1), "the run did not finish"]


def test_a_method_that_could_not_load_is_no_pass(command, monkeypatch):
    failure = Finding(FAILURE, Place(), "missing kernel", "decode never ran", "")
    monkeypatch.setattr(ETDumpRecording, "load_failures", lambda self, others_ran: [failure])
    status, out, _ = command("tokens", LANGUAGE / "one_method" / "timings")
    assert (status, out.startswith("decode never ran. ")) == (2, True)
