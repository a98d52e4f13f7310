"""Checks that lowering kept the model's meaning.

A recording may hold a method's graph at several steps: as exported, after decomposition, and as it was lowered. All
are run on the same inputs. If the first and the last disagree, the step at which they part is at fault.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch

from inspector.accuracy.judging.check import Check
from inspector.accuracy.judging.judge import first_unsound
from inspector.accuracy.stages.forms import Form, dtype_of, earlier_form, first_parting, paired_results
from inspector.accuracy.stages.hypotheses import other_stages
from inspector.ir.finding import EXPORT, Finding, Place
from inspector.ir.graph import Values
from inspector.ir.recording import EDGE_GRAPH, EXPORTED_PROGRAM, RECORDED_GRAPH, Recording, StoredModel
from inspector.ir.trace import Trace
from inspector.ir.unknown import Unknown
from inspector.numerics.metrics import relative_error
from inspector.replay.interpreter import AtenOracle

# A device this near to the first graph needs no closer look. It is about what one long float32 sum may add.
_AGREES = 2e-5
# A closer look costs two replays. Once a method has passed one, it takes an error so many times larger to get another.
_WORSE = 4

_LEAVE_OUT = "one of the transform passes changes the model: leave them out in turn, and report the one at fault"
_LATE_PASS = (
    "a pass that ran after the graph was recorded changes the model: leave such passes out in turn, and report the one "
    "at fault. If there is none, the program is of another export than the record"
)
_REWRITE = "to_edge's decomposition changes the model: write this line another way, and report it to ExecuTorch"


@dataclass(frozen=True)
class ExportGap:
    """Why one of the earlier graphs was left out of the check."""

    method: str | None
    problem: str
    unknown: Unknown | None = None  # the result that could not be replayed, if that is why

    @property
    def note(self) -> str:
        return f"The export of {self.method} is not wholly checked: {self.problem}."


@dataclass(frozen=True)
class _History:
    """A method's earlier graphs, oldest first, from the first that can be replayed."""

    forms: list[Form]
    first_values: Values  # the replay of the oldest
    gap: ExportGap | None


@dataclass(frozen=True)
class _Disagreement:
    result: str  # of the earlier graph
    check: Check


class ExportCheck:
    """Takes a recording's runs in turn, and remembers what it has found or cleared for each method."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._settled: set[str | None] = set()  # the methods about which no further run can say more
        self._cleared: dict[str | None, float] = {}  # the largest error of the device that was no fault of the export

    def check(self, trace: Trace, start: Values, final: Values) -> Finding | ExportGap | None:
        """Checks the export on one run's inputs. `start` and `final` are those of the run's judgement."""
        method, graph = trace.method, trace.graph
        if method in self._settled:
            return None
        models = self._recording.earlier_models(trace.run)
        if not models or any(isinstance(start[name], Unknown) for name in (*graph.inputs, *graph.state)):
            return None

        last = Form("the graph that was lowered", graph, start)
        history = _history(method, models, last)
        if not history.forms:
            self._settled.add(method)
            return history.gap
        forms = [*history.forms, last]
        changed_type = _changed_type(forms[0], forms[1])
        if changed_type:
            self._settled.add(method)
            return changed_type

        # The device's results are at hand, so they are the cheapest sign of a difference between the graphs.
        error = _device_error(final, last, forms[0], history.first_values)
        if error <= max(_AGREES, _WORSE * self._cleared.get(method, 0.0)):
            return history.gap
        if _disagreement(forms[0], history.first_values, last) is None:  # so the error is the device's own
            self._cleared[method] = error
            if error == math.inf:
                self._settled.add(method)
            return history.gap
        self._settled.add(method)
        return _faulty_step(trace, forms) or history.gap


def _history(method: str | None, models: dict[str, StoredModel], last: Form) -> _History:
    forms, gap = [], None
    for name, model in models.items():
        form = earlier_form(name, model, last)
        if isinstance(form, Form):
            forms.append(form)
        elif isinstance(form, str):
            gap = ExportGap(method, form)
    for position, form in enumerate(forms):
        values = form.replay()
        unknown = _first_unknown(form, values)
        if unknown is None:
            return _History(forms[position:], values, gap)
        gap = ExportGap(method, f"{form.name} could not be replayed ({unknown.reason})", unknown)
    return _History([], {}, gap)


def _first_unknown(form: Form, values: Values) -> Unknown | None:
    """The first of a graph's results that should have a value, and has none."""
    results = (values.get(name) for name in form.graph.returned)
    return next((value for value in results if isinstance(value, Unknown) and not value.is_arbitrary), None)


def _changed_type(first: Form, second: Form) -> Finding | None:
    """Finds an output whose type decomposition changed. Later passes, and quantizing the outputs, may mean to."""
    if first.name != EXPORTED_PROGRAM or second.graph.is_quantized:
        return None
    for position, name in first.outputs.items():
        before, after = dtype_of(first.graph, name), dtype_of(second.graph, second.outputs.get(position, ""))
        if before and after and before != after:
            evidence = f"an output is {before} in {first.name}, and {after} in {second.name}"
            return Finding(EXPORT, Place.of(first.graph.producers.get(name), []), "decomposition", evidence, _REWRITE)
    return None


def _device_error(final: Values, last: Form, first: Form, first_values: Values) -> float:
    """The largest relative error of the device's results against the first graph's."""
    errors = [relative_error(final[ours], first_values[theirs]) for ours, theirs in paired_results(last, first)]
    return max(errors, default=0.0)


def _disagreement(earlier: Form, earlier_values: Values, later: Form) -> _Disagreement | None:
    """Finds a result of the earlier graph that differs from the later graph's by more than rounding.

    The judge decides that, by treating the earlier graph as a device that ran the later one.
    """
    pairs = [pair for pair in paired_results(later, earlier) if torch.is_tensor(earlier_values[pair[1]])]
    trace = Trace(graph=later.graph, given=later.start, oracle=AtenOracle())
    unsound = first_unsound(trace, [(ours, earlier_values[theirs]) for ours, theirs in pairs], other_stages(trace))
    if unsound is None:
        return None
    position, check = unsound
    return _Disagreement(pairs[position][1], check)


def _faulty_step(trace: Trace, forms: list[Form]) -> Finding | None:
    """Finds the first step that changes a result. If each is within rounding alone, all of them together are blamed."""
    for earlier, later in [*pairwise(forms), (forms[0], forms[-1])]:
        disagreement = _disagreement(earlier, earlier.replay(), later)
        if disagreement:
            return _finding(trace, earlier, later, disagreement)
    return None


def _finding(trace: Trace, earlier: Form, later: Form, disagreement: _Disagreement) -> Finding:
    error, allowed = disagreement.check.introduced, disagreement.check.allowed
    noise = min(allowed, error / 10) if math.isfinite(error + allowed) else _AGREES
    node, became, became_in_words = first_parting(earlier, later, disagreement.result, noise)

    size = f"by {error:.3g}" if 0 < error < math.inf else "wholly"
    evidence = f"{earlier.name} and {later.name} first differ here, on the same inputs. A result differs {size}"
    if len(became) > 1:
        evidence += f". It became {became_in_words}"

    place = Place()
    if node:
        instruction = Place.of(became[-1], trace.observations).instruction if became else None
        place = Place(instruction, node.name, node.op, node.origin)
    if earlier.name == RECORDED_GRAPH:
        return Finding(EXPORT, place, "transform pass", evidence, _LATE_PASS)
    if earlier.name == EDGE_GRAPH:
        return Finding(EXPORT, place, "transform pass", evidence, _LEAVE_OUT)
    return Finding(EXPORT, place, "decomposition", evidence, _REWRITE)
