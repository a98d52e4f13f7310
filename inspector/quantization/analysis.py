"""Holds what the questions about one dump's quantization share: float models, their replays, and sensitivities."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import pandas as pd
import torch

from inspector.accuracy.judging.check import Check
from inspector.accuracy.real_float import REBUILT, RealFloat
from inspector.accuracy.reference import Reference, ReferenceSetup, replay_reference
from inspector.accuracy.run_results import RunResults
from inspector.accuracy.state import Checkpoints
from inspector.accuracy.tables import compared, error_table, output_table
from inspector.exceptions import InspectorError, option
from inspector.ir.graph import HALF_TYPES, Node, Ref, Values
from inspector.ir.inputs import GivenInputs
from inspector.ir.names import completed
from inspector.ir.recording import Run, StoredModel, by_method
from inspector.ir.trace import Trace, ValueKey, loaded
from inspector.ir.unknown import Unknown
from inspector.numerics.metrics import digest
from inspector.numerics.user_metric import Metric
from inspector.quantization.against_float import StoredGraph, against_float, marked
from inspector.quantization.float_model import FloatModel, nodes_named
from inspector.quantization.headroom import headroom_table
from inspector.quantization.qparams import QParams
from inspector.quantization.quantizers import Quantizer
from inspector.quantization.recipe import suggest_changes
from inspector.quantization.sensitivity import Sensitivity
from inspector.quantization.sources import FloatSource, GivenFloat
from inspector.quantization.stand_in import NOT_THE_REAL_ONE, disagreement
from inspector.quantization.suggestion import suggest
from inspector.quantization.table import quantizer_table

__all__ = ["FloatSource", "Names", "QuantizationAnalysis"]

# Quantizers times nodes times runs. So many take about a minute.
_MOST_NODE_REPLAYS = 2_000_000

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class _Layers:
    """One run against the float model."""

    comparisons: dict[int, dict[str, Any]]  # of the observations, by position
    outputs: list[Any]  # the real model's, if it is known
    source: str  # of the float model that the comparisons are with
    is_withheld: bool = False  # they have no figures, as the rebuilt model is not the real one


class QuantizationAnalysis:
    def __init__(self, results: RunResults, float_model: FloatSource, inputs: Any, metric: Metric | None) -> None:
        self._metric = metric
        self._results, self._recording = results, results.recording
        self._given = GivenFloat(float_model, self._recording)
        self._real = RealFloat(results, self._given.real_model)
        self._disagreements: dict[str | None, str] = {}  # by method, the first
        self._inputs = None if inputs is None else GivenInputs(inputs)
        self._models: dict[str | None, FloatModel] = {}
        self._sensitivities: list[Sensitivity] = []
        self._float_states = Checkpoints(self._recording.runs, results.shared)
        self._notes: list[str] = []

    @property
    def notes(self) -> list[str]:
        """Doubts about all that has been worked out so far."""
        parts: list[FloatModel | RealFloat | Sensitivity] = [*self._models.values(), self._real, *self._sensitivities]
        notes = [note for part in parts for note in part.notes]
        return list(dict.fromkeys([*notes, *self._disagreements.values(), *self._notes]))

    def errors(self, run: int, checks: dict[ValueKey, Check]) -> pd.DataFrame:
        trace, layers = self._recording.trace(run), self._layers(run)
        comparisons = dict(layers.comparisons)
        if layers.is_withheld:  # the real model still speaks for the outputs
            results = zip(trace.graph.results, layers.outputs, strict=True)
            real = {result.name: output for result, output in results if isinstance(result, Ref)}
            for position in comparisons:
                if (observation := trace.observations[position]).value in real:
                    comparisons[position] = compared(loaded(observation.tensor), real[observation.key[0]])
        return error_table(trace, checks, comparisons).assign(float_model=layers.source)

    def compare(self, run: int) -> tuple[dict[int, dict[str, Any]], list[Any]]:
        """Each observation against the float model, by its position in the trace; and the float model's outputs."""
        layers = self._layers(run)
        return layers.comparisons, layers.outputs

    def _layers(self, run: int) -> _Layers:
        """A real model that is no graph shows only its outputs, so the rebuilt one stands in for its layers."""
        trace = self._recording.trace(run)
        model = self._model(trace)
        if not model.quantizers and trace.graph.dtypes.isdisjoint(HALF_TYPES):
            self._notes.append(f"{self._recording.graph_name}: has no quantizers, so its float model is its graph")
        setup, real = self._setup(trace, None, self._float_states), self._real.of_run(run)
        stored, source = self._given.named_graph(trace), self._real_source(trace)
        comparisons, reference = against_float(trace, model, setup, _as_graph(stored))
        self._float_states.save(reference.state)
        outputs = reference.outputs if real is None else real

        # A stored graph starts from the rebuilt model's buffers, so with those it too rests on that.
        is_independent = stored is not None and not trace.graph.state
        if real is None or is_independent or self._stands_in(trace, reference, real):
            self._note_borrowed(comparisons.values())
            return _Layers(comparisons, outputs, source if stored else REBUILT)
        real_model = self._real.model(trace)
        if real_model and real_model.stored and not trace.graph.state:
            return _Layers(against_float(trace, model, setup, _as_graph(real_model.stored))[0], outputs, source)
        withheld = {position: {"status": NOT_THE_REAL_ONE} for position in comparisons}
        return _Layers(withheld, outputs, source, is_withheld=True)

    def true_outputs(self, run: int) -> list[Any] | None:
        """The real float model's or else the rebuilt one's, if that is wholly known and owes nothing to the device."""
        real = self._real.of_run(run)
        trace = self._results.trace(run)
        if real is not None and not any(isinstance(output, Unknown) for output in real):
            return real
        if self._model(trace).notes:
            return None
        reference = self._rebuilt(trace)
        if any(reference.lenders) or (real is not None and not self._stands_in(trace, reference, real)):
            return None
        return reference.outputs

    def output_errors(self, run: int, keep_float: Names) -> pd.DataFrame:
        """Of the device's outputs or, with `keep_float`, of those predicted with some layers in float."""
        trace, real = self._recording.trace(run, tensors=keep_float is None), self._real.of_run(run)
        if real is None:
            reference = self._rebuilt(trace)
            expected, lenders, source = reference.outputs, reference.lenders, REBUILT
        else:
            expected, lenders, source = real, [], self._real_source(trace)
        if keep_float is None:
            outputs = self._recording.outputs(run)
        else:
            states, kept = Checkpoints(self._recording.runs, self._results.shared), self._kept(keep_float)
            outputs = replay_reference(self._setup(trace, kept, states)).outputs
            if kept and real is not None and not self._stands_in(trace, self._rebuilt(trace), real):
                expected = [Unknown(NOT_THE_REAL_ONE)] * len(real)
        comparisons = [compared(*sides) for sides in zip_longest(outputs[: len(expected)], expected)]
        comparisons = [marked(*pair) for pair in zip_longest(comparisons, lenders[: len(comparisons)])]
        self._note_borrowed(comparisons)
        return output_table(self._recording, run, outputs, comparisons, "float").assign(float_model=source)

    def _rebuilt(self, trace: Trace) -> Reference:
        reference = replay_reference(self._setup(trace, None, self._float_states))
        self._float_states.save(reference.state)
        return reference

    def _stands_in(self, trace: Trace, rebuilt: Reference, real: list[Any]) -> bool:
        """An output that follows from one of the device's results cannot be checked, and is marked as understated."""
        own = [None if lender else output for output, lender in zip(rebuilt.outputs, rebuilt.lenders, strict=True)]
        found = disagreement(self._model(trace), trace.method, [own], [real])
        if found:
            self._disagreements.setdefault(trace.method, found.note)
        return found is None

    def _real_source(self, trace: Trace) -> str:
        model = self._real.model(trace)
        return model.source if model else REBUILT

    def _note_borrowed(self, comparisons: Iterable[dict[str, Any]]) -> None:
        for status in {row["status"] for row in comparisons if "lender" in row}:
            self._notes.append(
                f"some errors against float are {status}, which cannot be replayed. They leave out all that was lost "
                "before it; inspector.extend.register_operator supplies a reference"
            )

    def table(self, by: str, keep_float: Names = None) -> pd.DataFrame:
        sensitivities, kept = self.sensitivities(), self._kept(keep_float)
        table = quantizer_table(sensitivities, kept, by)
        for sensitivity in sensitivities:
            runs = [run.number for run in self._recording.runs if run.method == sensitivity.method]
            loss, rows = self._real.device_loss(runs), table["method"] == sensitivity.method
            table.loc[rows, "device_error"] = math.nan if loss is None else loss
        return table

    def suggest_float(self, target: float | None, most: int | None, profile: pd.DataFrame) -> pd.DataFrame:
        return pd.concat([suggest(one, target, most, profile) for one in self.sensitivities()], ignore_index=True)

    def changes(self) -> pd.DataFrame:
        tables = []
        for sensitivity in self.sensitivities():
            runs = [run for run in self._recording.runs if run.method == sensitivity.method]
            tables.append(suggest_changes(sensitivity, {backend for run in runs for backend in run.backends.values()}))
        return pd.concat(tables, ignore_index=True)

    def headroom(self) -> pd.DataFrame:
        traces = (self._results.trace(run.number) for run in self._recording.runs if run.graph)
        setups = (self._setup(trace, None, self._float_states) for trace in traces)
        return headroom_table(setups, self._float_states.save)

    def arrival(self, node: str) -> tuple[Quantizer, torch.Tensor, QParams]:
        """What reaches the quantizer that a node is, or the costliest one of a layer."""
        pairs = [
            (sensitivity, quantizer)
            for sensitivity in self.sensitivities()
            for quantizer in sensitivity.model.quantizers
        ]
        known = {quantizer.node.name: (sensitivity, quantizer) for sensitivity, quantizer in pairs}
        if node not in known:
            layers = self.table("quantizer").groupby("layer")["node"].first()
            node = completed(node, [*layers.index, *known], "the model has no quantizer or layer")
            node = layers.get(node, node)
        sensitivity, quantizer = known[node]
        arrival = dict(sensitivity.arrivals()).get(quantizer) if sensitivity.model.covers(quantizer) else None
        if arrival is None:
            raise InspectorError(f"the float values of {node} are not known; its status in quantization() says why")
        return quantizer, *arrival

    def _kept(self, names: Names) -> frozenset[Node]:
        firsts = [runs[0].number for runs in by_method([run for run in self._recording.runs if run.graph]).values()]
        graphs = [self._model(self._recording.trace(run, tensors=False)).graph for run in firsts]
        return nodes_named(graphs, [names] if isinstance(names, str) else list(names or ()))

    def sensitivities(self) -> list[Sensitivity]:
        """One for each quantized method that ran."""
        if not self._sensitivities:
            methods = by_method([run for run in self._recording.runs if run.graph]).values()
            self._sensitivities = [found for runs in methods if (found := self._sensitivity(runs))]
            if not self._sensitivities:
                raise InspectorError(
                    f"{self._recording.graph_name}: has no quantizers in a method that ran; this is a question "
                    "for a quantized model. To check a float one, use diagnose; for float16's range, headroom"
                )
        return self._sensitivities

    def _sensitivity(self, runs: list[Run]) -> Sensitivity | None:
        trace = self._recording.trace(runs[0].number, tensors=False)
        model = self._model(trace)
        if not model.quantizers:
            return None
        if self._inputs is None:
            return self._on_own_runs(model, trace, runs)
        samples, real = self._inputs.bind_all(trace.graph), self._real.model(trace)
        if real is None or real.takes_any_inputs:
            outputs = self._real.of_samples((trace, sample) for sample in samples)
            return Sensitivity(model, trace, samples, outputs, self._real_source(trace), self._metric)
        if found := self._on_own_runs(model, trace, runs).disagreement:
            raise InspectorError(f"{found.note}; for other inputs, give the real model with {option('float_model')}")
        return Sensitivity(model, trace, samples, None, REBUILT, self._metric)

    def _on_own_runs(self, model: FloatModel, trace: Trace, runs: list[Run]) -> Sensitivity:
        samples: dict[object, tuple[int, Values]] = {}
        for run in runs:
            given = self._recording.trace(run.number, tensors=False).given
            sample = {name: given[name] for name in trace.graph.inputs}
            # Runs of one input teach nothing new, unless state carries over.
            samples.setdefault(run.number if trace.graph.state else digest(list(sample.values())), (run.number, sample))
        affordable = max(_MOST_NODE_REPLAYS // (len(model.quantizers) * len(trace.graph.nodes)), 1)
        if len(samples) > affordable:
            self._notes.append(
                f"each quantizer takes a replay for each run, so only the first {affordable} of {len(samples)} runs "
                f"of {trace.method} count; give quantization() inputs= to choose others or more"
            )
        chosen = list(samples.values())[:affordable]
        outputs = self._real.of_samples((self._recording.trace(run, tensors=False), sample) for run, sample in chosen)
        return Sensitivity(
            model, trace, [sample for _, sample in chosen], outputs, self._real_source(trace), self._metric
        )

    def _setup(self, trace: Trace, kept: frozenset[Node] | None, states: Checkpoints) -> ReferenceSetup:
        """Of the float model or, with `kept`, of the quantized one with those nodes in float."""
        for earlier in states.pending(trace.run):
            states.save(replay_reference(self._setup(self._results.trace(earlier), kept, states)).state)
        model = self._model(trace)
        variant = model.in_float(trace, None if kept is None else model.keeping(kept))
        return ReferenceSetup(variant, states.before(trace.run), self._results.refuted(trace), widened=kept is None)

    def _model(self, trace: Trace) -> FloatModel:
        if trace.method not in self._models:
            self._models[trace.method] = FloatModel(self._recording, trace, self._given.weights(trace))
        return self._models[trace.method]


def _as_graph(model: StoredModel | None) -> StoredGraph | None:
    return StoredGraph(model.graph(), model.weights()) if model else None
