"""A comparison in words."""

from typing import Any

import pandas as pd

from inspector.comparing.outcome import Outcome
from inspector.numerics.names import COMPARED, UNPAIRED, dtype_name
from inspector.render.text import Card, Entry, cell, counted, digits, paragraph, short_source, table, top_rows

_MOST_DETAILED = 3
_NOTHING = "there was nothing to compare."


def comparison_card(passed: bool, outcomes: dict[str, Outcome], frame: pd.DataFrame) -> Card:
    verdict = "passed" if passed else "failed"
    if len(outcomes) == 1:
        ((name, outcome),) = outcomes.items()
        headline = ": ".join(filter(None, [name, _what(outcome)]))
        return Card(verdict, headline, [Entry("", _facts(outcome))], _tables(outcome))
    entries = [Entry(name, _facts(outcome)) for name, outcome in _detailed(outcomes)]
    return Card(verdict, _tally(outcomes), entries, [("", _overview(frame))]) if outcomes else Card(verdict, _NOTHING)


def comparison_text(passed: bool, outcomes: dict[str, Outcome], frame: pd.DataFrame, top: int = 20) -> str:
    verdict = "PASSED" if passed else "FAILED"
    if not outcomes:
        return f"{verdict}: {_NOTHING}"
    if len(outcomes) == 1:
        ((name, outcome),) = outcomes.items()
        return _details(f"{verdict}{f' {name}' if name else ''}", outcome)
    details = [_details(name, outcome) for name, outcome in _detailed(outcomes)]
    return "\n\n".join([f"{verdict}: {_tally(outcomes)}", top_rows(_overview(frame), top), *details])


def _tally(outcomes: dict[str, Outcome]) -> str:
    return f"{sum(not outcome.failures for outcome in outcomes.values())} of {counted(len(outcomes), 'tensor')} agree."


def _overview(frame: pd.DataFrame) -> pd.DataFrame:
    rows = frame.sort_values(["passed", "rel_l2"], ascending=[True, False], na_position="first")
    result = rows["status"].mask(rows["status"] == COMPARED, rows["passed"].map({True: "passed", False: "failed"}))
    return rows[["name", "shape", "max_abs", "rel_l2", "pcc", "mismatches"]].assign(result=result)


def _detailed(outcomes: dict[str, Outcome]) -> list[tuple[str, Outcome]]:
    failed = [(name, outcome) for name, outcome in outcomes.items() if outcome.failures]
    return [(name, outcome) for name, outcome in failed if outcome.status not in UNPAIRED][:_MOST_DETAILED]


def _details(title: str, outcome: Outcome) -> str:
    lines = [paragraph(": ".join(filter(None, [title, _what(outcome)])))]
    lines += [paragraph(failure, "   - ") for failure in outcome.failures] + [*map(paragraph, _remedy(outcome))]
    return "\n\n".join(["\n".join(lines), *(table(rows, right=rows.columns[1:]) for _, rows in _tables(outcome))])


def _what(outcome: Outcome) -> str:
    actual = outcome.actual
    return "" if actual is None else f"{dtype_name(actual.dtype)} {cell(tuple(actual.shape))}"


def _facts(outcome: Outcome) -> list[tuple[str, str]]:
    return [("", text) for text in (*outcome.failures, *_remedy(outcome))]


def _remedy(outcome: Outcome) -> list[str]:
    options = (", ".join(f"{name}={value:g}" for name, value in remedy.items()) for remedy in outcome.remedies)
    return [f"It would pass with {'; or with '.join(options)}."] if outcome.remedies else []


def _tables(outcome: Outcome) -> list[tuple[str, pd.DataFrame]]:
    if outcome.closeness is None:
        return []
    tables = [("", pd.DataFrame([outcome.metrics]))]
    if outcome.failures and (largest := outcome.worst["abs"]):
        # The largest errors may all be within rtol, while small values fail.
        by_size = any(row["mismatch"] for row in largest) or not outcome.metrics["mismatches"]
        tables.append(("The worst elements", _worst(largest if by_size else outcome.worst["rel"])))
    return tables


def _worst(rows: list[dict[str, Any]]) -> pd.DataFrame:
    frame = pd.DataFrame(rows).drop(columns="mismatch").iloc[:, :7]
    values = [name for name in frame.columns if name not in ("index", "abs_error", "rel_error")]
    shown = frame.assign(index=[str(list(row["index"])) for row in rows])
    return shown.assign(**{name: [digits(row[name]) for row in rows] for name in values})


_MOST_EXPLAINED = 5


def validations_text(report: pd.DataFrame, calls: pd.DataFrame) -> str:
    if calls.empty:
        return "No call was validated."
    title = (
        f"{int(calls['passed'].sum()):,} of {counted(len(calls), 'call')} passed. Times in ms, without warm-up calls."
    )
    shown = report[["name"]].assign(caller=report["caller"].map(short_source), calls=report["calls"])
    shown = shown.assign(
        passed=report["pass_rate"].map(lambda rate: f"{int(round(rate * 100, 9))}%")
    )  # down, so that 100% means all
    shown = pd.concat([shown, report[["max_abs", "rel_l2", "pcc", "time_ms", "reference_ms", "speedup"]]], axis=1)
    shown = shown.rename(columns={"time_ms": "time", "reference_ms": "ref"})
    troubled = calls[~calls["passed"].fillna(False)].drop_duplicates("name").head(_MOST_EXPLAINED)
    reasons = troubled["error"].where(troubled["error"].notna(), troubled["failure"])
    lines = [paragraph(f"{name}: {reason}", "   - ") for name, reason in zip(troubled["name"], reasons, strict=True)]
    return "\n\n".join(filter(None, [title, table(shown, right=["passed"]), "\n".join(lines)]))
