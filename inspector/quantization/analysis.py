"""Holds what the questions about one dump's quantization share: float models, their replays, and sensitivities."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import pandas as pd
import torch

from inspector.accuracy.judging.check import Check
from inspector.accuracy.reference import ReferenceSetup, replay_reference
from inspector.accuracy.run_results import RunResults
from inspector.accuracy.state import Checkpoints
from inspector.accuracy.tables import compared, error_table, output_table
from inspector.exceptions import InspectorError
from inspector.io.source import Source
from inspector.io.tensor_files import read_tensor_file
from inspector.ir.graph import HALF_TYPES, Node, Values
from inspector.ir.inputs import GivenInputs
from inspector.ir.names import completed
from inspector.ir.recording import Run, StoredModel, by_method
from inspector.ir.trace import Trace, ValueKey
from inspector.numerics.metrics import digest
from inspector.quantization.against_float import StoredGraph, against_float, marked
from inspector.quantization.float_model import FloatModel, nodes_named
from inspector.quantization.headroom import headroom_table
from inspector.quantization.qparams import QParams
from inspector.quantization.quantizers import Quantizer
from inspector.quantization.recipe import suggest_changes
from inspector.quantization.sensitivity import Sensitivity
from inspector.quantization.table import quantizer_table

# A state dict, a module, a file with a state dict, or the label of a graph in the record.
FloatSource = Mapping[str, Any] | torch.nn.Module | str | os.PathLike[str] | None
# Quantizers times nodes times runs. So many take about a minute.
_MOST_NODE_REPLAYS = 2_000_000

Names = str | Sequence[str] | None


class QuantizationAnalysis:
    def __init__(self, results: RunResults, float_model: FloatSource, inputs: Any = None) -> None:
        self._results, self._recording, self._source = results, results.recording, float_model
        self._inputs = None if inputs is None else GivenInputs(inputs)
        self._models: dict[str | None, FloatModel] = {}
        self._sensitivities: list[Sensitivity] = []
        self._float_states = Checkpoints(self._recording.runs, results.shared)
        self._notes: list[str] = []

    @property
    def notes(self) -> list[str]:
        """Doubts about all that has been worked out so far."""
        parts: list[FloatModel | Sensitivity] = [*self._models.values(), *self._sensitivities]
        return list(dict.fromkeys([*(note for part in parts for note in part.notes), *self._notes]))

    def errors(self, run: int, checks: dict[ValueKey, Check]) -> pd.DataFrame:
        return error_table(self._recording.trace(run), checks, self.compare(run)[0])

    def compare(self, run: int) -> tuple[dict[int, dict[str, Any]], list[Any]]:
        """Each observation against the float model, by its position in the trace; and the float model's outputs."""
        trace = self._recording.trace(run)
        model = self._model(trace)
        if not model.quantizers and trace.graph.dtypes.isdisjoint(HALF_TYPES):
            self._notes.append(f"{self._recording.graph_name}: has no quantizers, so its float model is its graph")
        setup, stored = self._setup(trace, None, self._float_states), self._stored(trace)
        comparisons, reference = against_float(trace, model, setup, stored)
        self._float_states.save(reference.state)
        self._note_borrowed(comparisons.values())
        return comparisons, stored.outputs(setup) if stored else reference.outputs

    def true_outputs(self, run: int) -> list[Any] | None:
        """The float model's, if it is wholly known and owes nothing to the device."""
        trace = self._results.trace(run)
        if self._model(trace).notes:
            return None
        reference = replay_reference(self._setup(trace, None, self._float_states))
        self._float_states.save(reference.state)
        return None if any(reference.lenders) else reference.outputs

    def output_errors(self, run: int, keep_float: Names) -> pd.DataFrame:
        """Of the device's outputs or, with `keep_float`, of those predicted with some layers in float."""
        trace = self._recording.trace(run, tensors=keep_float is None)
        setup, stored = self._setup(trace, None, self._float_states), self._stored(trace)
        if stored:
            expected, lenders = stored.outputs(setup), []
        else:
            reference = replay_reference(setup)
            expected, lenders = reference.outputs, reference.lenders
        if keep_float is None:
            outputs = self._recording.outputs(run)
        else:
            states = Checkpoints(self._recording.runs, self._results.shared)
            outputs = replay_reference(self._setup(trace, self._kept(keep_float), states)).outputs
        comparisons = [compared(*sides) for sides in zip_longest(outputs[: len(expected)], expected)]
        comparisons = [marked(*pair) for pair in zip_longest(comparisons, lenders[: len(comparisons)])]
        self._note_borrowed(comparisons)
        return output_table(self._recording, run, outputs, comparisons, "float")

    def _note_borrowed(self, comparisons: Iterable[dict[str, Any]]) -> None:
        for status in {row["status"] for row in comparisons if "lender" in row}:
            self._notes.append(
                f"some errors against float are {status}, which cannot be replayed. They leave out all that was lost "
                "before it; inspector.extend.register_operator supplies a reference"
            )

    def table(self, by: str, keep_float: Names = None) -> pd.DataFrame:
        return quantizer_table(self.sensitivities(), self._kept(keep_float), by)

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
        if self._inputs:
            return Sensitivity(model, trace, self._inputs.bind_all(trace.graph))
        samples: dict[object, Values] = {}
        for run in runs:
            given = self._recording.trace(run.number, tensors=False).given
            sample = {name: given[name] for name in trace.graph.inputs}
            # Runs of one input teach nothing new, unless state carries over.
            samples.setdefault(run.number if trace.graph.state else digest(list(sample.values())), sample)
        affordable = max(_MOST_NODE_REPLAYS // (len(model.quantizers) * len(trace.graph.nodes)), 1)
        if len(samples) > affordable:
            self._notes.append(
                f"each quantizer takes a replay for each run, so only the first {affordable} of {len(samples)} runs "
                f"of {trace.method} count; give quantization() inputs= to choose others or more"
            )
        return Sensitivity(model, trace, list(samples.values())[:affordable])

    def _setup(self, trace: Trace, kept: frozenset[Node] | None, states: Checkpoints) -> ReferenceSetup:
        """Of the float model or, with `kept`, of the quantized one with those nodes in float."""
        for earlier in states.pending(trace.run):
            states.save(replay_reference(self._setup(self._results.trace(earlier), kept, states)).state)
        model = self._model(trace)
        variant = model.in_float(trace, None if kept is None else model.keeping(kept))
        return ReferenceSetup(variant, states.before(trace.run), self._results.refuted(trace), widened=kept is None)

    def _model(self, trace: Trace) -> FloatModel:
        if trace.method not in self._models:
            self._models[trace.method] = FloatModel(self._recording, trace, self._offered(trace))
        return self._models[trace.method]

    def _named_model(self, trace: Trace) -> StoredModel | None:
        """The float model among the files that the user named, if that is what they named."""
        names = [f"{self._source}/{method}" for method in (trace.method, "forward") if isinstance(self._source, str)]
        models = self._recording.stored_models()
        return next((models[name] for name in names if name in models), None)

    def _stored(self, trace: Trace) -> StoredGraph | None:
        model = self._named_model(trace)
        return StoredGraph(model.graph(), model.weights()) if model else None

    def _offered(self, trace: Trace) -> Mapping[str, Any] | None:
        source, record = self._source, self._recording.graph_name
        if model := self._named_model(trace):
            return model.state_dict()
        if isinstance(source, torch.nn.Module):
            return source.state_dict()
        if not isinstance(source, str | os.PathLike):
            return source
        if not os.path.exists(source):
            labels = ", ".join(
                dict.fromkeys(name.partition("/")[0] for name in self._recording.stored_models() if "/" in name)
            )
            raise InspectorError(
                f"{source}: neither a file nor a graph in {record}; give a state dict"
                + (f", or one of the record's graphs: {labels}" if labels else "")
            )
        state = read_tensor_file(Source.at(source, "float model"))
        if not isinstance(state, Mapping):
            raise InspectorError(f"{source}: holds no state dict; save it with torch.save(model.state_dict(), ...)")
        return {key: torch.as_tensor(value) if hasattr(value, "dtype") else value for key, value in state.items()}
