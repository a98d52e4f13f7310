"""What `repair` returns."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from inspector.exceptions import InspectorError, public
from inspector.io.writing import write_whole
from inspector.ir.change import Point
from inspector.models.deploying import quiet_export
from inspector.models.running import own_random_state
from inspector.render import frames
from inspector.render.html.page import summary_html
from inspector.render.repair import (
    IMPROVED,
    NOT_REPAIRED,
    NOTHING_TO_REPAIR,
    REPAIRED,
    Outcome,
    figure_text,
    repair_card,
    repair_text,
)
from inspector.render.tokens import tokens_table
from inspector.repairing.bench import Bench, Trial, is_clearly_less
from inspector.repairing.model_file import RepairableFile
from inspector.repairing.prompted import PromptedRuns


class Repair:
    """The best change that was run, and all that were tried. It prints as a short report."""

    def __init__(self, bench: Bench, objection: str | None, files: list[Any], prompted: PromptedRuns | None) -> None:
        """`objection` is to the best trial. `files` may name those that were read."""
        best, runs = bench.best, bench.unseen or bench.seen
        verdict = _verdict(bench, best, objection)
        notes = list(dict.fromkeys([*_shortfall(bench, best, objection), *bench.notes]))
        best = bench.baseline if verdict == NOT_REPAIRED else best
        self._model, self._fix, self._prompted = bench.model, best.fix, prompted
        self._files = [os.fspath(file) for file in files if isinstance(file, str | os.PathLike)]
        self._outcome = Outcome(
            verdict=verdict,
            trials=pd.DataFrame([_row(bench, trial, trial is best) for trial in bench.trials.values()]),
            code=best.fix.code,
            measure=bench.goal.name,
            goal=bench.goal.bound(runs),
            higher_is_better=bench.goal.higher_is_better,
            is_examined=bench.goal.needs_locate,
            seen=len(bench.seen),
            unseen=len(bench.unseen),
            notes=notes,
        )

    def __repr__(self) -> str:
        return repair_text(self._outcome)

    def _repr_html_(self) -> str:
        return summary_html(repair_card(self._outcome))

    @property
    def verdict(self) -> str:
        """One of "repaired", "improved", "not repaired" and "nothing to repair"."""
        return self._outcome.verdict

    @property
    def trials(self) -> pd.DataFrame:
        """A row for each change that was built and run on the target. The first is the model as it is."""
        return frames.shown(self._outcome.trials.copy(), frames.TRIALS)

    @property
    def code(self) -> str:
        """The lines to paste, each part under a comment that says where. Empty if nothing is changed."""
        return self._outcome.code

    @property
    def goal(self) -> float:
        """The one that was given, or else the one that was assumed."""
        return self._outcome.goal

    @property
    def notes(self) -> list[str]:
        """What is still wrong, and doubts about the figure."""
        return list(self._outcome.notes)

    @public
    def build(self) -> Callable[..., Any]:
        """Runs `code` on a copy of the model, and returns a fresh function of its inputs on the target."""
        with quiet_export(), torch.no_grad(), own_random_state():
            return self._model.build(self._fix).function

    @public
    def tokens(self, *, tokenizer: Any = None) -> pd.DataFrame:
        """For a repair with prompts: builds it anew, and holds each token against `generate`, as `Dump.tokens` does."""
        if self._prompted is None:
            raise InspectorError("only a repair whose inputs were prompts has tokens; give inspector.Prompt(token_ids)")
        with quiet_export(), torch.no_grad(), own_random_state():
            return tokens_table(self._prompted.generation(self._model.build(self._fix)).with_text(tokenizer))

    @public
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the repaired .onnx file. It never replaces a file that it was made from."""
        if not (isinstance(self._model, RepairableFile) and self._model.is_onnx):
            raise InspectorError("only an .onnx file can be saved; paste the code into your own export instead")
        if not self._fix.at(Point.MODEL).changes:
            remedy = "paste the code where you open the session" if self._fix.changes else "keep the file that you have"
            raise InspectorError(f"no change was made to the file; {remedy}")
        try:
            content = self._model.content(self._fix).SerializeToString()
        except Exception as error:  # protobuf's own kind differs between its implementations
            raise InspectorError("the model is over the 2 GiB of one file; run the code, and then onnx.save") from error
        write_whole(Path(path).expanduser(), content, self._files)


def outcome_of(repair: Repair) -> Outcome:
    return repair._outcome  # noqa: SLF001


def _verdict(bench: Bench, best: Trial, objection: str | None) -> str:
    if _meets_goal(bench, best) and not objection:
        return NOTHING_TO_REPAIR if best is bench.baseline else REPAIRED
    runs = bench.unseen or bench.seen
    before, after = (bench.goal.loss(bench.figure(trial, runs), runs) for trial in (bench.baseline, best))
    return IMPROVED if is_clearly_less(after, before) else NOT_REPAIRED


def _meets_goal(bench: Bench, trial: Trial) -> bool:
    return all(bench.meets_goal(trial, runs) for runs in (bench.seen, bench.unseen) if runs)


def _shortfall(bench: Bench, best: Trial, objection: str | None) -> Iterator[str]:
    """Why it is no repair, if it is none."""
    if objection:
        yield f"The best that was run will not do: {objection}."
    elif not bench.meets_goal(best, bench.seen):
        figure = f" On the inputs that the search used, the best has {figure_text(bench.figure(best, bench.seen))}."
        yield f"No change that was run reaches the goal.{figure if bench.unseen and best.values else ''}"
    elif not _meets_goal(bench, best):
        yield "The best meets the goal on the inputs that the search used, and not on the others. Give it more inputs."


def _row(bench: Bench, trial: Trial, is_chosen: bool) -> dict[str, Any]:
    result = trial.failure or (trial.objection or "meets the goal" if _meets_goal(bench, trial) else "misses the goal")
    return {
        "change": trial.fix.name,
        "layers": trial.fix.layers,
        "error": bench.figure(trial, bench.unseen or bench.seen),
        "search_error": bench.figure(trial, bench.seen),
        "predicted": trial.predicted,
        "bytes": trial.nbytes,
        "time": trial.milliseconds,
        "unit": "ms",
        "result": result,
        "chosen": is_chosen,
        "code": trial.fix.code,
    }
