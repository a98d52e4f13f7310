"""Pairs the device's tensors with the reference's, in the form that comparators take."""

from dataclasses import dataclass, field
from typing import Any

import torch

from inspector.analysis.evidence import Evidence, Key
from inspector.compat.numerical_comparator import DebugHandle, IntermediateOutputMapping, Names
from inspector.dump import Dump
from inspector.exceptions import InspectorError, warn
from inspector.formats.etrecord import EDGE, EXPORTED, Record
from inspector.formats.graph import Graph, Node
from inspector.formats.runs import DELEGATE_CALL
from inspector.mapping.slots import Slot
from inspector.replay.interpreter import Values, evaluate, replay
from inspector.replay.weights import weights_of


@dataclass
class Pairs:
    mapping: IntermediateOutputMapping = field(default_factory=dict)
    aot_names: Names = field(default_factory=dict)
    runtime_names: Names = field(default_factory=dict)
    stack_traces: dict[str, str | None] = field(default_factory=dict)


def gap_pairs(dump: Dump, reference_graph: str | None) -> Pairs:
    record, evidence = dump._required_record(), _run_with_known_inputs(dump)
    if len({identity.method for identity in dump._mapper.identities if identity.plan}) > 1:
        warn(f"{dump._events.name}: the gaps are those of {evidence.plan.method.name} only; errors(run) has any run's")
    slots = {key: slot for key, slot in evidence.logged.items() if _is_result(evidence.graph, slot)}
    program = record.program_named(
        EDGE if reference_graph in (None, EXPORTED) else reference_graph, evidence.plan.method
    )
    graph = evidence.graph if program == evidence.plan.method.program else record.program_graph(program)
    expected: dict[Key, Any] = {}
    if graph is evidence.graph:

        def observe(name: str, iteration: int, value: Any) -> None:
            expected.update({(name, iteration): value} if (name, iteration) in slots else {})

        dump._replayers()[1].replay(evidence, observe)
    else:
        expected = _by_handle(record, program, evidence, slots)
    pairs, as_exported = Pairs(), reference_graph in (None, EXPORTED) and EXPORTED in record.other_programs()
    for node in graph.walk():
        name = node.ancestor if as_exported else node.name
        if node.handle is not None and name not in pairs.aot_names.setdefault((node.handle,), []):
            pairs.aot_names[node.handle,].append(name)
            pairs.stack_traces[name] = node.stack_trace
    for key, slot in slots.items():
        handles = _handles(evidence, slot)
        value = expected.get(key)
        pairs.mapping[handles, value.clone() if torch.is_tensor(value) else None] = handles, evidence.device(*key)
        pairs.runtime_names[handles] = [DELEGATE_CALL if slot.is_delegate else slot.step.kernel or ""]
    return pairs


def _run_with_known_inputs(dump: Dump) -> Evidence:
    for run in dump._runs:
        if dump._mapper.identities[run.number].plan:
            evidence = dump._evidence(run.number)
            if not dump._replayers()[0].refuted(evidence):
                return evidence
    raise InspectorError(
        f"{dump._events.name}: no run can be shown to have had the record's inputs; set them with "
        "ETRecord.update_representative_inputs, or use inspector.load(..., inputs=) and errors()"
    )


def _is_result(graph: Graph, slot: Slot) -> bool:
    """Of the kernels that one operator was decomposed into, only those whose outputs leave it have a row."""
    if slot.node is None or slot.node.handle is None:
        return False
    users = graph.consumers.get(slot.value or "", [])
    while inner := [user for user in users if user.handle == slot.node.handle and user.family == "view_copy"]:
        users = [user for user in users if user not in inner] + [later for view in inner for later in graph.users(view)]
        if any(view.outputs[0] in graph.returned for view in inner):
            return True
    return slot.is_delegate or slot.value in graph.returned or any(user.handle != slot.node.handle for user in users)


def _handles(evidence: Evidence, slot: Slot) -> DebugHandle:
    if delegate := evidence.plan.method.delegates.get(slot.step.instruction):
        return tuple(dict.fromkeys(delegate.handles))
    return (slot.node.handle,) if slot.node and slot.node.handle is not None else ()


def _by_handle(record: Record, program: str, evidence: Evidence, slots: dict[Key, Slot]) -> dict[Key, Any]:
    """From another graph than the compiled one: each handle's last value of the right shape."""
    graph, last = record.program_graph(program), {}
    if len(graph.inputs) != len(evidence.graph.inputs):
        raise InspectorError(f"{record.name}: {program} takes other inputs than the model; choose another graph")
    inputs = {ours: evidence.given[theirs] for ours, theirs in zip(graph.inputs, evidence.graph.inputs, strict=True)}

    def visit(node: Node, iteration: int, values: Values) -> list[Any]:
        results = evaluate(node, values)
        for index, result in enumerate(results):
            last[node.handle, index, iteration, tuple(getattr(result, "shape", ()))] = result
        return results

    replay(graph, weights_of(record, program, graph) | inputs, visit)
    return {
        key: last.get((slot.node.handle, slot.output, key[1], slot.tensor.shape))
        for key, slot in slots.items()
        if slot.node and slot.tensor
    }
