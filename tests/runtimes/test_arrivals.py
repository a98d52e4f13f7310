"""Dumps as they arrive: in console logs, archives and bug reports; and Ascend's table."""

import gzip
import re
import shutil

import pandas as pd
import pytest
from cases import CORPUS, load

import inspector
from inspector import InspectorError, InspectorWarning

LOGS = CORPUS.parent / "logs"
RECORD = CORPUS / "release_1_6" / "model.etrecord"
PLAIN = (LOGS / "plain.log").read_text()


def wrapped(text, prefix="", width=79):
    return "".join(
        f"{prefix}{line[start : start + width]}\r\n"
        for line in text.splitlines()
        for start in range(0, len(line), width)
    )


FORMS = {name: (LOGS / f"{name}.log").read_bytes() for name in ("plain", "crlf_timestamps", "release_0_6")}
FORMS |= {
    "wrapped": wrapped(PLAIN, width=37).encode(),
    "stamped and coloured": wrapped(PLAIN, "\x1b[32m2026-01-02T03:04:05.678Z\x1b[0m ").encode(),
    "of a CI job": wrapped(PLAIN, "board-1 | [  1.250] ").encode(),
    "release 0.7": re.sub(r"#\[.*\]", "#---", PLAIN).encode(),
    "gzipped": gzip.compress(PLAIN.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_gives_the_dump_inside_it(form):
    dump, inner = inspector.load(FORMS[form], record=RECORD), load("release_1_6")
    pd.testing.assert_frame_equal(dump.events(), inner.events())
    assert dump.runs()["unit"][0] == "cycles"
    if form != "release_0_6":
        pd.testing.assert_frame_equal(dump.errors(), inner.errors())


def test_each_of_several_dumps_keeps_its_own_buffer():
    other = re.sub(r'(?<=echo ")rSW\+', "AAAA", PLAIN)
    dump = inspector.load((PLAIN + other).encode(), record=RECORD)
    assert dump.diagnose().culprits["run"].unique().tolist() == [1]
    with pytest.warns(InspectorWarning, match=r"dump 2 of 2.*cut short"):
        assert len(inspector.load(PLAIN.encode() + (LOGS / "cut_short.log").read_bytes()).runs()) == 1


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ((LOGS / "cut_short.log").read_text(), "cut short"),
        (PLAIN[:2000], "cut short"),
        (PLAIN[:-900] + PLAIN[-896:], "lost characters"),
        (PLAIN[:-900] + "\nW [wdt] reset!\n" + PLAIN[-900:], "other output inside"),
    ],
    ids=["in the dump", "in the buffer", "lost", "interleaved"],
)
def test_a_spoilt_log_says_so(log, message):
    with pytest.raises(InspectorError, match=message):
        inspector.load(log.encode())


def test_a_bug_report_whatever_its_files_are_called(tmp_path, command):
    report = tmp_path / "report" / "attachments"
    report.mkdir(parents=True)
    for old, new in (("model.etdp", "a"), ("model.etrecord", "b.dat"), ("inputs.pt", "inputs.pt")):
        (report / f"{new}.gz").write_bytes(gzip.compress((CORPUS / "fault_channel" / old).read_bytes()))
    shutil.copy(CORPUS / "fault_channel" / "debug.bin", report / "tensors")
    (report / "notes.txt").write_text("it is wrong")
    for path in (report.parent, shutil.make_archive(tmp_path / "bug", "zip", report.parent)):
        assert inspector.load(path).diagnose().culprits["module"].tolist() == ["blocks.0.conv2"]


def test_a_folder_with_a_log_and_one_with_two(tmp_path):
    shutil.copy(RECORD, tmp_path)
    (tmp_path / "uart.txt").write_text(PLAIN)
    assert inspector.load(tmp_path).diagnose().verdict == "healthy"
    (tmp_path / "again").write_text(PLAIN)
    with pytest.raises(InspectorError, match=r"again and uart\.txt could each be the dump"):
        inspector.load(tmp_path)


CSV = """\
Device_id,OP Type,Core Type,Count,Total Time(us),Min Time(us),Avg Time(us),Max Time(us),Ratio(%)
0,MatMul,AI_CORE,4,1500.5,300.25,375.125,450,75.025
0,Cast,AI_VECTOR_CORE,10,399.5,20,39.95,60.5,19.975
0,Cast,AI_CPU,1,100,100,100,100,5
"""


def statistics(tmp_path, text, **options):
    (tmp_path / "op_statistic.csv").write_bytes(text.encode())
    return inspector.load(tmp_path / "op_statistic.csv").profile(unit="us", **options)


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.replace("Cast,AI_CPU", "CAST,AI_CPU"),
        "\ufeff" + CSV.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        "Run 7\n\n" + CSV.replace(",", "\t").replace("OP Type", "op type").replace("Time(", "Time (") + "\t\t\n",
        re.sub(r"^\w+,|,[^,]*$", "", CSV, flags=re.MULTILINE),
    ],
)
def test_ascends_table_as_spreadsheets_save_it(text, tmp_path):
    rows = statistics(tmp_path, text, by="op_type")
    assert rows[["op", "count", "self_time", "min", "max"]].values.tolist() == [
        ["MatMul", 4, 1500.5, 300.25, 450],
        ["Cast", 11, 499.5, 20, 100],
    ]
    assert rows["share"].tolist() == pytest.approx([0.75025, 0.24975])
    assert rows["p50"].isna().all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("1500.5", '"1,500.5"'), "line 2: '1,500.5' is not a plain number"),
        (CSV.replace(",", ";").replace("1500.5", "1.500"), "thousands separators"),
        (CSV.replace("Total Time(us)", "Total Time(ms)"), r"0 columns Total Time\(us\)"),
        (CSV + ",Total,,15,2000,,,,\n", "counted twice"),
    ],
)
def test_a_doubtful_table_is_refused(text, message, tmp_path):
    with pytest.raises(InspectorError, match=message):
        statistics(tmp_path, text)


def test_a_missing_total_leaves_every_share_unknown(tmp_path):
    assert statistics(tmp_path, CSV.replace("1500.5", "N/A"))["share"].isna().all()


def test_the_table_answers_only_profile(tmp_path, command):
    statistics(tmp_path, CSV)
    assert "MatMul  AI_CORE" in command("profile", tmp_path / "op_statistic.csv")[1]
    for verb in ("info", "errors", "diagnose", "quantization"):
        assert "has only totals" in command(verb, tmp_path / "op_statistic.csv")[2]


def test_a_crowded_folder_loses_no_file(copy_of):
    folder = copy_of("cnn")
    for index in range(2100):
        (folder / f"{index}.txt").touch()
    assert inspector.load(folder).diagnose().unchecked.empty
    with pytest.raises(InspectorError, match="over the limit of 2,000 files below"):
        inspector.load(folder.parent)


@pytest.mark.parametrize("verb", ["report", "export"])
def test_a_zipped_capture_is_never_written_over(command, tmp_path, verb):
    archive = shutil.make_archive(tmp_path / "capture", "zip", CORPUS / "profile_only")
    status, _, error = command(verb, archive, "-o", archive)
    assert (status, "one of the files being read" in error) == (2, True)
