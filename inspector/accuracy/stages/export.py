"""Whether lowering kept the model's meaning: its earlier graphs, and its stored outputs, against its last graph."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from inspector.accuracy.judging.judge import Check, Judge
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.stages.forms import Form, dtype_of, earlier_form, first_parting, paired_results
from inspector.ir.finding import EXPORT, Finding, Note, Place
from inspector.ir.graph import Ref, Unknown, Values
from inspector.ir.recording import EDGE_GRAPH, EXPORTED_PROGRAM, Recording
from inspector.ir.trace import Trace, loaded
from inspector.numerics.metrics import relative_error

# A device this near to the first graph needs no closer look. It is about what one long float32 sum may add.
_AGREES = 2e-5
# A closer look costs two replays. Once a method has passed one, it takes an error so many times larger to get another.
_WORSE = 4
# Stored outputs were computed elsewhere, in a way that no file tells, so they get a wide margin over our bounds.
_STORED_FLOOR, _STORED_MARGIN = 1e-3, 4

_LEAVE_OUT = "one of the transform passes changes the model: leave them out in turn, and report the one at fault"
_REWRITE = "to_edge's decomposition changes the model: write this line another way, and report it to ExecuTorch"


class ExportCheck:
    """Takes a recording's runs in turn. What it has found or cleared for a method is not looked into again."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._cleared: dict[str | None, float] = {}  # the largest error of the device that was no fault of the export

    def graphs(self, trace: Trace, start: Values, final: Values) -> Finding | Note | None:
        """`start` and `final` are the judge's. A note says why the check could not be made."""
        cleared = self._cleared.get(trace.method, 0.0)
        models = self._recording.earlier_models(trace.run) if cleared < math.inf else {}
        if not models or any(isinstance(start[name], Unknown) for name in (*trace.graph.inputs, *trace.graph.state)):
            return None
        last = Form("the graph that was lowered", trace.graph, start)
        forms, problem = [], None
        for name, model in models.items():
            form = earlier_form(name, model, last)
            forms += [form] if isinstance(form, Form) else []
            problem = form if isinstance(form, str) else problem
        while forms and (unknown := _first_unknown(forms[0], values := forms[0].replay())):
            problem = f"{forms.pop(0).name} could not be replayed ({unknown.reason})"
        problem = problem and f"The export of {trace.method} is not wholly checked: {problem}."
        if not forms:
            self._cleared[trace.method] = math.inf
            return problem
        if forms[0].name == EXPORTED_PROGRAM and (finding := _changed_type(forms[0], [*forms, last][1])):
            self._cleared[trace.method] = math.inf
            return finding
        error = max(
            (relative_error(final[ours], values[theirs]) for ours, theirs in paired_results(last, forms[0])),
            default=0.0,
        )
        if error <= max(_AGREES, _WORSE * cleared) and error < math.inf:
            return problem
        self._cleared[trace.method] = error
        if _parting(forms[0], values, last) is None:
            return problem
        self._cleared[trace.method] = math.inf
        steps = [*pairwise([*forms, last]), (forms[0], last)]
        partings = ((earlier, later, _parting(earlier, earlier.replay(), later)) for earlier, later in steps)
        return next((_finding(trace, earlier, later, *found) for earlier, later, found in partings if found), problem)


def stored_outputs_finding(
    trace: Trace, case: int, expected: list[Any], widest_bound: float, replay: Callable[[], list[Any]]
) -> Finding | Note | None:
    """For a run in which nothing else is wrong. A note tells of a difference that is to be expected.

    The graph's own results, which `replay` gives, must differ too: else it is only the device's rounding.
    """
    allowed, outputs = max(_STORED_FLOOR, _STORED_MARGIN * widest_bound), list(map(loaded, trace.outputs))
    for back, (actual, stored, result) in enumerate(
        zip(reversed(outputs), reversed(expected), reversed(trace.graph.results), strict=False), 1
    ):
        if torch.is_tensor(actual) and torch.is_tensor(stored) and actual.dtype.is_signed == stored.dtype.is_signed:
            error = relative_error(actual, stored)
            if error > allowed and relative_error(replay()[-back], stored) > allowed:
                fact = f"an output is off by {error:.3g} from that of stored test case {case}"
                if trace.graph.is_quantized:
                    return f"In run {trace.run}, {fact}. The model is quantized, which may explain that."
                node = trace.graph.producers.get(result.name) if isinstance(result, Ref) else None
                remedy = (
                    "check that the stored outputs are of these weights and inputs, from a model in eval mode. If they "
                    "are, torch.export changed the model: compare exported.module() with it"
                )
                evidence = f"{fact}, although the device computes what the graph says"
                return Finding(EXPORT, Place.of(node, trace.observations), "stored outputs", evidence, remedy)
    return None


def _changed_type(exported: Form, edge: Form) -> Finding | None:
    """Passes may be meant to change an output's type, and so may QuantizeOutputs. A decomposition is not."""
    theirs = edge.results
    for label, name in exported.results.items():
        before, after = dtype_of(exported.graph, name), dtype_of(edge.graph, theirs.get(label, ""))
        if before and after and before != after and not edge.graph.is_quantized and label.startswith("output"):
            evidence = f"an output is {before} in {exported.name}, and {after} in {edge.name}"
            place = Place.of(exported.graph.producers.get(name), [])
            return Finding(EXPORT, place, "decomposition", evidence, _REWRITE)
    return None


def _first_unknown(form: Form, values: Values) -> Unknown | None:
    results = (values.get(name) for name in form.graph.returned)
    return next((value for value in results if isinstance(value, Unknown) and not value.is_arbitrary), None)


def _parting(earlier: Form, values: Values, later: Form) -> tuple[str, Check] | None:
    """A result of the earlier graph that is no sound computation of the later one. The judge sees it as a device's."""
    judge = Judge(Trace(graph=later.graph, given=later.start), Policy())
    judge.finish()
    for ours, theirs in paired_results(later, earlier):
        if torch.is_tensor(values[theirs]) and (check := judge.check_result(ours, values[theirs])).faulty:
            return theirs, check
    return None


def _finding(trace: Trace, earlier: Form, later: Form, result: str, check: Check) -> Finding:
    is_finite = math.isfinite(check.introduced + check.allowed)
    noise = min(check.allowed, check.introduced / 10) if is_finite else _AGREES
    node, became, described = first_parting(earlier, later, result, noise)
    size = f"by {check.introduced:.3g}" if 0 < check.introduced < math.inf else "wholly"
    evidence = f"{earlier.name} and {later.name} first part here, on the same inputs, and a result differs {size}"
    if len(became) > 1:
        evidence += f". It became {described}"
    is_pass = earlier.name == EDGE_GRAPH
    remedy = _LEAVE_OUT if is_pass else _REWRITE
    instruction = Place.of(became[-1], trace.observations).instruction if became else None
    place = Place(instruction, node.name, node.op, node.origin) if node else Place()
    return Finding(EXPORT, place, "transform pass" if is_pass else "decomposition", evidence, remedy)
