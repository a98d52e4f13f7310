"""Runs a lowered program on this machine, in a process of executorch_worker.py."""

import pickle
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from inspector.targets.on_executorch.lowering import PROGRAM_FILE, Lowered

_SCRIPT = Path(__file__).with_name("executorch_worker.py")
_LOG_LINES = 3
_LOG_NOISE = ("cpuinfo", "threadpool", "arg ", "operator_registry.cpp:278")


class Here:
    """Has one worker to itself, whose memory holds the program's state. If that worker ends, every later run fails."""

    def __init__(self, lowered: Lowered, workers: "Workers") -> None:
        self._lowered = lowered
        self._worker = workers.take()
        weakref.finalize(self, workers.give_back, self._worker)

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


class Workers:
    """A worker takes seconds to start, so one that is done with a program serves the next."""

    def __init__(self) -> None:
        self._idle: list[_Worker] = []

    def warm_up(self) -> None:
        self.give_back(self.take())

    def take(self) -> "_Worker":
        while self._idle:
            worker = self._idle.pop()
            if worker.is_ready:
                return worker
        return _Worker()

    def give_back(self, worker: "_Worker") -> None:
        self._idle.append(worker)


class _Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (it lives as long as the process)
        # -P keeps this package's folder off the path, where its file names could hide a library's.
        self._process = subprocess.Popen(
            [sys.executable, "-P", _SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )
        self._owes_answer = False  # if so, the next question would get the answer to the last one
        weakref.finalize(self, _stop, self._process, self._log)

    @property
    def is_ready(self) -> bool:
        return not self._owes_answer and self._process.poll() is None

    def ask(self, *request: Any) -> Any:
        """Calls a method of the worker's `Server`, by its name and arguments."""
        assert self._process.stdin
        assert self._process.stdout
        if self._owes_answer:
            raise RuntimeError("the runtime's process was stopped when an earlier run was interrupted")
        self._log.seek(0)
        self._log.truncate()
        try:
            self._owes_answer = True
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            answer, error = pickle.load(self._process.stdout)  # from our own child
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self._process.kill()  # in case that it only garbled its answer; one that has ended keeps its status
            answer, error = None, f"the runtime's process ended with status {self._process.wait()}"
        except BaseException:
            self._process.kill()
            self._process.wait()
            raise
        self._owes_answer = False
        if error is not None:
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").splitlines()
            raise RuntimeError("; ".join([*telling_lines(lines), error]))
        return answer


def telling_lines(log: list[str]) -> list[str]:
    """The first lines of the runtime's log that say what went wrong."""
    lines = [line for line in log if line.startswith("[") and not any(word in line for word in _LOG_NOISE)]
    return lines[:_LOG_LINES]


def _stop(process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
    process.kill()
    process.communicate()
    log.close()
