"""How a wide DataFrame shows itself in a notebook or at a prompt: its main columns, and the rows that matter.

Left to itself, pandas shows the first and last few of each, which are ids and seldom the fault.
"""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Any, Self

import pandas as pd

from inspector.numerics.names import COMPARED
from inspector.render.errors import as_delegates, at_fault, empty_outputs
from inspector.render.html.page import frame_html, summary_html
from inspector.render.text import WIDTH, Card, Entry, cell, counted, fitted, paragraph, readable, short_op

# The main columns of each table, in the order shown.
_WHERE = ("instruction", "module", "op")
ERRORS = (*_WHERE, "faulty", "finding", "introduced", "allowed", "rel_l2", "cosine", "max_abs", "nonfinite", "status")
CULPRITS = ("run", *_WHERE, "cause", "introduced", "allowed", "impact", "source")
FINDINGS = ("stage", "run", *_WHERE, "step", "cause", "evidence", "source")
_METRICS = ("rel_l2", "snr_db", "cosine", "max_abs", "mismatches", "nonfinite")
OUTPUTS = ("output", "reference", "float_model", "shape", *_METRICS, "status")
PROFILE = ("method", "phase", *_WHERE, "shape", "backend", "share", "self_p50", "unit", "p50", "p90", "source")
_WHY = ("kernels", "reason", "remedy")
FALLBACKS = ("method", "phase", "op", "self_p50", "unit", "module", "source", "calls", "copies", *_WHY)
EVENTS = ("run", "kind", "instruction", "name", "start", "ticks", "dtype", "shape")
QUANTIZERS = ("method", "layer", "kind", "granularity", "bits", "impact", "sqnr_db", "clipped", "trouble", "status")
TRIALS = ("change", "layers", "error", "search_error", "predicted", "bytes", "time", "unit", "result", "chosen")
TOKENS: tuple[str, ...] = (
    "run",
    "position",
    "reference_text",
    "device_text",
    "top1_agrees",
    "margin",
    "difference",
    "kl",
    "worst_layer",
)
TOKENS += ("phase", "tokens_per_s", "worst_layer_error", "status")
HEADROOM = ("method", "module", "op", "largest", "headroom", "source")
MEMORY = ("method", "kind", "module", "node", "bytes", "dtype", "shape", "location", "at_peak")
CHANGED_OPERATORS = ("method", "module", "op", "presence", "moved", "baseline", "candidate", "unit", "change", "status")
CHANGED_VALUES = ("method", "run", "module", "op", "output", "differs", "rel_l2", "allowed", "max_abs", "status")
COMPARISON = ("name", "passed", "shape", "max_abs", "rel_l2", "cosine", "mismatches", "status", "failure")
CALLS = ("call", "name", "shapes", "passed", "max_abs", "rel_l2", "time_ms", "reference_ms", "error")
CALLERS = ("name", "caller", "calls", "pass_rate", "errors", "max_abs", "rel_l2", "speedup")

_ALARMS = {"faulty": True, "differs": True, "passed": False, "top1_agrees": False}
_USUAL = {"status": (COMPARED, "measured"), "nonfinite": (0,)}  # such a column is left out if it has nothing else
_SIZES = ("share", "impact", "bytes")  # of a long table, the largest by these are shown
_NARROW, _ENDS, _MOST_MARKED, _LARGEST = 10, 5, 30, 10
_GAP, _WIDEST_CELL = "…", 20


class _AnyFrame(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """pandas' `assert_frame_equal` would otherwise refuse a plain DataFrame beside one of ours."""
        return isinstance(instance, pd.DataFrame)


class Table(pd.DataFrame, metaclass=_AnyFrame):
    """A DataFrame in all but how it is shown. Sorting or filtering keeps that, and choosing columns ends it.

    What the user asks for is always shown: the columns of a sort or a query, and the rows of `head` and its like.
    """

    # This is pandas' way to keep attributes.
    _metadata = ["main_columns", "column_types", "summary", "columns_asked", "rows_asked"]  # noqa: RUF012
    main_columns: tuple[str, ...] = ()
    column_types: Mapping[Any, Any] = MappingProxyType({})  # as it was made
    summary: tuple[str, ...] = ()  # paragraphs that are shown above it
    columns_asked: tuple[Any, ...] = ()
    rows_asked = 0  # a table of at most this many shows them all

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """What users store must open without this class."""
        return pd.DataFrame, (pd.DataFrame(self),)

    def sort_values(self, by: Any, **options: Any) -> Any:
        result = super().sort_values(by, **options)
        (self if result is None else result).columns_asked = _as_tuple(by)  # sorted in place, it gives None
        return result

    def query(self, expr: str, *, level: int = 0, **options: Any) -> Any:
        result = super().query(expr, level=level + 1, **options)  # so that @name is looked up in the caller
        named = [name for name in self.columns if name in re.findall(r"(?<![@\w])\w+", expr)]
        (self if result is None else result).columns_asked = (*self.columns_asked, *named)
        return result

    def nlargest(self, n: int, columns: Any, keep: Any = "first") -> Self:
        return self._asked_for(super().nlargest(n, columns, keep), _as_tuple(columns))

    def nsmallest(self, n: int, columns: Any, keep: Any = "first") -> Self:
        return self._asked_for(super().nsmallest(n, columns, keep), _as_tuple(columns))

    def head(self, n: int = 5) -> Self:  # type: ignore[misc]  # final only to type checkers
        return self._asked_for(super().head(n), self.columns_asked)

    def tail(self, n: int = 5) -> Self:  # type: ignore[misc]
        return self._asked_for(super().tail(n), self.columns_asked)

    def _slice(self, *arguments: Any, **options: Any) -> Self:
        """pandas calls this for `table[:100]` and `table.iloc[:100]`."""
        part: Self = super()._slice(*arguments, **options)  # type: ignore[misc]
        return self._asked_for(part, self.columns_asked) if len(part) < len(self) else part

    def _asked_for(self, rows: Self, columns_asked: tuple[Any, ...]) -> Self:
        # pandas drops these where it joins pieces, as `nlargest` does among ties.
        rows.main_columns, rows.column_types, rows.summary = self.main_columns, self.column_types, self.summary
        rows.columns_asked, rows.rows_asked = columns_asked, len(rows)
        return rows

    def __repr__(self) -> str:
        if not _is_abridged(self):
            with _room_for_rows(self):
                return super().__repr__()
        cells, _, which = _abridged(self)
        for name in cells:
            cells[name] = [fitted(text, name, _WIDEST_CELL) for text in cells[name]]
        spare = [name for name in cells.columns[1:] if name not in _columns_wanted(self)]
        while spare and len(cells.to_string().partition("\n")[0]) > WIDTH:
            cells = cells.drop(columns=spare.pop())
        caption = paragraph(_caption(self, cells, which))
        return "\n\n".join([*map(paragraph, self.summary), cells.to_string(), caption])

    def _repr_html_(self) -> Any:
        if not _is_abridged(self):
            with _room_for_rows(self):
                return super()._repr_html_()  # type: ignore[misc]
        cells, marked, which = _abridged(self)
        numbers = list(self.select_dtypes("number"))
        above = (
            summary_html(Card(None, self.summary[0], [Entry(text) for text in self.summary[1:]]))
            if self.summary
            else ""
        )
        return above + frame_html(cells.rename_axis("").reset_index(), marked, numbers, _caption(self, cells, which))


def shown(frame: pd.DataFrame, main: tuple[str, ...], summary: tuple[str, ...] = ()) -> pd.DataFrame:
    if len(frame.columns) <= _NARROW and "source" not in frame:  # whose paths are wide
        return frame
    table = Table(frame)
    table.main_columns, table.column_types, table.summary = main, frame.dtypes.to_dict(), summary
    return table


def _as_tuple(columns: Any) -> tuple[Any, ...]:
    return tuple(columns) if pd.api.types.is_list_like(columns) else (columns,)


def _columns_wanted(table: Table) -> list[Any]:
    """Those that the user sorted by, queried or added."""
    return [name for name in table.columns if name in table.columns_asked or name not in table.column_types]


def _most_rows(table: Table) -> int:
    """A longer table is not shown whole."""
    return max(pd.get_option("display.max_rows") or len(table), table.rows_asked)


def _room_for_rows(table: Table) -> AbstractContextManager[None]:
    """For pandas' own display, which would cut `head(100)` to ten rows."""
    if len(table) > table.rows_asked:
        return nullcontext()
    return pd.option_context("display.max_rows", None)


def _is_abridged(table: Table) -> bool:
    """Not once the user has taken columns away or changed their types, as `isna` and `describe` do."""
    has_plain_columns = table.columns.is_unique and "" not in table
    is_whole = bool(table.column_types) and table.column_types.items() <= table.dtypes.to_dict().items()
    wants_all = pd.get_option("display.max_columns") is None
    return is_whole and has_plain_columns and len(table) > 0 and not wants_all


def _abridged(table: Table) -> tuple[pd.DataFrame, list[bool], str]:
    """The cells as text, which of their rows are at fault, and in words which rows they are."""
    is_empty = empty_outputs(table)
    is_empty &= "faulty" in table and not is_empty.all() and len(table) > table.rows_asked
    frame, labels = pd.DataFrame(table)[~is_empty].reset_index(drop=True), table.index[~is_empty]
    columns = [name for name in table.main_columns if name in frame and _says_something(frame[name])]
    columns += [name for name in _columns_wanted(table) if name not in columns]
    marked = at_fault(frame)
    for name in _ALARMS.keys() & set(frame.columns):
        marked |= (frame[name] == _ALARMS[name]).fillna(False)
    positions, which = _rows(frame, marked, _most_rows(table))
    texts = _texts(frame.iloc[positions], columns).set_axis([str(label) for label in labels[positions]])

    rows, flags = [], []
    for place, position in enumerate(positions):
        if place and position > positions[place - 1] + 1:
            rows.append(pd.Series("", columns, name=_GAP))
            flags.append(False)
        rows.append(texts.iloc[place])
        flags.append(bool(marked[position]))
    if is_empty.any():
        which += f"; {is_empty.sum():,} for empty tensors are not shown"
    return pd.DataFrame(rows), flags, which


def _caption(table: Table, cells: pd.DataFrame, which: str) -> str:
    left_out = ", ".join(str(name) for name in table.columns if name not in cells.columns)
    shortened = (op for op in table.get("op", ()) if isinstance(op, str) and op != short_op(op))
    op = next(shortened, None)
    forms = [f"{short_op(op)} is {op!r}"] if op else []
    forms += ["(model) is ''"] if "module" in cells and (cells["module"] == "(model)").any() else []
    filtering = f" To filter, use the full values: {', and '.join(forms)}." if forms else ""
    return f"{counted(len(table), 'row')}{which}.{filtering} Select other columns by name: {left_out}."


def _says_something(column: "pd.Series[Any]") -> bool:
    if column.name == "method":
        return column.nunique() > 1
    known = column.dropna()
    is_verdict = column.name in _ALARMS
    return is_verdict or not known.isin(_USUAL.get(str(column.name), ())).all()


def _rows(frame: pd.DataFrame, marked: "pd.Series[bool]", most: int) -> tuple[list[int], str]:
    """The positions to show, and in words which they are."""
    if len(frame) <= max(most, 2 * _ENDS):
        return list(frame.index), ""
    notable, which = frame.index[marked][:_MOST_MARKED], ""
    if len(notable):
        count = f"{len(notable)}" if len(notable) == marked.sum() else f"first {len(notable)} of {marked.sum():,}"
        which = f" and the {count} at fault"
    elif size := next((name for name in _SIZES if name in frame and pd.api.types.is_numeric_dtype(frame[name])), None):
        notable, which = frame[size].dropna().nlargest(_LARGEST).index, f" and the largest by {size}"
    positions = sorted({*frame.index[:_ENDS], *notable, *frame.index[-_ENDS:]})
    return positions, f"; shown are both ends{which}, and head(n) shows n"


def _texts(rows: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    rows = as_delegates(rows)
    if {"kind", "name", "op"} <= set(rows.columns):  # a profile, where a backend's events go by their own names
        rows = rows.assign(op=rows["op"].where(rows["kind"].isin(["kernel", "delegate"]), rows["name"]))
    for name in {"reference_text", "device_text"} & set(rows.columns):  # quoted, since most begin with a space
        rows = rows.assign(**{name: rows[name].map(repr, na_action="ignore")})
    for name in {"cosine", "pcc"} & set(rows.columns):  # three digits would make nearly all of them 1
        rows = rows.assign(**{name: rows[name].map("{:.6f}".format, na_action="ignore")})
    outputs = rows.get("output") if "op" in columns and "output" not in columns else None
    rows = readable(rows[columns].astype(object))
    if outputs is not None:
        rows["op"] = rows["op"].mask(outputs.fillna(0) > 0, rows["op"].astype(str) + "[" + outputs.astype(str) + "]")
    return pd.DataFrame({name: [cell(value) for value in rows[name].tolist()] for name in columns})
