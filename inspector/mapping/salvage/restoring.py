"""Turns a malformed dump's events into those that a sound writer would have left."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from inspector.exceptions import InspectorError, InspectorWarning
from inspector.formats.etrecord import Record
from inspector.formats.events import MISSING, Events
from inspector.formats.inserting import Insertion, with_values
from inspector.formats.program import Program
from inspector.formats.runs import CALLS, KERNEL_CALL, Run, find_runs, run_outputs, run_steps
from inspector.formats.source import Source
from inspector.mapping.methods import CONSTANT, Mapper
from inspector.mapping.salvage.expected import Group, MisfitError, expected_groups
from inspector.mapping.salvage.placing import Runs, place
from inspector.mapping.salvage.witness import Replays, RunInputs

_CAUSE = "the runtime left it malformed, as it does when it logs a float16, bfloat16 or complex tensor"


def restore(
    events: Events,
    record: Record | None,
    program: Program | None,
    buffer: Source | None,
    method: str | Sequence[str] | None,
    inputs: RunInputs,
) -> Events:
    """With every logged value, or with none and the reason."""
    timings = with_values(events, [])
    if record is None or buffer is None:
        lacking = " and the ".join(name for name, file in (("record", record), ("debug buffer", buffer)) if not file)
        return _without_tensors(timings, f"they need the {lacking}")
    runs = find_runs(events)
    try:
        with warnings.catch_warnings(action="ignore", category=InspectorWarning):  # the Dump's own mapper repeats them
            mapper = Mapper(events, runs, record, program, method)
            mapper.check_record()
        replays = Replays(record, buffer, mapper, runs, inputs)
        expected = _expected(events, runs, mapper, replays)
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


def _expected(events: Events, runs: list[Run], mapper: Mapper, replays: Replays) -> Runs:
    if any(identity.method == CONSTANT for identity in mapper.identities):
        raise MisfitError("a run has no instructions, so nothing says what it logged")
    expected = []
    for run in runs:
        plan, steps = mapper.plan(run), run_steps(events, run)
        if not all(step.call for step in steps) or not steps:
            raise MisfitError("its instructions were not timed, so nothing says which of them ran")
        shapes = partial(replays.input_shapes, run.number)
        groups = expected_groups(plan, steps, run_outputs(events, run) if run.complete else None, shapes)
        expected.append((plan, groups))
    return expected


def _insertions(events: Events, run: Run, groups: list[Group]) -> Iterator[Insertion]:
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
