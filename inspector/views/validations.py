"""Validated calls as a report."""

import pandas as pd

from inspector.views.text import counted, paragraph, short_source, table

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
