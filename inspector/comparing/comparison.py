"""`compare`, `assert_close` and the `Comparison` that they make."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from inspector.comparing.failure_files import pack_failure
from inspector.comparing.outcome import WORST, Outcome, first_mismatches, hold
from inspector.comparing.text import comparison_card, comparison_text
from inspector.comparing.tolerance import Tolerance, bounds
from inspector.comparing.trees import named_leaves, paired_leaves, to_tensor
from inspector.exceptions import InspectorError, public
from inspector.io.writing import write_whole
from inspector.numerics.names import LIKENESSES, dtype_name
from inspector.render import frames
from inspector.render.error_map import error_map
from inspector.render.html.page import summary_html
from inspector.render.text import Text

_WORST_COLUMNS = ("name", "index", "actual", "expected", "abs_error", "rel_error", "mismatch")


class Comparison:
    """Whether two values agree, and by how much they do not. It prints as a short report, and is true if it passed.

    Each metric is an attribute. Over nested values it is the worst of any tensor's, and counts add up.
    """

    def __init__(self, outcomes: dict[str, Outcome], tolerance: Tolerance) -> None:
        self._outcomes = outcomes
        self.tolerance = tolerance
        self.passed = bool(outcomes) and not any(outcome.failures for outcome in outcomes.values())
        self.count = sum(outcome.count for outcome in outcomes.values())
        self.metrics = self._overall()

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return comparison_text(self.passed, self._outcomes, self.to_frame())

    def _repr_html_(self) -> str:
        return summary_html(comparison_card(self.passed, self._outcomes, self.to_frame()))

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("metrics", ()):
            return self.metrics[name]
        raise AttributeError(f"a Comparison has no attribute or metric {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.metrics]

    def __getitem__(self, name: str | int) -> "Comparison":
        """That of one tensor of nested values, by its name in `to_frame`."""
        return Comparison({str(name): self._outcomes[str(name)]}, self.tolerance)

    @property
    def mismatch_share(self) -> float:
        return self.metrics["mismatches"] / self.count if self.count else math.nan

    @property
    def would_pass(self) -> dict[str, float] | None:
        """The smallest change to the tolerance's arguments that passes; None if there is none, or no need."""
        failed = [outcome for outcome in self._outcomes.values() if outcome.failures]
        if not failed or not all(outcome.remedies for outcome in failed):
            return None
        at_least = {bound.name for bound in bounds(self.tolerance) if bound.at_least}
        changes = [outcome.remedies[0] for outcome in failed]
        if any("atol" in change for change in changes):  # stating it replaces every type's default
            rules = (outcome.closeness for outcome in self._outcomes.values() if outcome.closeness)
            changes += [{"atol": rule.atol, "rtol": rule.rtol} for rule in rules]
        names = dict.fromkeys(name for change in changes for name in change)
        return {name: (min if name in at_least else max)(c[name] for c in changes if name in c) for name in names}

    @public
    def worst(self, by: str = "abs") -> pd.DataFrame:
        """The ten worst elements by "abs" or "rel" error, with the values of any inputs that line up."""
        if by not in ("abs", "rel"):
            raise InspectorError(f"elements cannot be ranked by {by!r}; choose abs or rel")
        rows = [{"name": name, **row} for name, outcome in self._outcomes.items() for row in outcome.worst[by]]
        rows.sort(key=lambda row: (math.isfinite(row["actual"] - row["expected"]), -row[f"{by}_error"]))
        return pd.DataFrame(rows[:WORST]) if rows else pd.DataFrame(columns=_WORST_COLUMNS)

    def to_frame(self) -> pd.DataFrame:
        """A row for each tensor, and for each name that only one side has."""
        rows = [
            {"name": name, "passed": not outcome.failures, "status": outcome.status}
            | {"shape": None if outcome.actual is None else tuple(outcome.actual.shape)}
            | {"dtype": None if outcome.actual is None else dtype_name(outcome.actual.dtype)}
            | outcome.metrics
            | {"failure": "; ".join(outcome.failures) or None}
            for name, outcome in self._outcomes.items()
        ]
        table = pd.DataFrame(rows, columns=["name", "passed", "status", "shape", "dtype", *self.metrics, "failure"])
        return frames.shown(table.astype({"mismatches": "Int64", "nonfinite": "Int64"}), frames.COMPARISON)

    @public
    def error_map(self) -> str:
        """Where the mismatches lie, in the first tensor that has any."""
        return Text(error_map(*first_mismatches(self._outcomes)))

    def _overall(self) -> dict[str, Any]:
        at_least = {*LIKENESSES, *(bound.name for bound in bounds(self.tolerance) if bound.at_least)}
        names = dict.fromkeys(
            name for outcome in (Outcome("", []), *self._outcomes.values()) for name in outcome.metrics
        )
        overall: dict[str, Any] = {}
        for name in names:
            values = [o.metrics[name] for o in self._outcomes.values() if o.closeness and name in o.metrics]
            if name in ("mismatches", "nonfinite"):
                overall[name] = sum(values) if values else math.nan
            else:
                known = [value for value in values if not math.isnan(value)]
                overall[name] = (min if name in at_least else max)(known, default=math.nan)
        return overall


def outcomes_of(comparison: Comparison) -> dict[str, Outcome]:
    """For the package's own use."""
    return comparison._outcomes  # noqa: SLF001


@public
def compare(
    actual: Any,
    expected: Any,
    *,
    tolerance: Tolerance | None = None,
    inputs: Any = None,
    save: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Comparison:
    """Holds `actual` to `expected`. Shapes never broadcast, and NaN or Inf on one side is a mismatch.

    Args:
        actual, expected: tensors on any device, NumPy arrays, numbers, or lists, tuples and dicts of those.
        tolerance: by default, torch's for the less precise of the two element types.
        inputs: a tensor or a nest of them. Those that broadcast to a tensor's shape are shown at its worst elements.
        save: a file to write both sides and the tolerance to if they fail, for `inspector compare`.
        settings: arguments of `Tolerance`, such as atol=1e-3 or pcc=0.99, which replace those of `tolerance`.
    """
    tolerance = replace(tolerance or Tolerance(), **settings)
    given = {f"input {name}".strip(): to_tensor(leaf) for name, leaf in named_leaves(inputs).items()}
    shown = {name: t.dequantize() if t.is_quantized else t for name, t in given.items() if t is not None}
    outcomes = {}
    for path, *sides in paired_leaves(actual, expected):
        if path in outcomes:
            raise InspectorError(f"two tensors both go by the name {path!r}; rename the key of one")
        outcomes[path] = hold(path, sides[0], sides[1], tolerance, shown)
    comparison = Comparison(outcomes, tolerance)
    if save is not None and not comparison.passed:
        write_whole(Path(save), pack_failure(outcomes, tolerance))
    return comparison


@public
def assert_close(
    actual: Any,
    expected: Any,
    *,
    tolerance: Tolerance | None = None,
    inputs: Any = None,
    save: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> None:
    """Like `compare`, but raises an AssertionError with the report if they fail."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    comparison = compare(actual, expected, tolerance=tolerance, inputs=inputs, save=save, **settings)
    if not comparison.passed:
        raise AssertionError(f"{comparison}" + (f"\n\nSaved for `inspector compare` as {save}" if save else ""))
