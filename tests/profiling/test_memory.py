"""tests/live/test_schema.py holds the totals against ExecuTorch's own reader."""

import os
import shutil
from itertools import combinations

import pytest
from cases import CORPUS, FLOWS, LANGUAGE

import inspector
from inspector import InspectorError, InspectorWarning
from inspector.io.source import Source
from inspector.runtimes.executorch.program.keys import possible_keys
from inspector.runtimes.executorch.program.reader import Program

PROGRAMS = [
    *sorted(FLOWS.glob("*/model.pte")),
    *(LANGUAGE / name / "model.pte" for name in ("one_method", "two_methods")),
]


def by_kind(dump):
    return dump.memory(by="kind").set_index(["method", "kind"])["bytes"]


@pytest.mark.filterwarnings("ignore:.*salvaged")
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.parent.name)
def test_tensors_that_live_together_never_share_bytes(program):
    dump = inspector.load(program.parent)
    tensors, totals = dump.memory().query("kind != 'weights' and bytes > 0"), by_kind(dump)
    for method, own in tensors.groupby("method"):
        assert own["bytes"][own["at_peak"]].sum() <= totals[method, "arena"]
        for one, other in combinations(own.itertuples(), 2):
            live_together = max(one.first_instruction, other.first_instruction) < min(
                one.last_instruction, other.last_instruction
            )
            overlap = max(one.offset, other.offset) < min(one.offset + one.bytes, other.offset + other.bytes)
            assert not (live_together and overlap and one.arena == other.arena), (one, other)


def test_the_state_is_the_cache_with_or_without_the_record(command):
    state = inspector.load(LANGUAGE / "one_method").memory().query("kind == 'state'")
    assert (
        sorted(zip(state["module"], state["bytes"], strict=True)) == [("blocks.0", 1024)] * 2 + [("blocks.1", 1024)] * 2
    )
    assert "state: 4.1 kB of the arena, in 4 buffers" in command("memory", LANGUAGE / "one_method" / "model.pte")[1]


def test_a_cache_that_methods_share_is_marked():
    state = inspector.load(LANGUAGE / "two_methods").memory().query("kind == 'state'")
    assert state.groupby("method").size().to_dict() == {"decode": 4, "prefill": 4}
    assert state["shared"].all()


def test_weights_inside_a_delegate_go_to_their_layers():
    weights = inspector.load(LANGUAGE / "transformers_cache").memory().query("location == 'delegate'")
    sizes = weights.groupby("module")["bytes"].sum()
    assert sizes["model.lm_head"] == 48 * 16 * 4
    assert sizes["model.model.layers.0.mlp.down_proj"] == 16 * 32 * 4


def test_a_plan_for_a_far_larger_input_is_pointed_out():
    with pytest.warns(InspectorWarning, match="upper bound far above what ran"):
        peak = inspector.load(LANGUAGE / "wide_bound").memory().query("at_peak")
    assert peak["module"].tolist() == ["0", "1"]
    assert set(peak["bytes"]) == {8 * 1024 * 1024 * 4}
    assert set(peak["used_bytes"]) == {8 * 16 * 16 * 4}


def test_external_weights_count_and_are_unknown_without_their_file(command, tmp_path):
    folder = shutil.copytree(LANGUAGE / "external_weights", tmp_path / "run")
    parameters = (16 * 32 + 32) + 2 * 32 + (32 * 8 + 8)
    assert f"{4 * parameters / 1000:.2f} kB in .ptd files" in command("memory", folder)[1]
    (folder / "delegated.ptd").unlink()
    assert "forward,weights,\n" in command("memory", folder, "--by", "kind", "--format", "csv")[1].replace("\r", "")
    assert "put that file beside it" in " ".join(command("memory", folder)[1].split())


def test_it_needs_the_program():
    with pytest.raises(InspectorError, match="this needs the program"):
        inspector.load(CORPUS / "cnn").memory()


@pytest.mark.parametrize("case", ["one_method", "transformers_cache"])
def test_a_program_that_is_cut_anywhere_is_refused(case):
    whole = (LANGUAGE / case / "model.pte").read_bytes()
    for keep in (*range(8, 64), *range(64, len(whole), len(whole) // 150), len(whole) - 1):
        with pytest.raises(InspectorError, match="cut short"):
            Program(Source.named("model.pte", whole[:keep]))


@pytest.mark.parametrize("file", ["model.pte", "delegated.ptd"])
def test_the_command_refuses_a_file_that_lacks_its_last_byte(file, command, tmp_path):
    folder = shutil.copytree(LANGUAGE / "external_weights", tmp_path / "run")
    size = (folder / file).stat().st_size
    os.truncate(folder / file, size - 1)
    for path in (folder, folder / "model.pte"):
        status, out, error = command("memory", path)
        assert (status, out) == (2, "")
        assert f"{file}: damaged or cut short (it has {size - 1:,} of {size:,} bytes)" in error


@pytest.mark.parametrize(
    "blob",
    [
        b'CMJR{"version": 1, "key": "the_key", "functionName": "forward"}',
        b"a_library\nthe_key",
        b"ETCUDAFQN3\x07\x00\x00\x00the_keyAB\x00\x00",
        b"\x07\x00\x00\x00the_key\x00",
        b"\x01\x00the_key\x00",
    ],
    ids=["Core ML", "Metal", "CUDA", "FlatBuffer", "C"],
)
def test_a_key_is_found_in_each_form_of_blob(blob):
    keys = possible_keys(b"head" + blob + b"tail", 4, len(blob))
    assert [key for key in keys if "the_key" in key] == ["the_key"]


def test_equal_initial_values_of_state_count_once_as_weights():
    initial = inspector.load(LANGUAGE / "one_method").memory().query("location == 'initial state'")
    assert initial[["kind", "bytes"]].values.tolist() == [["weights", 16 * 16 * 4]]
