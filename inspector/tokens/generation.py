"""The table of a language model's runs. Its times need neither tensors nor torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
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
_TYPES |= {"margin": "float64", "difference": "object"}
_TYPES |= {"worst_layer": "object", "worst_layer_error": "float64", "status": "object"}
_LAYER_TYPES = {"run": "int64", "position": "Int64", "module": "str", "rel_l2": "float64"}

UNFINISHED = "the run did not finish"
NEAR_TIE, FAULT = "near tie", "fault"
NONFINITE = "NaN or Inf in the logits"
_LEFT_IN_THE_CACHE = "NaN or Inf, which an earlier text may have left in the cache"
_NO_TARGET = "needs a capture with on="
_NO_TENSORS, _NO_RECORD, _NO_BUFFER = "no tensors were logged", "needs the record", "needs the debug buffer"


@dataclass(frozen=True)
class Generation:
    reference: str  # "replay", "float" or "generate"
    runs: pd.DataFrame
    layers: pd.DataFrame  # a row for each module in each run
    unstarted: list[str]  # each call or method that never ran, in words
    given: dict[int, list[int]]  # by run, its tokens where those are known
    is_slowed_by_logging: bool = False
    texts: dict[int, str] = field(default_factory=dict)  # by run, its text so far, if a tokenizer was given

    @classmethod
    def of(cls, reference: str, rows: list[dict[str, Any]], given: dict[int, list[int]]) -> Generation:
        layers = pd.DataFrame(columns=list(_LAYER_TYPES)).astype(_LAYER_TYPES)
        return cls(reference, pd.DataFrame(rows, columns=list(_TYPES)).astype(_TYPES), layers, [], given)

    def with_text(self, tokenizer: Any) -> Generation:
        """Adds the text of each chosen token. Only the texts that end, and those that part, are decoded whole."""
        if tokenizer is None:
            return self
        if isinstance(tokenizer, str) or not hasattr(tokenizer, "decode"):
            raise InspectorError(f"the tokenizer is a {type(tokenizer).__name__}; give the model's own, as an object")
        runs, texts, so_far = self.runs, {}, list[int]()
        starts = runs["position"].fillna(-1) == 0
        is_shown = starts.shift(-1, fill_value=True) | ~runs["top1_agrees"].fillna(True)
        try:
            for run, is_start, wanted in zip(runs["run"], starts, is_shown, strict=True):
                so_far = ([] if is_start else so_far) + self.given.get(run, [])
                if wanted and run in self.given:
                    texts[run] = str(tokenizer.decode(so_far))
            words = {
                f"{side}_text": [None if pd.isna(token) else _word(tokenizer, token) for token in runs[f"{side}_token"]]
                for side in ("reference", "device")
            }
        except Exception as error:  # a tokenizer may raise any kind
            raise InspectorError(f"the tokenizer cannot decode these tokens ({error}); give the model's own") from error
        return replace(self, runs=runs.assign(**pd.DataFrame(words, runs.index, dtype=object)), texts=texts)

    @property
    def unfinished(self) -> list[int]:
        """The runs that crashed."""
        return self.runs["run"][self.runs["status"] == UNFINISHED].tolist()

    @property
    def is_inconclusive(self) -> bool:
        """Whether a run crashed, or the files allow a comparison and none could be made. Times alone are an answer."""
        only_timed = self.runs["status"].isin([_NO_TENSORS, _NO_RECORD, _NO_TARGET, _NO_BUFFER]).all()
        is_answered = only_timed or self.runs["top1_agrees"].notna().any()
        return bool(self.unfinished or self.unstarted) or not is_answered

    @property
    def differing(self) -> pd.DataFrame:
        return self.runs[~self.runs["top1_agrees"].fillna(True)]


def _word(tokenizer: Any, token: int) -> str:
    """A token's text as it stands within a text. At the start of one, many tokenizers drop its space."""
    once, twice = (str(tokenizer.decode([int(token)] * count)) for count in (1, 2))
    return twice.removeprefix(once)


def generation(
    recording: Recording, unit: str | None, reference: str, compare: Callable[[int], RunComparison]
) -> Generation:
    """`compare` is called for each run that logged tensors, in order, so that the cache is replayed once."""
    steps, times = _steps(recording), run_table(recording, unit)
    positions, ticks_per_second = _positions(recording, steps), recording.clock.ticks_per("s") or math.nan
    rows, layers, given, is_faulty = [], [], {}, False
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
            from inspector.tokens.drift import given_tokens, layer_errors, next_token, worst_layer

            comparison, last = compare(run.number), _last_token(step, positions[index : index + 2])
            generated = recording.generated(run.number)
            row |= next_token(comparison, step.model, last, generated and generated.bias)
            is_faulty = comparison.has_a_fault or (is_faulty and position != 0)  # which the cache carries on
            if is_faulty and row.get("difference") == NEAR_TIE:
                row["difference"] = FAULT
            if tokens := given_tokens(comparison.trace, step.model, last):
                given[run.number] = tokens
            row |= worst_layer(comparison)
            layers += [(run.number, position, *layer) for layer in layer_errors(comparison).items()]
        rows.append(row)
    rows = list(_without_inherited_nan(rows, steps)) + _other_crashes(recording, steps, times)
    rows.sort(key=lambda row: row["run"])
    return replace(
        Generation.of(reference, rows, given),
        layers=pd.DataFrame(layers, columns=list(_LAYER_TYPES)).astype(_LAYER_TYPES),
        unstarted=_unstarted(recording),
        is_slowed_by_logging=any(step.run.is_slowed_by_logging for step in steps),
    )


def _without_inherited_nan(rows: list[dict[str, Any]], steps: list[Step]) -> Iterator[dict[str, Any]]:
    """A mask hides the rest of an earlier text in a cache, but not its NaN. The later text is then not to blame."""
    has_had_nan = had_nan_before_this_text = False
    for row, step in zip(rows, steps, strict=True):
        has_had_nan &= not step.run.resets_state
        if row["position"] == 0:
            had_nan_before_this_text = has_had_nan
        is_nan = row["status"] == NONFINITE and step.model is not None and step.model.has_cache
        has_had_nan |= is_nan
        is_inherited = is_nan and had_nan_before_this_text
        yield row | {"status": _LEFT_IN_THE_CACHE, "top1_agrees": None, "difference": None} if is_inherited else row


def step_in_words(recording: Recording, run: int) -> str | None:
    """Where in its text a run is. None unless it is one of a language model with a cache."""
    steps = [step for step in language_steps(recording) if step.model and step.model.has_cache]
    since_start = 0
    for step, position in zip(steps, _positions(recording, steps), strict=True):
        since_start = since_start + 1 if position else 0
        if step.run.number == run and position is not None:
            return f"decode step {since_start}, at position {position}" if position else "the prefill"
    return None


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
        return _NO_TARGET if step.run.times_modules else _NO_RECORD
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
