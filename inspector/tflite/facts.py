"""What the analyses need to know of LiteRT's operators."""

from dataclasses import replace
from functools import cache

from inspector.ir.graph import Node
from inspector.ir.op_info import DEQUANTIZE, QUANTIZE, Grid, Indices, IntegerRule, OpInfo
from inspector.tflite.nodes import AXIS, CALLERS, IS_CUSTOM, IS_HYBRID, STORED_AS, TO_INTEGERS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VIEWS = _names("EXPAND_DIMS RESHAPE SQUEEZE")
_MOVES = _VIEWS | _names("""
    BATCH_TO_SPACE_ND BITCAST BROADCAST_ARGS BROADCAST_TO CAST CONCATENATION DENSIFY DEPTH_TO_SPACE DEQUANTIZE DILATE
    DYNAMIC_UPDATE_SLICE FILL GATHER_ND MATRIX_DIAG MATRIX_SET_DIAG PACK RANK REVERSE_SEQUENCE REVERSE_V2 SHAPE SLICE
    SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V STABLEHLO_GATHER STABLEHLO_PAD STRIDED_SLICE TILE TRANSPOSE UNPACK
    ZEROS_LIKE
""")  # fmt: skip
_FILLS = _names("SELECT SELECT_V2")
_FUSABLE = _names("RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1")
_LOOKUPS = {"EMBEDDING_LOOKUP": "0", "GATHER": "1"}
_CHOOSES = _FILLS | _FUSABLE | _names("""
    ABS ARG_MAX ARG_MIN EMBEDDING_LOOKUP GATHER MAXIMUM MAX_POOL_2D MINIMUM MIRROR_PAD NEG ONE_HOT PAD PADV2 REDUCE_MAX
    REDUCE_MIN RESIZE_NEAREST_NEIGHBOR TOPK_V2 UNIQUE WHERE
""")  # fmt: skip
_DRAWS = _names("MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM")

_APPROXIMATED = _names("ATAN2 COS ELU GELU HARD_SWISH LOG LOGISTIC SIN TANH")
_SOFTMAXES = _names("LOG_SOFTMAX SOFTMAX")
_DIVIDING_STEPS = _names("FAKE_QUANT FLOOR_DIV FLOOR_MOD")
_STEPS = _DIVIDING_STEPS | _names("CEIL EQUAL FLOOR GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL ROUND SIGN")
_ELEMENTWISE = _APPROXIMATED | _STEPS | _FILLS | _FUSABLE | _names("""
    ABS ADD ADD_N CAST DIV EXP LEAKY_RELU MAXIMUM MINIMUM MUL NEG POW PRELU QUANTIZE RSQRT SQRT SQUARE
    SQUARED_DIFFERENCE SUB
""")  # fmt: skip
_INTEGER_RULES = {
    **dict.fromkeys(("DIV", "FLOOR_DIV"), IntegerRule.QUOTIENT),
    "FLOOR_MOD": IntegerRule.REMAINDER,
    **dict.fromkeys(("CAST", "CEIL", "FLOOR", "ROUND"), IntegerRule.ROUNDING),
}

_PRODUCTS = _names("BATCH_MATMUL FULLY_CONNECTED")
_CONVOLUTIONS = _names("CONV_2D CONV_3D CONV_3D_TRANSPOSE DEPTHWISE_CONV_2D TRANSPOSE_CONV")
_RECURRENT = _names("""
    BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN LSTM RNN SVDF UNIDIRECTIONAL_SEQUENCE_LSTM
    UNIDIRECTIONAL_SEQUENCE_RNN
""")
_COMPOSITES = _RECURRENT | _names("CUMSUM L2_NORMALIZATION LOCAL_RESPONSE_NORMALIZATION RFFT2D")
_MASK_CARRIERS = _names("ADD DIV LOG MUL SUB")
# A 16-bit kernel keeps 15 bits of each multiplier, and works from tables of 512 entries.
_IN_16_BITS = 100
_RANGES = {"int8": (-128, 127), "uint8": (0, 255), "int16": (-(2**15), 2**15 - 1), "int32": (-(2**31), 2**31 - 1)}


def described(node: Node) -> Node:
    """The node with its `info` set from its operator and options."""
    if node.argument(IS_CUSTOM):
        return replace(node, info=OpInfo(is_layer=True, is_channels_last=True))
    if node.argument(STORED_AS):
        return replace(node, info=_conversion_facts(node))
    info = _operator_facts(node.op)
    info = replace(
        info,
        sums_several_axes=info.sums_several_axes or bool(node.argument("adj_x")),
        may_quantize=bool(node.argument(IS_HYBRID)) and (info.is_product or node.op in _RECURRENT),
        quantizes_rows=node.op == "FULLY_CONNECTED",
        indices=_indices(node),
    )
    return replace(node, info=info)


def _conversion_facts(node: Node) -> OpInfo:
    """Weights that are stored in float16 are converted too, but exactly."""
    stored_as, scale, rounds = node.argument(STORED_AS), node.argument("scale"), node.op == TO_INTEGERS
    has_grid = isinstance(scale, float) and stored_as in _RANGES
    return OpInfo(
        is_channels_last=True,
        is_exact=scale is None,
        is_elementwise=True,
        is_step=rounds,
        rounds_before_step=rounds,
        is_quantized=scale is not None,
        coarseness=_IN_16_BITS if stored_as == "int16" else 1,
        quantizer_role=QUANTIZE if rounds else DEQUANTIZE,
        grid=Grid(scale, node.argument("zero_point"), *_RANGES[stored_as]) if has_grid else None,
    )


@cache
def _operator_facts(op: str) -> OpInfo:
    is_exact = op in _MOVES | _CHOOSES
    is_whole_graph = op.startswith(CALLERS) and not is_exact
    return OpInfo(
        is_layer=True,
        is_channels_last=True,
        is_exact=is_exact,
        only_moves=op in _MOVES,
        is_view=op in _VIEWS,
        is_cast=op == "CAST",
        is_elementwise=op in _ELEMENTWISE,
        is_approximated=op in _APPROXIMATED | _SOFTMAXES | _RECURRENT or is_whole_graph,
        is_fourier=op == "RFFT2D",
        is_fusable=op in _FUSABLE,
        may_draw=op in _DRAWS,
        divisor="1" if op == "DIV" else None,
        settings=("0", "1", "2") if op == "RANGE" else (),
        looked_up=_LOOKUPS.get(op),
        integer_rule=_INTEGER_RULES.get(op),
        is_step=op in _STEPS,
        rounds_before_step=op in _DIVIDING_STEPS,
        # Only the integer kernels of products keep their sums whole until the end.
        is_tabulated=op not in _PRODUCTS | _CONVOLUTIONS,
        left_factor="0" if op in _PRODUCTS else None,
        filters="1" if op in _CONVOLUTIONS else None,
        is_grouped=op == "DEPTHWISE_CONV_2D",
        summed_axis=-1 if op in _SOFTMAXES else None,
        sums_several_axes=op in _COMPOSITES or is_whole_graph,
        is_softmax=op in _SOFTMAXES,
        is_addition=op in ("ADD", "SUB"),
        is_fill=op in _FILLS,
        fill_value="1" if op == "FILL" else None,
        carries_mask=is_exact or op in _MASK_CARRIERS,
    )


def _indices(node: Node) -> Indices | None:
    if node.op in ("ARG_MAX", "ARG_MIN") and isinstance(axis := node.argument(AXIS), int):
        return Indices(output=0, axis=axis)
    return Indices(output=1, axis=-1) if node.op == "TOPK_V2" else None
