"""A comparison as a short report."""

from typing import Any

import pandas as pd

from inspector.analysis.comparing.pairs import Outcome
from inspector.views.summaries import top_rows
from inspector.views.text import cell, counted, digits, paragraph, table

_MOST_DETAILED = 3


def comparison_text(passed: bool, outcomes: dict[str, Outcome], frame: pd.DataFrame, top: int = 20) -> str:
    verdict = "PASSED" if passed else "FAILED"
    if not outcomes:
        return "FAILED: there was nothing to compare."
    if len(outcomes) == 1:
        ((name, outcome),) = outcomes.items()
        return _details(f"{verdict}{f' {name}' if name else ''}", outcome)
    failed = {name: outcome for name, outcome in outcomes.items() if outcome.failures}
    rows = frame.sort_values(["passed", "rel_l2"], ascending=[True, False], na_position="first")
    result = rows["status"].mask(rows["status"] == "compared", rows["passed"].map({True: "passed", False: "failed"}))
    shown = rows[["name", "shape", "max_abs", "rel_l2", "pcc", "mismatches"]].assign(result=result)
    sections = [
        f"{verdict}: {len(outcomes) - len(failed)} of {counted(len(outcomes), 'tensor')} agree.",
        top_rows(shown, top),
    ]
    compared = [(name, outcome) for name, outcome in failed.items() if not outcome.status.startswith("only in")]
    return "\n\n".join(sections + [_details(name, outcome) for name, outcome in compared[:_MOST_DETAILED]])


def _details(title: str, outcome: Outcome) -> str:
    actual = outcome.actual
    what = "" if actual is None else f": {str(actual.dtype).removeprefix('torch.')} {cell(tuple(actual.shape))}"
    lines = [paragraph(title + what), *(paragraph(failure, "   - ") for failure in outcome.failures)]
    if outcome.remedies:
        options = (", ".join(f"{name}={value:g}" for name, value in remedy.items()) for remedy in outcome.remedies)
        lines.append(paragraph(f"It would pass with {'; or with '.join(options)}."))
    if outcome.closeness is None:
        return "\n".join(lines)
    sections = ["\n".join(lines), table(pd.DataFrame([outcome.metrics]))]
    if outcome.failures and outcome.worst["abs"]:
        # The largest errors may all be within rtol, while small values fail.
        by = (
            "abs"
            if any(row["mismatch"] for row in outcome.worst["abs"]) or not outcome.metrics["mismatches"]
            else "rel"
        )
        sections.append(_worst_table(outcome.worst[by]))
    return "\n\n".join(sections)


def _worst_table(rows: list[dict[str, Any]]) -> str:
    frame = pd.DataFrame(rows).drop(columns="mismatch").iloc[:, :7]
    values = [name for name in frame.columns if name not in ("index", "abs_error", "rel_error")]
    shown = frame.assign(index=[str(list(row["index"])) for row in rows])
    return table(shown.assign(**{name: [digits(row[name]) for row in rows] for name in values}), right=values)
