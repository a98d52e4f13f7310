"""The memory tables: weights, and the arena with the state and the activations that are planned in it."""

from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from inspector.exceptions import InspectorError
from inspector.ir.memory import ACTIVATIONS, ARENA, STATE, WEIGHTS, Allocation, MemoryPlan
from inspector.ir.recording import Recording
from inspector.profiling.profile import UNKNOWN

GROUPINGS = ("tensor", "kind", "module")

_NAMES = {"first": "first_instruction", "last": "last_instruction"}
_COLUMNS = ["method", "kind", "bytes", "node", "module", "location", "dtype", "shape", "arena", "offset"]
_COLUMNS += [*_NAMES.values(), "used_bytes", "at_peak", "shared", "inferred"]
_COUNTS = ("bytes", "arena", "offset", "first", "last", "used_bytes")
# A plan is called too large if it has so many times what ran, and the excess is not trifling.
_FAR_ABOVE, _LEAST_EXCESS = 4, 64 << 10


@dataclass(frozen=True)
class Peak:
    """The instruction at which a method's live activations are largest."""

    instruction: int
    bytes: int
    used_bytes: int | None  # the most that were live at any instruction, at the sizes that really ran


@dataclass(frozen=True)
class Memory:
    tensors: pd.DataFrame
    arenas: dict[str, dict[int, int]]  # of each method
    peaks: dict[str, Peak]
    notes: list[str]

    def table(self, by: str) -> pd.DataFrame:
        if by not in GROUPINGS:
            raise InspectorError(f"memory cannot be grouped by {by!r}; choose from {', '.join(GROUPINGS)}")
        return self.tensors if by == "tensor" else self._by_kind() if by == "kind" else self._by_module()

    def _by_kind(self) -> pd.DataFrame:
        """Activations share their places, so theirs is what the state leaves of the arena, and not their sum."""
        rows = []
        for method, arenas in self.arenas.items():
            own = self.tensors[self.tensors["method"] == method]
            weights, state = (own["bytes"][own["kind"] == kind].sum(skipna=False) for kind in (WEIGHTS, STATE))
            arena = sum(arenas.values())
            planned_state = own["bytes"][(own["kind"] == STATE) & (own["location"] == ARENA)].sum()
            sizes = {WEIGHTS: weights, ARENA: arena, STATE: state, ACTIVATIONS: max(arena - planned_state, 0)}
            rows += [(method, kind, size) for kind, size in sizes.items()]
        return pd.DataFrame(rows, columns=["method", "kind", "bytes"]).astype({"bytes": "Int64"})

    def _by_module(self) -> pd.DataFrame:
        tensors = self.tensors
        rows = tensors.assign(
            module=tensors["module"].astype(object).fillna(UNKNOWN),
            bytes_at_peak=tensors["bytes"].where(tensors["at_peak"], 0).mask(tensors["kind"] == WEIGHTS),
        )
        groups = rows.groupby(["method", "module", "kind"], sort=False)[["bytes", "bytes_at_peak"]]
        table = groups.sum().where(groups.count().eq(groups.size(), axis=0)).assign(tensors=groups.size())
        return table.sort_values("bytes", ascending=False, kind="stable").reset_index()


def memory(recording: Recording) -> Memory:
    plans = recording.memory_plans()
    tables = [_tensors(plan) for plan in plans]
    peaks = {plan.method: _peak(table) for plan, table in zip(plans, tables, strict=True)}
    notes = [note for plan in plans for note in plan.notes]
    for plan, table in zip(plans, tables, strict=True):
        peak = peaks[plan.method]
        table["at_peak"] = (table["kind"] != WEIGHTS) & _is_live(table, peak.instruction)
        notes += _oversized(plan.method, table, peak)
    tensors = pd.concat(tables, ignore_index=True).rename(columns=_NAMES)[_COLUMNS]
    return Memory(tensors, {plan.method: plan.arenas for plan in plans}, peaks, list(dict.fromkeys(notes)))


def _tensors(plan: MemoryPlan) -> pd.DataFrame:
    table = pd.DataFrame(
        map(vars, plan.allocations), columns=[field.name for field in fields(Allocation)], dtype=object
    )
    types = dict.fromkeys(_COUNTS, "Int64") | {"shared": "bool", "inferred": "bool"}
    return table.astype(types).assign(method=plan.method)


def _is_live(table: pd.DataFrame, instruction: int) -> "pd.Series[bool]":
    return ((table["first"] <= instruction) & (instruction <= table["last"])).fillna(False).astype(bool)


def _peak(table: pd.DataFrame) -> Peak:
    rows = table[table["kind"] == ACTIVATIONS]

    def live(column: str) -> np.ndarray:
        changes = np.zeros(int(rows["last"].max()) + 2 if len(rows) else 1)
        np.add.at(changes, rows["first"].to_numpy(int), rows[column].to_numpy(float))
        np.subtract.at(changes, rows["last"].to_numpy(int) + 1, rows[column].to_numpy(float))
        return changes.cumsum()

    planned = live("bytes")
    used = None if rows["used_bytes"].isna().any() else int(live("used_bytes").max())
    return Peak(int(planned.argmax()), int(planned.max()), used)


def _oversized(method: str, table: pd.DataFrame, peak: Peak) -> list[str]:
    """A tensor whose use is not known is taken to need all that it has."""
    used = _peak(table.assign(used_bytes=table["used_bytes"].fillna(table["bytes"]))).used_bytes or 0
    if peak.bytes < _FAR_ABOVE * used or peak.bytes - used < _LEAST_EXCESS:
        return []
    worst = table.loc[[(table["bytes"] - table["used_bytes"]).fillna(0).idxmax()]].iloc[0]
    name = worst["node"] or f"the result of instruction {worst['first']}"
    return [
        f"the memory of {method} is planned for an upper bound far above what ran: {peak.bytes:,} bytes of activations "
        f"at the peak, where the runs needed {used:,}. For one, {name} is planned as {list(worst['shape'])}. If larger "
        "inputs never come, lower the max of the export's dynamic dimensions"
    ]
