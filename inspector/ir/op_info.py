"""What the analyses need to know of an operator. It serves ATen's operators and the edge dialect's alike."""

from dataclasses import dataclass
from functools import cache

QUANTIZE, DEQUANTIZE, CHOOSE_QPARAMS = "quantize_", "dequantize_", "choose_qparams"  # how their names start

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
_VIEWS = ("view", "reshape", "squeeze", "unsqueeze", "alias", "clone", "_clone_dim_order", "detach", "copy")
_STEPS = ("round", "floor", "ceil", "trunc", "sign", "lt", "le", "gt", "ge", "eq", "ne")
_DIVIDING_STEPS = ("floor_divide", "remainder", "fmod")
_LEFT_FACTORS = {"linear": "input", "addmm": "mat1", "baddbmm": "batch1", "mm": "self", "bmm": "self", "matmul": "self"}
_LEFT_FACTORS |= {"mixed_linear": "input", "mixed_mm": "input"}
_CONVOLUTIONS = ("convolution", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d")
_DRAWS = ("rand", "bernoulli", "normal", "uniform", "multinomial", "exponential", "dropout", "native_dropout")
_FUSABLE = ("batch_norm", "relu", "hardtanh", "clamp", "dropout")
_EXACT_LAYERS = ("pool", "embedding", "upsample", "pad")
_SOFTMAXES = ("_softmax", "_log_softmax", "_safe_softmax", "softmax", "log_softmax")


@dataclass(frozen=True)
class OpInfo:
    is_exact: bool  # it moves or chooses values and computes none
    is_view: bool  # its result has its first argument's elements in their order, so a runtime may run nothing for it
    is_step: bool  # the least change in its first argument can make its result jump
    rounds_before_step: bool  # so it has ties even on exact inputs
    quantizer_role: str | None
    left_factor: str | None  # of a matrix product, the argument whose last dimension it sums over
    is_convolution: bool
    is_softmax: bool
    is_attention: bool
    may_draw: bool  # random numbers
    only_moves: bool  # it is exact and no layer: pooling, lookups and activations are exact too, but are layers
    is_fusable: bool  # backends fuse it into the layer before it
    is_dropout: bool

    @property
    def is_product(self) -> bool:
        """Of matrices, in one form or another."""
        return self.is_convolution or self.left_factor is not None or self.is_attention

    @property
    def channel_axis(self) -> int | None:
        """Of a layer's result."""
        return -1 if self.left_factor else 1 if self.is_convolution else None


@cache
def op_info(family: str) -> OpInfo:
    """`family` is an operator's name without namespace and overload."""
    family = family.removesuffix("_")  # the in-place form
    role = next((role for role in (QUANTIZE, DEQUANTIZE, CHOOSE_QPARAMS) if family.startswith(role)), None)
    rounds_before_step = role == QUANTIZE or family in _DIVIDING_STEPS
    is_exact = family in _EXACT or family.removesuffix("_copy") in _EXACT
    return OpInfo(
        is_exact=is_exact,
        only_moves=is_exact and not any(name in family for name in (*_FUSABLE, *_EXACT_LAYERS)),
        is_fusable=any(name in family for name in _FUSABLE),
        is_dropout=family == "dropout",
        is_view=family.removesuffix("_copy") in _VIEWS,
        is_step=rounds_before_step or family in _STEPS,
        rounds_before_step=rounds_before_step,
        quantizer_role=role,
        left_factor=_LEFT_FACTORS.get(family),
        is_convolution=family in _CONVOLUTIONS,
        is_softmax=family in _SOFTMAXES,
        is_attention="sdpa" in family or family == "scaled_dot_product_attention",
        may_draw=family.startswith(_DRAWS),
    )
