"""A profile as text, opening with what an engineer asks first."""

import math

import pandas as pd

from inspector.exceptions import option
from inspector.ir.trace import CPU, CPUS
from inspector.ir.words import Words
from inspector.profiling.profile import costliest_first
from inspector.render.text import (
    Card,
    Entry,
    cell,
    counted,
    module_name,
    number,
    paragraph,
    percent,
    short_op,
    short_source,
    top_rows,
)

OVER_ALL = "over all that was profiled"

_GROUP = ["method", "phase"]
_MOST_NAMED = 3
_STALL = 0.1  # of the mean run; an operator's rare slow runs are worth a word if they add so much


def profile_card(by_op: pd.DataFrame, fallbacks: pd.DataFrame, runs: pd.DataFrame, assumed: bool) -> Card:
    """An entry for each method and phase. `runs` are those profiled, and `assumed` says that nobody named the ticks."""
    entries = []
    for (method, phase), rows in by_op.groupby(_GROUP, dropna=False, sort=False):
        own = runs[runs["method"] == method if isinstance(method, str) else runs["method"].isna()]
        own = own[own["phase"] == phase] if isinstance(phase, str) else own
        name = ", ".join(dict.fromkeys(part for part in (method, phase) if isinstance(part, str)))
        fallen = fallbacks.merge(rows[_GROUP].head(1).astype(object)) if len(fallbacks) else fallbacks
        facts = [*_delegation(rows), *_fallbacks(fallen), *_foldable(rows), *_stall(rows)]
        entries.append(Entry((f"{name}: " if name else "") + _run_times(own), facts))
    return Card(None, "", entries, notes=_cautions(runs, assumed))


def profile_text(card: Card, shown: pd.DataFrame, words: Words, unit: str, top: int) -> str:
    """The card has an entry for each method and phase of `shown`."""
    sections = []
    for entry, (_, rows) in zip(card.entries, shown.groupby(_GROUP, dropna=False, sort=False), strict=True):
        facts = (paragraph(text, f"   {label}: " if label else "") for label, text in entry.facts)
        rows = profile_columns(costliest_first(rows), words)
        sections.append("\n".join([paragraph(entry.title), *facts]))
        sections.append(f"Times in {unit}:\n{top_rows(rows, top)}")
    cautions = [paragraph(text, "Note: ") for text in card.notes]
    return "\n\n".join([*sections, *(["\n".join(cautions)] if cautions else [])])


def statistics_text(profile: pd.DataFrame, top: int) -> str:
    return f"Times in {profile['unit'].iloc[0]}, {OVER_ALL}:\n{top_rows(statistics_columns(profile), top)}"


def statistics_columns(profile: pd.DataFrame) -> pd.DataFrame:
    labels = [name for name in ("method", "op", "backend") if name in profile and profile[name].notna().any()]
    return profile[[*labels, "share", "self_time", "count", "mean", "min", "max"]].rename(
        columns={"self_time": "total"}
    )


def _run_times(runs: pd.DataFrame) -> str:
    times, unit = runs["duration"].dropna(), runs["unit"].iloc[0]
    text = counted(len(times) or len(runs), "run")
    if len(times) == 1:
        text += f" of {number(times.iloc[0])} {unit}"
    elif len(times):
        which = f", run {first}," if (first := runs["run"][times.index[0]]) else ""
        low, middle, high = map(number, times.quantile([0.1, 0.5, 0.9]))
        text += f", median {middle} {unit} (p10 {low}, p90 {high}, mean {number(times.mean())})"
        text += f". The first{which} took {number(times.iloc[0])} {unit}"
        text += f", {times.iloc[0] / rest:.1f} times the median of the rest" if (rest := times[1:].median()) else ""
    loading = runs["load_time"].sum(min_count=1)
    return text + ("." if pd.isna(loading) else f". Loading took {number(loading)} {unit}.")


def _delegation(rows: pd.DataFrame) -> list[tuple[str, str]]:
    shares = rows.groupby("kind")["share"].sum()
    if "delegate" not in shares:
        return _placement(rows[rows["kind"] == "kernel"]) if "kernel" in shares else []
    if rows["share"].isna().all():
        return []
    delegated, on_cpu = shares["delegate"] + shares.get("backend", 0), shares.get("kernel", 0)
    calls = counted(int((rows["kind"] == "delegate").sum()), "delegate")
    return [("", f"{percent(delegated)} of the time is in {calls}, and {percent(on_cpu)} in CPU kernels.")]


def _fallbacks(rows: pd.DataFrame) -> list[tuple[str, str]]:
    facts = []
    for row in rows.head(_MOST_NAMED).astype(object).where(pd.notna, None).to_dict("records"):
        text = f"{percent(math.nan if row['share'] is None else row['share'])}  {row['op']}"
        text += "" if row["module"] is None else f" in {module_name(row['module'])}"
        text += f" ({row['calls']} calls)" if row["calls"] > 1 else ""
        text += f", from {short_source(row['source'])}" if row["source"] else ""
        text += f". It runs as {row['kernels']}" if "," in row["kernels"] else ""
        if row["copies"]:
            copies = f"{row['copies']:,} {'copy' if row['copies'] == 1 else 'copies'}"
            text += f". Of its time, {cell(row['copy_time'])} {row['unit']} goes to {copies}"
        facts.append(("falls back", text))
        facts += [
            (label, row[name]) for label, name in (("  because", "reason"), ("  to win it", "remedy")) if row[name]
        ]
    return facts


def _placement(kernels: pd.DataFrame) -> list[tuple[str, str]]:
    """Where each operator runs by itself, on the CPU or on an accelerator."""
    backends, on_cpu = kernels["backend"].dropna().unique().tolist(), kernels["backend"].isin(CPUS)
    if on_cpu.all() or not on_cpu.any():
        is_named = backends and backends != [CPU]
        return [("", f"Every operator ran on {', '.join(backends)}." if is_named else "Nothing is delegated.")]
    shares = kernels.groupby("backend")["share"].sum().sort_values(ascending=False)
    text = ", ".join(f"{percent(share)} on {backend}" for backend, share in shares.items())
    return [("", f"The time is {text}.")]


def _foldable(rows: pd.DataFrame) -> list[tuple[str, str]]:
    constant = rows[rows["foldable"].astype(bool)]
    if constant.empty:
        return []
    text = (
        f"{counted(len(constant), 'instruction')} with only constant inputs took {percent(constant['share'].sum())} of "
        "the time. ExecuTorch's constant_prop_pass can compute them at export"
    )
    if constant["op"].str.contains("dequantize").any():
        text += ", though dequantized weights would then be stored as floats"
    return [("", f"{text}."), *(("foldable", place) for place in _costliest(constant))]


def _stall(rows: pd.DataFrame) -> list[tuple[str, str]]:
    excess = (rows["self_time"] - rows["self_p50"]) / rows["self_time"].sum()
    if not excess.max() > _STALL:
        return []
    row = rows.loc[[excess.idxmax()]].iloc[0]
    name = short_op(row["op"]) if isinstance(row["op"], str) else row["name"]
    name += f" in {module_name(row['module'])}" if isinstance(row["module"], str) else ""
    times = f"took up to {number(row['max'])} {row['unit']}, where its median is {number(row['p50'])}"
    return [("stall", f"{name} {times}. That raises its share, but rows are ranked by their median self time.")]


def _costliest(rows: pd.DataFrame) -> list[str]:
    """Each operator and source line with its share. Where no line is known, its module stands for that."""
    rows = rows.assign(place=rows["source"].fillna(rows["module"]))
    places = rows.groupby(["op", "source", "place"], dropna=False).agg(
        median=("self_p50", "sum"), share=("share", "sum"), count=("share", "size"), module=("module", "first")
    )
    texts = []
    for row in places.nlargest(_MOST_NAMED, "median").reset_index().to_dict("records"):
        where = f" in {module_name(row['module'])}" if row["count"] == 1 and isinstance(row["module"], str) else ""
        where += f" ({row['count']} places)" if row["count"] > 1 else ""
        where += f", from {short_source(row['source'])}" if isinstance(row["source"], str) else ""
        texts.append(f"{percent(row['share'])}  {short_op(row['op'])}{where}")
    return texts


def _cautions(runs: pd.DataFrame, assumed: bool) -> list[str]:
    cautions = []
    if (runs["duration"].dropna() == 0).all() and runs["complete"].any():
        cautions.append("every time is zero: the device's clock does not run, as on Cortex-M before Armv8.1-M.")
    elif assumed:
        cautions.append(f"ticks are assumed to be ns; {option('tick_unit')} says otherwise.")
    if runs["is_slowed"].any():
        cautions.append("tensors were logged, which inflates the timings; capture without them to profile.")
    return cautions


def profile_columns(rows: pd.DataFrame, words: Words) -> pd.DataFrame:
    times = rows[["share", "self_p50", "p50", "p90"]].rename(columns={"self_p50": "self"})
    if "remedy" in rows:
        return pd.concat([rows[["op", "module", "source", "calls", "copies"]], times], axis=1)
    if "name" not in rows:
        return pd.concat([rows.loc[:, :"count"].iloc[:, 1:-1], times, rows["count"]], axis=1)
    op = rows["op"].where(rows["kind"].isin(["kernel", "delegate"]), rows["name"])
    labels = pd.DataFrame(
        {words.heading: rows["instruction"], "op": op, "module": rows["module"], "source": rows["source"]}
    )
    if (rows["clock"] != "host").any():
        times["own clock"] = rows["unit"].where(rows["clock"] != "host", "").map(cell)
    return pd.concat([labels.dropna(axis=1, how="all"), times], axis=1)
