"""One capture of a search, and what it shows."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

from inspector.accuracy.diagnosis.findings import HEALTHY, Findings
from inspector.accuracy.judging.policy import Allowed, Precision
from inspector.ir.finding import KERNEL, OUTPUT
from inspector.ir.graph import MOST_LAYERS
from inspector.ir.trace import loaded
from inspector.numerics.metrics import relative_error
from inspector.runtimes.captures.capture import Capture
from inspector.runtimes.captures.recording import CaptureRecording
from inspector.session import Session

# An output that passes a bound this tight hides no fault that matters. Deep int8 and float16 models never do.
TIGHT = 1e-3


class Outcome(Enum):
    FOUND = auto()  # something is wrong on the target
    CLEAR = auto()  # all that it gave is sound
    UNJUDGED = auto()  # some of that could not be checked


@dataclass(frozen=True, eq=False)
class Step:
    """A whole deep model is slow to judge, so that waits until the search asks."""

    capture: Capture
    taps: frozenset[str]
    allowed: Allowed
    precision: Precision

    @cached_property
    def session(self) -> Session:
        return Session(CaptureRecording(self.capture))

    @cached_property
    def findings(self) -> Findings:
        return self.session.findings(self.allowed, self.precision, searched=True)

    @property
    def failure(self) -> str | None:
        return next((run.failure.evidence for run in self.capture.runs if run.failure), None)

    @property
    def outcome(self) -> Outcome:
        """What was known before the target ran, such as a wrong export, is in every capture, and does not count."""
        known = sum(len(run.findings) for run in self.capture.runs)
        if len(self.findings.table) > known:
            return Outcome.FOUND
        is_checked = self.findings.verdict == HEALTHY or (known and not self.findings.gaps)
        return Outcome.CLEAR if is_checked else Outcome.UNJUDGED

    @property
    def leaves_no_doubt(self) -> bool:
        """Whether it is clear by so tight a bound, and of so much, that no tap could show a fault."""
        runs = self.capture.runs
        saw_all_writes = all(write in run.values for run in runs for write in run.graph.writes.values())
        if not saw_all_writes or self._is_far_from_the_model():
            return False
        if self.outcome is not Outcome.CLEAR or len(self.findings.unchecked):
            return False
        return all(check.introduced == 0 or not check.allowed >= TIGHT for check in self._checks())

    @property
    def is_full_precision(self) -> bool:
        """Whether no layer needed the excuse of a narrow type."""
        return not any(check.narrow_type for check in self._checks())

    @cached_property
    def groups(self) -> list["Group"]:
        """The places of its faults, earliest first."""
        table, groups = self.findings.table, {}
        for run, instruction in table[table["stage"].isin([KERNEL, OUTPUT])][["run", "instruction"]].dropna().values:
            nodes = self.session.recording.trace(int(run)).observations[int(instruction)].nodes
            values = frozenset(name for node in nodes for name in node.outputs)
            modules = {node.origin.module for node in nodes if not node.info.quantizer_role}
            groups[values] = Group(values, len(modules - {None}))
        return list(groups.values())

    def distance_from(self, other: "Step") -> float:
        """How far the model's own outputs are from those of the other capture."""
        return max(map(relative_error, self._outputs(), other._outputs()), default=0.0)  # noqa: SLF001

    def _outputs(self) -> list[Any]:
        return [loaded(output) for run in self.capture.runs for output in run.outputs]

    def _is_far_from_the_model(self) -> bool:
        expected = [output for outputs in self.capture.tensors().expected for output in outputs]
        is_meant_to_differ = self.capture.is_converted or any(run.findings for run in self.capture.runs)
        return not is_meant_to_differ and max(map(relative_error, self._outputs(), expected), default=0.0) > TIGHT

    def _checks(self) -> list[Any]:
        results = self.session.results(self.allowed, self.precision)
        return [check for run in self.session.recording.runs for check in results.result(run.number).checks.values()]


@dataclass(frozen=True)
class Group:
    """The nodes between some taps and a wrong one."""

    values: frozenset[str]
    modules: int  # how many they belong to

    @property
    def is_pinned(self) -> bool:
        return self.modules <= MOST_LAYERS
