"""Reads Ascend's op_statistic.csv, as its profiler writes it and as spreadsheets save it."""

import csv
import re

import pandas as pd

from inspector.exceptions import InspectorError
from inspector.io.source import Source
from inspector.ir.recording import Recording
from inspector.ir.units import Clock

# Ours, by the header with its case, spaces and underscores gone.
_LABELS = {"optype": "op", "coretype": "core", "deviceid": "device", "modelname": "model"}
_NUMBERS = {
    "count": "count",
    "totaltime(us)": "total",
    "mintime(us)": "min",
    "avgtime(us)": "mean",
    "maxtime(us)": "max",
}
_NEEDED = {"optype": "OP Type", "count": "Count", "totaltime(us)": "Total Time(us)"}
_NO_VALUE = ("", "n/a", "na", "-")


class OpStatistics(Recording):
    lacking = "has only totals by operator type; use profile, or give a dump"

    def __init__(self, source: Source) -> None:
        super().__init__({"dump": source.name, "record": None, "buffer": None, "inputs": None}, Clock("us"))
        self.totals = read_op_statistics(source)


def is_op_statistics(source: Source) -> bool:
    return (
        source.name.lower().removesuffix(".gz").endswith((".csv", ".tsv"))
        or b"total time(us)" in source.head(4096).lower()
    )


def read_op_statistics(source: Source) -> pd.DataFrame:
    """One row an operator type and core, with times in microseconds."""
    try:
        text = source.head(source.size).decode("utf-8-sig")
        for separator in ",;\t|":
            rows = list(csv.reader(text.splitlines(), delimiter=separator, skipinitialspace=True))
            keys = [[re.sub(r"[\s_-]", "", cell).casefold().replace("μ", "u") for cell in row] for row in rows]
            if (top := next((index for index, row in enumerate(keys) if "optype" in row), None)) is not None:
                # Only the last row can be cut, and it then has no line end and too few cells.
                if not text.endswith(("\n", "\r")) and any(keys[-1]) and any(keys[top][len(keys[-1]) :]):
                    raise InspectorError(f"{source.name}: cut short in line {len(rows)}; copy the file again")
                return _table(source.name, keys[top], rows, top, separator)
    except (UnicodeDecodeError, csv.Error) as error:
        raise InspectorError(f"{source.name}: not UTF-8 text in columns ({error}); save it as CSV UTF-8") from None
    raise InspectorError(f"{source.name}: has no column OP Type; give the op_statistic.csv that msprof wrote")


def _table(name: str, header: list[str], rows: list[list[str]], top: int, separator: str) -> pd.DataFrame:
    for key, title in _NEEDED.items():
        if header.count(key) != 1:
            raise InspectorError(f"{name}: has {header.count(key)} columns {title}; keep the one that msprof wrote")
    records = []
    for line, row in enumerate(rows[top + 1 :], top + 2):
        cells = dict(zip(header, (cell.strip() for cell in row), strict=False))
        if not any(cells.values()) or row == rows[top]:
            continue
        if (
            not _NEEDED.keys() <= cells.keys()
            or any(cell.strip() for cell in row[len(header) :])
            or not cells["optype"]
        ):
            raise InspectorError(f"{name}: line {line} is not a row of the table; remove it")
        if cells["optype"].casefold() in ("total", "sum") and not cells.get("coretype"):
            raise InspectorError(f"{name}: line {line} is a total, which would be counted twice; remove it")
        record: dict[str, object] = {ours: cells[key] for key, ours in _LABELS.items() if key in cells}
        where = f"{name}: line {line}"
        records.append(record | {ours: _number(cells.get(key, ""), separator, where) for key, ours in _NUMBERS.items()})
    if not records:
        raise InspectorError(f"{name}: has a header and no rows; profile the model again")
    table = pd.DataFrame(records)
    table["op"] = table.groupby(table["op"].str.casefold())["op"].transform("first")
    # A locale's thousands separator can pass for a decimal point, but then the columns disagree.
    odd = table[(table["count"] % 1 > 0) | ((table["count"] * table["mean"] / table["total"] - 1).abs() > 0.5)]
    if len(odd):
        raise InspectorError(
            f"{name}: for {odd['op'].iloc[0]}, Count times Avg is not Total; save it without thousands separators"
        )
    return table


def _number(text: str, separator: str, where: str) -> float:
    if text.casefold() in _NO_VALUE:
        return float("nan")
    # Spreadsheets that write decimal commas separate columns otherwise.
    plain = text.replace(",", ".") if separator != "," else text
    if not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", plain):
        raise InspectorError(f"{where}: {text!r} is not a plain number; save it without units or thousands separators")
    return float(plain)
