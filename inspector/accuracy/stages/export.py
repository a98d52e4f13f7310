"""Whether lowering kept the model's meaning: its earlier graphs, and its stored outputs, against its last graph."""

import math
from dataclasses import dataclass
from itertools import pairwise, permutations
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from inspector.accuracy.judging.judge import Check, Judge
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.stages.finding import EXPORT, Finding, Place
from inspector.exceptions import InspectorError
from inspector.ir.graph import HALF_TYPES, Graph, Node, Ref, Unknown, Values
from inspector.ir.recording import EDGE_GRAPH, EXPORTED_PROGRAM, Recording, StoredModel
from inspector.ir.trace import Trace, loaded
from inspector.numerics.magnitudes import errors_of
from inspector.numerics.metrics import measure
from inspector.replay import operators
from inspector.replay.interpreter import Replay, evaluate

# A device this near to the first graph needs no closer look. It is about what one long float32 sum may add.
_AGREES = 2e-5
# A closer look costs two replays. Once a method has passed one, it takes an error so many times larger to get another.
_WORSE = 4
# Stored outputs were computed elsewhere, in a way that no file tells, so they get a wide margin over our bounds.
_STORED_FLOOR, _STORED_MARGIN = 1e-3, 4

_LEAVE_OUT = "one of the transform passes changes the model: leave them out in turn, and report the one at fault"
_REWRITE = "to_edge's decomposition changes the model: write this line another way, and report it to ExecuTorch"

Results = dict[str, str]  # "output -1", "buffer cache" and so on -> the value of a graph that it is


@dataclass(frozen=True)
class _Form:
    """One of a method's graphs, with what it starts from."""

    name: str
    graph: Graph
    start: Values
    changing: frozenset[str] = frozenset()  # the inputs and buffers, of which each replay gets copies

    @property
    def results(self) -> Results:
        """Outputs count from the end, since only later graphs return the inputs that they write to."""
        outputs = enumerate(self.graph.results, -len(self.graph.results))
        buffers = (given for given in self.graph.placeholders if given.kind == "weight")
        return {f"output {at}": result.name for at, result in outputs if isinstance(result, Ref)} | {
            f"buffer {given.key}": self.graph.state.get(given.name, given.name) for given in buffers
        }

    def replay(self, keep_all: bool = False) -> Values:
        """Before lowering, operators write in place and through views, so they must really do so, but to no weight."""
        fixed = (value for name, value in self.start.items() if name not in self.changing and torch.is_tensor(value))
        shared = {value.untyped_storage().data_ptr() for value in fixed}
        copies = {name: tree_map_only(torch.Tensor, torch.clone, self.start[name]) for name in self.changing}

        def own(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if tensor.untyped_storage().data_ptr() in shared else tensor

        def run(node: Node, values: Values) -> list[Any]:
            if (writer := operators.in_place(node.op)) and node.inputs:
                values = {name: values[name] for name in node.inputs if name in values}
                written = node.inputs[:1] if node.family.endswith("_") else node.inputs
                values |= {name: tree_map_only(torch.Tensor, own, values[name]) for name in written if name in values}
            return evaluate(node, values, writer)

        snapshots: Values = {}
        replay = Replay(self.graph, self.start | copies, run)
        for computed in replay:
            snapshots |= tree_map_only(torch.Tensor, torch.clone, computed.results) if keep_all else {}
        return replay.final | snapshots


class ExportCheck:
    """Takes a recording's runs in turn. What it has found or cleared for a method is not looked into again."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._cleared: dict[str | None, float] = {}  # the largest error of the device that was no fault of the export

    def graphs(self, trace: Trace, start: Values, final: Values) -> Finding | str | None:
        """`start` and `final` are the judge's. A text says why the check could not be made."""
        cleared = self._cleared.get(trace.method, 0.0)
        models = self._recording.earlier_models(trace.run) if cleared < math.inf else {}
        if not models or any(isinstance(start[name], Unknown) for name in (*trace.graph.inputs, *trace.graph.state)):
            return None
        last = _Form("the graph that was lowered", trace.graph, start)
        forms, problem = [], None
        for name, model in models.items():
            form = _earlier_form(name, model, last)
            forms += [form] if isinstance(form, _Form) else []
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
        error = max((_error(final[ours], values[theirs]) for ours, theirs in _paired(last, forms[0])), default=0.0)
        if error <= max(_AGREES, _WORSE * cleared) and error < math.inf:
            return problem
        self._cleared[trace.method] = error
        if _parting(forms[0], values, last) is None:
            return problem
        self._cleared[trace.method] = math.inf
        steps = [*pairwise([*forms, last]), (forms[0], last)]
        partings = ((earlier, later, _parting(earlier, earlier.replay(), later)) for earlier, later in steps)
        return next((_finding(trace, earlier, later, *found) for earlier, later, found in partings if found), problem)


def stored_outputs_finding(trace: Trace, case: int, expected: list[Any], widest_bound: float) -> Finding | str | None:
    """For a run in which nothing else is wrong. A text is a difference that is to be expected."""
    pairs = zip(reversed(trace.outputs), reversed(expected), reversed(trace.graph.results), strict=False)
    for actual, stored, result in pairs:
        actual = loaded(actual)
        if torch.is_tensor(actual) and torch.is_tensor(stored) and actual.dtype.is_signed == stored.dtype.is_signed:
            error = _error(actual, stored)
            if error > max(_STORED_FLOOR, _STORED_MARGIN * widest_bound):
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


def _earlier_form(name: str, model: StoredModel, last: _Form) -> _Form | str | None:
    """None if it is meant to differ: it was quantized or cast on the way, or takes other inputs."""
    try:
        graph = model.graph()
        is_cast = not last.graph.dtypes.isdisjoint(HALF_TYPES) and graph.dtypes.isdisjoint(HALF_TYPES)
        taken = [[_dtype(one, given) for given in one.inputs] for one in (graph, last.graph)]
        if is_cast or graph.is_quantized != last.graph.is_quantized or taken[0] != taken[1]:
            return None
        weights = model.weights()
    except InspectorError as error:
        return f"{name} cannot be read ({str(error).partition('; ')[0]})"
    buffers = {given.key: last.start[given.name] for given in last.graph.placeholders if given.name in last.graph.state}
    changing = {given.name: buffers[given.key] for given in graph.placeholders if given.key in buffers}
    changing |= {theirs: last.start[ours] for ours, theirs in zip(last.graph.inputs, graph.inputs, strict=True)}
    return _Form(name, graph, weights | changing, frozenset(changing))


def _paired(later: _Form, earlier: _Form) -> list[tuple[str, str]]:
    """The later graph's outputs and changing buffers, each with the earlier one's value for it, if of the same type."""
    theirs, graph = earlier.results, later.graph
    pairs = [
        (name, theirs[label]) for label, name in later.results.items() if label in theirs and name in graph.returned
    ]
    return [(ours, other) for ours, other in pairs if _dtype(graph, ours) == _dtype(earlier.graph, other) != ""]


def _dtype(graph: Graph, name: str) -> str:
    return graph.specs[name].dtype if name in graph.specs else ""


def _changed_type(exported: _Form, edge: _Form) -> Finding | None:
    """Passes may be meant to change an output's type, and so may QuantizeOutputs. A decomposition is not."""
    theirs = edge.results
    for label, name in exported.results.items():
        before, after = _dtype(exported.graph, name), _dtype(edge.graph, theirs.get(label, ""))
        if before and after and before != after and not edge.graph.is_quantized and label.startswith("output"):
            evidence = f"an output is {before} in {exported.name}, and {after} in {edge.name}"
            place = Place.of(exported.graph.producers.get(name), [])
            return Finding(EXPORT, place, "decomposition", evidence, _REWRITE)
    return None


def _first_unknown(form: _Form, values: Values) -> Unknown | None:
    results = (values.get(name) for name in form.graph.returned)
    return next((value for value in results if isinstance(value, Unknown) and not value.is_arbitrary), None)


def _parting(earlier: _Form, values: Values, later: _Form) -> tuple[str, Check] | None:
    """A result of the earlier graph that is no sound computation of the later one. The judge sees it as a device's."""
    judge = Judge(Trace(graph=later.graph, given=later.start), Policy())
    judge.finish()
    for ours, theirs in _paired(later, earlier):
        if torch.is_tensor(values[theirs]) and (check := judge.check_result(ours, values[theirs])).faulty:
            return theirs, check
    return None


def _finding(trace: Trace, earlier: _Form, later: _Form, result: str, check: Check) -> Finding:
    """Goes back from the result through the values that differ. A sound pass may change others, as by folding."""
    theirs, ours = earlier.replay(keep_all=True), later.replay(keep_all=True)
    descendants: dict[str, list[Node]] = {}
    for descendant in later.graph.walk():
        descendants.setdefault(descendant.ancestor, []).append(descendant)
    noise = min(check.allowed, check.introduced / 10) if math.isfinite(check.introduced + check.allowed) else _AGREES

    def differs(name: str) -> bool | None:
        """None if the later graph has no such value."""
        node = earlier.graph.producers.get(name)
        made = [ours.get(name) for one in descendants.get(node.ancestor, ()) for name in one.outputs] if node else []
        errors = [_error_in_any_layout(value, theirs.get(name)) for value in made]
        known = [error for error in errors if error is not None]
        return min(known) > noise if known else None if node else False

    def differing_source(node: Node) -> str | None:
        pending, seen = list(node.inputs), set()
        while pending:
            if (name := pending.pop(0)) not in seen and (found := differs(name)) is not False:
                if found:
                    return name
                pending += earlier.graph.producers[name].inputs
            seen.add(name)
        return None

    name = result
    while name in earlier.graph.producers and (source := differing_source(earlier.graph.producers[name])):
        name = source
    node = earlier.graph.producers.get(name) or next(iter(earlier.graph.consumers.get(name, ())), None)
    became = descendants.get(node.ancestor, []) if node else []
    size = f"by {check.introduced:.3g}" if 0 < check.introduced < math.inf else "wholly"
    evidence = f"{earlier.name} and {later.name} first part here, on the same inputs, and a result differs {size}"
    if len(became) > 1:
        evidence += f". It became {_operators(became, later, ours)}"
    is_pass = earlier.name == EDGE_GRAPH
    remedy = _LEAVE_OUT if is_pass else _REWRITE
    instruction = Place.of(became[-1], trace.observations).instruction if became else None
    place = Place(instruction, node.name, node.op, node.origin) if node else Place()
    return Finding(EXPORT, place, "transform pass" if is_pass else "decomposition", evidence, remedy)


def _operators(nodes: list[Node], form: _Form, values: Values) -> str:
    """The last few operators, each with its value if that is one number."""

    def text(node: Node) -> str:
        value = values.get(next(iter(node.outputs), ""))
        is_number = torch.is_tensor(value) and value.numel() == 1 and node.outputs[0] in form.graph.constants
        return f"{node.family}, which gives {value.item()}" if is_number and value is not None else node.family

    return "; ".join(map(text, nodes[-3:]))


def _error(actual: Any, expected: Any) -> float:
    """Relative, and infinite for another shape or a NaN or Inf on one side. A value that is not known has none."""
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        return 0.0
    if actual.shape != expected.shape:
        return 0.0 if actual.numel() == expected.numel() == 1 and actual.item() == expected.item() else math.inf
    metrics = measure(actual, expected)
    if metrics.nonfinite and errors_of(actual, expected).isinf().any():
        return math.inf
    return 0.0 if math.isnan(metrics.rel_l2) else metrics.rel_l2


def _error_in_any_layout(actual: Any, expected: Any) -> float | None:
    """A pass may keep a value in another shape. None if it cannot be the same value."""
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)) or actual.numel() != expected.numel():
        return None
    forms = [actual.reshape(expected.shape)]
    if actual.shape != expected.shape and actual.ndim <= 5:
        forms += [actual.permute(order) for order in permutations(range(actual.ndim))]
    return min(_error(form, expected) for form in forms if form.shape == expected.shape)
