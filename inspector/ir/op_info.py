"""What the analyses need to know of an operator, whichever format its graph was read from.

The reader of a graph sets these facts. Each default claims nothing, so an operator that no reader knows counts as
plain arithmetic. A fact about an operand holds the name of the node's argument, which survives a renaming of values.
"""

from dataclasses import dataclass
from enum import Enum, auto

QUANTIZE, DEQUANTIZE, CHOOSE_QPARAMS = "quantize", "dequantize", "choose_qparams"  # the roles of quantizers


@dataclass(frozen=True)
class Grid:
    """The fixed scale of a whole tensor's integers, and their range."""

    scale: float
    zero_point: int
    lowest: int
    highest: int


@dataclass(frozen=True)
class Indices:
    """An output that holds indices into the operator's first operand."""

    output: int
    axis: int | None = None  # along which they count; None if they count through the flattened operand
    plane_rank: int = 0  # for a pooling, they count through this many last axes instead
    settles_ties: bool = False  # the operator says which of two equal values it points to
    unsorted_by: str | None = None  # the argument that leaves the order along the axis open, and fixes it if it is 1


@dataclass(frozen=True)
class Variance:
    """Which elements of its first operand an operator takes each variance over."""

    axes: tuple[int, ...] = ()  # all of them, if empty
    groups: int | None = None  # instead: each batch item is split into this many
    by_channel: bool = False  # instead: all axes but the second


class IntegerRule(Enum):
    """The part of an operator's meaning on which languages and libraries disagree."""

    QUOTIENT = auto()  # which way a quotient is rounded
    REMAINDER = auto()  # whose sign a remainder takes
    ROUNDING = auto()  # which way a number is rounded to a whole one


@dataclass(frozen=True)
class OpInfo:
    alias: str | None = None  # a shorter name by which users may call it
    is_layer: bool = False  # users know each such node by itself, as in a file, and not only by its module
    is_channels_last: bool = False  # images have their channels on the last axis, and not on the second

    # What it does to values.
    is_exact: bool = False  # it moves or chooses values and computes none
    only_moves: bool = False  # it is exact and no layer: pooling, lookups and activations are exact too, but are layers
    chooses: bool = False  # it is exact, but looks at the values to decide on its result, as a maximum does
    is_view: bool = False  # its result has its first operand's elements in their order, so nothing need run for it
    is_assignment: bool = False  # a view whose elements come from its second operand
    is_cast: bool = False
    is_elementwise: bool = False  # each element of its result follows from that element of its broadcast operands
    is_approximated: bool = False  # kernels compute it by a polynomial or from exp, as they do GELU and softmax
    cancels_one: bool = False  # near 0, its result is what a number near 1 differs by, as in erf or a cross entropy
    is_fourier: bool = False  # its error is spread over its whole result, even where that is zero by symmetry
    may_work_in_place: bool = False  # its result may share the memory of an operand
    is_fusable: bool = False  # backends fuse it into the layer before it
    is_dropout: bool = False  # one that is off
    may_draw: bool = False  # random numbers
    divisor: str | None = None  # the argument that it divides by
    settings: tuple[str, ...] = ()  # the float arguments that say what it does, and that no kernel rounds
    looked_up: str | None = None  # of an embedding, the argument with the rows to take
    indices: Indices | None = None
    integer_rule: IntegerRule | None = None

    # Where its result jumps.
    is_step: bool = False  # the least change in its first operand can make its result jump
    rounds_before_step: bool = False  # so it has ties even on exact inputs

    # Quantization.
    is_quantized: bool = False  # it is a quantizer, or computes on quantized values
    quantizer_role: str | None = None
    grid: Grid | None = None  # of a quantizer whose scale is one fixed number
    requantizes: bool = False  # it takes integers, and rounds its result to integers of another scale
    is_tabulated: bool = False  # its integer kernel works from a coarse table, so it rounds more than the others
    coarseness: float = 1  # of a quantizer: how many times as many steps as in 8 bits the kernel before it may be off
    may_quantize: bool = False  # its kernel may round its float operands to 8 bits
    quantizes_rows: bool = False  # each by a scale of its own

    # What it sums over. Without any of these, the sizes of its operand and its results tell.
    left_factor: str | None = None  # of a matrix product, the argument whose last axis it sums over
    filters: str | None = None  # of a convolution, the argument with the weights
    is_grouped: bool = False  # a convolution that keeps groups of channels apart
    summed_axis: int | None = None  # of its first operand, if its result keeps that axis
    sums_several_axes: bool = False  # one after another
    variance: Variance | None = None

    # Attention, and the masks on the way to it.
    is_softmax: bool = False
    is_attention: bool = False
    mask: str | None = None  # of attention, the argument with the mask
    is_addition: bool = False  # or a subtraction
    is_fill: bool = False  # it puts other values in chosen places
    fill_value: str | None = None  # of a tensor that is one number throughout, the argument with that number
    carries_mask: bool = False  # a mask that goes in comes out, perhaps scaled or shifted

    @property
    def is_convolution(self) -> bool:
        return self.filters is not None

    @property
    def is_product(self) -> bool:
        """Of matrices, in one form or another."""
        return self.is_convolution or self.left_factor is not None or self.is_attention

    @property
    def mixes_channels(self) -> bool:
        """Whether each channel of its result is a weighted sum of all that it reads."""
        return self.left_factor is not None or (self.is_convolution and not self.is_grouped)

    @property
    def channel_axis(self) -> int | None:
        """Of a layer's result."""
        if self.left_factor or self.is_attention or self.is_channels_last:
            return -1
        return 1 if self.is_convolution else None
