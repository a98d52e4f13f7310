"""Asks a dump every question that it can answer, and makes one page of the answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd

from inspector.dump import Dump
from inspector.exceptions import InspectorError, heard_warnings
from inspector.formats.origins import is_quantizer
from inspector.formats.runs import is_of_modules
from inspector.formats.source import Location
from inspector.loading import load
from inspector.op_statistics import OpStatistics
from inspector.results.report import Report
from inspector.views.card import Card
from inspector.views.diff import diff_card
from inspector.views.errors import output_columns, outputs_title
from inspector.views.html import charts
from inspector.views.html.page import Page, Quantization, Times
from inspector.views.html.rendering import page_html
from inspector.views.profile import OVER_ALL, profile_card, profile_columns, statistics_columns
from inspector.workflows.diffing import diff

if TYPE_CHECKING:
    from inspector.analysis.diagnosis.findings import Findings
    from inspector.analysis.judging.policy import Allowed, Precision
    from inspector.analysis.quantization.workshop import FloatSource

Part = TypeVar("Part")


def report(
    dump: Dump | Location,
    *,
    baseline: Dump | Location | None = None,
    run: int | None = None,
    quantization: bool = True,
    float_model: FloatSource = None,
    allowed: Allowed = None,
    precision: Precision = None,
    warmup: int = 0,
    max_slowdown: float | None = None,
    max_error: float | None = None,
    max_fallbacks: int | None = None,
) -> Report:
    """The verdict, errors, times and quantization of a dump, as far as its files go, and its diff from `baseline`.

    Args:
        run: whose errors and timeline to show. By default the worst culprit's errors, and the median run's timeline.
        quantization: False leaves out that part, which replays the model once for each quantizer.

    The other options are those of `Dump.diagnose`, `Dump.quantization` and `diff`.
    """
    dump = dump if isinstance(dump, Dump) else load(dump)
    old = baseline if baseline is None or isinstance(baseline, Dump) else load(baseline)
    dumps, parts, unchecked = [dump, *filter(None, [old])], dict[str, Any](), list[str]()
    with heard_warnings() as warnings:
        if old is not None:
            found = diff(
                old, dump, max_slowdown=max_slowdown, max_error=max_error, max_fallbacks=max_fallbacks, warmup=warmup
            )
            parts |= {"diff": diff_card(found._changes), "baseline": _title(old)}
        run = run if run is None else dump._run(run).number
        if isinstance(dump, OpStatistics):
            parts["times"] = _totals(dump.profile())
            unchecked.append("Values: a table of operator times has none.")
        else:
            parts |= _values(dump, run, {"allowed": allowed, "precision": precision}, unchecked)
            parts["times"] = _attempt("Time", lambda: _times(dump, run, warmup), unchecked)
            parts["quantization"] = _quantization(dump, float_model, quantization, unchecked)
    doubts = dict.fromkeys([*(doubt for side in dumps for doubt in side._doubts), *warnings])
    page = Page(_title(dump), dump._card(), **parts, warnings=list(doubts), unchecked=unchecked)
    return Report(page_html(page), [name for side in dumps for name in side._files.values()])


def _title(dump: Dump) -> str:
    """With its folder, since most dumps are called the same."""
    return "/".join(PurePath(str(dump._files["dump"])).parts[-2:]).lstrip("/")


def _attempt(what: str, make: Callable[[], Part], unchecked: list[str]) -> Part | None:
    try:
        return make()
    except InspectorError as error:
        unchecked.append(f"{what}: {error}")
        return None


def _values(dump: Dump, run: int | None, policy: dict[str, Any], unchecked: list[str]) -> dict[str, Any]:
    logging = [run.number for run in dump._runs if run.values.start < run.values.stop]
    if not logging:
        unchecked.append(f"Values: {dump._events.salvage or 'no tensors were logged; capture with a debug buffer'}.")
        return {}
    if is_of_modules(dump._events):
        unchecked.append(
            "Values, NaN included, against a reference: a dump of modules can only be held against a baseline."
        )
        return {}
    was_given = dump._files["record"] or dump._record_problem
    if was_given and _attempt("Values", dump._required_record, unchecked) is None:
        return {}
    if lacking := [role for role in ("record", "buffer") if dump._files[role] is None]:
        unchecked.append(f"Values: they need the {' and the '.join(lacking)}; give --{' and --'.join(lacking)}.")
        return {}
    from inspector.views.diagnosis import diagnosis_card
    from inspector.views.html.operators import operators

    findings = dump.diagnose(**policy)._findings
    card, chosen = diagnosis_card(findings), _gravest_run(findings, logging[0]) if run is None else run
    unchecked += card.unchecked
    errors = _attempt("Errors by operator", lambda: dump.errors(chosen, **policy), unchecked)
    outputs = _attempt("The model's outputs", lambda: dump.output_errors(chosen), unchecked)
    return {
        "diagnosis": replace(card, notes=[note for note in card.notes if note.removesuffix(".") not in dump._doubts]),
        "operators": None
        if errors is None
        else operators(errors, dump._evidence(chosen), dump._replayers(**policy)[0]),
        "outputs": None if outputs is None or outputs.empty else (outputs_title(outputs), output_columns(outputs)),
    }


def _gravest_run(findings: Findings, otherwise: int) -> int:
    if len(findings.culprits):
        return int(findings.culprits.sort_values("introduced", ascending=False, na_position="first")["run"].iloc[0])
    return otherwise if findings.first_nonfinite is None else int(findings.first_nonfinite["run"])


def _times(dump: Dump, run: int | None, warmup: int) -> Times:
    runs, profile = dump.runs().iloc[[run.number for run in dump._selected(warmup=warmup)]], dump.profile(warmup=warmup)
    table = profile_columns(profile.sort_values("self_time", ascending=False, kind="stable"))
    if profile["method"].nunique() > 1:
        table.insert(0, "method", profile["method"])
    card = profile_card(profile, runs, dump._clock.assumed)
    if not profile["self_time"].sum():
        return Times(card, None, table, runs["unit"].iloc[0])
    typical = runs.sort_values("duration")["run"].iloc[max(runs["duration"].count() - 1, 0) // 2]
    number = typical if run is None else run
    title = f"Timeline of run {number}" + ", the median" * (run is None and len(runs) > 2)
    slices = next(dump._timeline([number]), None)
    timeline = None if slices is None else (title, charts.timeline(slices, *dump._clock.conversion(None)))
    return Times(card, charts.time_bars(profile), table, runs["unit"].iloc[0], timeline)


def _totals(profile: pd.DataFrame) -> Times:
    bars = charts.time_bars(profile) if profile["self_time"].sum() else None
    return Times(Card(None, f"Times are {OVER_ALL}."), bars, statistics_columns(profile), profile["unit"].iloc[0])


def _quantization(dump: Dump, float_model: FloatSource, wanted: bool, unchecked: list[str]) -> Quantization | None:
    graphs = {identity.plan.graph for identity in dump._mapper.identities if identity.plan}
    if not any(is_quantizer(node) for graph in graphs for node in graph.walk()):
        return None
    if not wanted:
        unchecked.append("Quantization: left out on request.")
        return None
    from inspector.views.quantization import quantization_cards
    from inspector.views.quantizer_plots import layer_impacts

    def measured() -> Quantization:
        frame = dump.quantization(float_model=float_model)
        cards = quantization_cards(frame, dump.suggest_float(float_model=float_model), [])
        return Quantization(cards, charts.impact_bars(layer_impacts(frame)))

    return measured() if float_model is not None else _attempt("Quantization", measured, unchecked)
