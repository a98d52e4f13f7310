"""One output of the device with all that made it: the nodes back to the device's last logged tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from inspector.accuracy.judging.masks import without_mask
from inspector.accuracy.judging.rounding import Rounding, Work, rounding_of
from inspector.ir.arithmetic import Arithmetic, Basis, Quantizes
from inspector.ir.graph import MOST_LAYERS, Evaluate, Node, Values, outside_inputs
from inspector.ir.trace import Observation, Trace
from inspector.numerics.names import dtype_name
from inspector.replay.interpreter import replay


@dataclass(frozen=True, eq=False)
class Subgraph:
    trace: Trace
    observation: Observation
    actual: torch.Tensor
    expected: torch.Tensor  # computed from the device's own inputs
    nodes: list[Node]  # in order; the last makes the output
    ran: list[Node]  # the same, with each branch or loop replaced by the nodes that really ran in it
    work: dict[Node, Work]  # of those of the graph's nodes that make floats
    precision: Callable[[Node], torch.dtype | None]  # what the user says that a node computes in
    masked_values: frozenset[str]  # those of the graph's values that may hold an attention mask
    at_hand: Values  # those of the nodes' inputs that the replay still holds
    is_at_best: bool = False  # its backend is taken to use none of its liberties

    @property
    def node(self) -> Node:
        return self.nodes[-1]

    @property
    def value(self) -> str:
        return self.observation.key[0]

    @property
    def has_many_layers(self) -> bool:
        """Whether taps inside it could tell more."""
        return sum(not (node.info.is_exact or node.info.quantizer_role) for node in self.ran) > MOST_LAYERS

    @property
    def borrowed_op(self) -> str | None:
        """An operator in it whose only reference is the runtime's own kernel."""
        return next((node.op for node in self.ran if node.name in self.trace.borrowed), None)

    @cached_property
    def arithmetic(self) -> Arithmetic:
        """Of the backend that made the output."""
        return self._arithmetic_of(self.node)

    @cached_property
    def roundings(self) -> dict[Node, Rounding]:
        working = (node for node in self.ran if node in self.work)
        return {node: rounding_of(node, self.work[node], self._arithmetic_of(node)) for node in working}

    @property
    def cast_from(self) -> torch.dtype | None:
        """If the last thing that it does to floats is to cast them, the coarser of the two types."""
        working = [node for node in self.ran if node in self.work and not self.work[node].is_exact]
        return self.work[working[-1]].dtype if working and working[-1].info.is_cast else None

    @property
    def channel_axis(self) -> int:
        """The second for images and convolutions, else the last."""
        axes = [node.info.channel_axis for node in self.ran if node.info.channel_axis]
        rank = self.expected.ndim
        if axes and axes[-1] == -1:
            return -1
        return 1 if rank >= 4 or (axes and rank == 3) else -1

    def _arithmetic_of(self, node: Node) -> Arithmetic:
        arithmetic = self.trace.arithmetic_of(self.trace.backends.get(node))
        if self.is_at_best:
            return arithmetic.at_best
        stated = self.precision(node)
        if stated is None:
            return arithmetic
        narrow_type = None if stated == torch.float32 else dtype_name(stated)
        return replace(arithmetic, basis=Basis.STATED, narrow_type=narrow_type, quantizes=Quantizes.NOTHING)

    def unmasked(self, tensor: torch.Tensor, value: str | None = None) -> torch.Tensor:
        """The output, or another `value`, with NaN in place of what a mask has blanked out."""
        return without_mask(tensor) if (value or self.value) in self.masked_values else tensor

    def given(self) -> Values:
        """What the nodes read from outside. Tensors that the replay has let go of are read again."""
        iteration = self.observation.iteration
        return {
            name: self.at_hand[name] if name in self.at_hand else self.trace.device(name, iteration)
            for name in outside_inputs(self.nodes)
        }

    def changed(self, values: Values, node: Node | None) -> "Subgraph | None":
        """With other operands, and a node in place of the one with its name. None if no such output comes of them."""
        changed = replace(self, at_hand=self.at_hand | values)
        if node is not None:
            nodes, ran = ([node if old.name == node.name else old for old in olds] for olds in (self.nodes, self.ran))
            work = {new: self.work[old] for new, old in zip(ran, self.ran, strict=True) if old in self.work}
            changed = replace(changed, nodes=nodes, ran=ran, work=work)
        expected = changed.recompute()
        fits = torch.is_tensor(expected) and expected.shape == self.actual.shape
        return replace(changed, expected=expected) if fits else None

    def recompute(self, evaluate: Evaluate | None = None, given: Values | None = None, value: str | None = None) -> Any:
        """The output, or another `value` of its nodes, computed again in some other way."""
        value = value or self.value
        evaluate, given = evaluate or self.trace.oracle, given or self.given()
        return replay(self.trace.graph, given, evaluate, nodes=self.nodes, keep=[value])[value]
