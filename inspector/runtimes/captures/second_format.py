"""Reads a capture of format 2, whose model.graph is an ETRecord of the tapped program with a manifest in it."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from inspector.exceptions import InspectorError, option
from inspector.io.source import Source
from inspector.ir.finding import raised
from inspector.ir.graph import Graph
from inspector.runtimes.captures.capture import Capture, CapturedRun, ModelTensors
from inspector.runtimes.captures.logged import LoggedRun
from inspector.runtimes.executorch.etrecord.record import Record


def read_second_format(manifest: dict[str, Any], graph_file: Source, logged: list[LoggedRun], inputs: Any) -> Capture:
    """The manifest counts the graph's results from their end: the model's outputs, and then the taps."""
    record = Record(graph_file)
    tapped = record.graph(record.methods["forward"])
    outputs, taps = int(manifest["outputs"]), int(manifest["taps"])
    names = [tapped.results[position].name for position in manifest["logged"]]
    if outputs + taps > len(tapped.results) or not tapped.producers.keys() >= set(names):
        raise ValueError("its manifest does not fit its graph")
    graph = replace(tapped, results=tapped.results[len(tapped.results) - outputs - taps :][:outputs])
    runs = [
        CapturedRun(graph, dict(zip(names, run.values, strict=True)), run.outputs, run.nanoseconds)
        if run.complete
        else CapturedRun(graph, failure=raised(str(manifest["errors"][str(number)])))
        for number, run in enumerate(logged)
    ]
    return Capture(str(manifest["backend"]), runs, cache(partial(_tensors, record, graph, inputs, len(runs))), taps)


def _tensors(record: Record, graph: Graph, inputs: Any, runs: int) -> ModelTensors:
    from inspector.ir.inputs import GivenInputs

    if inputs is None:
        raise InspectorError(f"{record.name}: its capture's inputs.pt is needed too; give it with {option('inputs')}")
    method, given = record.methods["forward"], GivenInputs(inputs)
    given.match_runs(runs, dict, was_stopped=False)
    weights = record.placeholder_values(str(method.program), graph)
    return ModelTensors(weights, [given.bind(graph, run) for run in range(runs)], record.reference_outputs(method))
