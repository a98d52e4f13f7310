"""Captures a model with more and more telling taps, until a fault is pinned to one layer or one fused group."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from inspector.accuracy.diagnosis.findings import HEALTHY, Findings
from inspector.accuracy.judging.policy import Allowed, Precision
from inspector.capturing.capture import capture_on_target, job_for
from inspector.capturing.on_target import Job, TargetError
from inspector.capturing.taps import Model, candidates, module_borders
from inspector.dump import session_of
from inspector.exceptions import public, worded
from inspector.ir.finding import FAILURE
from inspector.ir.graph import MOST_LAYERS
from inspector.numerics.metrics import relative_error
from inspector.progress import progress
from inspector.results import Diagnosis
from inspector.session import Session
from inspector.targets.runner import Target

# An output that passes a bound this tight hides no fault that matters. Deep int8 and float16 models never do.
_TIGHT = 1e-3
# Each capture costs a lowering, so a search for a fused group ends after so many.
_MOST_CAPTURES = 24


@public
def locate(
    model: Model,
    inputs: Any,
    *,
    on: Target,
    folder: str | os.PathLike[str] | None = None,
    allowed: Allowed = None,
    precision: Precision = None,
) -> Diagnosis:
    """Finds the layer at which a model goes wrong on a target, also inside a delegate. The model is left as it is.

    Args:
        model: a module, quantized or not, or an ExportedProgram.
        inputs: a tuple of arguments, a dictionary of keywords or a tensor; or a list with one of those a run.
        on: one of `inspector.targets`, or any function from an ExportedProgram to a function of the inputs.
        folder: where to keep the captures, one subfolder each.
        allowed, precision: as for `Dump.diagnose`.
    """
    return Diagnosis(located(model, inputs, on, folder, allowed, precision))


def located(
    model: Model, inputs: Any, on: Target, folder: str | os.PathLike[str] | None, allowed: Allowed, precision: Precision
) -> Findings:
    job = replace(job_for(model, inputs, on), keeps_files=folder is not None)
    with tempfile.TemporaryDirectory() if folder is None else nullcontext(os.fspath(folder)) as root:
        search = _Search(job, Path(root).expanduser(), allowed, precision)
        for _ in progress(search.steps(), "locating", "capture"):
            pass
        findings = search.best.findings  # while its files are there
    notes = [*findings.notes, *search.notes]
    if folder is not None:
        notes.append(f"For its tables, a report or a repro, load the capture that was diagnosed: {search.best.folder}.")
    rows = findings.rows
    remedies = rows["remedy"]
    if folder is None:
        hint = f", from the capture that {worded('folder=', '--output')} keeps"
        remedies = remedies.mask(rows["points_to_repro"], remedies + hint)
    return replace(findings, notes=notes, rows=rows.assign(remedy=remedies))


@dataclass(frozen=True)
class _Step:
    """One capture. A whole deep model is slow to diagnose, so that waits until the search needs it."""

    taps: frozenset[str]
    folder: Path
    session: Session
    policy: tuple[Allowed, Precision]

    @cached_property
    def findings(self) -> Findings:
        return self.session.findings(*self.policy, searched=True)

    @cached_property
    def outputs(self) -> list[Any]:
        """The model's own, of all runs."""
        recording = self.session.recording
        return [output for run in recording.runs if run.complete for output in recording.outputs(run.number)]

    @cached_property
    def suspects(self) -> frozenset[str]:
        """The values that lie inside its first culprit."""
        if not self.has_culprit:
            return frozenset()
        first = self.findings.culprits.iloc[0]
        observations = self.session.recording.trace(int(first["run"])).observations
        nodes = next(one.nodes for one in observations if one.instruction == first["instruction"])
        return frozenset(name for node in nodes for name in node.outputs)

    @property
    def is_tightly_healthy(self) -> bool:
        outputs = self.session.results(*self.policy).accumulated(0).outputs
        if any(output.get("rel_l2", 0) > _TIGHT for output in outputs):
            return False
        return self.findings.verdict == HEALTHY and (self.findings.widest_bound or {"allowed": 0})["allowed"] < _TIGHT

    @property
    def is_full_precision(self) -> bool:
        """Whether no layer needed the excuse of a narrow type."""
        return not any(check.narrow_type for check in self.session.explanations(*self.policy).of(0).checks.values())

    @property
    def has_culprit(self) -> bool:
        return len(self.findings.culprits) > 0

    @property
    def is_pinned(self) -> bool:
        return len(self.findings.culprits["layers"].iloc[0]) <= MOST_LAYERS

    @property
    def failure(self) -> str | None:
        if not self.session.recording.has_failure:
            return None
        table = self.findings.table
        return next(iter(table["evidence"][table["stage"] == FAILURE]), None)


class _Search:
    def __init__(self, job: Job, root: Path, allowed: Allowed, precision: Precision) -> None:
        self._job, self._root, self._policy = job, root, (allowed, precision)
        self._every, self._count = candidates(job.program), 0
        self._refusals: list[str] = []
        self.notes: list[str] = []
        self.best: _Step

    def steps(self) -> Iterator[None]:
        """Yields after each capture. `best` is the most telling so far."""
        self.best = whole = self._capture([])
        yield
        if whole.failure or not self._every or whole.is_tightly_healthy:
            return
        tapped = self._tapped(self._every)
        yield
        if tapped and tapped.is_full_precision and self._policy[1] is None:
            # The backend could have computed in a narrow type, and does not. So no other capture gets that excuse.
            self._policy = self._policy[0], "float32"
            self.best = whole = replace(whole, policy=self._policy)
        change = _change(tapped.outputs, whole.outputs) if tapped else 0.0
        if tapped and (tapped.has_culprit or not whole.has_culprit):
            self.best = tapped
        if not tapped or (not tapped.has_culprit and (whole.has_culprit or change > 0)):
            yield from self._fewer_taps()
        if self.best.has_culprit and self.best is not whole:
            yield from self._part_modules()

        if self.best is tapped and change > _TIGHT:
            self.notes.append(f"Taps change what the target computes: an output moves by {change:.2g}.")
        elif tapped and self.best is whole:
            self.notes.append("The fault vanishes with every set of taps that was tried, so it was not narrowed.")
        elif tapped and self.best is not tapped and not tapped.has_culprit:
            self.notes.append("The fault vanishes with a tap between these layers, so it needs them to be fused.")
        if self._refusals:
            self.notes.append(f"Some taps could not be used, because {self._refusals[0]}.")

    def _fewer_taps(self) -> Iterator[None]:
        """A fault may need layers to be fused, which a tap between them prevents; or the target may refuse a tap.

        Any two neighbours stay together with one of the two sets of every second tap.
        """
        for taps in (self._every[::2], self._every[1::2]):
            step = self._tapped(taps)
            yield
            if step and step.has_culprit:
                self.best = step
                break
        if self.best.has_culprit:
            yield from self._bisect()

    def _bisect(self) -> Iterator[None]:
        """Taps ever smaller parts of the culprit, and keeps each part with which the fault stays."""
        untapped = [name for name in self._every if name in self.best.suspects - self.best.taps]
        size = len(untapped) // 2
        while size:
            for start in range(0, len(untapped), size):
                if self._count >= _MOST_CAPTURES:
                    return
                step = self._tapped(self.best.taps.union(untapped[start : start + size]))
                yield
                if step and step.has_culprit:
                    self.best = step
                    untapped = [name for name in untapped if name in step.suspects - step.taps]
                    size = len(untapped) // 2
                    break
            else:
                size //= 2

    def _part_modules(self) -> Iterator[None]:
        """A group of many modules is parted even where a backend would fuse it, for as long as the fault stays."""
        for name in reversed(module_borders(self._job.program, self.best.suspects - self.best.taps)):
            if name in self.best.suspects and name not in self._every and not self.best.is_pinned:
                step = self._tapped(self.best.taps | {name})
                yield
                self.best = step if step and step.has_culprit else self.best

    def _tapped(self, taps: Collection[str]) -> _Step | None:
        """None if the target cannot compile or run the program with these taps."""
        try:
            step = self._capture(taps)
        except TargetError as error:
            self._refusals.append(error.reason)
            return None
        self._refusals += [step.failure] if step.failure else []
        return None if step.failure else step

    def _capture(self, taps: Collection[str]) -> _Step:
        self._count += 1
        folder = self._root / f"{self._count}-{len(taps)}-taps"
        return _Step(frozenset(taps), folder, session_of(capture_on_target(self._job, taps, folder)), self._policy)


def _change(outputs: list[Any], before: list[Any]) -> float:
    return max(map(relative_error, outputs, before), default=0.0)
