"""Finds the target's tensors in a saved capture's dump."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from inspector.io.source import Source
from inspector.ir.trace import StoredTensor
from inspector.runtimes.executorch.etdump.events import Events, TensorRef
from inspector.runtimes.executorch.etdump.runs import find_runs, run_outputs, run_steps


@dataclass(frozen=True)
class LoggedRun:
    values: list[StoredTensor]  # by instruction
    outputs: list[StoredTensor]
    nanoseconds: int
    complete: bool
    start: int


def logged_runs(events: Events, buffer: Source | None, check: Callable[[], None] = lambda: None) -> list[LoggedRun]:
    """`check` is called before a tensor is read."""

    def stored(ref: Any) -> StoredTensor:
        def read() -> Any:
            from inspector.runtimes.executorch.etdump.buffer import DebugBuffer

            check()
            return DebugBuffer(buffer, events.name).read(ref)

        if not isinstance(ref, TensorRef):
            raise ValueError(f"{events.name} has a value that is no tensor")
        return StoredTensor(ref.dtype, ref.shape, read)

    runs = []
    for run in find_runs(events):
        values = [stored(value) for step in run_steps(events, run) for value in step.values]
        outputs = [stored(value) for value in run_outputs(events, run)]
        ticks, start = (0 if math.isnan(time) else int(time) for time in (run.ticks, run.start_tick))
        runs.append(LoggedRun(values, outputs, ticks, run.complete, start))
    return runs
