"""Opens a saved capture. Tensors are read, and torch is imported, only when a question needs them."""

import hashlib
import json
import re
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from inspector.backends.registry import backend_for
from inspector.exceptions import InspectorError
from inspector.io.members import ZipMembers
from inspector.io.source import Source
from inspector.ir.arithmetic import Arithmetic, Basis, Quantizes
from inspector.ir.experiment import Experiment, Runtime
from inspector.ir.finding import Finding, Place
from inspector.ir.graph import HALF_TYPES, Values
from inspector.ir.language import Generated
from inspector.ir.trace import StoredTensor
from inspector.runtimes.captures import layout
from inspector.runtimes.captures.capture import METHOD, Capture, CapturedRun, ModelTensors
from inspector.runtimes.captures.graph_json import graph_from_json, origin_from_json, text_or_none
from inspector.runtimes.captures.logged import LoggedRun, logged_runs
from inspector.runtimes.captures.operator_times import OperatorTimes
from inspector.runtimes.captures.second_format import read_second_format
from inspector.runtimes.executorch.etdump.events import Events

Json = dict[str, Any]


def read_capture(graph_file: Source, events: Events, dump: Source, buffer: Source | None, inputs: Any) -> Capture:
    """Only the second format needs the `inputs`. Later ones have their own copy."""
    members = ZipMembers(graph_file, "capture again")
    try:
        manifest = json.loads(members.read(layout.MANIFEST))
        if manifest["version"] == 2:
            return read_second_format(manifest, graph_file, logged_runs(events, buffer), inputs)
        if manifest["version"] not in (3, layout.VERSION):
            raise InspectorError(f"{graph_file.name}: a capture in format {manifest['version']!r}; update inspector")
        if zlib.crc32(dump.map()) != manifest["checksums"]["dump"]:
            raise InspectorError(f"{graph_file.name}: is of another capture than {dump.name}; keep its files together")
        check_buffer = cache(partial(_check_buffer, buffer, manifest["checksums"]["buffer"]))
        return _capture(manifest, logged_runs(events, buffer, check_buffer), members)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise InspectorError(f"{graph_file.name}: damaged ({type(error).__name__}: {error}); capture again") from None


def _capture(manifest: Json, logged: list[LoggedRun], members: ZipMembers) -> Capture:
    graphs = [graph_from_json(graph) for graph in manifest["graphs"]]
    runs = []
    for stored, run in zip(manifest["runs"], logged, strict=True):
        graph = graphs[stored["graph"]]
        values: dict[str, StoredTensor] = dict(zip(stored["values"], run.values, strict=True))
        if unknown := values.keys() - (graph.producers.keys() & graph.specs.keys()):
            raise ValueError(f"its graph makes no tensor {min(unknown)}")
        failure = _finding(stored["failure"]) if stored["failure"] else None
        findings, unchecked = tuple(map(_finding, stored["findings"])), tuple(map(str, stored["unchecked"]))
        bounds = {name: float(bound) for name, bound in stored["bounds"].items()}
        results = values, run.outputs, run.nanoseconds, failure, findings, unchecked, bounds, run.start
        runs.append(CapturedRun(graph, *results, method=str(stored.get("method", METHOD))))
    times = json.loads(members.read(layout.TIMES)) if layout.TIMES in members.names else []
    key, sibling = manifest["weights"]
    return Capture(
        str(manifest["backend"]),
        runs,
        cache(partial(_tensors, members, cache(partial(_with_weights, members, key, sibling)), runs)),
        int(manifest["taps"]),
        bool(manifest["is_converted"]),
        _measured(str(manifest["backend"]), manifest.get("measured")),
        tuple(map(str, manifest["notes"])),
        experiments=tuple(_experiment(stored, runs) for stored in manifest.get("experiments", ())),
        times=tuple(map(OperatorTimes.from_json, times)),
    )


def _experiment(stored: list[Any], runs: list[CapturedRun]) -> Experiment:
    stage, (instruction, node, op, origin), step, nodes, _, run, runtime, tolerance, failure, cause = stored
    if not runs[run].graph.by_name.keys() >= set(nodes):
        raise ValueError("an experiment names a node that its graph does not have")
    return Experiment(
        str(stage),
        Place(
            None if instruction is None else int(instruction),
            text_or_none(node),
            text_or_none(op),
            origin_from_json(origin),
        ),
        str(step),
        tuple(nodes),
        run=int(run),
        runtime=runtime and Runtime(str(runtime[0]), dict(runtime[1])),
        tolerance=float(tolerance),
        failure=text_or_none(failure),
        cause=cause and (str(cause[0]), str(cause[1])),
    )


def _measured(backend: str, stored: Json | None) -> Arithmetic | None:
    if stored is None:
        return None
    if stored["narrow_type"] not in (None, *HALF_TYPES):
        raise ValueError("its target's type is not one that a target computes in")
    return replace(
        backend_for(backend).arithmetic,
        basis=Basis.MEASURED,
        narrow_type=stored["narrow_type"],
        quantizes=Quantizes(stored.get("quantizes", Quantizes.NOTHING)),
        weight_bits=4 if stored.get("weight_bits") == 4 else 8,
        saturates=bool(stored.get("saturates")),
        truncates=bool(stored["truncates"]),
        float32_sums=tuple(map(str, stored["float32_sums"])),
    )


def _finding(stored: list[Any]) -> Finding:
    stage, (_, node, op, origin), cause, evidence, remedy, *_ = stored
    place = Place(None, text_or_none(node), text_or_none(op), origin_from_json(origin))
    return Finding(str(stage), place, str(cause), str(evidence), str(remedy))


def _check_buffer(buffer: Source | None, digest: str) -> None:
    if buffer is not None:
        with buffer.open() as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:  # type: ignore[call-overload]
                raise InspectorError(f"{buffer.name}: is cut short, or of another capture; copy its files together")


def _with_weights(members: ZipMembers, key: Any, sibling: Any) -> ZipMembers:
    """Returns the file that has the capture's weights: its own, or that of the capture that its search diagnosed."""
    if sibling is None:
        return members
    path = Path(members.source.name).absolute().parents[1] / str(sibling) / layout.GRAPH
    if re.fullmatch(layout.SEARCH_STEP, str(sibling)) and path.is_file():
        other = ZipMembers(Source.at(path, "record"), "capture again")
        if json.dumps(key).encode() in other.read(layout.MANIFEST):
            return other
    raise InspectorError(
        f"{members.source.name}: a search stores its weights once, and this capture's are in {sibling}; "
        "put that folder, from the same search, beside this one"
    )


def _tensors(members: ZipMembers, with_weights: Callable[[], ZipMembers], runs: list[CapturedRun]) -> ModelTensors:
    import torch

    weights: Values = with_weights().tensors(layout.WEIGHTS)
    stored = members.copied_tensors(layout.RUN_TENSORS)
    try:
        by_run = [dict(inputs) for inputs in stored["inputs"]]
        float_outputs = [list(outputs) for outputs in dict(stored).get("float_outputs", ())]
        generated = {int(run): Generated(*step) for run, step in dict(stored.get("generated", ())).items()}
        by_method = {str(name): dict(own) for name, own in dict(stored.get("method_weights", ())).items()}
        tensors = ModelTensors(dict(weights), by_run, list(stored["expected"]), float_outputs, generated, by_method)
        for run, inputs in zip(runs, tensors.inputs[: len(runs)], strict=True):
            needed = (tensors.weights_of(run.method)[name] for name in run.graph.weights)
            if not all(map(torch.is_tensor, needed)) or run.graph.inputs - inputs.keys():
                raise ValueError("a weight or an input is missing")
        if not all(torch.is_tensor(one) and one.shape == step[0].shape for step in generated.values() for one in step):
            raise ValueError("a step of its text has no logits")
    except (ValueError, LookupError, TypeError) as error:
        raise InspectorError(f"{members.source.name}: damaged ({error}); capture again") from None
    return tensors
