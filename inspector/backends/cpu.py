"""ExecuTorch's own kernels, where they compute something else than torch's.

Generated tests embed the replacements' source, so they may use nothing but their arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

from inspector.backends.backend import Backend
from inspector.ir.graph import Graph, Node
from inspector.ir.trace import CPU

# The ATen operators for which the portable library of ExecuTorch 1.5 has a kernel.
_KERNELS = """
    _adaptive_avg_pool2d _cdist_forward _conj_physical _fft_c2r _fft_r2c _local_scalar_dense _log_softmax
    _native_batch_norm_legit _native_batch_norm_legit_no_training _pdist_forward _softmax _to_copy
    _upsample_bilinear2d_aa abs acos acosh add addmm alias_copy amax amin any arange argmax argmin as_strided_copy asin
    asinh atan atan2 atanh avg_pool2d bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor bmm cat ceil clamp clone constant_pad_nd convolution convolution_backward copy copy_ cos cosh cumsum
    detach_copy diagonal_copy div elu embedding empty eq erf exp expand_copy expm1 fill flip floor floor_divide fmod
    full full_like gather ge gelu glu grid_sampler_2d gt hardtanh index index_put index_put_ index_select isinf isnan le
    leaky_relu lift_fresh_copy linear log log10 log1p log2 logical_and logical_not logical_or logical_xor logit lt
    masked_fill masked_scatter masked_select max max_pool2d_with_indices max_pool2d_with_indices_backward maximum mean
    min minimum mm mul narrow_copy native_dropout native_group_norm native_layer_norm ne neg nonzero ones permute_copy
    pixel_shuffle pixel_unshuffle pow prod rand randn reciprocal reflection_pad1d reflection_pad2d reflection_pad3d relu
    remainder repeat repeat_interleave replication_pad1d replication_pad2d replication_pad3d roll round rsqrt rsub
    scalar_tensor scatter scatter_add select_copy select_scatter sigmoid sign sin sinh slice_copy slice_scatter
    split_copy split_with_sizes_copy sqrt squeeze_copy stack sub sum sym_numel sym_size t_copy tan tanh topk
    transpose_copy tril trunc unbind_copy unfold_copy unsqueeze_copy upsample_bilinear2d upsample_nearest2d var var_mean
    view_as_real_copy view_copy where zeros
"""
KERNELS = frozenset(_KERNELS.split())


def _replacements(graph: Graph, nodes: Sequence[Node], events: list[str]) -> dict[str, Callable[..., Any]]:
    return {node.name: choose_by_token for node in nodes if node.family == "choose_qparams_per_token_asymmetric"}


def choose_by_token(input: Any, **_: Any) -> tuple[Any, Any]:
    """The kernel has a higher floor for a scale than torch has, and a scale of its own for a token of zeros."""
    low, high = input.amin(-1, keepdim=True).clamp(max=0), input.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 255).where(high > low, 0.1)
    zero_point = (-128 - low / scale).where((low + high) / scale > 1, 127 - high / scale)
    return scale.clamp(min=6.1e-5).double(), zero_point.clamp(-128, 127).round().long()


BACKEND = Backend(CPU, replacements=_replacements)
