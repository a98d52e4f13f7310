"""Whether the program that ran is what the graph says, asked of a kernel whose output is wrong."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.finding import EXPORT, Finding, Hypothesis, Place
from inspector.ir.graph import Ref
from inspector.ir.trace import NO_NODE, Observation
from inspector.numerics.metrics import measure

_REMEDY = (
    "a pass that ran after the graph was recorded changed it, or the program is of another export than the record. "
    "Lower again without such passes, or give them to to_edge_transform_and_lower, which records their result"
)


def program_hypotheses(subgraph: Subgraph) -> Iterator[Hypothesis]:
    yield from unset_state_hypotheses(subgraph)
    yield from _other_arguments(subgraph)
    yield from _nodes_that_never_ran(subgraph)


def unset_state_hypotheses(subgraph: Subgraph) -> Iterator[Hypothesis]:
    """ExecuTorch does not store what a mutable buffer starts with, unless it is asked to."""
    trace = subgraph.trace
    fresh = [name for name in trace.graph.state if subgraph.at_hand.get(name) is trace.given[name]]
    zeros = {name: torch.zeros_like(trace.given[name]) for name in fresh if torch.is_tensor(trace.given[name])}
    if zeros:
        evidence = f"it is right if {' and '.join(zeros)} started as zeros: the program lacks a buffer's first value"
        remedy = "export with InitializedMutableBufferPass, or have the model start the buffer from zeros"
        yield Hypothesis(
            Finding(EXPORT, Place.observed(subgraph.observation), "unset state", evidence, remedy), zeros, is_guess=True
        )


def _other_arguments(subgraph: Subgraph) -> Iterator[Hypothesis]:
    node, place = subgraph.node, Place.observed(subgraph.observation)
    kernel = subgraph.trace.compiled(subgraph.observation)
    if kernel is None or kernel.node.name != node.name:
        return
    compiled = kernel.node
    if compiled.op != node.op:
        evidence = (
            f"{node.family} was folded into the constants of {compiled.family}, wrongly. The kernel is right for those"
        )
        yield Hypothesis(Finding(EXPORT, place, "other constant", evidence, _REMEDY), node=compiled)
        return
    differences, ours = [], kernel.defaults | dict(node.arguments)
    for name, theirs in compiled.arguments:
        if torch.is_tensor(theirs) and isinstance(ours[name], Ref):
            value = subgraph.recompute(value=ours[name].name)
            if torch.is_tensor(value) and value.shape == theirs.shape and (gap := measure(theirs, value)).mismatches:
                differences.append(("constant", f"its {name}, {ours[name].name}, is off by {gap.rel_l2:.3g}"))
        elif torch.is_tensor(theirs):
            differences.append(("constant", f"it has a {name}, where the graph has none"))
        elif theirs != ours[name]:
            differences.append(("argument", f"its {name} is {theirs}, where the graph has {ours[name]}"))
    if differences:
        evidence = f"in the program, {' and '.join(text for _, text in differences)}. The kernel is right for that"
        yield Hypothesis(Finding(EXPORT, place, f"other {differences[0][0]}", evidence, _REMEDY), node=compiled)


def _nodes_that_never_ran(subgraph: Subgraph) -> Iterator[Hypothesis]:
    """Another operator ran under a node's debug handle, or none did."""
    observations, graph = subgraph.trace.observations, subgraph.trace.graph
    unmatched: dict[int | None, Observation] = {one.debug_handle: one for one in observations if one.problem == NO_NODE}
    ran = {node for one in observations for node in one.nodes}
    for node in (node for node in subgraph.nodes if ran and node not in ran and not node.implicit):
        if node.handle is not None and (other := unmatched.get(node.handle)):
            evidence = f"the program runs {other.op} in its place, and what follows is not what the graph gives"
            place = Place(other.instruction, node.name, node.op, node.origin)
            yield Hypothesis(Finding(EXPORT, place, "other operator", evidence, _REMEDY), is_proven=True)
        elif (
            len(node.outputs) == 1
            and node.inputs
            and graph.specs.get(node.inputs[0]) == graph.specs.get(node.outputs[0])
        ):
            evidence = "no instruction runs it, and what follows is right without it"
            finding = Finding(EXPORT, Place.of(node, []), "dropped operator", evidence, _REMEDY)
            yield Hypothesis(finding, node=replace(node, implicit=True), is_guess=True)
