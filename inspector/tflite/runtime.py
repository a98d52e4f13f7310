"""Starts LiteRT in a process of its own, since it prints a screenful for each model, and aborts on some."""

import os
import re
import threading
from pathlib import Path
from typing import Any

from inspector.io.worker import Worker

_SERVER = Path(__file__).with_name("server.py")
_LOG_LINES = 2
_MARKS = r"^(└ )?(ERROR: |[EF]\d{4} [^\]]*\] )?(\[[^\]]*\] ?)?"

_REFERENCES: dict[int, Worker] = {}  # by process, as a forked one must not use its parent's
_ONE_AT_A_TIME = threading.Lock()


def start_worker() -> Worker:
    return Worker(_SERVER, _explained)


def on_reference_kernels(content: bytes, inputs: list[Any]) -> list[Any]:
    """Runs a model once. Raises RuntimeError if the kernels refuse it."""
    with _ONE_AT_A_TIME:
        worker = _REFERENCES.get(os.getpid())
        if worker is None or not worker.is_ready:
            worker = _REFERENCES[os.getpid()] = start_worker()
        outputs: list[Any] = worker.ask("reference", content, inputs)
    return outputs


def _explained(log: list[str], error: str) -> str:
    """Its first errors and then its last word, without their marks of time and place."""
    # XNNPACK logs one of LiteRT's own flags as an error, in the first program of a process that works too.
    logged = [line for line in log if re.match(r"ERROR: |[EF]\d{4} ", line) and "is deprecated" not in line]
    lines = (re.sub(_MARKS, "", line).strip(". ") for line in (*logged[:_LOG_LINES], *error.splitlines()))
    return "; ".join(dict.fromkeys(filter(None, lines))) or f"LiteRT gives no reason but {error.splitlines()[-1]}"
