"""Finds the runs among a dump's events, and the instructions within a run."""

from dataclasses import dataclass, field

import numpy as np

from inspector.runtimes.executorch.etdump.events import MISSING, Column, Events, Logged, TensorRef, elapsed, flatten

EXECUTE, STEP = "Method::execute", "Method::step"
METHOD_INIT, LOAD_METHOD = "Method::init", "Program::load_method"
KERNEL_CALL, DELEGATE_CALL, JUMP_CALL = "OPERATOR_CALL", "DELEGATE_CALL", "JF_CALL"
MOVE_CALL, FREE_CALL = "MOVE_CALL", "FREE_CALL"
MODULE_CALL = "MODULE_CALL"  # not ExecuTorch's: a call that may enclose others, and names its own module
CALLS = (MODULE_CALL, KERNEL_CALL, DELEGATE_CALL, JUMP_CALL, MOVE_CALL, FREE_CALL)


@dataclass(frozen=True)
class RunRows:
    """One execution of a method. `spans` and `values` are its rows in those columns."""

    number: int
    start: int
    stop: int
    spans: slice
    values: slice
    bundled_input: int | None
    complete: bool
    ticks: float
    after_load: bool
    start_tick: float


@dataclass
class Step:
    """One execution of one instruction."""

    instruction: int
    iteration: int
    call: str | None = None  # None if the runtime did not time instructions
    kernel: str | None = None  # None for primitives such as size arithmetic
    values: list[Logged] = field(default_factory=list)
    inside: list[str] = field(default_factory=list)  # the identifiers of its backend's events
    inner: list[tuple[str, TensorRef]] = field(default_factory=list)  # what its backend logged, by identifier
    partial: bool = False  # its dump is malformed, and lacks the values whose type the runtime cannot log
    failed: bool = False  # the run stopped at it

    @property
    def tensors(self) -> list[TensorRef]:
        return [value for value in flatten(self.values) if isinstance(value, TensorRef)]


def find_runs(events: Events) -> list[RunRows]:
    spans = events.spans
    loads = spans.position[events.named(spans.name, METHOD_INIT, LOAD_METHOD)]
    all_frames = np.flatnonzero(events.named(spans.name, EXECUTE, STEP))
    frame_ticks = elapsed(spans.start[all_frames], spans.end[all_frames])
    runs: list[RunRows] = []
    loads_seen = 0
    loads_by_block = np.searchsorted(loads, [block.stop for block in events.blocks]).tolist()
    for block, loads_so_far in zip(events.blocks, loads_by_block, strict=True):
        # Stepping opens no block, so a run can share one with the loading that went before it.
        start = max(block.start, int(loads[loads_so_far - 1]) + 1 if loads_so_far else 0)
        span_rows, value_rows = (rows_between(column.position, start, block.stop) for column in (spans, events.values))
        own_frames = rows_between(all_frames, span_rows.start, span_rows.stop)
        frames = all_frames[own_frames]
        executed = (spans.instruction[span_rows] != MISSING).any() or value_rows.stop > value_rows.start
        if not (len(frames) or executed or block.name == "Execute"):
            continue
        ticks = frame_ticks[own_frames].sum() if len(frames) else np.nan
        runs.append(
            RunRows(
                number=len(runs),
                start=start,
                stop=block.stop,
                spans=span_rows,
                values=value_rows,
                bundled_input=block.bundled_input,
                complete=len(frames) > 0,
                ticks=float(ticks),
                after_load=loads_so_far > loads_seen,
                start_tick=float(spans.start[frames[0]]) if len(frames) else np.nan,
            )
        )
        loads_seen = loads_so_far
    return runs


def run_steps(events: Events, run: RunRows) -> list[Step]:
    """A run's instructions in the order they ran. Branches skip indices and loops repeat them."""
    spans, values = events.spans, events.values
    span_rows = np.flatnonzero(spans.instruction[run.spans] != MISSING) + run.spans.start
    value_rows = np.flatnonzero(values.instruction[run.values] != MISSING) + run.values.start
    entries = sorted(
        (position, instruction, row, columns is values)
        for columns, rows in ((spans, span_rows), (values, value_rows))
        for position, instruction, row in zip(
            columns.position[rows].tolist(), columns.instruction[rows].tolist(), rows.tolist(), strict=True
        )
    )
    steps: list[Step] = []
    iterations: dict[int, int] = {}
    for _, instruction, row, is_value in entries:
        if not steps or steps[-1].call is not None or steps[-1].instruction != instruction:
            iterations[instruction] = iterations.get(instruction, -1) + 1
            steps.append(Step(instruction, iterations[instruction], partial=events.malformed))
        step = steps[-1]
        if is_value and (values.delegate_number[row], values.delegate_text[row]) != (MISSING, MISSING):
            text, logged = values.delegate_text[row], flatten([events.value(row)])
            identifier = str(values.delegate_number[row]) if text == MISSING else events.strings[text]
            step.inner += [(identifier, tensor) for tensor in logged if isinstance(tensor, TensorRef)]
        elif is_value:
            step.values.append(events.value(row))
        elif (code := spans.delegate_text[row]) != MISSING:
            step.inside.append(events.strings[code])
        elif (code := spans.name[row]) != MISSING:
            if (name := events.strings[code]) in CALLS:
                step.call = name
            else:
                step.kernel = name  # the outermost span ends last, so its name stays
    if steps and not run.complete:
        steps[-1].failed = True
    return steps


def run_outputs(events: Events, run: RunRows) -> list[Logged]:
    """The method's outputs. Its scalar outputs are not flagged; they are known by belonging to no instruction."""
    rows = np.flatnonzero(events.values.instruction[run.values] == MISSING) + run.values.start
    return [events.value(row) for row in rows]


def is_of_modules(events: Events) -> bool:
    """Whether the dump times modules, as `capture` does, and not instructions."""
    return MODULE_CALL in events.strings


def split_module(kernel: str) -> tuple[str, str | None]:
    """The operator and the module in the name of a module's span: "Linear@blocks.0.qkv"."""
    op, mark, module = kernel.partition("@")
    return op, module if mark else None


def fingerprint(events: Events, run: RunRows) -> tuple[bytes, ...]:
    """Equal for runs that executed the same instructions on the same shapes."""
    spans = events.spans
    columns = [column[run.spans] for column in (spans.instruction, spans.name, spans.delegate_text)]
    columns.append(events.values.instruction[run.values])
    return (*(column.tobytes() for column in columns), events.tensor_layouts(run.values))


def rows_between(position: Column, start: int, stop: int) -> slice:
    first, last = position.searchsorted(np.array([start, stop], position.dtype)).tolist()
    return slice(first, last)
