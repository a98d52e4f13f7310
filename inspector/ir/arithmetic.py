"""How a backend computes, as far as that decides how much error is sound."""

from dataclasses import dataclass

from inspector.ir.graph import Node


@dataclass(frozen=True)
class Arithmetic:
    narrow_types: tuple[str, ...] = ()  # what it may compute in by default, behind float32 edges; the finest first
    is_requested: bool = False  # the user asked for its narrow type
    is_unknown: bool = False  # it may compute in any type, so its narrow ones count only if most layers show them
    # An integer backend rounds biases and multipliers. This is the noise of that before each quantizer, in steps. A
    # tenth is a cautious guess, which has not been tried on any backend.
    step_noise: float = 0.1
    float32_sums: tuple[str, ...] = ()  # the operators whose sums it keeps in float32, even in a float16 model

    def sums_in_float32(self, node: Node) -> bool:
        return node.family in self.float32_sums
