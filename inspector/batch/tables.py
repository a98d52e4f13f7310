"""The Parquet tables of a batch. They are written a few dumps at a time, so memory does not grow with the farm."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from inspector.io.writing import WholeFiles, write_whole
from inspector.profiling.profile import TIMES

_ROW_GROUP = 10_000
SLOWEST = 3  # of a dump's operators count as slow


def _typed(kind: Any, *names: str) -> dict[str, Any]:
    return dict.fromkeys(names, kind)


_TEXT, _COUNT, _REAL, _FLAG, _TEXTS = pa.string(), pa.int64(), pa.float64(), pa.bool_(), pa.list_(pa.string())
COLUMNS = {
    "dumps": _typed(_TEXT, "verdict", "error")
    | _typed(_COUNT, "runs", "culprits", "unchecked")
    | {"nan_in_output": _FLAG, "duration": _REAL, "unit": _TEXT, "warnings": _TEXTS}
    | {"findings": _COUNT, "notes": _TEXTS},
    "runs": {"run": _COUNT, "method": _TEXT, "duration": _REAL, "load_time": _REAL, "unit": _TEXT, "complete": _FLAG},
    "profile": _typed(_TEXT, "method", "name", "kind", "op", "module", "source", "backend", "node", "unit", "phase")
    | _typed(_COUNT, "instruction", "count", "rank")
    | _typed(_REAL, *TIMES, "share"),
    "culprits": _typed(_COUNT, "run", "instruction", "iteration", "output")
    | _typed(_TEXT, "node", "op", "kind", "module", "source", "backend", "cause", "evidence")
    | _typed(_REAL, "introduced", "allowed", "rel_l2", "impact")
    | {"layers": _TEXTS},
    "findings": {"stage": _TEXT}
    | _typed(_COUNT, "run", "instruction")
    | _typed(_TEXT, "node", "op", "module", "source", "cause", "evidence", "remedy"),
}


def write_tables(folder: Path, dumps: Iterable[tuple[dict[str, str], dict[str, list[dict[str, Any]]]]]) -> None:
    """Each of `dumps` is its name and device, and its rows by table."""
    with WholeFiles() as files, ExitStack() as stack:
        writers = {}
        for name, columns in COLUMNS.items():
            schema = pa.schema(_typed(_TEXT, "dump", "device") | columns)
            file = stack.enter_context(files.open(folder / f"{name}.parquet"))
            writers[name] = stack.enter_context(parquet.ParquetWriter(file, schema))
        waiting: dict[str, list[dict[str, Any]]] = {name: [] for name in writers}

        def flush(least: int) -> None:
            for name, rows in waiting.items():
                if len(rows) >= least:
                    writers[name].write_table(pa.Table.from_pylist(rows, writers[name].schema))
                    rows.clear()

        for labels, tables in dumps:
            for name, rows in tables.items():
                waiting[name] += [{key: _encodable(value) for key, value in (labels | row).items()} for row in rows]
            flush(_ROW_GROUP)
        flush(1)


def _encodable(value: Any) -> Any:
    """A file's name or a record's JSON can hold half a character."""
    if isinstance(value, list):
        return list(map(_encodable, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def summarise(folder: Path) -> dict[str, pd.DataFrame]:
    """Writes what recurs on each device, and returns that with the tables of dumps and of findings."""
    dumps = pd.read_parquet(folder / "dumps.parquet")
    place = ["dump", "device", "op", "module", "source"]
    culprits = pd.read_parquet(folder / "culprits.parquet", columns=[*place, "cause", "introduced"])
    slow = pd.read_parquet(
        folder / "profile.parquet", columns=[*place, "name", "share"], filters=[("rank", "<=", SLOWEST)]
    )
    slow = slow.assign(op=slow["op"].fillna(slow["name"]))
    found = {
        "recurring_culprits": _recurring(
            culprits, [*place[1:], "cause"], "introduced", dumps[dumps["verdict"].notna()]
        ),
        "recurring_slow": _recurring(slow, place[1:], "share", dumps[dumps["runs"].notna()]),
    }
    for name, table in found.items():
        write_whole(folder / f"{name}.parquet", table.to_parquet(index=False))
    return found | {
        "dumps": dumps,
        "findings": pd.read_parquet(folder / "findings.parquet", columns=[*place, "stage", "cause"]),
    }


def _recurring(rows: pd.DataFrame, keys: list[str], figure: str, examined: pd.DataFrame) -> pd.DataFrame:
    table = rows.groupby(keys, dropna=False).agg(dumps=("dump", "nunique"), median=(figure, "median")).reset_index()
    table.insert(len(keys) + 1, "of", table["device"].map(examined["device"].value_counts()).astype("Int64"))
    table = table.rename(columns={"median": figure})
    return table.sort_values(["dumps", figure], ascending=False, kind="stable", ignore_index=True)
