"""Asks a dump every question that it can answer, and makes one page of the answers."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd

from inspector.diffing.limits import Limits, Share
from inspector.dump import Dump, session_of
from inspector.exceptions import InspectorError, heard_warnings, option, public
from inspector.io.source import Location
from inspector.io.writing import write_whole
from inspector.ir.language import language_model
from inspector.ir.memory import ARENA
from inspector.ir.recording import Recording
from inspector.numerics.names import COMPARED
from inspector.profiling.memory import memory
from inspector.profiling.profile import Query, costliest_first, profile
from inspector.render.diff import diff_card, diff_checks
from inspector.render.errors import output_columns, outputs_title
from inspector.render.html import charts
from inspector.render.html.page import MemoryPart, Page, Quantization, ShownRun, Times, Tokens, inline_html, page_html
from inspector.render.html.tables import without_lone_values
from inspector.render.memory import MOST_RECTANGLES, memory_cards
from inspector.render.profile import OVER_ALL, profile_columns, statistics_columns
from inspector.render.text import Card, counted
from inspector.render.time_rows import run_kinds
from inspector.render.tokens import tokens_card
from inspector.session import Session

if TYPE_CHECKING:
    from inspector.accuracy.closeup import RunCloseups
    from inspector.accuracy.diagnosis.findings import Findings
    from inspector.accuracy.judging.policy import Allowed, Precision
    from inspector.quantization.analysis import FloatSource

Part = TypeVar("Part")

_MOST_FINDINGS = 250  # that are described; the tables have the rest
_MOST_TIMELINES = 12
_MOST_NAMED = 12


@dataclass(frozen=True)
class _LeftOut:
    """Whoever leaves a thing out of the page says so here."""

    unchecked: list[str] = field(default_factory=list)
    unshown: list[str] = field(default_factory=list)


@public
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
    max_slowdown: Share | None = None,
    max_error: Share | None = None,
    max_fallbacks: int | None = None,
    max_memory_growth: Share | None = None,
) -> Report:
    """The verdict, errors, times, tokens, memory and quantization of a dump, and its diff from `baseline`.

    Args:
        run: whose errors and timeline to show. By default, for each method, the worst culprit's errors
            and the median run's timeline. A run with a finding that those lack is shown too.
        quantization: False leaves out that part, which replays the model once for each quantizer.

    The other options are those of `Dump.diagnose`, `Dump.quantization` and `diff`.
    """
    session, earlier = session_of(dump), None if baseline is None else session_of(baseline)
    recording, parts, left_out = session.recording, dict[str, Any](), _LeftOut()
    unchecked = left_out.unchecked
    with heard_warnings() as warnings:
        if earlier is not None:
            limits = Limits.stated(max_slowdown, max_error, max_fallbacks, warmup, max_memory_growth)
            changes = session.changes_from(earlier, limits, float_model)
            parts |= {"diff": diff_card(changes), "baseline": _title(earlier.recording)}
            unmade = (check for check in diff_checks(changes) if check.result in ("skipped", "inconclusive"))
            unchecked += [f"The diff's {check.name}: {check.message}." for check in unmade]
        run = run if run is None else recording.checked_number(run)
        if recording.totals is not None:
            parts["times"] = _totals(profile(recording, Query()))
            unchecked.append("Values: a table of operator times has none.")
        else:
            if _has_values(recording, unchecked):
                parts |= _values(session, run, {"allowed": allowed, "precision": precision}, left_out)
            elif recording.has_graph and recording.has_failure:
                parts["diagnosis"] = _attempt("The failure", lambda: _failure(session, unchecked), unchecked)
            parts["times"] = _attempt("Time", lambda: _times(session, run, warmup, left_out), unchecked)
            parts["quantization"] = _quantization(session, float_model, quantization, left_out)
            if recording.is_from_a_prompt or any(map(language_model, {run.graph for run in recording.runs})):
                parts["tokens"] = _attempt("Tokens", lambda: _tokens(session, float_model, unchecked), unchecked)
            parts["memory"] = _attempt("Memory", lambda: _memory(recording, left_out.unshown), unchecked)
            if session.is_plain_float16 and any(shown.operators for shown in parts.get("runs", ())):
                parts["headroom"] = _attempt("Headroom in float16", lambda: _headroom(session, unchecked), unchecked)
            elif session.is_plain_float16:
                unchecked.append("Headroom in float16: no operator's output could be checked.")
    sides = [recording] if earlier is None else [recording, earlier.recording]
    doubts = dict.fromkeys([*(doubt for side in sides for doubt in side.doubts), *warnings])
    page = Page(
        _title(recording),
        session.card(),
        **parts,
        warnings=list(doubts),
        unchecked=list(dict.fromkeys(unchecked)),
        unshown=left_out.unshown,
    )
    cards = [card for card in (page.diagnosis, page.diff, page.times and page.times.card) if card] or [page.info]
    return Report(page_html(page), cards, [name for side in sides for name in side.files.values()])


def _title(recording: Recording) -> str:
    """With its folder, since most dumps are called the same."""
    return "/".join(PurePath(recording.name).parts[-2:]).lstrip("/")


def _attempt(what: str, make: Callable[[], Part], unchecked: list[str]) -> Part | None:
    try:
        return make()
    except InspectorError as error:
        unchecked.append(f"{what}: {error}")
        return None


def _has_values(recording: Recording, unchecked: list[str]) -> bool:
    """Whether the files let values be checked. If not, `unchecked` gets the reason."""
    held = {"record": recording.has_graph, "buffer": recording.has_tensors}
    lacking = [role for role, is_held in held.items() if not is_held]
    try:
        if not any(run.has_values for run in recording.runs):
            reason = recording.salvage or f"no tensors were logged; {recording.how_to_log}"
            unchecked.append(f"Values: {reason}.")
        elif any(run.times_modules for run in recording.runs):
            reason = "a dump of modules can only be held against a baseline"
            unchecked.append(f"Values, NaN included, against a reference: {reason}.")
        else:
            if recording.expects_graph:
                recording.require_graph()
            if not lacking:
                return True
            unchecked.append(
                f"Values: they need the {' and the '.join(lacking)}; give {' and '.join(map(option, lacking))}."
            )
    except InspectorError as error:
        unchecked.append(f"Values: {error}")
    return False


def _values(session: Session, run: int | None, policy: dict[str, Any], left_out: _LeftOut) -> dict[str, Any]:
    from inspector.accuracy.closeup import closeups_to_show
    from inspector.render.diagnosis import diagnosis_card
    from inspector.render.html.withholding import withheld

    recording, explanations = session.recording, session.explanations(**policy)
    closeups = closeups_to_show(explanations, run)  # first, as it needs tensors, and the rest only what it leaves
    closeups = withheld(closeups, explanations.results)
    findings, unchecked = session.findings(**policy), left_out.unchecked
    card = diagnosis_card(findings, top=_MOST_FINDINGS)
    unchecked += card.unchecked
    left_out.unshown.extend(_unshown_errors(recording, findings, {one.run for one in closeups}))
    if run is not None and all(one.run != run for one in closeups):
        _attempt("Errors by operator", lambda: session.errors(run, "replay", None, **policy), unchecked)
    notes = [note for note in card.notes if note.removesuffix(".") not in recording.doubts]
    return {
        "diagnosis": replace(card, notes=notes),
        "runs": [_shown_run(session, one, findings, policy, unchecked) for one in closeups],
    }


def _unshown_errors(recording: Recording, findings: Findings, shown: set[int]) -> list[str]:
    texts = []
    others = [run.number for run in recording.runs if run.graph and run.has_values and run.number not in shown]
    if others:
        texts.append(f"The errors by operator of {_runs(others)}; {option('run')} shows one.")
    by_fault = [rows["run"].dropna().tolist() for rows in findings.grouped]
    unseen = [runs[0] for runs in by_fault if runs and runs[0] in others and shown.isdisjoint(runs)]
    if unseen:
        texts.append(f"The close-ups of {counted(len(unseen), 'finding')}, in {_runs(sorted(set(unseen)))}.")
    if len(by_fault) > _MOST_FINDINGS:
        texts.append(f"The causes of {counted(len(by_fault) - _MOST_FINDINGS, 'finding')}; diagnose has them all.")
    return texts


def _runs(numbers: list[int]) -> str:
    return f"run {numbers[0]}" if len(numbers) == 1 else f"runs {_some([str(number) for number in numbers])}"


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")


def _shown_run(
    session: Session, closeups: RunCloseups, findings: Findings, policy: dict[str, Any], unchecked: list[str]
) -> ShownRun:
    from inspector.accuracy.closeup import show_arguments
    from inspector.accuracy.output_errors import output_errors
    from inspector.render.html.operators import marks, operators

    results, run = session.results(**policy), closeups.run
    errors = _attempt("Errors by operator", lambda: session.errors(run, "replay", None, **policy), unchecked)
    outputs = _attempt("The model's outputs", lambda: output_errors(results, run, None), unchecked)
    trace = results.trace(run)
    has_no_taps = trace.graph.returned.issuperset(value for value, _ in trace.observed)
    if trace.is_own and has_no_taps and len(trace.graph.nodes) > len(trace.observed):
        unchecked.append("Each layer by itself: only the model's outputs were captured; taps= or locate looks inside.")
    marked = marks(findings, _MOST_FINDINGS, trace, session.explanations(**policy).of(run))
    return ShownRun(
        None if errors is None else operators(errors, trace, closeups, marked, show_arguments(results, trace)),
        None
        if outputs is None or outputs.empty
        else (outputs_title(outputs), without_lone_values(output_columns(outputs))),
    )


def _failure(session: Session, unchecked: list[str]) -> Card:
    from inspector.render.diagnosis import diagnosis_card

    card = diagnosis_card(session.findings())
    unchecked += card.unchecked
    return card


def _times(session: Session, run: int | None, warmup: int, left_out: _LeftOut) -> Times:
    runs = session.timed_runs(warmup=warmup)
    times = profile(session.recording, Query(warmup=warmup))
    table = profile_columns(costliest_first(times), session.recording.words)
    if (kinds := run_kinds(times)).nunique() > 1:
        table.insert(0, "method", kinds)
    card = session.profile_card(times, Query(warmup=warmup))
    has_operators = (times["kind"] != "framework").any()
    if not has_operators:
        left_out.unchecked.append("Time by operator: only whole runs were timed.")
    if not (has_operators and times["self_time"].sum()):
        return Times(card, None, table, runs["unit"].iloc[0])
    return Times(
        card, charts.time_bars(times), table, runs["unit"].iloc[0], _timelines(session, run, runs, left_out.unshown)
    )


def _timelines(
    session: Session, wanted: int | None, runs: pd.DataFrame, unshown: list[str]
) -> list[tuple[str, dict[str, Any]]]:
    """One for each method and phase: of the `wanted` run, or else of the median among `runs`."""
    timelines: list[tuple[str, dict[str, Any]]] = []
    dropped = []
    for _, own in session.timed_runs().groupby(["method", "phase"], dropna=False, sort=False):
        profiled = own[own["run"].isin(runs["run"])].sort_values("duration")
        is_wanted = wanted in own["run"].tolist()
        if wanted is not None and is_wanted:
            number, remark = wanted, ""
        elif len(profiled):
            number = profiled["run"].iloc[max(profiled["duration"].count() - 1, 0) // 2]
            remark = ", the median" if len(profiled) > 2 else ""
        else:
            continue
        kind = ", ".join(dict.fromkeys(own.iloc[0][["method", "phase"]].dropna()))
        title = f"Timeline of run {number}{f' ({kind})' if kind else ''}{remark}"
        if len(timelines) >= _MOST_TIMELINES and not is_wanted:
            dropped.append(kind or f"run {number}")
        elif (slices := next(session.timeline([number]), None)) is not None:
            timelines.append((title, charts.timeline(slices, *session.recording.clock.conversion(None))))
    if dropped:
        unshown.append(f"The timelines of {_some(dropped)}; {option('run')} shows one.")
    return timelines


def _totals(times: pd.DataFrame) -> Times:
    bars = charts.time_bars(times) if times["self_time"].sum() else None
    return Times(Card(None, f"Times are {OVER_ALL}."), bars, statistics_columns(times), times["unit"].iloc[0])


def _tokens(session: Session, float_model: FloatSource, unchecked: list[str]) -> Tokens:
    found = session.generation(float_model=float_model)
    for status, rows in found.runs[found.runs["status"] != COMPARED].groupby("status", sort=False):
        unchecked.append(f"Tokens of {_runs(rows['run'].tolist())}: {status}.")
    return Tokens(tokens_card(found, with_tokens=False), charts.token_grid(found))


def _memory(recording: Recording, unshown: list[str]) -> MemoryPart:
    try:
        found = memory(recording)
    except InspectorError as error:  # the page has the dump's name at its top
        raise InspectorError(str(error).removeprefix(f"{recording.name}: ")) from None
    for method, count in found.tensors["method"][found.tensors["location"] == ARENA].value_counts().items():
        if count > MOST_RECTANGLES:
            unshown.append(f"In the arena of {method}, the smallest {counted(count - MOST_RECTANGLES, 'tensor')}.")
    return MemoryPart(memory_cards(found), [charts.arena(found, method) for method in found.arenas])


def _headroom(session: Session, unchecked: list[str]) -> Card:
    from inspector.render.quantization import headroom_card

    with session.quantization() as analysis:
        card = headroom_card(analysis.headroom())
    unchecked += [f"Headroom in float16: {note}" for note in card.notes]
    return card


def _quantization(session: Session, float_model: FloatSource, wanted: bool, left_out: _LeftOut) -> Quantization | None:
    unchecked = left_out.unchecked
    if not session.has_layers_to_rank(float_model):
        return None
    if not wanted:
        unchecked.append("Quantization: left out on request.")
        return None
    from inspector.render.figures.quantizers import layer_impacts
    from inspector.render.quantization import changes_card, quantization_cards

    def measured() -> Quantization:
        with session.quantization(float_model) as analysis:
            frame, changes = analysis.table("quantizer"), analysis.changes()
        cards = [*quantization_cards(frame, None, []), changes_card(changes)]
        layers = layer_impacts(frame)
        unchecked.extend(_unmeasured(frame))
        if len(layers) > charts.MOST_BARS:
            rest = f"{len(layers) - charts.MOST_BARS:,} of {len(layers):,} layers"
            left_out.unshown.append(f"The bars of quantization's cost for {rest}; the table has them all.")
        return Quantization(cards, charts.impact_bars(layers))

    return measured() if float_model is not None else _attempt("Quantization", measured, unchecked)


def _unmeasured(quantizers: pd.DataFrame) -> list[str]:
    """Those whose cost is not known, by their kind and the reason."""
    from inspector.quantization.table import MEASURED

    texts, totals = [], Counter(quantizers["kind"])
    remedy = f"give the float model with {option('float_model')}"
    unknown = quantizers[quantizers["status"] != MEASURED]
    for (kind, status), rows in unknown.groupby(["kind", "status"], sort=False):
        texts.append(
            f"Quantization: the cost of {len(rows):,} of {counted(totals[kind], f'{kind} quantizer')}: {status}."
        )
    if quantizers["rebuilt_error"].notna().any():
        texts.append(f"Quantization: each quantizer's cost, as the rebuilt float model is not the real one; {remedy}.")
    elif ((quantizers["float_model"] == "rebuilt") & quantizers["device_error"].isna()).any():
        texts.append(f"Quantization: the error against the real float model; {remedy}.")
    return texts


class Report:
    """One self-contained page. A notebook shows it inline."""

    def __init__(self, page: str, cards: list[Card], read: list[str | None]) -> None:
        self._page, self._cards, self._read = page, cards, read

    def __repr__(self) -> str:
        return f"<Report of {len(self._page) / 1e6:.1f} MB; save() writes it>"

    def _repr_html_(self) -> str:
        return inline_html(self._cards, self._page)

    @public
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as an HTML file, which opens offline."""
        write_whole(Path(path), self._page.encode(), spare=self._read)
