"""Holds what the questions about one dump's quantization share: float models, their replays, and studies."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
import torch

from inspector.analysis.evidence import Collector, Evidence
from inspector.analysis.inputs import GivenInputs
from inspector.analysis.judging.judge import Judge, Judgement
from inspector.analysis.names import completed
from inspector.analysis.outputs import output_rows
from inspector.analysis.quantization.against_float import StoredGraph, float_error_table, float_outputs
from inspector.analysis.quantization.float_model import FloatModel, nodes_named
from inspector.analysis.quantization.grid import Grid
from inspector.analysis.quantization.quantizers import Quantizer
from inspector.analysis.quantization.study import Study
from inspector.analysis.quantization.table import quantizer_table
from inspector.analysis.reference import Reference
from inspector.exceptions import InspectorError, warn
from inspector.formats.graph import Node
from inspector.formats.runs import Run
from inspector.formats.source import Source
from inspector.formats.tensor_files import read_tensor_file
from inspector.numerics.metrics import digest
from inspector.replay.interpreter import Values
from inspector.replay.weights import weights_of

# A state dict, a module, a file with a state dict, or the label of a graph in the record.
FloatSource = Mapping[str, Any] | torch.nn.Module | str | os.PathLike[str] | None
# Quantizers times nodes times runs. So many take about a minute.
_MOST_NODE_REPLAYS = 2_000_000

Names = str | Sequence[str] | None


class Workshop:
    def __init__(self, collector: Collector, judge: Judge, float_model: FloatSource, inputs: Any = None) -> None:
        self._collector, self._judge, self._source = collector, judge, float_model
        self._inputs = None if inputs is None else GivenInputs(inputs, run_count=None)
        self._models: dict[str, FloatModel] = {}
        self._studies: list[Study] = []
        self._reference = self._replayer(lambda model, evidence: model.in_float(evidence))

    def errors(self, evidence: Evidence, judgement: Judgement) -> pd.DataFrame:
        model = self._model(evidence)
        if not model.quantizers:
            warn(f"{self._collector.record.name}: has no quantizers, so its float model is its graph")
        return float_error_table(evidence, judgement, model, self._reference, self._stored(evidence))

    def output_errors(self, evidence: Evidence, outputs: list[Any] | None, keep_float: Names) -> pd.DataFrame:
        """Without the device's `outputs`, those predicted with some layers in float."""
        model = self._model(evidence)
        expected = float_outputs(model.in_float(evidence), self._reference, self._stored(evidence))
        if outputs is None:
            kept = self.kept(keep_float)
            replayer = self._replayer(lambda model, evidence: model.in_float(evidence, model.keeping(kept)))
            outputs = float_outputs(model.in_float(evidence, model.keeping(kept)), replayer, None)
        return output_rows(self._collector, evidence.run, outputs, expected, "float")

    def arrival(self, node: str) -> tuple[Quantizer, torch.Tensor, Grid]:
        """What reaches the quantizer that a node is, or the costliest one of a layer."""
        pairs = [(study, quantizer) for study in self.studies() for quantizer in study.model.quantizers]
        known = {quantizer.node.name: (study, quantizer) for study, quantizer in pairs}
        if node not in known:
            layers = quantizer_table(self.studies(), frozenset(), "quantizer").groupby("layer")["node"].first()
            node = completed(node, [*layers.index, *known], "the model has no quantizer or layer")
            node = layers.get(node, node)
        study, quantizer = known[node]
        arrival = dict(study.arrivals()).get(quantizer) if study.model.covers(quantizer) else None
        if arrival is None:
            raise InspectorError(f"the float values of {node} are not known; its status in quantization() says why")
        return quantizer, *arrival

    def kept(self, names: Names) -> frozenset[Node]:
        graphs = {identity.plan.graph for identity in self._collector.mapper.identities if identity.plan}
        return nodes_named(list(graphs), [names] if isinstance(names, str) else list(names or ()))

    def studies(self) -> list[Study]:
        """One for each quantized method that ran."""
        if not self._studies:
            by_method: dict[str, list[Run]] = {}
            for run, identity in zip(self._collector.runs, self._collector.mapper.identities, strict=True):
                if identity.plan:
                    by_method.setdefault(identity.plan.method.name, []).append(run)
            self._studies = [study for runs in by_method.values() if (study := self._study(runs))]
            if not self._studies:
                raise InspectorError(
                    f"{self._collector.record.name}: has no quantizers in a method that ran; this is a question for "
                    "a quantized model. To check a float one, use diagnose"
                )
        return self._studies

    def _study(self, runs: list[Run]) -> Study | None:
        evidence = self._collector.evidence(runs[0], tensors=False)
        model = self._model(evidence)
        if not model.quantizers:
            return None
        if self._inputs:
            return Study(model, evidence, self._inputs.bind_all(evidence.graph))
        samples: dict[object, Values] = {}
        for run in runs:
            given = self._collector.evidence(run, tensors=False).given
            sample = {name: given[name] for name in evidence.graph.inputs}
            # Runs of one input teach nothing new, unless state carries over.
            samples.setdefault(run.number if evidence.graph.state else digest(list(sample.values())), sample)
        affordable = max(_MOST_NODE_REPLAYS // (len(model.quantizers) * len(evidence.graph.nodes)), 1)
        if len(samples) > affordable:
            warn(
                f"each quantizer takes a replay for each run, so only the first {affordable} of the {len(samples)} runs "
                f"of {evidence.plan.method.name} count; give quantization() inputs= to choose others or more"
            )
        return Study(model, evidence, list(samples.values())[:affordable])

    def _replayer(self, as_variant: Callable[[FloatModel, Evidence], Evidence]) -> Reference:
        return Reference(self._collector, self._judge, lambda evidence: as_variant(self._model(evidence), evidence))

    def _model(self, evidence: Evidence) -> FloatModel:
        name = evidence.plan.method.name
        if name not in self._models:
            self._models[name] = FloatModel(self._collector.record, evidence, self._offered(evidence))
        return self._models[name]

    def _program(self, evidence: Evidence) -> str | None:
        """The record's member for the float graph that the user named, if that is what they named."""
        if not isinstance(self._source, str):
            return None
        wanted = [f"{self._source}/{name}" for name in (evidence.plan.method.name, "forward")]
        return next((name for name in wanted if name in self._collector.record.other_programs()), None)

    def _stored(self, evidence: Evidence) -> StoredGraph | None:
        if (program := self._program(evidence)) is None:
            return None
        graph = self._collector.record.program_graph(program)
        return StoredGraph(graph, weights_of(self._collector.record, program, graph))

    def _offered(self, evidence: Evidence) -> Mapping[str, Any] | None:
        source, record = self._source, self._collector.record
        if program := self._program(evidence):
            return record.weights(program)
        if isinstance(source, torch.nn.Module):
            return source.state_dict()
        if not isinstance(source, str | os.PathLike):
            return source
        if not os.path.exists(source):
            labels = ", ".join(dict.fromkeys(name.partition("/")[0] for name in record.other_programs() if "/" in name))
            raise InspectorError(
                f"{source}: neither a file nor a graph in {record.name}; give a state dict"
                + (f", or one of the record's graphs: {labels}" if labels else "")
            )
        state = read_tensor_file(Source.at(source, "float model"))
        if not isinstance(state, Mapping):
            raise InspectorError(f"{source}: holds no state dict; save it with torch.save(model.state_dict(), ...)")
        return {key: torch.as_tensor(value) if hasattr(value, "dtype") else value for key, value in state.items()}
