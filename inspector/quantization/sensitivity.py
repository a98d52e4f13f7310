"""Replays one method on each input: in float, with one quantizer at a time, and with chosen layers kept in float."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch

from inspector.accuracy.real_float import REBUILT
from inspector.exceptions import InspectorError
from inspector.ir.graph import Graph, Node, Values, references
from inspector.ir.trace import Trace
from inspector.ir.unknown import Unknown
from inspector.numerics.metrics import Metrics, measure
from inspector.numerics.user_metric import Metric, NamedInputs, Sample, UserMetric
from inspector.progress import progress
from inspector.quantization.float_model import FloatModel
from inspector.quantization.qparams import Fit, QParams, measure_fit, qparams_of
from inspector.quantization.quantizers import WEIGHT, Quantizer
from inspector.quantization.stand_in import Disagreement, disagreement
from inspector.replay.interpreter import Computed, OnNode, replay, resolve

# By a node's name, an operand that it alone reads rounded, and how.
Rounded = Mapping[str, tuple[str, Callable[[torch.Tensor], torch.Tensor]]]
_NONE: Rounded = MappingProxyType({})


@dataclass(frozen=True)
class Measurement:
    """One quantizer on one input."""

    qparams: QParams
    fit: Fit | None  # None without the float weight
    impact: float


class Sensitivity:
    def __init__(
        self,
        model: FloatModel,
        trace: Trace,
        samples: list[Values],
        real: list[list[Any]] | None,
        source: str,
        metric: Metric | None,
    ) -> None:
        """`real` has the real float model's outputs for each sample, if known. `source` says where that is from."""
        self.model, self.method, self._real = model, trace.method, real
        self.source = REBUILT if real is None else source
        self._evaluate, self._samples, self._user_function = trace.oracle, samples, metric
        self.notes: list[str] = []
        self._weights = trace.given | model.weights
        for quantizer in model.quantizers:  # the same in every replay, and most of a language model's work
            if quantizer.is_stored and self._weights.keys() >= set(quantizer.node.inputs):
                self._weights[quantizer.outputs[0]] = self._evaluate(quantizer.node, self._weights)[0]
        self._predictions: dict[frozenset[Node], tuple[float, float]] = {}

    @cached_property
    def disagreement(self) -> Disagreement | None:
        """Between the rebuilt float model and the real one. If there is one, only the quantized model is measured."""
        if self._real is None:
            return None
        found = disagreement(self.model, self.method, [results for _, results in self._float_runs], self._real)
        if found:
            self.notes.append(found.note)
        return found

    @cached_property
    def measurements(self) -> dict[Quantizer, list[Measurement]]:
        measurements: dict[Quantizer, list[Measurement]] = defaultdict(list)
        for index, (given, wanted) in enumerate(self._float_runs):
            floats, arrivals = self._all_values(self.model.float_graph, given), dict(self.arrivals(given))
            for quantizer in progress(self.model.quantizers, f"input {index + 1} of {len(self._samples)}", "quantizer"):
                if quantizer.twin_of:
                    # It gets values already on its grid, and so looks perfect. Without its elder it would do the same.
                    measurements[quantizer] = measurements[quantizer.twin_of]
                elif quantizer in arrivals:
                    tensor, qparams = arrivals[quantizer]
                    if self.model.covers(quantizer):
                        fit = measure_fit(tensor, qparams, self._channel_dim(quantizer, tensor))
                        impact = math.nan if self.disagreement else self._impact(quantizer, given, floats, wanted)
                        measurements[quantizer].append(Measurement(qparams, fit, impact))
                    else:
                        measurements[quantizer].append(Measurement(qparams, None, math.nan))
        return measurements

    def arrivals(self, given: Values | None = None) -> Iterator[tuple[Quantizer, tuple[torch.Tensor, QParams]]]:
        """What reaches each quantizer in the quantized model, and its grid; by default, on the first input."""
        values = self._all_values(self.model.graph, given or self._float_runs[0][0])
        for quantizer in self.model.quantizers:
            tensor = values.get(quantizer.source, values.get(quantizer.node.inputs[0]))
            if torch.is_tensor(tensor) and (qparams := qparams_of(quantizer.node, values, tensor.shape)):
                yield quantizer, (tensor, qparams)

    def predict(self, kept: frozenset[Node]) -> tuple[float, float]:
        """The outputs' error and their cosine to the float model's, as means over the inputs."""
        if self.disagreement and kept:
            return math.nan, math.nan
        if kept not in self._predictions:
            self._predictions[kept] = self.predict_changed(self.model.keeping(kept), {})
        return self._predictions[kept]

    def bound(self, target: float) -> float:
        """The error that a target allows, which is in the units of the user's metric if there is one."""
        return self._metric.loss(target, self._metric.ideal(self._references)) if self._metric else target

    @cached_property
    def _metric(self) -> UserMetric | None:
        return None if self._user_function is None else UserMetric(self._user_function, self._references)

    @cached_property
    def _references(self) -> list[Sample]:
        wanted = self._real or [results for _, results in self._float_runs]
        return [self._sample(*pair) for pair in zip(self._samples, wanted, strict=True)]

    def _sample(self, given: Values, expected: list[Any]) -> Sample:
        return Sample(NamedInputs.of({name: given[name] for name in self.model.graph.inputs}), expected)

    def predict_changed(self, graph: Graph, weights: Values, rounded: Rounded = _NONE) -> tuple[float, float]:
        """The same for any variant of the graph, with these values in place of some dequantized weights."""
        outputs = (output for _, output in self._run_all(graph, weights, rounded))
        pairs = [self._measure(*sides) for sides in zip(outputs, self._references, strict=True)]
        return sum(pair.rel_l2 for pair in pairs) / len(pairs), sum(pair.cosine for pair in pairs) / len(pairs)

    def float_weight(self, quantizer: Quantizer) -> torch.Tensor:
        weight: torch.Tensor = self._weights[quantizer.source]
        return weight

    def float_ranges(self, quantizers: Sequence[Quantizer]) -> dict[Quantizer, tuple[float, float]]:
        """The least and the greatest value that reaches each in the float model, as calibration would see them."""
        ranges = dict.fromkeys(quantizers, (0.0, 0.0))
        sources = {quantizer: self.model.float_graph.by_name[quantizer.node.name].inputs[0] for quantizer in quantizers}
        for given, _ in self._float_runs:
            values = self._all_values(self.model.float_graph, given)
            for quantizer, (low, high) in ranges.items():
                if torch.is_tensor(tensor := values.get(sources[quantizer])) and tensor.numel():
                    least, greatest = tensor.nan_to_num(0, 0, 0).aminmax()
                    ranges[quantizer] = min(low, float(least)), max(high, float(greatest))
        return ranges

    def _all_values(self, graph: Graph, given: Values) -> Values:
        """Those of the quantizers too, read or not; in a loop, those of the last pass."""
        values = dict(given)

        def keep(computed: Computed) -> None:
            values.update({name: computed.at_hand[name] for name in computed.node.inputs if name in computed.at_hand})
            values.update(computed.results)

        self._replay(graph, given, graph.nodes, keep)
        return values

    @cached_property
    def _float_runs(self) -> list[tuple[Values, list[Any]]]:
        return self._run_all(self.model.float_graph, {})

    def _run_all(self, graph: Graph, weights: Values, rounded: Rounded = _NONE) -> list[tuple[Values, list[Any]]]:
        """For each input in turn, what the replay starts from and its outputs."""
        runs = []
        state: Values = {}
        known = self._weights.keys() | weights.keys()
        nodes = [node for node in _live(graph) if known.isdisjoint(node.outputs)]

        def evaluate(node: Node, values: Values) -> list[Any]:
            if node.name in rounded:
                name, rounding = rounded[node.name]
                values = {key: values[key] for key in node.inputs} | {name: rounding(values[name])}
            return self._evaluate(node, values)

        for sample in self._samples:
            given = self._weights | weights | state | sample
            final = replay(graph, given, evaluate if rounded else self._evaluate, nodes=nodes)
            state = {buffer: final[value] for buffer, value in graph.state.items()}
            runs.append((given, self._outputs(graph, final)))
        return runs

    def _impact(self, quantizer: Quantizer, given: Values, values: Values, wanted: list[Any]) -> float:
        """Resumes from the quantizer: all that does not depend on it is taken from the float model's `values`."""
        graph = self.model.variant(lambda other, _: other is not quantizer)
        nodes = _live(graph)
        if any(node.bodies for node in nodes):
            values = given
        else:
            nodes = downstream(nodes, set(quantizer.outputs))
        return self._measure(
            self._outputs(graph, self._replay(graph, values, nodes)), self._sample(given, wanted)
        ).rel_l2

    def _replay(self, graph: Graph, given: Values, nodes: Sequence[Node], on_node: OnNode | None = None) -> Values:
        waiting = [node for node in nodes if self._weights.keys().isdisjoint(node.outputs)]
        return replay(graph, given, self._evaluate, nodes=waiting, on_node=on_node)

    def _outputs(self, graph: Graph, final: Values) -> list[Any]:
        results = [resolve(result, final) for result in graph.results]
        if unknown := next((result for result in results if isinstance(result, Unknown)), None):
            raise InspectorError(
                f"the outputs of {self.method} cannot be replayed ({unknown.reason}); give the model's inputs, and "
                "supply any missing operator with inspector.extend.register_operator"
            )
        return results

    def _measure(self, actual: list[Any], reference: Sample) -> Metrics:
        """Of all outputs end to end. Integer ones, such as indices, count only if there are no others.

        The loss by the user's metric takes the place of the relative error.
        """
        expected = reference.expected
        tensors = [at for at, output in enumerate(expected) if torch.is_tensor(output)]
        floats = [at for at in tensors if expected[at].is_floating_point()]
        note = f"{self.method} has only integer outputs, so errors are over those; of class numbers they say little"
        if not (floats or self._metric) and note not in self.notes:
            self.notes.append(note)
        ours, theirs = (
            torch.cat([side[at].flatten().float() for at in floats or tensors]) for side in (actual, expected)
        )
        metrics = measure(ours, theirs)
        return replace(metrics, rel_l2=self._metric.loss_on(reference, actual)) if self._metric else metrics

    def _channel_dim(self, quantizer: Quantizer, tensor: torch.Tensor) -> int:
        if quantizer.kind == WEIGHT:
            return 0
        beside = [node for needs in quantizer.needs.values() for node in needs]
        direct = [node for node in (self.model.graph.producers.get(quantizer.source), *quantizer.needs) if node]
        if any(node.info.left_factor for node in direct):
            return -1
        return 1 if tensor.ndim > 3 or any(node.info.is_convolution for node in beside) else -1


def downstream(nodes: list[Node], changed: set[str]) -> list[Node]:
    """The nodes that depend on the `changed` values. Their outputs are added to those."""
    found = []
    for node in nodes:
        if not changed.isdisjoint(node.inputs):
            found.append(node)
            changed.update(node.outputs)
    return found


def _live(graph: Graph) -> list[Node]:
    """The nodes that the results and the state depend on."""
    needed = set(graph.upstream([*references(list(graph.results)), *graph.state.values()]))
    return [node for node in graph.nodes if node in needed]
