"""Bad input gets one line with the file, the cause and the remedy, and exit status 2."""

import os
import shutil

import pytest
from cases import CORPUS, GRAPH, rewrite_record

import inspector
from inspector.compat import Inspector


@pytest.fixture
def refused(command):
    def check(*arguments, naming, because):
        status, out, err = command(*arguments)
        assert (status, out) == (2, "")
        (line,) = err.splitlines()
        assert naming in line
        assert because in line
        assert "; " in line

    return check


@pytest.mark.parametrize(
    ("file", "keep", "because"),
    [
        ("model.etdp", 0, "is empty"),
        ("model.etdp", 7, "cut short"),
        ("model.etdp", 9000, "cut short, 9,000 of 22,432 bytes"),
        ("model.etrecord", 0, "is empty"),
        ("model.etrecord", 9000, "cut short"),
        ("debug.bin", 0, "too short"),
        ("debug.bin", 9000, "too short, 9,000 bytes"),
        ("inputs.pt", 900, "damaged"),
    ],
)
def test_empty_and_cut_files(file, keep, because, copy_of, refused):
    folder = copy_of("cnn")
    os.truncate(folder / file, keep)
    refused("errors", folder, naming=file, because=because)


@pytest.mark.parametrize("flag", [None, "--record", "--buffer", "--inputs"])
def test_missing_files(flag, refused):
    arguments = (CORPUS / "cnn", flag, "nowhere.pt") if flag else ("nowhere.pt",)
    refused("errors", *arguments, naming="nowhere.pt", because="No such file")


def test_swapped_files(refused):
    dump, record = CORPUS / "cnn" / "model.etdp", CORPUS / "cnn" / "model.etrecord"
    refused("profile", record, "--record", dump, naming="model.etrecord", because="not a dump")
    refused("profile", dump, "--record", dump, naming="model.etdp", because="a dump, not an ETRecord")
    refused("errors", dump, "--buffer", record, naming="model.etrecord", because="not a debug buffer")
    refused("info", CORPUS / "cnn" / "truth.json", naming="truth.json", because="not a dump")


@pytest.mark.parametrize("verb", ["errors", "diagnose", "quantization"])
def test_another_models_record(verb, refused):
    record = CORPUS / "gpt" / "model.etrecord"
    refused(verb, CORPUS / "cnn", "--record", record, naming=str(record), because="not the record of run 0")


def test_what_a_question_needs_is_named(refused):
    dump, record = CORPUS / "cnn" / "model.etdp", CORPUS / "cnn" / "model.etrecord"
    refused("errors", dump, naming="model.etdp", because="needs the model's graph")
    refused("errors", dump, "--record", record, naming="model.etdp", because="debug buffer, and none was found")
    refused("errors", CORPUS / "profile_only", naming="model.etdp", because="timings but no tensors")
    refused("errors", CORPUS / "cnn", "--run", 3, naming="model.etdp", because="none numbered 3")


def test_a_record_that_cannot_be_read(copy_of, refused):
    folder = copy_of("cnn")
    rewrite_record(folder, {GRAPH: b'{"graph_module": 3}'})
    refused("errors", folder, naming="model.etrecord", because="cannot read the graph")


BAD_RECORDS = {
    "cut short": lambda folder: os.truncate(folder / "model.etrecord", 9000),
    "is empty": lambda folder: os.truncate(folder / "model.etrecord", 0),
    "has no debug handle map": lambda folder: rewrite_record(folder, {"debug_handle_map": None}),
    "debug handle map is empty": lambda folder: rewrite_record(folder, {"debug_handle_map": b"{}"}),
    "map is empty": lambda folder: rewrite_record(folder, {"debug_handle_map": b'{"forward": {}}'}),
    "cannot read the graph": lambda folder: rewrite_record(folder, {GRAPH: b'{"graph_module": 3}'}),
    "not the record of run 0": lambda folder: shutil.copy(CORPUS / "gpt" / "model.etrecord", folder),
}


@pytest.mark.parametrize("problem", BAD_RECORDS)
def test_a_bad_record_is_named_and_blocks_nothing_that_the_dump_alone_gives(problem, copy_of, command):
    BAD_RECORDS[problem](folder := copy_of("cnn_xnnpack"))
    for verb, *flags in (["info"], ["profile", "--format", "csv"], ["report", "-o", folder / "report.html"]):
        status, _, error = command(verb, folder, *flags)
        assert (status, problem in error) == (0, True)
    assert (
        command("profile", folder, "--format", "csv")[1]
        == command("profile", folder / "model.etdp", "--format", "csv")[1]
    )
    assert problem in (folder / "report.html").read_text()

    files = {"etdump_path": folder / "model.etdp", "debug_buffer_path": folder / "debug.bin"}
    with pytest.warns(inspector.InspectorWarning) as heard:
        table = Inspector(**files, etrecord=folder / "model.etrecord").to_dataframe()
    assert problem in str(heard[0].message)
    assert not table["op_types"].any()


def test_a_short_buffer_still_gives_what_it_holds(copy_of):
    folder = copy_of("cnn")
    os.truncate(folder / "debug.bin", 50_000)
    assert set(inspector.load(folder).errors(0)["status"]) == {"compared"}


def test_a_folder_is_searched_by_content_and_never_guessed_at(copy_of, refused):
    folder = copy_of("cnn")
    for old, new in (("model.etdp", "etdump.bin"), ("model.etrecord", "r.bin"), ("debug.bin", "DEBUG_OUTPUT.BIN")):
        (folder / old).rename(folder / new)
    (folder / "input0.bin").write_bytes(bytes(16))
    assert set(inspector.load(folder).errors()["status"]) == {"compared"}
    (folder / "second.etdp").write_bytes((folder / "etdump.bin").read_bytes())
    refused("info", folder, naming="etdump.bin and second.etdp", because="could each be the dump")
    (folder / "empty").mkdir()
    refused("info", folder / "empty", naming="empty", because="has no dump")


def test_a_buffer_replaced_after_loading_is_not_read(copy_of):
    folder = copy_of("cnn")
    dump = inspector.load(folder)
    (folder / "debug.bin").write_bytes(bytes(200_000))
    with pytest.raises(inspector.InspectorError, match="changed since it was loaded"):
        dump.outputs()
