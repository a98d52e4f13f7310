"""What the analyses need to know of ATen's operators. It serves the edge dialect's alike."""

from dataclasses import replace
from functools import cache
from typing import Any

from inspector.ir.graph import Node, family_of
from inspector.ir.op_info import CHOOSE_QPARAMS, DEQUANTIZE, QUANTIZE, Grid, Indices, IntegerRule, OpInfo, Variance

_MOVES = """
    alias as_strided cat clone _clone_dim_order constant_pad_nd contiguous copy detach diagonal embedding expand flatten
    flip gather index index_copy index_select lift_fresh narrow permute pixel_shuffle pixel_unshuffle reflection_pad1d
    reflection_pad2d reflection_pad3d repeat replication_pad1d replication_pad2d replication_pad3d reshape roll select
    select_scatter slice slice_scatter split split_with_sizes squeeze stack t to _to _to_dim_order transpose tril triu
    unbind unfold unsqueeze update_cache update_cache_with_indices upsample_nearest1d upsample_nearest2d view
    view_as_complex view_as_real
"""
_CHOOSES = """
    abs adaptive_max_pool2d amax amin argmax argmin clamp clamp_max clamp_min hardtanh masked_fill max max_pool2d
    max_pool2d_with_indices max_pool3d_with_indices maximum min minimum neg relu sort topk where
"""
_EXACT = frozenset(_MOVES.split() + _CHOOSES.split())
_EXACT_LAYERS = ("pool", "embedding", "upsample", "pad")
_VIEWS = ("view", "reshape", "squeeze", "unsqueeze", "alias", "clone", "_clone_dim_order", "detach", "copy")
_CASTS = ("to", "_to_copy", "_to_dim_order_copy")
_FUSABLE = ("batch_norm", "relu", "hardtanh", "clamp", "dropout")
_DRAWS = ("rand", "bernoulli", "normal", "uniform", "multinomial", "exponential", "dropout", "native_dropout")

# torch tags these as pointwise, but a graph must be readable without torch.
_POINTWISE_NAMES = """
    __lshift__ __rshift__ __xor__ _clone_dim_order _conj_physical _to_dim_order_copy abs acos acosh add addcdiv addcmul
    angle asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor ceil celu clamp clamp_max clamp_min clip clone conj_physical copysign cos cosh deg2rad digamma div elu
    eq erf erfc erfinv exp exp2 expm1 float_power floor fmax fmin fmod frac frexp gcd ge gelu gelu_backward gt
    hardshrink hardsigmoid hardtanh heaviside hypot i0 igamma igammac isfinite isinf isnan isneginf isposinf lcm ldexp
    le leaky_relu lerp lgamma log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor
    logit logit_backward lt masked_fill maximum minimum mish mul mvlgamma nan_to_num native_dropout_backward ne neg
    nextafter polygamma positive pow rad2deg reciprocal relu relu6 remainder round rrelu rsqrt rsub selu sgn sigmoid
    sigmoid_backward sign signbit silu silu_backward sin sinc sinh softplus softshrink sqrt square sub tan tanh
    tanh_backward threshold threshold_backward true_divide trunc xlogy
"""
_POINTWISE = frozenset(_POINTWISE_NAMES.split())
# The other overloads of these reduce, or return indices.
_POINTWISE_OVERLOADS = ("max.other", "min.other", "where.self", "where.self_out")
_OTHER_ELEMENTWISE = ("hardswish", "_to_copy")

_APPROXIMATED_NAMES = """
    acos acosh asin asinh atan atan2 atanh celu cos digamma elu erf erfc erfinv expm1 gelu glu hardsigmoid hardswish
    lgamma log log10 log1p log2 log_sigmoid logaddexp logit mish selu sigmoid silu sin sinc sinh softplus tan tanh
"""
_APPROXIMATED = frozenset(_APPROXIMATED_NAMES.split())

_STEPS = ("round", "floor", "ceil", "trunc", "sign", "lt", "le", "gt", "ge", "eq", "ne")
_DIVIDING_STEPS = ("floor_divide", "remainder", "fmod")
_INTEGER_RULES = {
    **dict.fromkeys(("div", "floor_divide"), IntegerRule.QUOTIENT),
    **dict.fromkeys(("remainder", "fmod"), IntegerRule.REMAINDER),
    **dict.fromkeys(("round", "floor", "ceil", "trunc", "_to_copy", "_to_dim_order_copy"), IntegerRule.ROUNDING),
}
_QUANTIZER_PREFIXES = {"quantize_": QUANTIZE, "dequantize_": DEQUANTIZE, "choose_qparams": CHOOSE_QPARAMS}

_LEFT_FACTORS = {"linear": "input", "addmm": "mat1", "baddbmm": "batch1", "mm": "self", "bmm": "self", "matmul": "self"}
_LEFT_FACTORS |= {"mixed_linear": "input", "mixed_mm": "input"}
_CONVOLUTIONS = ("convolution", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d")
_SOFTMAXES = ("_softmax", "_log_softmax", "_safe_softmax", "softmax", "log_softmax")
_RANKINGS = ("max", "min", "topk", "sort", "kthvalue", "median")

_FILLS = ("where", "masked_fill")
_FILL_VALUES = {"full": "fill_value", "full_like": "fill_value", "scalar_tensor": "s"}
# A mask is scaled, shifted, cast and moved about on its way, as in (1 - keep) * -10000.
_MASK_CARRIERS = ("add", "sub", "rsub", "mul", "div", "log", *_FILL_VALUES)


def described(node: Node) -> Node:
    """The node with its `info` set from its operator and arguments, which must have their names in the schema."""
    info = operator_facts(node.op)
    facts: dict[str, Any] = {
        "rounds_before_step": info.rounds_before_step or node.argument("rounding_mode") is not None,
        "is_grouped": info.is_convolution and node.argument("groups", 1) != 1,
        "summed_axis": node.argument("dim") if info.is_softmax or node.family == "cumsum" else None,
        "is_dropout": info.is_dropout and not _drops(node),
        "is_fusable": info.is_fusable and not _drops(node),
        "grid": _grid(node) if info.quantizer_role else None,
        "indices": _indices(node),
        "variance": _variance(node),
    }
    # Most nodes have none of these, and so share one description.
    found = {name: fact for name, fact in facts.items() if fact != getattr(info, name)}
    return replace(node, info=replace(info, **found) if found else info)


@cache
def operator_facts(op: str) -> OpInfo:
    """All that follows from an operator's name alone."""
    family = family_of(op)
    functional = family.removesuffix("_")  # of an in-place form
    role = next((role for prefix, role in _QUANTIZER_PREFIXES.items() if family.startswith(prefix)), None)
    is_exact = functional in _EXACT or functional.removesuffix("_copy") in _EXACT
    is_fusable = any(name in family for name in _FUSABLE)
    is_pointwise = _is_pointwise(op)
    is_attention = "sdpa" in family or functional == "scaled_dot_product_attention"
    rounds_before_step = role == QUANTIZE or functional in _DIVIDING_STEPS
    return OpInfo(
        alias=family.lstrip("_").removeprefix("native_").removesuffix("_legit_no_training"),
        is_exact=is_exact,
        only_moves=is_exact and not is_fusable and not any(name in family for name in _EXACT_LAYERS),
        chooses=functional in _CHOOSES.split(),
        is_view=functional.removesuffix("_copy") in _VIEWS,
        is_assignment=functional == "copy",
        is_cast=family in _CASTS,
        is_elementwise=is_pointwise or family in _OTHER_ELEMENTWISE or op.endswith("quantize_per_tensor.default"),
        is_approximated=functional in _APPROXIMATED or functional in _SOFTMAXES,
        cancels_one=functional == "erf",
        may_work_in_place=is_pointwise or family.startswith(("index_put", "copy")),
        is_fusable=is_fusable,
        is_dropout=functional == "dropout",
        may_draw=family.startswith(_DRAWS),
        looked_up="indices" if family.startswith("embedding") else None,
        integer_rule=_INTEGER_RULES.get(family),
        is_step=rounds_before_step or functional in _STEPS,
        rounds_before_step=rounds_before_step,
        is_quantized=role is not None or op.startswith("quantized_decomposed."),
        quantizer_role=role,
        left_factor=_LEFT_FACTORS.get(functional),
        filters="weight" if functional in _CONVOLUTIONS else None,
        sums_several_axes=is_attention or family.startswith("_fft"),
        is_softmax=functional in _SOFTMAXES,
        is_attention=is_attention,
        mask="attn_mask" if is_attention else None,
        is_addition=family in ("add", "sub"),
        is_fill=family in _FILLS,
        fill_value=_FILL_VALUES.get(family),
        carries_mask=is_exact or family in _MASK_CARRIERS,
    )


def _is_pointwise(op: str) -> bool:
    namespace, _, name = op.partition(".")
    if namespace not in ("aten", "dim_order_ops"):
        return False
    family = family_of(op)
    return family in _POINTWISE or family.removesuffix("_") in _POINTWISE or name in _POINTWISE_OVERLOADS


def _drops(node: Node) -> bool:
    """Whether it is a dropout that is on, and so no mere copy."""
    return "dropout" in node.family and bool(node.argument("train") and node.argument("p"))


def _grid(node: Node) -> Grid | None:
    scale = node.argument("scale")
    if not isinstance(scale, int | float):
        return None
    return Grid(scale, node.argument("zero_point"), node.argument("quant_min"), node.argument("quant_max"))


def _indices(node: Node) -> Indices | None:
    if "pool" in node.family:
        return Indices(output=1, plane_rank=3 if "3d" in node.family else 2)
    if node.family in ("argmax", "argmin"):
        return Indices(output=0, axis=node.argument("dim"))
    if node.family in _RANKINGS:
        return Indices(output=1, axis=node.argument("dim", -1))
    return None


def _variance(node: Node) -> Variance | None:
    match node.family, node.argument("normalized_shape", node.argument("dim")):
        case "native_layer_norm" | "layer_norm", list(shape):
            return Variance(axes=tuple(range(-len(shape), 0)))
        case "native_group_norm" | "group_norm", _:
            return Variance(groups=node.argument("group", node.argument("num_groups")))
        case "_native_batch_norm_legit", _:
            return Variance(by_channel=True)
        case "var" | "var_mean" | "std", list(axes):
            return Variance(axes=tuple(axes))
        case "var" | "var_mean" | "std", None:
            return Variance()
    return None
