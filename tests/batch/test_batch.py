"""A small farm of real captures, on local processes and on a real Dask cluster."""

import gzip
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import zipfile
from contextlib import ExitStack, closing, suppress

import distributed
import pandas as pd
import psutil
import pytest
import torch
from cases import CORPUS, DATA, FIELD, load

import inspector
from inspector.batch import analysing, jobs
from inspector.cli.main import main
from inspector.profiling.profile import TIMES
from inspector.runtimes.executorch.etrecord.record import Record

TABLES = ("dumps", "runs", "profile", "culprits", "recurring_culprits", "recurring_slow")


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    root = tmp_path_factory.mktemp("farm")
    shutil.copy(CORPUS / "cnn" / "model.etrecord", root)
    for device, case in (("sound", "cnn"), ("broken", "fault_channel")):
        for index in range(15):
            shutil.copytree(CORPUS / case, root / device / str(index), ignore=shutil.ignore_patterns("*.etrecord"))
    os.truncate(root / "sound" / "3" / "model.etdp", 100)
    (root / "sound" / "4" / "model.etdp").unlink()
    shutil.copytree(CORPUS / "gpt_xnnpack", root / "other" / "own record")
    shutil.make_archive(root / "other" / "zipped", "zip", CORPUS / "profile_only")
    (root / "other" / "round").symlink_to(root)
    return root


@pytest.fixture(scope="module")
def local(farm, tmp_path_factory):
    output = tmp_path_factory.mktemp("local")
    assert main(["batch", str(farm), "-o", str(output), "--workers", "1"]) == 0
    return output


def table(output, name):
    return pd.read_parquet(output / f"{name}.parquet")


def assert_same(output, expected):
    for name in TABLES:
        pd.testing.assert_frame_equal(table(output, name), table(expected, name), check_exact=True)


def started(stack, *command):
    process = stack.enter_context(
        subprocess.Popen([sys.executable, "-m", *map(str, command)], stdout=subprocess.PIPE, text=True)
    )
    stack.callback(process.kill)
    return process


def until(holds):
    deadline = time.monotonic() + 300  # only so that a hang ends
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def done(output):
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{output}/.ledger.sqlite?mode=ro", uri=True)) as ledger:
        return ledger.execute("SELECT COUNT(*) FROM dumps").fetchone()[0]
    return 0


def test_the_tables_and_what_recurs(local):
    dumps = table(local, "dumps").set_index("dump")
    assert dumps["verdict"].value_counts().to_dict() == {"faulty": 15, "healthy": 14}
    assert "cut short" in dumps.loc["sound/3", "error"]
    assert "has no dump" in dumps.loc["sound/4", "error"]
    assert dumps.loc["other/zipped.zip", "runs"] == 20
    recurring = table(local, "recurring_culprits")[["device", "module", "cause", "dumps", "of"]]
    assert recurring.values.tolist() == [["broken", "blocks.0.conv2", "few channels", 15, 15]]
    profile = table(local, "profile").query("dump == 'sound/0'")
    assert profile["self_time"].tolist() == load("cnn").profile()["self_time"].tolist()
    assert table(local, "recurring_slow").query("device == 'sound'")["dumps"].tolist() == [13] * 3


def test_a_rerun_does_only_what_changed(command, tmp_path):
    for name in "abc":
        shutil.copytree(CORPUS / "profile_only", tmp_path / name)
    batch = ("batch", tmp_path, "-o", tmp_path / "out", "--workers", 1)
    assert "3 dumps of 3 devices, 3 analysed now" in command(*batch)[1]
    assert "0 analysed now" in command(*batch)[1]
    shutil.rmtree(tmp_path / "a")
    os.truncate(tmp_path / "b" / "model.etrecord", 10)
    assert "2 dumps of 2 devices, 1 analysed now" in command(*batch)[1]
    assert [bool(row["error"]) for row in json.loads(command(*batch, "--format", "json")[1])] == [True, False]


def test_a_worker_reads_a_shared_record_once(farm, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    opened, open_record = [], Record.__init__
    monkeypatch.setattr(Record, "__init__", lambda record, source: opened.append(source) or open_record(record, source))
    for job in jobs.find_jobs(farm, tmp_path, {})[:3]:
        assert analysing.analyse(job, {"load": {}, "profile": {}, "diagnose": {}})[1]["culprits"]
    assert len(opened) == 1


def test_a_killed_worker_and_then_a_killed_batch_lose_nothing(farm, local, command, tmp_path):
    with ExitStack() as stack:
        batch = started(stack, "inspector", "batch", farm, "-o", tmp_path, "--workers", 1)
        until(lambda: done(tmp_path) >= 2)
        (worker,) = (child for child in psutil.Process(batch.pid).children() if "spawn_main" in str(child.cmdline()))
        worker.kill()
        before = done(tmp_path)
        until(lambda: done(tmp_path) >= before + 2)
        batch.send_signal(signal.SIGKILL)
    kept = done(tmp_path)
    assert f" {32 - kept} analysed now" in command("batch", farm, "-o", tmp_path, "--workers", 1)[1]
    assert_same(tmp_path, local)


def test_dask_with_a_killed_worker_gives_the_same_tables(farm, local, tmp_path):
    file, output = tmp_path / "scheduler.json", tmp_path / "out"
    loopback = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file)
    with ExitStack() as stack:
        started(stack, "dask", "scheduler", "--port", 0, *loopback)
        workers = [started(stack, "dask", "worker", "--nthreads", 1, "--no-nanny", *loopback) for _ in range(2)]
        with distributed.Client(scheduler_file=file, timeout=300) as client:
            client.wait_for_workers(2)
            batch = started(stack, "inspector", "batch", farm, "-o", output, "--scheduler", client.scheduler.address)
            until(lambda: done(output) >= 2 and all(client.processing().values()))
        workers[0].kill()
        assert "32 analysed now" in batch.stdout.read()
        assert batch.wait() == 0
    assert_same(output, local)


def test_a_folder_with_no_dump_is_an_error(command, tmp_path):
    status, _, err = command("batch", tmp_path, "-o", tmp_path / "out")
    assert status == 2
    assert "has no dump anywhere" in err


def test_a_warm_up_costs_a_short_dump_its_times_and_not_its_verdict(command, copy_of, tmp_path):
    for name in ("fault_channel", "two_methods", "cnn"):
        copy_of(name)
    command("batch", tmp_path, "-o", tmp_path / "tables", "--warmup", 1, "--workers", 1)
    dumps = pd.read_parquet(tmp_path / "tables" / "dumps.parquet").sort_values("dump")
    assert dumps["verdict"].tolist() == ["healthy", "faulty", "healthy"]
    assert dumps["duration"].iloc[0] == inspector.load(tmp_path / "cnn").runs()["duration"][1:].median()
    assert dumps["duration"][1:].isna().all()


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_batch_is_resumed_and_keeps_its_columns(version, tmp_path, command):
    output = shutil.copytree(DATA / "stored" / f"batch_{version}", tmp_path / "batch")
    old = {path.name: pd.read_parquet(path) for path in output.glob("*.parquet")}
    shutil.copytree(CORPUS / "fault_channel", tmp_path / "farm" / "phone" / "fault_channel")
    assert command("batch", tmp_path / "farm", "-o", output, "--workers", 1)[0] == 0
    for name, table in old.items():
        new = pd.read_parquet(output / name)[table.columns]
        # Format 1 counted a kernel's wrapper in its time, and ranked by the mean.
        corrected = [*TIMES, "share", "rank"] if version == 1 else []
        corrected.append("allowed")  # both formats' releases had wider bounds
        assert new.dtypes.equals(table.dtypes)
        if version == 1 and name == "recurring_slow.parquet":
            continue  # its rows are chosen by those ranks
        pd.testing.assert_frame_equal(
            *(one.drop(columns=corrected, errors="ignore") for one in (new, table)), rtol=1e-3
        )


def test_findings_and_notes_reach_the_tables(tmp_path, command):
    for name in ("missing_kernel", "input_layout", "openvino"):
        shutil.copytree(FIELD / name, tmp_path / "farm" / "phone" / name)
    text = command("batch", tmp_path / "farm", "-o", tmp_path / "batch", "--workers", 1)[1]
    findings = pd.read_parquet(tmp_path / "batch" / "findings.parquet")
    assert findings[["stage", "cause"]].values.tolist() == [["input", "layout"], ["failure", "missing kernel"]]
    assert "missing kernel" in text
    assert "1 dump: OpenvinoBackend may compute in bfloat16" in text


def test_every_dump_is_a_row_with_all_that_diagnose_says(tmp_path):
    root, log = tmp_path / "farm", (DATA / "logs" / "plain.log").read_bytes()
    stale = shutil.copytree(CORPUS / "cnn", root / "stale")
    torch.save((torch.rand(1, 3, 16, 16) ** 3,), stale / "inputs.pt")
    shared = shutil.copytree(CORPUS / "fault_channel", root / "zipped")
    (shared / "phone").mkdir()
    with zipfile.ZipFile(shared / "phone" / "run.zip", "w") as archive:
        for name in ("model.etdp", "debug.bin"):
            archive.write(shared / name, name)
            (shared / name).unlink()
    cut = gzip.compress(log + b"noise\n" * 5000)[:-40]
    for name, content in {"cut/console.log.gz": cut, "beside/dmesg.gz": cut[:30], "beside/console.log": log}.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content)
    assert main(["batch", str(root), "-o", str(tmp_path / "out"), "--workers", "1"]) == 0
    rows = table(tmp_path / "out", "dumps").set_index("device")
    assert set(rows.index) == {"stale", "zipped", "cut", "beside"}
    assert list(rows["notes"]["stale"]) == inspector.load(stale).diagnose().notes != []
    assert rows["verdict"]["zipped"] == "faulty"
    assert "cut gzip file" in rows["error"]["cut"]
