"""Turns a malformed dump's events into those that a sound writer would have left."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from inspector.exceptions import InspectorError
from inspector.io.source import Source
from inspector.ir.recording import CONSTANT
from inspector.runtimes.executorch.etdump.events import (
    DTYPE_CODES,
    MISSING,
    VALUE_KINDS,
    Column,
    Events,
    Logged,
    TensorColumns,
    TensorRef,
    ValueColumns,
    flatten,
)
from inspector.runtimes.executorch.etdump.runs import CALLS, KERNEL_CALL, RunRows, find_runs, run_outputs, run_steps
from inspector.runtimes.executorch.etrecord.record import Record
from inspector.runtimes.executorch.pairing.methods import MethodMatcher
from inspector.runtimes.executorch.program.reader import Program
from inspector.runtimes.executorch.salvage.expected import Group, MisfitError, expected_groups
from inspector.runtimes.executorch.salvage.placing import Runs, place
from inspector.runtimes.executorch.salvage.witness import Replays

_CAUSE = "the runtime left it malformed, as it does when it logs a float16, bfloat16 or complex tensor"


@dataclass(frozen=True)
class Insertion:
    position: int  # of the event that it follows, or that it comes `before`
    instruction: int
    value: Logged
    before: bool = False


def restore(
    events: Events,
    record: Record | None,
    program: Program | None,
    buffer: Source | None,
    method: str | Sequence[str] | None,
    inputs: Callable[[], Any],
) -> Events:
    """With every logged value, or with none and the reason. `inputs` reads the user's."""
    timings = with_values(events, [])
    if record is None or buffer is None:
        lacking = " and the ".join(name for name, file in (("record", record), ("debug buffer", buffer)) if not file)
        return _without_tensors(timings, f"they need the {lacking}")
    runs = find_runs(events)
    try:
        matcher = MethodMatcher(events, runs, record, program, method)
        matcher.check_record()
        replays = Replays(record, buffer, matcher, runs, inputs)
        expected = _expected(events, runs, matcher, replays)
        placed = place(expected, buffer.map() if buffer.size else b"", replays)
    except MisfitError as error:
        also = "" if program else ", add its model.pte"
        problem = f"{error}; check that all files are of this very capture{also}, or capture the model in float32"
        return _without_tensors(timings, problem)
    except InspectorError as error:
        return _without_tensors(timings, str(error))
    insertions = [item for run, groups in zip(runs, placed, strict=True) for item in _insertions(events, run, groups)]
    restored = with_values(events, insertions)
    count = sum(entry.lost for groups in placed for group in groups for entry in group.results)
    restored.salvage = (
        f"{events.name}: salvaged, since {_CAUSE}. Its timings are as written. {count:,} tensors were placed in the "
        "buffer from the record's shapes, and passed the checks for consistency"
    )
    groups = (group for groups in placed for group in groups if any(entry.guessed for entry in group.results))
    if guessed := sorted({group.step.instruction for group in groups if group.step}):
        restored.salvage += (
            f". But the outputs of instruction {', '.join(map(str, guessed[:6]))} may be in the wrong order, since "
            "they are far from the replay's; model.pte has the right one"
        )
    return restored


def _without_tensors(timings: Events, reason: str) -> Events:
    timings.salvage = f"{timings.name}: only its timings were salvaged, since {_CAUSE}. Its tensors were not: {reason}"
    return timings


def _expected(events: Events, runs: list[RunRows], matcher: MethodMatcher, replays: Replays) -> Runs:
    if any(match.method == CONSTANT for match in matcher.matching.matches):
        raise MisfitError("a run has no instructions, so nothing says what it logged")
    expected = []
    for run in runs:
        pairing, steps = matcher.pairing(run), run_steps(events, run)
        if not all(step.call for step in steps) or not steps:
            raise MisfitError("its instructions were not timed, so nothing says which of them ran")
        shapes = partial(replays.input_shapes, run.number)
        groups = expected_groups(pairing, steps, run_outputs(events, run) if run.complete else None, shapes)
        expected.append((pairing, groups))
    return expected


def _insertions(events: Events, run: RunRows, groups: list[Group]) -> Iterator[Insertion]:
    """A kernel's values come before its two spans, a delegate's before its one, and the method's after all."""
    spans = events.spans
    is_call = events.named(spans.name[run.spans], *CALLS) & (spans.instruction[run.spans] != MISSING)
    rows = iter(np.flatnonzero(is_call) + run.spans.start)
    for group in groups:
        if step := group.step:
            position = int(spans.position[next(rows) - bool(step.kernel and step.call == KERNEL_CALL)])
            yield from (Insertion(position, step.instruction, entry.value, before=True) for entry in group.results)
        else:
            yield from (Insertion(run.stop - 1, MISSING, entry.value) for entry in group.results)


_KINDS = {type(None): "null", int: "int", bool: "bool", float: "double", TensorRef: "tensor", list: "tensor_list"}


def with_values(events: Events, insertions: list[Insertion]) -> Events:
    """The events with only these values, which are in order."""
    kept = np.sort(np.concatenate([events.spans.position, events.allocations.position])).astype(np.float64)
    added = np.array([item.position + (-0.25 if item.before else 0.25) for item in insertions])

    def renumbered(places: Column) -> Column:
        return (np.searchsorted(kept, places) + np.searchsorted(added, places)).astype(np.int32)

    bounds = renumbered(np.array([(block.start, block.stop) for block in events.blocks]) - 0.5).tolist()
    position = (np.searchsorted(kept, added) + np.arange(len(added))).astype(np.int32)
    return Events(
        events.name,
        [replace(block, start=start, stop=stop) for block, (start, stop) in zip(events.blocks, bounds, strict=True)],
        replace(events.spans, position=renumbered(events.spans.position)),
        *_columns(position, insertions),
        replace(events.allocations, position=renumbered(events.allocations.position)),
        events.strings,
        events.metadata,
    )


def _columns(position: Column, insertions: list[Insertion]) -> tuple[ValueColumns, TensorColumns]:
    logged = [item.value for item in insertions]
    members = [[item for item in flatten([value]) if isinstance(item, TensorRef)] for value in logged]
    tensors = [tensor for group in members for tensor in group]
    instruction, absent = np.array([item.instruction for item in insertions], np.int32), np.full_like(position, MISSING)
    counts = np.array([len(group) for group in members], np.int64)
    values = ValueColumns(
        position=position,
        name=absent,
        instruction=instruction,
        delegate_number=absent,
        delegate_text=absent,
        kind=np.array([VALUE_KINDS.index(_KINDS[type(value)]) for value in logged], np.int8),
        is_output=(instruction == MISSING) & (counts > 0),
        integer=np.array([value if isinstance(value, int) else 0 for value in logged], np.int64),
        real=np.array([value if isinstance(value, float) else 0 for value in logged], np.float64),
        tensor_count=counts,
    )
    return values, TensorColumns(
        dtype=np.array([DTYPE_CODES[tensor.dtype] for tensor in tensors], np.int8),
        offset=np.array([tensor.offset for tensor in tensors], np.int64),
        rank=np.array([len(tensor.shape) for tensor in tensors], np.int64),
        sizes=np.array([size for tensor in tensors for size in tensor.shape], np.int64),
        strides=np.array([stride for tensor in tensors for stride in tensor.strides], np.int64),
    )
