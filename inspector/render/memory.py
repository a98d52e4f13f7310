"""What a program needs, in words, and its arena as rectangles."""

import pandas as pd

from inspector.ir.memory import (
    ACTIVATIONS,
    ARENA,
    EXTERNAL,
    IN_BLOB,
    IN_DELEGATE,
    IN_PROGRAM,
    INITIAL_STATE,
    STATE,
    UNPLANNED,
    WEIGHTS,
)
from inspector.profiling.memory import Memory
from inspector.render.text import Card, Entry, byte_size, counted

_PLACES = {
    IN_PROGRAM: "for CPU kernels",
    IN_DELEGATE: "for delegates",
    IN_BLOB: "in delegates' blobs",
    EXTERNAL: "in .ptd files",
    INITIAL_STATE: "for the initial values of state",
}
_STATE_PLACES = {ARENA: "of the arena", UNPLANNED: "outside the arena"}
MOST_RECTANGLES = 2000
SIZES = ("weights", "state", "at the peak", "bytes", "used")  # the columns of sizes in words


def memory_cards(found: Memory, by: str = "kind") -> list[Card]:
    """One for each method. The last has the notes."""
    kinds, modules, cards = (
        found.table("kind").set_index(["method", "kind"])["bytes"],
        found.table("module"),
        list[Card](),
    )
    for method, peak in found.peaks.items():
        tensors, sizes = found.tensors[found.tensors["method"] == method], kinds[method]
        at_peak = f"{byte_size(peak.bytes)} are live at the peak, at instruction {peak.instruction}"
        if peak.used_bytes is not None and peak.used_bytes < peak.bytes:
            at_peak += f", and the runs needed at most {byte_size(peak.used_bytes)}"
        state = tensors[tensors["kind"] == STATE]
        facts = [(WEIGHTS, _weights(tensors[tensors["kind"] == WEIGHTS], sizes[WEIGHTS]))]
        if len(state):
            facts.append((STATE, _state(state)))
        facts.append((ACTIVATIONS, f"{byte_size(sizes[ACTIVATIONS])} of the arena; {at_peak}"))
        tables = [("Live at the peak", _tensor_columns(tensors[tensors["at_peak"] & (tensors["kind"] == ACTIVATIONS)]))]
        if by == "tensor":
            tables = [("Every tensor, largest first", _tensor_columns(tensors, "kind"))]
        elif tensors["module"].notna().any() or by == "module":
            tables = [*tables * (by == "kind"), ("By module", _module_columns(modules[modules["method"] == method]))]
        weights = "an unknown size" if pd.isna(sizes[WEIGHTS]) else byte_size(sizes[WEIGHTS])
        title = f"{method} needs {weights} of weights, and an arena of {byte_size(sizes[ARENA])}."
        unplanned = state["bytes"][state["location"] == UNPLANNED]
        if len(unplanned):
            title += f" The application must also supply {byte_size(unplanned.sum())} for state."
        notes = found.notes if len(cards) + 1 == len(found.peaks) else []
        cards.append(Card(None, "", [Entry(title, facts)], [table for table in tables if len(table[1])], notes))
    return cards


def _weights(rows: pd.DataFrame, total: int) -> str:
    places = [
        f"{byte_size(own['bytes'].sum(skipna=False))} {_PLACES[str(place)]}"
        for place, own in rows.groupby("location", sort=False)
    ]
    return (", ".join(places) or byte_size(total)) + _shared(rows)


def _state(rows: pd.DataFrame) -> str:
    places = [
        f"{byte_size(own['bytes'].sum())} {_STATE_PLACES[str(place)]}, in {counted(len(own), 'buffer')}"
        for place, own in rows.groupby("location", sort=False)
    ]
    return "; ".join(places) + _shared(rows)


def _shared(rows: pd.DataFrame) -> str:
    return (
        f"; {byte_size(rows['bytes'][rows['shared']].sum())} of it is shared with another method"
        if rows["shared"].any()
        else ""
    )


def _tensor_columns(tensors: pd.DataFrame, *more: str) -> pd.DataFrame:
    rows = tensors.sort_values("bytes", ascending=False, kind="stable")
    shown = rows[[*more, "node", "module", "shape"]].assign(bytes=rows["bytes"].map(byte_size))
    shown["node"] = shown["node"].fillna(("(" + rows["location"] + ")").where(rows["kind"] == WEIGHTS))
    if (rows["used_bytes"] < rows["bytes"]).any():
        shown["used"] = rows["used_bytes"].map(byte_size, na_action="ignore")
    lifetimes = rows["first_instruction"].astype(str) + " to " + rows["last_instruction"].astype(str)
    return shown.assign(instructions=lifetimes).dropna(axis=1, how="all")


def _module_columns(modules: pd.DataFrame) -> pd.DataFrame:
    rows = modules.assign(bytes=modules["bytes_at_peak"].where(modules["kind"] == ACTIVATIONS, modules["bytes"]))
    table = rows.pivot(index="module", columns="kind", values="bytes").reindex(columns=[WEIGHTS, STATE, ACTIVATIONS])
    table = table.astype(float).where(lambda sizes: sizes > 0).dropna(axis=0, how="all").dropna(axis=1, how="all")
    table = table.loc[table.sum(axis=1).sort_values(ascending=False).index].rename(columns={ACTIVATIONS: "at the peak"})
    return table.map(lambda size: byte_size(size), na_action="ignore").rename_axis(columns=None).reset_index()


def arena_rectangles(found: Memory, method: str) -> tuple[pd.DataFrame, int]:
    """The largest tensors, each with its `bottom`, its `look` and its `label`; and the height of all the arenas,
    which lie one above the other."""
    arenas = pd.Series(found.arenas[method], dtype=float)
    rows = found.tensors[(found.tensors["method"] == method) & (found.tensors["location"] == ARENA)]
    rows = rows.sort_values("bytes", ascending=False, kind="stable").head(MOST_RECTANGLES)
    names = rows["module"].mask(rows["module"] == "").fillna(rows["node"]).fillna("")
    return rows.assign(
        bottom=rows["offset"].astype(float) + rows["arena"].map(arenas.cumsum() - arenas).fillna(0).astype(float),
        look=rows["kind"].mask(rows["at_peak"] & (rows["kind"] == ACTIVATIONS), "peak"),
        label=names,
    ), int(arenas.sum())
