"""Replays an ATen graph from before lowering, whose operators write in place and through views."""

from collections.abc import Collection
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from inspector.ir.graph import Graph, Node, Values
from inspector.replay import operators
from inspector.replay.interpreter import Computed, evaluate, replay


def replay_in_place(graph: Graph, given: Values, changing: Collection[str], keep_all: bool = False) -> Values:
    """Runs the graph with real writes, and leaves the `given` tensors as they are.

    `changing` names the inputs and buffers. With `keep_all`, the result also has every value as it was made.
    """
    fixed = (value for name, value in given.items() if name not in changing and torch.is_tensor(value))
    shared_memory = {value.untyped_storage().data_ptr() for value in fixed}
    snapshots: Values = {}

    def unshared(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if tensor.untyped_storage().data_ptr() in shared_memory else tensor

    def evaluate_in_place(node: Node, values: Values) -> list[Any]:
        writer = operators.in_place(node.op)
        if writer and node.inputs:
            values = {name: values[name] for name in node.inputs if name in values}
            written = node.inputs[:1] if node.family.endswith("_") else node.inputs
            values |= {name: tree_map_only(torch.Tensor, unshared, values[name]) for name in written if name in values}
        return evaluate(node, values, writer)

    def take_snapshot(computed: Computed) -> None:
        if not computed.node.bodies:
            snapshots.update(_copied(computed.results))

    start = given | _copied({name: given[name] for name in changing})
    final = replay(graph, start, evaluate_in_place, on_node=take_snapshot if keep_all else None)
    return final | snapshots


def _copied(values: Values) -> Values:
    return {name: tree_map_only(torch.Tensor, torch.clone, value) for name, value in values.items()}
