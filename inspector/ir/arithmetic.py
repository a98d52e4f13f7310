"""How a backend computes, as far as that decides how much error is sound. It is never read from the error."""

from dataclasses import dataclass, replace
from enum import Enum

from inspector.ir.graph import Node


class Basis(Enum):
    """How a backend's precision is known."""

    STATED = "stated"  # by the user or the target
    MEASURED = "measured"  # on a program of known answers
    DOCUMENTED = "documented"  # it is the coarsest of the backend's defaults, which depend on the hardware
    UNKNOWN = "unknown"


class Quantizes(Enum):
    """What a target rounds to 8 bits, with scales that no graph shows."""

    NOTHING = "nothing"
    PRODUCTS = "products"  # their operands, and the tables of embeddings
    EVERYTHING = "everything"


@dataclass(frozen=True)
class Arithmetic:
    basis: Basis = Basis.DOCUMENTED
    narrow_type: str | None = None  # what it computes float32 values in, if not float32
    quantizes: Quantizes = Quantizes.NOTHING
    weight_bits: int = 8  # if it quantizes. With fewer, each block of weights has its own scale
    saturates: bool = False  # its 8-bit products overflow in pairs. That is a fault, and is not allowed for
    may_saturate: bool = False  # it does on some hardware
    truncates: bool = False  # it may round narrow values toward zero, and not to the nearest
    works_in_float16: bool = True  # it may sum float16 values in float16, and flush the smallest to zero
    # It may hand a half-precision result on to the next operator unrounded, though a tap shows it rounded.
    skips_roundings: bool = False
    float32_sums: tuple[str, ...] = ()  # the operators for which it does not
    # An integer backend rounds biases and multipliers. This is the noise of that before each quantizer, in steps. A
    # tenth is a cautious guess, which has not been tried on any backend.
    step_noise: float = 0.1

    @property
    def at_best(self) -> "Arithmetic":
        """With none of the liberties that it may take."""
        return replace(self, narrow_type=None, quantizes=Quantizes.NOTHING, truncates=False, works_in_float16=False)

    @property
    def is_quantized(self) -> bool:
        return self.quantizes is not Quantizes.NOTHING

    def sums_in_float16(self, node: Node) -> bool:
        """A grouped convolution has kernels of its own."""
        return self.works_in_float16 and (node.family not in self.float32_sums or node.info.is_grouped)
