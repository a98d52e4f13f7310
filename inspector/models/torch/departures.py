"""Finds where a graph stops being the user's model: in the export, or in a quantizer's passes."""

import copy
import math
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch import fx

from inspector.accuracy.judging.masks import unmasked_error
from inspector.accuracy.judging.verdict import SPOILT
from inspector.accuracy.stages.precision import most_rounding
from inspector.backends.backend import Backend
from inspector.ir.finding import EXPORT, PRECISION, Finding, Place
from inspector.ir.graph import HALF_TYPES, Evaluate, Graph, Node, Origin, Values, enclosing, outside_inputs, references
from inspector.ir.op_info import DEQUANTIZE
from inspector.ir.unknown import Unknown
from inspector.models.running import on_host, own_random_state
from inspector.models.torch.copying import copy_module
from inspector.models.torch.eager import EagerModel, ModelError, in_type, results_of, run_eagerly
from inspector.models.torch.exported import ExportedModel
from inspector.models.torch.exporting import Exporter, export
from inspector.models.torch.passages import Passage, Passages, watch, watchable
from inspector.numerics.magnitudes import finite_norm
from inspector.numerics.metrics import relative_error
from inspector.quantization.against_float import counterparts
from inspector.replay.interpreter import AtenOracle, evaluate, replay, resolve

# Both sides run on torch's own kernels, so they differ only where a fused or fast path rounds in another order.
_SAME_IN_FLOAT32 = 1e-4

FindingsByRun = dict[int, tuple[Finding, ...]]


def export_findings(model: ExportedModel, eager: EagerModel, exporter: Exporter) -> FindingsByRun:
    """Holds each run of the graph against the eager model's. The place is that of the first run that differs."""
    findings: FindingsByRun = {}
    place, own_rounding = None, cache(partial(_own_rounding, model.graph, eager))
    for run, results in enumerate(_exported_outputs(model)):
        error = _largest_error(results, eager.outputs[run])
        if error > _tolerance(model.graph) and error > 2 * own_rounding():
            place = place or _module_that_departs(model, eager, exporter, run)
            evidence = (
                f"the exported graph first departs from the model here, and an output differs {_by(error)}. "
                "Both ran in plain PyTorch, so the target is not to blame"
            )
            remedy = (
                "look here for what export cannot follow: state that is no buffer, a Python or NumPy value that "
                "changes, or code that asks whether it is being exported"
            )
            findings[run] = (Finding(EXPORT, place, "tracing", evidence, remedy),)
    return findings


def quantizer_findings(
    floating: ExportedModel, prepared: fx.GraphModule, quantized: ExportedModel, backend: Backend
) -> FindingsByRun:
    """Holds the quantizer's two graphs against the float one, in each run until one differs.

    The quantized graph is replayed as the backend computes it, which may lose much less than the graph says.
    """
    oracle = AtenOracle(backend.replacements(quantized.graph, quantized.graph.nodes, []))
    runs = zip(floating.calls, _replays(floating), _replays(quantized, oracle), strict=True)
    for run, (call, (start, expected), (quantized_start, results)) in enumerate(runs):
        before = copy.deepcopy(prepared) if floating.graph.state else prepared
        with torch.no_grad(), own_random_state():
            error = _largest_error(results_of(prepared, call.copy()), expected)
            if error > _tolerance(floating.graph):
                values = _module_values(before, call.copy().tree)
                return {run: (_changed_by_prepare(floating.graph, start, values, error),)}
        continuous = [result if _is_float(result) else None for result in results]
        if (error := _largest_error(continuous, expected)) > SPOILT:
            actual = _all_values(quantized.graph, quantized_start, oracle)
            return {run: (_lost_in_quantizing(floating.graph, start, quantized.graph, actual, error),)}
    return {}


def _exported_outputs(model: ExportedModel) -> list[list[Any]]:
    """By run. The replay has no answer for a random or a custom operator, so then the program itself is run."""
    replayed = [results for _, results in _replays(model)]
    if not any(isinstance(result, Unknown) for results in replayed for result in results):
        return replayed
    module = model.with_taps(()).content.module()
    with torch.no_grad(), own_random_state():
        return [[on_host(result) for result in call.copy().of(module)] for call in model.calls]


def _replays(model: ExportedModel, oracle: Evaluate = evaluate) -> Iterator[tuple[Values, list[Any]]]:
    """For each run, what the graph starts from and what it returns."""
    for start, final in model.replays(oracle=oracle):
        yield start, [resolve(result, final) for result in model.graph.results]


def _all_values(graph: Graph, start: Values, oracle: Evaluate = evaluate) -> Values:
    return replay(graph, start, oracle, keep=graph.producers.keys())


def _tolerance(graph: Graph) -> float:
    return _SAME_IN_FLOAT32 if graph.dtypes.isdisjoint(HALF_TYPES) else most_rounding(graph.dtypes)


def _own_rounding(graph: Graph, eager: EagerModel) -> float:
    """How far a half type takes the model from float32, short of spoiling it. Another order of sums does as much."""
    if graph.dtypes.isdisjoint(HALF_TYPES):
        return 0.0
    try:
        exact = run_eagerly(*in_type(eager, torch.float32)).outputs
    except ModelError:
        return 0.0
    errors = map(_largest_error, eager.outputs, exact)
    return min(max((error for error in errors if math.isfinite(error)), default=0.0), SPOILT)


def _largest_error(actual: list[Any], expected: list[Any]) -> float:
    if len(actual) != len(expected):
        return math.inf
    return max(map(unmasked_error, actual, expected), default=0.0)


def _by(error: float) -> str:
    return f"by {error:.3g}" if math.isfinite(error) else "wholly"


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


class _Pool:
    """Says whether a tensor is among some others, to within rounding. Two forms of a model share no names."""

    def __init__(self, values: Iterable[Any], tolerance: float) -> None:
        self._tolerance = tolerance
        self._by_shape: dict[torch.Size, list[tuple[float, torch.Tensor]]] = {}
        for value in filter(torch.is_tensor, values):
            self._by_shape.setdefault(value.shape, []).append((finite_norm(value.double()), value))

    def __contains__(self, tensor: torch.Tensor) -> bool:
        tensor = tensor.detach().cpu()
        size, alike = finite_norm(tensor.double()), self._by_shape.get(tensor.shape, ())
        near = (other for norm, other in alike if abs(norm - size) <= self._tolerance * size)
        return any(unmasked_error(other.cpu(), tensor) <= self._tolerance for other in near)


def _module_that_departs(model: ExportedModel, eager: EagerModel, exporter: Exporter, run: int) -> Place:
    """Runs the eager model, and finds the first tensor between its modules that the graph does not have."""
    graph, tolerance = model.graph, _tolerance(model.graph)
    values = next(islice(model.replays(keep=graph.producers.keys()), run, None))[1]
    paths = watchable(eager)
    in_graph, passed = _Pool(values.values(), tolerance), _passages(eager, paths, run)
    suspect, finished = "", set()
    for passage, running, tensors in passed:
        if any(isinstance(values.get(name), Unknown) for node in _own_nodes(graph, running) for name in node.outputs):
            break  # nothing that follows from it can be compared
        if not all(tensor in in_graph for tensor in tensors):
            suspect = running
            break
        if passage.is_leaving:
            finished.add(passage.module)
    if suspect not in graph.modules:  # it made no node. If export never called it, its caller is at fault
        called = _called_in_export(eager, paths, exporter)
        suspect = next(path for path in reversed(enclosing(suspect)) if path in called or not path)

    # The graph may have all of the model's values so far, and yet hand the suspect one that it added.
    in_model = _Pool([tensor for _, _, tensors in passed for tensor in tensors], tolerance)
    own = _own_nodes(graph, suspect)
    for name in outside_inputs(own) + ([] if suspect else list(references(list(graph.results)))):
        maker = graph.producers.get(name)
        came_before = maker and maker.origin.module in {*finished, *enclosing(suspect)[:-1]}
        if maker and came_before and name not in graph.constants and _lacks(in_model, values[name]):
            return Place.of(maker, [])
    handed_on = [node for node in own if any(user not in own for user in graph.users(node))]
    differing = (node for node in handed_on if _lacks(in_model, values.get(node.outputs[0])))
    return Place.of(next(differing, own[-1]), []) if own else Place(origin=Origin(suspect))


def _own_nodes(graph: Graph, path: str) -> list[Node]:
    return [node for node in graph.nodes if node.origin.module == path]


def _called_in_export(eager: EagerModel, paths: list[str], exporter: Exporter) -> set[str]:
    module, called = copy_module(eager.module), set[str]()
    watch(module, paths, lambda path, *_: called.add(path))
    export(module, eager.calls, exporter)
    return called


def _passages(eager: EagerModel, paths: list[str], run: int) -> list[tuple[Passage, str, list[torch.Tensor]]]:
    """The tensors between the eager model's modules in one run, each with the module whose code ran last."""
    module, passages, passed = copy_module(eager.module), Passages(), []

    def visit(path: str, is_leaving: bool, tensors: list[torch.Tensor]) -> None:
        passed.append((*passages.next(path, is_leaving), [tensor.clone() for tensor in tensors]))

    with torch.no_grad(), own_random_state():
        for call in eager.calls[:run]:
            call.copy().of(module)
        watch(module, paths, visit)
        eager.calls[run].copy().of(module)
    return passed


def _lacks(pool: _Pool, value: Any) -> bool:
    return torch.is_tensor(value) and value not in pool


def _module_values(module: fx.GraphModule, tree: Any) -> list[Any]:
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    arguments, keywords = tree
    interpreter.run(*arguments, *keywords.values())
    return list(interpreter.env.values())


def _changed_by_prepare(graph: Graph, start: Values, prepared_values: list[Any], error: float) -> Finding:
    """Goes back from the outputs through the values that the prepared graph lacks. A sound fold loses some too, but
    what follows from those is there again."""
    pool, values = _Pool(prepared_values, _tolerance(graph)), _all_values(graph, start)
    lacking: set[Node] = set()
    pending = list(references(list(graph.results)))
    while pending:
        node = graph.producers.get(name := pending.pop())
        if node and node not in lacking and _lacks(pool, values[name]):
            lacking.add(node)
            pending += node.inputs
    first = min(lacking, key=graph.order.__getitem__, default=None)
    evidence = (
        f"prepare_pt2e changes the model from here on, before anything is rounded: an output differs {_by(error)}"
    )
    remedy = "write this part another way, or fold its batch norm yourself, and report it to the quantizer's authors"
    return Finding(EXPORT, Place.of(first, []), "quantizer pass", evidence, remedy)


def _lost_in_quantizing(floating: Graph, float_start: Values, graph: Graph, actual: Values, error: float) -> Finding:
    """The place is where the quantized graph's distance from the float one grows most."""
    expected = _all_values(floating, float_start)
    partners = counterparts(graph, floating)
    for node in graph.nodes:
        if node.info.quantizer_role == DEQUANTIZE and (quantizer := graph.producers.get(node.inputs[0])):
            partners.setdefault(node.outputs[0], partners.get(quantizer.inputs[0], ""))
    errors = {
        name: relative_error(actual[name], expected[partner])
        for name, partner in partners.items()
        if name in graph.producers and partner in expected and _is_float(actual.get(name))
    }

    def before(name: str) -> float:
        read = outside_inputs(graph.upstream([name], stop=errors))
        return max((errors.get(source, 0.0) for source in read), default=0.0)

    worst = max(errors, key=lambda name: min(errors[name], 1) - min(before(name), 1), default=None)
    growth = f". The error grows most here, from {before(worst):.3g} to {errors[worst]:.3g}" if worst else ""
    evidence = f"quantization alone moves an output from the float model's {_by(error)}{growth}"
    remedy = "rank the quantizers with quantization() on the diagnosis's dump, and change the recipe as it suggests"
    return Finding(PRECISION, Place.of(graph.producers.get(worst or ""), []), "quantization", evidence, remedy)
