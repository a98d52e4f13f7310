"""Pairs the device's tensors with the reference's, in the form that comparators take."""

from dataclasses import dataclass, field
from typing import Any

import torch

from inspector.accuracy.closeup import reference_values
from inspector.accuracy.judging.policy import Policy
from inspector.accuracy.run_results import RunResults
from inspector.compat.numerical_comparator import DebugHandle, IntermediateOutputMapping, Names
from inspector.exceptions import InspectorError, warn
from inspector.ir.graph import Graph
from inspector.ir.trace import DELEGATE, Observation, Trace, ValueKey
from inspector.replay.interpreter import Computed, replay
from inspector.runtimes.executorch.etdump.runs import DELEGATE_CALL, run_steps
from inspector.runtimes.executorch.etrecord.record import EDGE, EXPORTED, Method, Record
from inspector.runtimes.executorch.recording import ETDumpRecording


@dataclass
class GapInputs:
    mapping: IntermediateOutputMapping = field(default_factory=dict)
    aot_names: Names = field(default_factory=dict)
    runtime_names: Names = field(default_factory=dict)
    stack_traces: dict[str, str | None] = field(default_factory=dict)


def gap_pairs(recording: ETDumpRecording, reference_graph: str | None) -> GapInputs:
    results = RunResults(recording, Policy.stated(None, None))
    record, trace = recording.record, _run_with_known_inputs(results)
    assert record is not None
    method = recording.pairing(trace.run).method
    if len({run.method for run in recording.runs if run.graph}) > 1:
        warn(f"{recording.name}: the gaps are those of {method.name} only; errors(run) has any run's")
    observed = {key: one for key, one in trace.observed.items() if _is_result(trace.graph, one)}
    program = record.program_named(EDGE if reference_graph in (None, EXPORTED) else reference_graph, method)
    graph = trace.graph if program == method.program else record.program_graph(program)
    if graph is trace.graph:
        expected = reference_values(results, trace.run, observed)
    else:
        expected = _by_handle(record, program, trace, observed)
    pairs, as_exported = GapInputs(), reference_graph in (None, EXPORTED) and EXPORTED in record.other_programs()
    for node in graph.walk():
        name = node.ancestor if as_exported else node.name
        if node.handle is not None and name not in pairs.aot_names.setdefault((node.handle,), []):
            pairs.aot_names[node.handle,].append(name)
            pairs.stack_traces[name] = node.stack_trace
    kernels = {step.instruction: step.kernel for step in run_steps(recording.dump, recording.rows[trace.run])}
    for key, one in observed.items():
        handles, value = _handles(method, one), expected.get(key)
        pairs.mapping[handles, value.clone() if torch.is_tensor(value) else None] = handles, trace.device(*key)
        pairs.runtime_names[handles] = [DELEGATE_CALL if one.kind == DELEGATE else kernels[one.instruction] or ""]
    return pairs


def _run_with_known_inputs(results: RunResults) -> Trace:
    for run in results.recording.runs:
        if run.graph and not results.refuted(trace := results.recording.trace(run.number)):
            return trace
    raise InspectorError(
        f"{results.recording.name}: no run can be shown to have had the record's inputs; set them with "
        "ETRecord.update_representative_inputs, or use inspector.load(..., inputs=) and errors()"
    )


def _is_result(graph: Graph, observation: Observation) -> bool:
    """Of the kernels that one operator was decomposed into, only those whose outputs leave it have a row."""
    if observation.node is None or observation.node.handle is None:
        return False
    users = graph.consumers.get(observation.value or "", [])
    while inner := [user for user in users if user.handle == observation.node.handle and user.family == "view_copy"]:
        users = [user for user in users if user not in inner] + [later for view in inner for later in graph.users(view)]
        if any(view.outputs[0] in graph.returned for view in inner):
            return True
    return (
        observation.kind == DELEGATE
        or observation.value in graph.returned
        or any(user.handle != observation.node.handle for user in users)
    )


def _handles(method: Method, observation: Observation) -> DebugHandle:
    if delegate := method.delegates.get(observation.instruction):
        return tuple(dict.fromkeys(delegate.handles))
    return (observation.node.handle,) if observation.node and observation.node.handle is not None else ()


def _by_handle(
    record: Record, program: str, trace: Trace, observed: dict[ValueKey, Observation]
) -> dict[ValueKey, Any]:
    """From another graph than the compiled one: each handle's last value of the right shape."""
    graph, last = record.program_graph(program), {}
    if len(graph.inputs) != len(trace.graph.inputs):
        raise InspectorError(f"{record.name}: {program} takes other inputs than the model; choose another graph")
    inputs = {ours: trace.given[theirs] for ours, theirs in zip(graph.inputs, trace.graph.inputs, strict=True)}

    def keep(computed: Computed) -> None:
        for index, result in enumerate(() if computed.node.bodies else computed.results.values()):
            last[computed.node.handle, index, computed.iteration, tuple(getattr(result, "shape", ()))] = result

    replay(graph, record.placeholder_values(program, graph) | inputs, on_node=keep)
    return {
        key: last.get((observation.node.handle, observation.output, key[1], observation.tensor.shape))
        for key, observation in observed.items()
        if observation.node and observation.tensor
    }
