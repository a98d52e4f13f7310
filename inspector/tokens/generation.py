"""The table of a language model's runs. Its times need neither tensors nor torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from inspector.exceptions import InspectorError
from inspector.ir.recording import CONSTANT, Recording, Run, run_table
from inspector.profiling.phases import Step, counted_step, language_steps
from inspector.progress import progress

if TYPE_CHECKING:
    from inspector.tokens.drift import RunComparison

_TYPES = {"run": "int64", "method": "object", "phase": "object", "position": "Int64", "tokens": "Int64"}
_TYPES |= {"duration": "float64", "unit": "object", "tokens_per_s": "float64", "rel_l2": "float64", "kl": "float64"}
_TYPES |= {"top1_agrees": "boolean", "device_token": "Int64", "reference_token": "Int64"}
_TYPES |= {"worst_layer": "object", "worst_layer_error": "float64", "status": "object"}

UNFINISHED = "the run did not finish"
_NO_TENSORS, _NO_RECORD, _NO_BUFFER = "no tensors were logged", "needs the record", "needs the debug buffer"


@dataclass(frozen=True)
class Generation:
    reference: str  # "replay" or "float"
    runs: pd.DataFrame
    layers: pd.DataFrame  # a row for each module in each run
    unstarted: list[str]  # each call or method that never ran, in words

    @property
    def unfinished(self) -> list[int]:
        """The runs that crashed."""
        return self.runs["run"][self.runs["status"] == UNFINISHED].tolist()

    @property
    def is_inconclusive(self) -> bool:
        """Whether a run crashed, or the files allow a comparison and none could be made. Times alone are an answer."""
        only_timed = self.runs["status"].isin([_NO_TENSORS, _NO_RECORD, _NO_BUFFER]).all()
        is_answered = only_timed or self.runs["top1_agrees"].notna().any()
        return bool(self.unfinished or self.unstarted) or not is_answered

    @property
    def first_difference(self) -> pd.Series[Any] | None:
        differing = self.runs[~self.runs["top1_agrees"].fillna(True)]
        return differing.iloc[0] if len(differing) else None


def generation(
    recording: Recording, unit: str | None, reference: str, compare: Callable[[int], RunComparison]
) -> Generation:
    """`compare` is called for each run that logged tensors, in order, so that the cache is replayed once."""
    steps, times = _steps(recording), run_table(recording, unit)
    positions, ticks_per_second = _positions(recording, steps), recording.clock.ticks_per("s") or math.nan
    rows, layers = [], []
    for index, step in enumerate(progress(steps, "comparing", "run")):
        run, position = step.run, positions[index]
        row: dict[str, Any] = {
            "run": run.number,
            "method": run.method,
            "phase": step.phase,
            "position": position,
            "tokens": step.tokens,
        }
        row |= {"duration": times["duration"][run.number], "unit": times["unit"][run.number]}
        row["tokens_per_s"] = step.tokens * ticks_per_second / run.ticks if step.tokens and run.ticks else math.nan
        row["status"] = _obstacle(recording, step)
        if row["status"] is None and step.model:
            from inspector.tokens.drift import layer_errors, next_token, worst_layer

            comparison = compare(run.number)
            row |= next_token(comparison, step.model, _last_token(step, positions[index : index + 2]))
            row |= worst_layer(comparison)
            layers += [(run.number, position, *layer) for layer in layer_errors(comparison).items()]
        rows.append(row)
    rows += _other_crashes(recording, steps, times)
    rows.sort(key=lambda row: row["run"])
    by_layer = pd.DataFrame(layers, columns=["run", "position", "module", "rel_l2"])
    return Generation(
        reference,
        pd.DataFrame(rows, columns=list(_TYPES)).astype(_TYPES),
        by_layer.astype({"run": "int64", "position": "Int64", "rel_l2": "float64"}),
        _unstarted(recording),
    )


def _steps(recording: Recording) -> list[Step]:
    runs = [run for run in recording.runs if run.method != CONSTANT]
    if not runs:
        raise InspectorError(f"{recording.name}: has no run; execute the model before writing the dump")
    if not any(run.graph for run in runs):  # we take the user's word that it is a language model
        return [counted_step(recording, run, None, _given_tokens(recording, run)) for run in runs]
    if not (steps := language_steps(recording)):
        raise InspectorError(
            f"{recording.graph_name}: no method that ran takes tokens and returns logits, or attends to a cache; "
            "this is a question for a language model. For another kind, use errors and profile"
        )
    return steps


def _other_crashes(recording: Recording, steps: list[Step], times: pd.DataFrame) -> list[dict[str, Any]]:
    """A row for each crash in another method, or in a run that stopped too early to tell its method."""
    listed = {step.run.number for step in steps}
    return [
        {"run": run.number, "method": run.method, "unit": times["unit"][run.number], "status": UNFINISHED}
        for run in recording.runs
        if not run.complete and run.number not in listed
    ]


def _unstarted(recording: Recording) -> list[str]:
    """The failures that leave no run in a dump."""
    refused = recording.inputs.refused if recording.inputs else {}
    calls = [f"The runtime refuses the inputs of call {number}; diagnose says why" for number in refused]
    return [*calls, *(finding.evidence for finding in recording.load_failures(others_ran=True))]


def _given_tokens(recording: Recording, run: Run) -> int | None:
    """With no graph, the tokens are the first input that is a matrix of integers."""
    given = [value for _, value in recording.inputs.keyed(run.number)] if recording.inputs else []
    return next((one.shape[1] for one in given if getattr(one, "ndim", 0) == 2 and "int" in str(one.dtype)), None)


def _obstacle(recording: Recording, step: Step) -> str | None:
    if not step.run.complete:
        return UNFINISHED
    if not step.run.has_values:
        return _NO_TENSORS
    if step.model is None:
        return _NO_RECORD
    return None if recording.has_tensors else _NO_BUFFER


def _positions(recording: Recording, steps: list[Step]) -> list[int | None]:
    """As each run was told or, for a model that is told none, counted from when it was loaded."""
    positions: list[int | None] = []
    counted: int | None = None
    for step in steps:
        counted = counted if math.isnan(step.run.load_ticks) else 0
        if step.model is None:
            positions.append(None)
        elif step.model.position:
            positions.append(_given_position(recording, step.run, step.model.position))
        else:
            positions.append(counted if step.model.has_cache else 0)
        if counted is None or step.tokens is None or not step.run.complete:
            counted = None
        else:
            counted += step.tokens
    return positions


def _given_position(recording: Recording, run: Run, name: str) -> int | None:
    if recording.inputs is None or run.graph is None:
        return None
    position = recording.inputs.bind(run.graph, run.number)[name]
    with suppress(IndexError):  # it may be empty
        return int(position.flatten()[0] if hasattr(position, "flatten") else position)
    return None


def _last_token(step: Step, positions: list[int | None]) -> int:
    """A prompt may be padded to a fixed size. Its real length then shows in where the next run starts."""
    match positions, step.tokens:
        case [int(start), int(following)], int(tokens) if 0 < following - start < tokens:
            return following - start - 1
    return -1
