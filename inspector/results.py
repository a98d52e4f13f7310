"""What `Dump.diagnose` and `Dump.show` return."""

import html
from typing import TYPE_CHECKING, Any

import pandas as pd

from inspector.accuracy.closeup import OutputDetail
from inspector.accuracy.diagnosis.findings import Findings
from inspector.render import frames
from inspector.render.closeup import closeup_text
from inspector.render.diagnosis import diagnosis_card, diagnosis_text
from inspector.render.html.page import summary_html

if TYPE_CHECKING:
    from inspector.dump import Dump


class Diagnosis:
    """Whether a device computes what its model says, and if not, where. It prints as a short report."""

    def __init__(self, findings: Findings, dump: "Dump") -> None:
        self._findings, self._dump = findings, dump

    def __repr__(self) -> str:
        return diagnosis_text(self._findings)

    def _repr_html_(self) -> str:
        return summary_html(diagnosis_card(self._findings))

    @property
    def verdict(self) -> str:
        """One of "healthy", "faulty" and "inconclusive"."""
        return self._findings.verdict

    @property
    def dump(self) -> "Dump":
        """The dump that was diagnosed, for its tables, a report or a repro. From `locate`, its most telling capture."""
        return self._dump

    @property
    def findings(self) -> pd.DataFrame:
        """All that is wrong, earliest cause first: its `stage`, its place, its `cause`, `evidence` and `remedy`."""
        return frames.shown(self._findings.table, frames.FINDINGS)

    @property
    def culprits(self) -> pd.DataFrame:
        """The faulty rows of `errors` over all runs, with `cause`, `evidence`, `impact`, `layers` and `code`."""
        return frames.shown(self._findings.culprits, frames.CULPRITS)

    @property
    def first_nonfinite(self) -> "pd.Series[Any] | None":
        """The row of `errors`, faulty or not, where a NaN or Inf that reaches an output starts."""
        return self._findings.first_nonfinite

    @property
    def unstable(self) -> pd.DataFrame:
        """Each run that differs from an earlier one with the same inputs and state, at the output where they part."""
        return self._findings.unstable

    @property
    def unchecked(self) -> pd.DataFrame:
        """The outputs and runs that could not be judged, with the `reason`."""
        return self._findings.unchecked

    @property
    def notes(self) -> list[str]:
        """Doubts about the files, to be settled before the operators are blamed."""
        return self._findings.notes


class Closeup:
    """One output against its reference. It prints as a short report with a map of the errors."""

    def __init__(self, detail: OutputDetail) -> None:
        self._detail = detail

    def __repr__(self) -> str:
        return closeup_text(self._detail, top=10)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    def worst(self, top: int = 10) -> pd.DataFrame:
        """The elements that differ most, with the values of any inputs that line up. With 0, all that differ."""
        return self._detail.contrast.worst(top)
