import gc
import shutil

import pytest
from cases import CORPUS

from inspector.cli.main import main

gc.set_threshold(200_000)  # as the command does


@pytest.fixture
def copy_of(tmp_path):
    """Copies a case to where a test may damage it."""
    return lambda name: shutil.copytree(CORPUS / name, tmp_path / name)


@pytest.fixture
def command(capsys):
    """Runs `inspector`, and returns its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
