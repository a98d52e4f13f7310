"""A frame as a page shows it: a text for each cell, and for numbers an order that rounding has not touched."""

import math
from typing import Any

import numpy as np
import pandas as pd

from inspector.render.text import cell, readable

_NAMES = ("module", "layer", "node", "name", "method")  # in an nn.Sequential, 1.10 comes after 1.2
_NO_NUMBER = ("", "-", "unknown")
_UNITS = {"%": 0.01, " B": 1, " kB": 1e3, " MB": 1e6, " GB": 1e9}


def table_columns(frame: pd.DataFrame) -> list[dict[str, Any]]:
    shown = readable(frame)
    columns = []
    for name in frame:
        texts = [cell(value) for value in shown[name].tolist()]
        ranks = None if name in _NAMES else _ranks(frame[name], texts)
        columns.append({"title": str(name), "texts": texts, "ranks": ranks})
    return columns


def without_lone_values(errors: pd.DataFrame) -> pd.DataFrame:
    """The largest error of a single number, beside its relative error, would tell that number."""
    is_lone = [isinstance(shape, tuple) and math.prod(shape) == 1 for shape in errors["shape"]]
    return errors.assign(max_abs=errors["max_abs"].mask(np.array(is_lone, bool)))


def _ranks(values: "pd.Series[Any]", texts: list[str]) -> list[int | None] | None:
    """None for a column of words. Numbers that are text already, such as +1,200.5% or 12.3 kB, count as numbers."""
    if pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values):
        numbers = values.to_numpy(float, na_value=math.nan)
    else:
        try:
            numbers = np.array([_number_in(text) for text in texts])
        except ValueError:
            return None
        if np.isnan(numbers).all():
            return None
    ranks = np.unique(numbers, return_inverse=True)[1] + 1
    return [None if math.isnan(number) else int(rank) for number, rank in zip(numbers, ranks, strict=True)]


def _number_in(text: str) -> float:
    """Raises ValueError for a word. "<0.1%" is just below 0.1%."""
    if text in _NO_NUMBER:
        return math.nan
    unit = next((unit for unit in _UNITS if text.endswith(unit)), "")
    number = float(text.removeprefix("<").removesuffix(unit).replace(",", "")) * _UNITS.get(unit, 1)
    return math.nextafter(number, -math.inf) if text.startswith("<") else number


def plotted(values: "pd.Series[Any]", digits: int = 4) -> list[float | str | None]:
    return [_json_number(value, digits) for value in values.astype(float).tolist()]


def _json_number(value: float, digits: int) -> float | str | None:
    """JSON has no NaN and no infinity. A script's `Number` reads "Infinity"."""
    if math.isnan(value):
        return None
    return str(value).replace("inf", "Infinity") if math.isinf(value) else float(f"{value:.{digits}g}")
