import gc
import shutil
import sys
from unittest.mock import patch

import pytest
from cases import CORPUS

from inspector.backends.registry import BACKENDS
from inspector.cli.main import main
from inspector.comparing.trees import ADAPTERS
from inspector.replay.operators import REGISTERED

gc.set_threshold(200_000)  # as the command does


@pytest.fixture(autouse=True)
def own_extensions():
    """What a test registers through `inspector.extend` ends with it."""
    with patch.dict(REGISTERED), patch.dict(BACKENDS), patch.dict(ADAPTERS):
        yield


@pytest.fixture(autouse=True)
def own_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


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
