"""What `inspector.diff` returns."""

from typing import Any

import pandas as pd

from inspector.analysis.diffing.changes import Changes
from inspector.views.diff import diff_card, diff_checks, diff_text, verdict_of
from inspector.views.html.rendering import summary_html


class Diff:
    """What changed from a baseline to a candidate. It prints as a short report; docs/regression.md has the columns."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    def __repr__(self) -> str:
        return diff_text(self._changes)

    def _repr_html_(self) -> str:
        return summary_html(diff_card(self._changes))

    @property
    def verdict(self) -> str:
        """One of "passed", "regressed" and "inconclusive"."""
        return verdict_of(diff_checks(self._changes))

    @property
    def latency(self) -> pd.DataFrame:
        """Each method's run time on both sides, and its change with a 99% confidence interval."""
        return self._changes.latency

    @property
    def modules(self) -> pd.DataFrame:
        """The same for each module's self time."""
        return self._changes.modules

    @property
    def operators(self) -> pd.DataFrame:
        """Every node or module of either side: whether both have it, where it ran, and its time."""
        return self._changes.operators

    @property
    def outputs(self) -> pd.DataFrame:
        """The candidate's outputs against the baseline's."""
        return self._changes.outputs

    @property
    def errors(self) -> pd.DataFrame:
        """The same for every logged tensor, in the order that the candidate made them."""
        return self._changes.errors

    @property
    def first_difference(self) -> "pd.Series[Any] | None":
        """The first row of `errors` that `differs`, with the `layers` between it and the tensors that agree."""
        return self._changes.first_difference

    @property
    def notes(self) -> list[str]:
        """What was assumed or left out."""
        return self._changes.notes
