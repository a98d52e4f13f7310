"""Tables of validated calls."""

from typing import Any

import pandas as pd

from inspector.numerics.names import LIKENESSES, METRIC_TYPES, METRICS

_COLUMNS = ("call", "name", "caller", "shapes", "passed", "failure", "error", "time_ms", "reference_ms", "warmup")
_TYPES = {"passed": "boolean", "warmup": "bool", "time_ms": "float64", "reference_ms": "float64"}
_TYPES |= METRIC_TYPES


def call_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Custom metrics come last."""
    columns = dict.fromkeys([*_COLUMNS, *METRICS, *(name for row in rows for name in row)])
    return pd.DataFrame(rows, columns=list(columns)).astype(_TYPES)


def by_caller(calls: pd.DataFrame) -> pd.DataFrame:
    keys = ["name", "caller"]
    # A call that could not be compared has not passed. The first on each shape may compile or allocate.
    steady = ~calls["warmup"] & calls["passed"].notna()
    calls = calls.assign(
        passed=calls["passed"].fillna(False).astype(bool),
        time_ms=calls["time_ms"].where(steady),
        reference_ms=calls["reference_ms"].where(steady),
    )
    worst = {name: (name, "min" if name in LIKENESSES else "max") for name in METRICS}
    report = calls.groupby(keys, sort=False, as_index=False).agg(
        calls=("call", "size"),
        pass_rate=("passed", "mean"),
        errors=("error", "count"),
        **worst,
        time_ms=("time_ms", "mean"),
        reference_ms=("reference_ms", "mean"),
    )
    return report.assign(speedup=report["reference_ms"] / report["time_ms"])


def best_times(calls: pd.DataFrame) -> pd.DataFrame:
    groups = calls[calls["passed"].fillna(False)].groupby(["name", "shapes"], sort=False, as_index=False)
    best = groups.agg(calls=("call", "size"), time_ms=("time_ms", "min"), reference_ms=("reference_ms", "min"))
    return best.assign(speedup=best["reference_ms"] / best["time_ms"])
