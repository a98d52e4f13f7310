"""Runs a lowered program on this machine, in a process of its own."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from inspector.io.worker import Worker, Workers
from inspector.targets.on_executorch.lowering import PROGRAM_FILE, Lowered

_SERVER = Path(__file__).with_name("server.py")
_LOG_LINES = 3
_LOG_NOISE = ("cpuinfo", "threadpool", "arg ", "operator_registry.cpp:278")


class Here:
    """Has one worker to itself, whose memory holds the program's state. If that worker ends, every later run fails."""

    def __init__(self, lowered: Lowered, workers: Workers) -> None:
        self._lowered = lowered
        self._worker = workers.lend(self)

    def execute(self, leaves: list[Any]) -> tuple[list[Any], int | None]:
        """The method's outputs, and the nanoseconds that it took."""
        folder = self._lowered.folder.path
        data_files = [folder / name for name in self._lowered.data_files]
        outputs, nanoseconds = self._worker.ask(
            "execute", folder / PROGRAM_FILE, data_files, self._lowered.arranged(leaves)
        )
        return outputs, nanoseconds

    def save_timings(self, path: Path) -> None:
        with suppress(RuntimeError):  # a worker that ended took its timings along
            self._worker.ask("save_timings", self._lowered.folder.path / PROGRAM_FILE, path)


def start_worker() -> Worker:
    return Worker(_SERVER, lambda log, error: "; ".join([*telling_lines(log), error]))


def telling_lines(log: list[str]) -> list[str]:
    """The first lines of the runtime's log that say what went wrong."""
    lines = [line for line in log if line.startswith("[") and not any(word in line for word in _LOG_NOISE)]
    return lines[:_LOG_LINES]
