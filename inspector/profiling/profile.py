"""The profile: timings labelled from the graph, grouped, and summed up over runs."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from inspector.backends.backend import RAW
from inspector.exceptions import InspectorError, InspectorWarning, warn
from inspector.ir.graph import enclosing
from inspector.ir.names import completed
from inspector.ir.recording import Recording, Run, Timings, by_method
from inspector.profiling import fallbacks
from inspector.profiling.phases import phases

FALLBACK = "fallback"
GROUPINGS = {"op": [], "op_type": ["op"], "module": ["module"], "backend": ["backend"], "shape": ["op", "shape"]}
GROUPINGS[FALLBACK] = [*fallbacks.LABELS, "copy_time"]
FRAMEWORK, UNKNOWN = "(framework)", "(unknown)"
TIMES = ["p10", "p50", "p90", "mean", "min", "max", "self_time", "self_p50"]

_LABELS = ["instruction", "name", "kind", "op", "module", "source", "backend", "node", "inferred", "clock", "metadata"]
_LABELS += ["foldable"]


@dataclass(frozen=True)
class Query:
    by: str = "op"
    unit: str | None = None
    depth: int | None = None
    module: str | None = None
    runs: Sequence[int] | None = None
    warmup: int = 0


def profile(recording: Recording, query: Query) -> pd.DataFrame:
    if recording.totals is not None:
        return _profile_of_totals(recording.totals, recording, query)
    runs, clock = select_runs(recording, query.runs, query.warmup), recording.clock
    if query.by not in GROUPINGS:
        raise InspectorError(f"a profile cannot be grouped by {query.by!r}; choose from {', '.join(GROUPINGS)}")
    if query.depth is not None and (query.by != "module" or query.depth < 1):
        raise InspectorError(
            "a depth is for the profile by module, and counts from 1; group by module, or leave it out"
        )
    unit, phase_of = clock.unit(query.unit), phases(recording)
    methods = [
        (phase, *timed)
        for phase in dict.fromkeys(phase_of.get(run.number) for run in runs)
        for timed in timed_methods(recording, [run for run in runs if phase_of.get(run.number) == phase])
    ]
    if not methods:
        raise InspectorError(f"{recording.name}: has no timed run; execute the method before writing the dump")
    if query.module:
        paths = [path for *_, timings in methods for path in timings.items["within"].dropna().unique()]
        modules = dict.fromkeys(module for path in paths for module in enclosing(path)[1:])
        query = replace(
            query, module=completed(query.module, modules, "no time is tied to a module", "the profile by module")
        )
    frames = [
        _method_profile(recording, chosen, timings, query).assign(method=name, phase=phase)
        for phase, name, chosen, timings in methods
    ]
    table = pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)
    columns = ["method", *(GROUPINGS[query.by] or _LABELS), "count", "unit", *TIMES, "share", "phase"]
    if table.empty and query.by == FALLBACK:
        return _without_fallbacks(recording, [timings.items for *_, timings in methods], columns)
    if table.empty:
        raise InspectorError(f"{recording.name}: none of those events is on the run's clock; see the profile by op")
    # A value of another clock is converted if it is a time, and joins no sum either way.
    own = table["own_unit"].astype(object).where(table["own_unit"].notna(), RAW).mask(table["counted"], clock.tick_unit)
    divisors = own.map({name: clock.ticks_per(unit, name) for name in set(own)}).astype(float)
    times = [name for name in (*TIMES, "copy_time") if name in table]
    table[times] = table[times].div(divisors.fillna(1), axis=0)
    table = table.assign(unit=own.mask(divisors.notna(), unit), clock=np.where(table["counted"], "host", "backend"))
    if recording.is_own and query.by == "op":  # the target's numbers are not those that every other view has
        table["instruction"] = pd.Series(pd.NA, table.index, "Int64")
    return table[[*columns, "within"] if query.by == "op" else columns]


def fallbacks_of(recording: Recording, query: Query, by_op: pd.DataFrame) -> pd.DataFrame:
    """The profile by fallback, for the summary of `by_op`. It is empty where that question has no answer."""
    # Only our own captures have a partitioner's reasons, which may tell of an accelerator that took nothing.
    if recording.is_own or fallbacks.has_accelerator(by_op.assign(reason=None)):
        # The other profile has given the warnings.
        with suppress(InspectorError), warnings.catch_warnings(action="ignore", category=InspectorWarning):
            return profile(recording, replace(query, by=FALLBACK, depth=None, module=None))
    return pd.DataFrame(columns=["method", "phase"])


def _without_fallbacks(recording: Recording, items: list[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    if not any(map(fallbacks.has_accelerator, items)):
        raise InspectorError(
            f"{recording.name}: its times are not divided between an accelerator and the CPU, so none is a fallback's; "
            "see the profile by op"
        )
    return pd.DataFrame(columns=columns)


def costliest_first(profile: pd.DataFrame) -> pd.DataFrame:
    """By the median self time, which one stall cannot move. A table of totals has only their sums."""
    return profile.sort_values(["self_p50", "self_time"], ascending=False, kind="stable")


def select_runs(recording: Recording, numbers: Sequence[int] | None, warmup: int) -> list[Run]:
    """Those numbered, or all, less the first `warmup` of each method."""
    runs = recording.runs
    wanted = set(range(len(runs)) if numbers is None else numbers)
    if absent := wanted - set(range(len(runs))):
        raise InspectorError(
            f"{recording.name}: has {len(runs)} runs, and none numbered {min(absent)}; they count from 0"
        )
    warm = [run for own in by_method(runs).values() for run in own[warmup:]]
    chosen = sorted((run for run in warm if run.number in wanted), key=lambda run: run.number)
    if warmup < 0 or (runs and not chosen):
        raise InspectorError(f"{recording.name}: no run of {len(runs)} is left; choose more runs, or less warm-up")
    for method in {runs[number].method for number in wanted} - {run.method for run in chosen}:
        warn(f"{recording.name}: no run of {method or 'one method'} is left after the warm-up, so it has no times")
    return chosen


def timed_methods(recording: Recording, runs: list[Run]) -> Iterator[tuple[str | None, list[Run], Timings]]:
    for method, own in by_method(runs).items():
        chosen = _whole_runs(recording, own)
        timings = recording.timings(chosen)
        if len(timings.items):
            yield method, chosen, timings


def _whole_runs(recording: Recording, runs: list[Run]) -> list[Run]:
    """A run that failed part-way would drag the means down."""
    finished = [run for run in runs if run.complete]
    if broken := [str(run.number) for run in runs if not run.complete]:
        effect = "left out of the profile" if finished else "profiled as far as it got"
        warn(f"{recording.name}: run {', '.join(broken)} did not finish, and is {effect}")
    return finished or runs


def _method_profile(recording: Recording, runs: list[Run], timings: Timings, query: Query) -> pd.DataFrame:
    items, samples = timings.items, timings.samples
    if samples["own"][items["counted"].to_numpy()[samples["item"]]].isna().any():
        warn(f"{recording.name}: its clock steps backwards, so some times are unknown and shown as NaN")
    whole = np.mean(list(map(timings.length, runs))) if runs[0].complete else samples["own"].sum() / len(runs)
    wanted = pd.Series(True, items.index)
    if query.module:
        wanted = (items["within"].fillna("").astype(str) + ".").str.startswith(f"{query.module}.")
    if query.by == FALLBACK:
        items, samples = _by_fallback(items, wanted, samples, len(runs))
        wanted = pd.Series(True, items.index)
    elif columns := GROUPINGS[query.by]:
        items, samples = _grouped(_group_labels(items, query.depth)[columns], items["counted"], wanted, samples)
        wanted = pd.Series(True, items.index)
    table = pd.concat([items, _statistics(samples, len(runs))], axis=1)[wanted] if len(items) else items
    if table.empty:
        return table
    table = table.assign(share=table["self_time"] / whole if whole else np.nan)
    return costliest_first(table) if GROUPINGS[query.by] else table


def module_labels(items: pd.DataFrame, depth: int | None) -> "pd.Series[str]":
    """The module that each row's time counts for. Every view of time by module goes by this."""
    modules = items["within"].map(lambda path: ".".join(path.split(".")[:depth]), na_action="ignore")
    return modules.astype(object).mask(items["kind"] == "framework", FRAMEWORK).fillna(UNKNOWN)


def _group_labels(items: pd.DataFrame, depth: int | None) -> pd.DataFrame:
    labels = items[["op", "backend", "shape"]].assign(module=module_labels(items, depth)).astype(object)
    labels[items["kind"] == "framework"] = FRAMEWORK
    return labels.fillna({"shape": UNKNOWN, "backend": "(delegate)"})


def _grouped(
    labels: pd.DataFrame, counted: "pd.Series[bool]", wanted: "pd.Series[bool]", samples: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A group's time in a run is the sum of its members' own times, so groups never overlap."""
    if others := int((~counted & wanted).sum()):
        warn(f"{others} events are not on the run's clock, and appear only in the profile by op")
    members = labels[counted & wanted]
    group = members.groupby(list(labels.columns), sort=False).ngroup().reindex(labels.index, fill_value=-1)
    return members.drop_duplicates(ignore_index=True).assign(counted=True, own_unit=None), _summed(samples, group)


def _by_fallback(
    items: pd.DataFrame, wanted: "pd.Series[bool]", samples: pd.DataFrame, run_count: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A fallback's time is that of its kernels and of the copies that they cause, which is the most to be won."""
    group = fallbacks.fallback_groups(items).where(items["counted"] & fallbacks.has_accelerator(items), -1)
    group = group.where(wanted | items["border"].notna(), -1)
    group = group.where(group.isin(group[items["border"].isna()]), -1)
    group[group >= 0] = pd.factorize(group[group >= 0])[0]
    backends = items["backend"].dropna().unique().tolist()
    members = pd.concat([items, _statistics(samples, run_count)], axis=1)[group >= 0]
    rows = [
        fallbacks.described(own, backends) | {"copy_time": _sum(own["self_time"][fallbacks.is_copy(own)])}
        for _, own in members.groupby(group)
    ]
    return pd.DataFrame(rows).assign(counted=True, own_unit=None), _summed(samples, group)


def _summed(samples: pd.DataFrame, group: "pd.Series[int]") -> pd.DataFrame:
    """The samples of groups of items. `group` has each item's, or -1."""
    samples = samples.assign(item=group.to_numpy()[samples["item"]], unknown=samples["own"].isna())
    sums = samples[samples["item"] >= 0].groupby(["item", "run"], as_index=False)[["count", "own", "unknown"]].sum()
    own = sums["own"].mask(sums["unknown"] > 0)
    return sums.assign(own=own, total=own)


def _statistics(samples: pd.DataFrame, run_count: int) -> pd.DataFrame:
    by_item = samples.groupby("item")
    percentiles = by_item["total"].quantile(np.array([0.1, 0.5, 0.9])).unstack().set_axis(TIMES[:3], axis=1)
    table = pd.concat([percentiles, by_item["total"].agg(["mean", "min", "max"])], axis=1)
    whole = by_item[["total", "own"]].count().eq(by_item.size(), axis=0)
    table[~whole["total"]] = np.nan
    # The lower median, so that a stall in one of two runs does not count. A branch counts as often as it was taken.
    median = by_item["own"].quantile(0.5, interpolation="lower") * by_item.size() / run_count
    return table.assign(
        self_time=by_item["own"].sum().where(whole["own"]) / run_count,
        self_p50=median.where(whole["own"]),
        count=by_item["count"].sum(),
    )


def _profile_of_totals(totals: pd.DataFrame, recording: Recording, query: Query) -> pd.DataFrame:
    """Statistics are over calls, and `self_time` is over all that was profiled. Each device is a method."""
    labels = {"op": ["name", "kind", "op", "backend"], "op_type": ["op"], "backend": ["backend"]}.get(query.by)
    if labels is None or any([query.depth, query.module, query.runs, query.warmup]):
        raise InspectorError(f"{recording.name}: has no runs, modules or shapes; group by op, op_type or backend")
    unit, ticks = recording.clock.conversion(query.unit)
    rows = totals.assign(method=None, backend=totals.get("core"))
    if "device" in rows and rows["device"].nunique() > 1:
        rows["method"] = "device " + rows["device"]
    groups = rows.assign(name=rows["op"], kind="kernel").groupby(["method", *labels], dropna=False, sort=False)
    table = groups.agg(min=("min", "min"), max=("max", "max"), count=("count", _sum), self_time=("total", _sum))
    table = table.reset_index().astype({"count": "Int64"})
    table = table.assign(mean=table["self_time"] / table["count"].astype(float), p10=np.nan, p50=np.nan, p90=np.nan)
    table = table.assign(self_p50=np.nan, phase=None)
    table["share"] = table["self_time"] / table.groupby("method", dropna=False)["self_time"].transform(_sum)
    table[TIMES] /= ticks
    table = table.assign(unit=unit).sort_values("self_time", ascending=False, kind="stable", ignore_index=True)
    return table[["method", *labels, "count", "unit", *TIMES, "share", "phase"]]


def _sum(values: "pd.Series[float]") -> float:
    """A missing part makes the whole unknown."""
    return float(values.sum(skipna=False))
