"""What the analyses need to know of ONNX's operators, and of ONNX Runtime's own."""

from dataclasses import replace
from functools import cache

from inspector.ir.graph import Node, family_of
from inspector.ir.op_info import DEQUANTIZE, QUANTIZE, Grid, Indices, IntegerRule, OpInfo, Variance
from inspector.onnx.nodes import GRID, ON_INTEGER_WEIGHTS, domain_and_type, operands


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_KNOWN_DOMAINS = ("", "com.microsoft", "inspector")

_VIEWS = _names("Flatten Identity Reshape Squeeze Unsqueeze")
_CASTS = _names("Cast CastLike")
_MOVES = _VIEWS | _CASTS | _names("""
    CenterCropPad Compress Concat ConcatFromSequence ConstantOfShape DepthToSpace Expand GatherElements GatherND
    ReverseSequence SequenceAt SequenceConstruct SequenceErase SequenceInsert Shape Size Slice SpaceToDepth Split
    SplitToSequence Tile Transpose Trilu Unpack
""")  # fmt: skip
_CHOOSES = _names("""
    Abs ArgMax ArgMin Clip Gather GlobalMaxPool Max MaxPool Min Neg OneHot Pad ReduceMax ReduceMin Relu TopK Unique
    Where
""")
_FUSABLE = _names("BatchNormalization Clip Relu")
_DRAWS = _names("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")

_APPROXIMATED = _names("""
    Acos Acosh Asin Asinh Atan Atanh BiasGelu Celu Cos Elu Erf FastGelu Gelu HardSigmoid HardSwish Log Mish QuickGelu
    Selu Sigmoid Sin Sinh Softplus Swish Tan Tanh
""")
_STEPS = _names("Ceil Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual Round Shrink Sign ThresholdedRelu")
_DIVIDING_STEPS = _names("DynamicQuantizeLinear Mod QuantizeLinear")
_ELEMENTWISE = _APPROXIMATED | _CASTS | (_STEPS - {"Hardmax"}) | _names("""
    Abs Add Clip Cosh Div Exp LeakyRelu Max Mean Min Mod Mul Neg Pow PRelu Reciprocal Relu Softsign Sqrt Sub Sum Where
""")  # fmt: skip
_SOFTMAXES = _names("Softmax LogSoftmax")
_ON_APPROXIMATIONS = _names("BlackmanWindow GRU HammingWindow HannWindow LSTM RNN")
_SETTINGS = {"Range": ("0", "1", "2"), "Resize": ("1", "2"), "Upsample": ("1",)}
_INTEGER_RULES = {
    "Div": IntegerRule.QUOTIENT,
    "Mod": IntegerRule.REMAINDER,
    **dict.fromkeys(("Cast", "Ceil", "Floor", "Round"), IntegerRule.ROUNDING),
}

_ROLES = {"QuantizeLinear": QUANTIZE, "DequantizeLinear": DEQUANTIZE}
_INTEGER_LAYERS = _names("""
    ConvInteger DynamicQuantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul GatherBlockQuantized MatMulBnb4
    MatMulInteger MatMulIntegerToFloat MatMulNBits QAttention QEmbedLayerNormalization QGemm
""")

_PRODUCTS = _names("""
    DynamicQuantizeMatMul FusedGemm FusedMatMul Gemm MatMul MatMulInteger MatMulIntegerToFloat MatMulNBits QGemm
    QLinearMatMul
""")
_FILTERS = {"Conv": "1", "ConvInteger": "1", "ConvTranspose": "1", "FusedConv": "1", "QLinearConv": "3"}
_ATTENTIONS = _names("Attention GroupQueryAttention MultiHeadAttention QAttention")
_LAYER_NORMS = _names("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
# Each of their results is a sum of sums, or goes through several steps.
_COMPOSITES = _names("""
    DFT Einsum EmbedLayerNormalization GRU GroupNormalization InstanceNormalization LSTM MeanVarianceNormalization RNN
    SkipLayerNormalization SkipSimplifiedLayerNormalization STFT CumSum
""")
_MASK_CARRIERS = _names("Add Div Log Mul Sub")
_INT8_ACCURACY = 4  # the accuracy_level at which MatMulNBits may quantize what it reads


def described(node: Node) -> Node:
    """The node with its `info` set from its operator and attributes."""
    info, grid, family = _operator_facts(node.op), node.argument(GRID), node.family
    is_training = family == "Dropout" and any(operands(node)[2:])
    reduces = node.argument("reduction", "none") not in ("none", "max", "min")
    info = replace(
        info,
        is_exact=info.is_exact or (family in ("ScatterElements", "ScatterND") and not reduces),
        may_draw=info.may_draw or is_training,
        is_grouped=info.is_convolution and node.argument("group", 1) != 1,
        summed_axis=node.argument("axis", -1) if info.is_softmax or family in _LAYER_NORMS else None,
        sums_several_axes=info.sums_several_axes or bool(node.argument("transA")),
        grid=Grid(*grid) if grid else None,
        may_quantize=node.argument("accuracy_level") == _INT8_ACCURACY or bool(node.argument(ON_INTEGER_WEIGHTS)),
        indices=_indices(node),
        variance=_variance(node),
    )
    return replace(node, info=info)


@cache
def _operator_facts(op: str) -> OpInfo:
    if domain_and_type(op)[0] not in _KNOWN_DOMAINS:
        return OpInfo(is_layer=True)
    family = family_of(op)
    is_exact, is_requantized = family in _MOVES | _CHOOSES, family.startswith("QLinear") or family == "QGemm"
    return OpInfo(
        is_layer=family not in _ROLES,
        is_exact=is_exact,
        only_moves=family in _MOVES,
        is_view=family in _VIEWS,
        is_cast=family in _CASTS,
        is_elementwise=family in _ELEMENTWISE,
        is_approximated=family in _APPROXIMATED | _SOFTMAXES | _ON_APPROXIMATIONS,
        cancels_one=family in ("Erf", "SoftmaxCrossEntropyLoss"),
        is_fourier=family in ("DFT", "STFT"),
        is_fusable=family in _FUSABLE,
        may_draw=family in _DRAWS,
        divisor={"Div": "1", "Reciprocal": "0"}.get(family),
        settings=_SETTINGS.get(family, ()),
        looked_up="1" if family == "Gather" else None,
        integer_rule=_INTEGER_RULES.get(family),
        is_step=family in _STEPS | _DIVIDING_STEPS,
        rounds_before_step=family in _DIVIDING_STEPS,
        is_quantized=is_requantized or family in _ROLES or family in _INTEGER_LAYERS,
        quantizer_role=_ROLES.get(family),
        is_tabulated=family in ("Softmax", "QLinearSoftmax"),
        requantizes=is_requantized,
        left_factor="0" if family in _PRODUCTS else None,
        filters=_FILTERS.get(family),
        sums_several_axes=family in _ATTENTIONS | _COMPOSITES,
        is_softmax=family in _SOFTMAXES,
        is_attention=family in _ATTENTIONS,
        mask="3" if op == "Attention" else None,
        is_addition=family in ("Add", "Sub"),
        is_fill=family == "Where",
        fill_value="value" if family == "ConstantOfShape" else None,
        carries_mask=is_exact or family in _MASK_CARRIERS,
    )


def _indices(node: Node) -> Indices | None:
    match node.op:
        case "ArgMax" | "ArgMin":
            return Indices(output=0, axis=node.argument("axis", 0), settles_ties=True)
        case "TopK":
            unsorted_by = "sorted" if node.argument("sorted") == 0 else None
            return Indices(output=1, axis=node.argument("axis", -1), unsorted_by=unsorted_by)
        case "MaxPool" if not node.argument("storage_order"):
            return Indices(output=1)
    return None


def _variance(node: Node) -> Variance | None:
    if node.op == "LayerNormalization" and node.argument("axis", -1) < 0:
        return Variance(axes=tuple(range(node.argument("axis", -1), 0)))
    return Variance(groups=node.argument("num_groups")) if node.op == "GroupNormalization" else None
