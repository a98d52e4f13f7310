"""Old files stay until the new are whole, and links and pipes are written through."""

import errno
import os
import subprocess
import sys

import pytest
import torch
from cases import CORPUS

import inspector
from inspector.io.writing import WholeFiles


def test_a_link_and_a_pipe_are_written_through(command, tmp_path):
    (real := tmp_path / "real.json").write_text("old")
    real.chmod(0o600)
    (link := tmp_path / "link.json").symlink_to(real)
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert [command("export", CORPUS / "cond", "-o", path)[0] for path in (link, pipe)] == [0, 0]
        assert reader.read() == real.read_bytes() != b"old"
    assert (link.is_symlink(), pipe.is_fifo(), real.stat().st_mode & 0o777) == (True, True, 0o600)


def test_files_are_replaced_together_or_not_at_all(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(inspector.InspectorError, match="b: cannot be written"), WholeFiles() as files:  # noqa: PT012
        files.write(tmp_path / "a", b"new")
        files.write(tmp_path / "missing" / "b", b"new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


class Unlucky(torch.nn.Module):
    def forward(self, x):
        raise OSError(errno.ENOENT, "the model's own table is missing")


def test_a_failed_capture_keeps_the_old_one_and_passes_on_the_models_error(tmp_path):
    model = torch.nn.Sequential(torch.nn.ReLU())
    inspector.capture(model, torch.ones(2), tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(OSError, match="the model's own table"):
        inspector.capture(torch.nn.Sequential(Unlucky()), torch.ones(2), tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert inspector.capture(model, torch.ones(3), tmp_path).outputs()[0].tolist() == [1, 1, 1]


def test_a_full_disk_is_an_error_and_no_regression():
    dump = CORPUS / "profile_only"
    with open("/dev/full", "w") as full:
        arguments = [sys.executable, "-m", "inspector", "diff", dump, dump]
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "inspector: a file or the output: No space left on device\n")
