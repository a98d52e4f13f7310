"""Collects the calls that `validate` has checked."""

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from inspector.comparing.failure_files import Failure, failed_call_files
from inspector.comparing.text import validations_text
from inspector.exceptions import InspectorError, public
from inspector.io.writing import write_new, write_whole
from inspector.numerics.names import LIKENESSES, METRIC_TYPES, METRICS
from inspector.render import frames
from inspector.render.exports import export

_scopes: ContextVar[tuple["Validations", ...]] = ContextVar("scopes", default=())
_main_scopes: list["Validations"] = []  # a new thread does not inherit context variables


class Validations:
    """A thread-safe record of validated calls. It prints as a report.

    In a `with` block it collects that block's calls; one opened in the main thread also collects those of threads
    that have none of their own. All other calls go to `Validations.default`.

    Attributes:
        enabled: set `Validations.enabled = False` to turn every decorator off.
    """

    enabled: ClassVar[bool] = True
    default: ClassVar["Validations"]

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
            return frames.shown(call_table(list(self._rows)), frames.CALLS)

    @public
    def to_csv(self, path: str | os.PathLike[str]) -> None:
        write_whole(Path(path), f"{export(self.to_frame(), 'csv')}\n".encode())

    def report(self) -> pd.DataFrame:
        """One row for each function and line that called it."""
        return frames.shown(by_caller(self.to_frame()), frames.CALLERS)

    def best_times(self) -> pd.DataFrame:
        """The fastest passing call of each function on each shape of input."""
        return best_times(self.to_frame())

    @public
    def write_test(self, folder: str | os.PathLike[str], *, call: int | None = None) -> Path:
        """Writes a failed call, by default the first, as a pytest case, and returns the test's path."""
        with self._lock:
            kept = {number: failure for failures in self._failures.values() for number, failure in failures.items()}
            number = min(kept, default=-1) if call is None else call
            if number not in kept:
                listed = f"those kept are {', '.join(map(str, sorted(kept)))}" if kept else "none was kept"
                raise InspectorError(f"there is no such failed call with its tensors; {listed}")
            failure, row = kept[number], self._rows[number]
        files = failed_call_files(row, failure)
        return write_new(Path(folder), files)[-1]

    def _add(self, row: dict[str, Any], keep: Callable[[], Failure] | None) -> None:
        with self._lock:
            number, work = len(self._rows), (row["name"], row["shapes"])
            self._rows.append({"call": number, "warmup": work not in self._seen, **row})
            self._seen.add(work)
            if keep and len(kept := self._failures.setdefault(row["name"], {})) < self._keep_failures:
                kept[number] = keep()


Validations.default = Validations()


def record_call(row: dict[str, Any], keep: Callable[[], Failure] | None) -> None:
    """Adds it to the innermost open `Validations`. `keep` is called if a failure's tensors are to be kept."""
    validations = [Validations.default, *(_scopes.get() or _main_scopes)][-1]
    validations._add(row, keep)  # noqa: SLF001


def _open(scopes: tuple[Validations, ...]) -> None:
    _scopes.set(scopes)
    if threading.current_thread() is threading.main_thread():
        _main_scopes[:] = scopes


_COLUMNS = ("call", "name", "caller", "shapes", "passed", "failure", "error", "time_ms", "reference_ms", "warmup")
_TYPES = {"passed": "boolean", "warmup": "bool", "time_ms": "float64", "reference_ms": "float64"}
_TYPES |= METRIC_TYPES


def call_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Custom metrics come last."""
    columns = dict.fromkeys([*_COLUMNS, *METRICS, *(name for row in rows for name in row)])
    return pd.DataFrame(rows, columns=list(columns)).astype(_TYPES)


def by_caller(calls: pd.DataFrame) -> pd.DataFrame:
    keys = ["name", "caller"]
    # A call that could not be compared has not passed. The first on each shape may compile or allocate.
    steady = ~calls["warmup"] & calls["passed"].notna()
    calls = calls.assign(
        passed=calls["passed"].fillna(False).astype(bool),
        time_ms=calls["time_ms"].where(steady),
        reference_ms=calls["reference_ms"].where(steady),
    )
    worst = {name: (name, "min" if name in LIKENESSES else "max") for name in METRICS}
    report = calls.groupby(keys, sort=False, as_index=False).agg(
        calls=("call", "size"),
        pass_rate=("passed", "mean"),
        errors=("error", "count"),
        **worst,
        time_ms=("time_ms", "mean"),
        reference_ms=("reference_ms", "mean"),
    )
    return report.assign(speedup=report["reference_ms"] / report["time_ms"])


def best_times(calls: pd.DataFrame) -> pd.DataFrame:
    groups = calls[calls["passed"].fillna(False)].groupby(["name", "shapes"], sort=False, as_index=False)
    best = groups.agg(calls=("call", "size"), time_ms=("time_ms", "min"), reference_ms=("reference_ms", "min"))
    return best.assign(speedup=best["reference_ms"] / best["time_ms"])
