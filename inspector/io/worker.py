"""Keeps a native runtime in a process of its own. There it can crash, hang and print, and we can read its log."""

import pickle
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

_SCRIPT = Path(__file__).with_name("serving.py")


class Worker:
    def __init__(self, server_file: Path, explain: Callable[[list[str], str], str]) -> None:
        """`explain` makes a failure's message of the runtime's log and its error."""
        self._explain = explain
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (it lives as long as the process)
        # -P keeps this package's folder off the path, where its file names could hide a library's.
        self._process = subprocess.Popen(
            [sys.executable, "-P", _SCRIPT, server_file],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        self._owes_answer = False  # if so, the next question would get the answer to the last one
        weakref.finalize(self, _stop, self._process, self._log)

    @property
    def is_ready(self) -> bool:
        return not self._owes_answer and self._process.poll() is None

    def ask(self, *request: Any) -> Any:
        """Calls a method of the worker's `Server`, by its name and arguments. Raises RuntimeError if that fails."""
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
            raise RuntimeError(self._explain(self.log(), error))
        return answer

    def log(self) -> list[str]:
        """What the runtime printed for the last question."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace").splitlines()


class Workers:
    """A worker can take seconds to start, so one that is done with a program serves the next."""

    def __init__(self, start: Callable[[], Worker]) -> None:
        self._start, self._idle = start, list[Worker]()

    def warm_up(self) -> None:
        self._idle.append(self._take())

    def lend(self, borrower: object) -> Worker:
        """It is the borrower's own for as long as that lives."""
        worker = self._take()
        weakref.finalize(borrower, self._idle.append, worker)
        return worker

    def _take(self) -> Worker:
        while self._idle:
            worker = self._idle.pop()
            if worker.is_ready:
                return worker
        return self._start()


def _stop(process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
    process.kill()
    process.communicate()
    log.close()
