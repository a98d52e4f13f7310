"""One logged output with all that made it: the nodes back to the device's last logged tensors."""

from dataclasses import dataclass
from typing import Any

import torch

from inspector.analysis.evidence import Evidence
from inspector.formats.graph import Node, outside_inputs
from inspector.mapping.slots import Slot
from inspector.replay.interpreter import Values, Visit, replay


@dataclass(frozen=True, eq=False)
class Scene:
    evidence: Evidence
    slot: Slot
    value: str
    actual: torch.Tensor
    expected: torch.Tensor  # computed from the device's own inputs
    nodes: list[Node]  # in order; the last makes the value
    roundings: dict[Node, float]
    at_hand: Values  # those of the nodes' inputs that the replay still holds

    @property
    def node(self) -> Node:
        return self.nodes[-1]

    def given(self) -> Values:
        """What the nodes read from outside. Tensors that the replay has let go of are read again."""
        iteration = self.slot.step.iteration
        return {
            name: self.at_hand[name] if name in self.at_hand else self.evidence.device(name, iteration)
            for name in outside_inputs(self.nodes)
        }

    def recompute(self, visit: Visit | None = None, given: Values | None = None, value: str | None = None) -> Any:
        """The scene's value, or another `value` of its nodes, computed again in some other way."""
        value = value or self.value
        visit = visit or self.evidence.visit
        return replay(self.evidence.graph, given or self.given(), visit, self.nodes, keep=[value])[value]
