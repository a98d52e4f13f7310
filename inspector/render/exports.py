"""Whole frames for other programs, with every column and unrounded numbers."""

import json
import math
import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from tabulate import tabulate

from inspector.exceptions import InspectorError, warn
from inspector.numerics.names import LIKENESSES
from inspector.render.palette import VERMILION
from inspector.render.text import printable

FORMATS = ("csv", "tsv", "json", "markdown")


def export(frame: pd.DataFrame, form: str) -> str:
    if form == "json":
        return json.dumps([json_ready(row) for row in frame.to_dict("records")], indent=1, allow_nan=False)
    if form == "markdown":
        rows = [[_markdown_cell(value) for value in row.values()] for row in frame.to_dict("records")]
        return tabulate(rows, headers=list(frame.columns), tablefmt="github", disable_numparse=True)
    texts = {
        str(name): frame[name].map(_spreadsheet_cell)
        for name in frame
        if not pd.api.types.is_numeric_dtype(frame[name])
    }
    return (
        frame.assign(**texts).to_csv(sep="," if form == "csv" else "\t", index=False, lineterminator="\n").rstrip("\n")
    )


def json_ready(value: Any) -> Any:
    """JSON has no NaN or infinity. What is missing is null, and infinities are the strings that float() reads."""
    if isinstance(value, dict):
        return {key: json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    if isinstance(value, bytes):
        return value.hex()
    if pd.isna(value) is True:
        return None
    if isinstance(value, float) and math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return value if isinstance(value, str | int | float) else str(value)


def parquet(frame: pd.DataFrame) -> bytes:
    """A column of mixed kinds, such as metadata, is written as JSON text."""
    mixed = [name for name in ("metadata", "delegate_id", "value", "dtype", "shape") if name in frame]
    mixed = [name for name in mixed if name == "metadata" or frame[name].dropna().map(type).nunique() > 1]
    texts = {name: frame[name].map(lambda value: json.dumps(json_ready(value)), na_action="ignore") for name in mixed}
    return frame.assign(**texts).to_parquet(index=False)


def _text(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return json.dumps(json_ready(value))
    return value.hex() if isinstance(value, bytes) else value


def _spreadsheet_cell(value: Any) -> Any:
    return spreadsheet_text(value) if isinstance(value := _text(value), str) else value


def spreadsheet_text(value: object) -> str:
    text = printable(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text  # else it would run as a formula


def _markdown_cell(value: Any) -> str:
    if not isinstance(value := _text(value), str):
        return "" if pd.isna(value) else str(value)
    return re.sub(r"[\\`*\[\]<>|&~@#$]|\b_|_\b", r"\\\g<0>", printable(value))


def numeric_column(frame: pd.DataFrame, name: str) -> NDArray[np.float64]:
    numeric = [str(column) for column in frame if pd.api.types.is_numeric_dtype(frame[column])]
    if name not in numeric:
        raise InspectorError(f"the table has no numeric column {name!r}; choose from {', '.join(numeric)}")
    return np.asarray(frame[name].astype("Float64").to_numpy(np.float64, na_value=np.nan), np.float64)


def node_data(frame: pd.DataFrame, column: str) -> str:
    """A node with several rows gets the worst. The format has no NaN or Inf."""
    if not {"method", "node"} <= set(frame):
        raise InspectorError("the table has no nodes; choose profile, errors, nodes or quantization")
    values = numeric_column(frame, column)
    usable = frame["node"].notna() & np.isfinite(values)
    if not usable.any():
        raise InspectorError(f"no node has a finite {column}; give the record, or choose another column")
    if left := int((~usable).sum()):
        warn(f"{left} rows have no node or no finite {column}, and are left out")
    colours = [VERMILION, "#FFFFFF"] if column in LIKENESSES else ["#FFFFFF", VERMILION]
    graphs = {}
    for method, rows in frame.assign(value=values)[usable].groupby("method"):
        worst = rows.groupby("node")["value"].agg("min" if column in LIKENESSES else "max")
        graphs[str(method)] = {
            "name": column,
            "results": {node: {"value": value} for node, value in worst.items()},
            "gradient": [{"stop": stop, "bgColor": colour} for stop, colour in enumerate(colours)],
        }
    return json.dumps(graphs, indent=1)
