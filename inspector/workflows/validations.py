"""Collects the calls that `validate` has checked."""

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from inspector.analysis.comparing import calls
from inspector.exceptions import InspectorError
from inspector.formats.writing import write_new, write_whole
from inspector.results.comparison import Comparison
from inspector.views.exports import export
from inspector.views.validations import validations_text
from inspector.workflows.failed_call import failed_call_files

_scopes: ContextVar[tuple["Validations", ...]] = ContextVar("scopes", default=())


@dataclass(frozen=True)
class Failure:
    """What it takes to write a failed call out."""

    comparison: Comparison
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    function: Any  # None where calling it on the arguments would not give what was compared


class Validations:
    """A thread-safe record of validated calls. It prints as a report.

    In a `with` block it collects that block's calls; one opened in the main thread also collects those of threads
    that have none of their own. All other calls go to `Validations.default`.

    Attributes:
        enabled: set `Validations.enabled = False` to turn every decorator off.
    """

    enabled: ClassVar[bool] = True
    default: ClassVar["Validations"]
    _main_scopes: ClassVar[tuple["Validations", ...]] = ()

    def __init__(self, *, keep_failures: int = 3) -> None:
        """`keep_failures` is how many failed calls of each function keep their tensors, for `write_test`."""
        self._keep_failures = keep_failures
        self._lock = threading.Lock()
        self.clear()

    def __enter__(self) -> "Validations":
        _open((*_scopes.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _open(_scopes.get()[:-1])

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return validations_text(self.report(), self.to_frame())

    @property
    def passed(self) -> bool:
        """Whether there were calls, and every one was compared and passed."""
        with self._lock:
            return bool(self._rows) and all(row["passed"] for row in self._rows)

    def clear(self) -> None:
        with self._lock:
            self._rows: list[dict[str, Any]] = []
            self._failures: dict[str, dict[int, Failure]] = {}
            self._seen: set[tuple[str, str]] = set()

    def to_frame(self) -> pd.DataFrame:
        """One row a call, in the order they ended."""
        with self._lock:
            return calls.call_table(list(self._rows))

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        write_whole(Path(path), f"{export(self.to_frame(), 'csv')}\n".encode())

    def report(self) -> pd.DataFrame:
        """One row for each function and line that called it."""
        return calls.by_caller(self.to_frame())

    def best_times(self) -> pd.DataFrame:
        """The fastest passing call of each function on each shape of input."""
        return calls.best_times(self.to_frame())

    def write_test(self, folder: str | os.PathLike[str], *, call: int | None = None) -> Path:
        """Writes a failed call, by default the first, as a pytest case, and returns the test's path."""
        with self._lock:
            kept = {number: failure for failures in self._failures.values() for number, failure in failures.items()}
            number = min(kept, default=-1) if call is None else call
            if number not in kept:
                listed = f"those kept are {', '.join(map(str, sorted(kept)))}" if kept else "none was kept"
                raise InspectorError(f"there is no such failed call with its tensors; {listed}")
            failure, row = kept[number], self._rows[number]
        files = failed_call_files(row, failure.comparison, failure.arguments, failure.function)
        return write_new(Path(folder), files)[-1]

    def _add(self, row: dict[str, Any], keep: Callable[[], Failure] | None) -> None:
        with self._lock:
            number, work = len(self._rows), (row["name"], row["shapes"])
            self._rows.append({"call": number, "warmup": work not in self._seen, **row})
            self._seen.add(work)
            if keep and len(kept := self._failures.setdefault(row["name"], {})) < self._keep_failures:
                kept[number] = keep()


Validations.default = Validations()


def current() -> Validations:
    return (_scopes.get() or Validations._main_scopes or (Validations.default,))[-1]


def _open(scopes: tuple[Validations, ...]) -> None:
    _scopes.set(scopes)
    # A new thread does not inherit context variables.
    if threading.current_thread() is threading.main_thread():
        Validations._main_scopes = scopes
