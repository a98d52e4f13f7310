"""Ascend's table of operator times, behind a Dump's `profile`."""

from typing import Any

import numpy as np
import pandas as pd

from inspector.analysis.profile import TIMES
from inspector.analysis.units import Clock
from inspector.dump import Dump
from inspector.exceptions import InspectorError
from inspector.views.card import Card
from inspector.views.info import info_card


class OpStatistics(Dump):
    """It holds totals by operator type, and no runs, so `profile` is all that it can answer."""

    def __init__(self, name: str, table: pd.DataFrame) -> None:
        self._name, self._table = name, table

    def __repr__(self) -> str:
        return f"<Operator times from {self._name!r}>"

    def __getattr__(self, name: str) -> Any:
        if name in (
            "_events",
            "_runs",
            "_record",
            "_record_problem",
            "_mapper",
            "_inputs",
            "_buffer_source",
            "_clock",
            "_shop",
            "_replays",
        ):
            raise InspectorError(f"{self._name}: has only totals by operator type; use profile, or give a dump")
        raise AttributeError(name)

    @property
    def _files(self) -> dict[str, str | None]:
        return {"dump": self._name, "record": None, "buffer": None, "inputs": None}

    def _card(self) -> Card:
        return info_card(self._files, None)

    def profile(self, *, by: str = "op", unit: str | None = None, **selection: Any) -> pd.DataFrame:
        """Statistics are over calls, and `self_time` is over all that was profiled. Each device is a method."""
        if by not in ("op", "op_type", "backend") or any(selection.values()):
            raise InspectorError(f"{self._name}: has no runs, modules or shapes; group by op, op_type or backend")
        unit, ticks = Clock("us").conversion(unit)
        rows = self._table.assign(method=None, backend=self._table.get("core"))
        if "device" in rows and rows["device"].nunique() > 1:
            rows["method"] = "device " + rows["device"]
        labels = {"op": ["name", "kind", "op", "backend"], "op_type": ["op"], "backend": ["backend"]}[by]
        groups = rows.assign(name=rows["op"], kind="kernel").groupby(["method", *labels], dropna=False, sort=False)
        table = groups.agg(min=("min", "min"), max=("max", "max"))
        for ours, theirs in (("count", "count"), ("self_time", "total")):
            table[ours] = groups[theirs].agg(_sum)
        table = table.reset_index().astype({"count": "Int64"})
        table = table.assign(mean=table["self_time"] / table["count"].astype(float), p10=np.nan, p50=np.nan, p90=np.nan)
        table["share"] = table["self_time"] / table.groupby("method", dropna=False)["self_time"].transform(_sum)
        table[TIMES] /= ticks
        table = table.assign(unit=unit).sort_values("self_time", ascending=False, kind="stable", ignore_index=True)
        return table[["method", *labels, "count", "unit", *TIMES, "share"]]


def _sum(values: "pd.Series[float]") -> float:
    """A missing part makes the whole unknown."""
    return float(values.sum(skipna=False))
