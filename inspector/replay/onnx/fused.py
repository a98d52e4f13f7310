"""The float operators that ONNX Runtime's optimizers make, written from their documented meaning."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from inspector.replay.onnx.windows import conv

Optional = Tensor | None

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda x: x,
    "Clip": torch.clamp,
    "HardSigmoid": lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "LeakyRelu": functional.leaky_relu,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
}


def plus(x: Tensor, *others: Optional) -> Tensor:
    for other in others:
        x = x if other is None else x + other
    return x


def _fused_conv(
    x: Tensor,
    w: Tensor,
    b: Optional = None,
    residual: Optional = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **sliding: Any,
) -> Tensor:
    return _ACTIVATIONS[activation](plus(conv(x, w, b, **sliding), residual), *activation_params)


def product(a: Tensor, b: Tensor, *, alpha: float = 1, transA: int = 0, transB: int = 0, **batches: int) -> Tensor:
    if any(batches.values()):
        raise NotImplementedError("transposed batches")
    return alpha * ((a.mT if transA else a) @ (b.mT if transB else b))


def _fused_gemm(
    a: Tensor, b: Tensor, c: Optional = None, *, activation: str, beta: float = 1, **options: Any
) -> Tensor:
    return _ACTIVATIONS[activation](plus(product(a, b, **options), None if c is None else beta * c))


def _rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> list[Tensor]:
    inverse = (x.square().mean(list(range(axis % x.ndim, x.ndim)), keepdim=True) + epsilon).rsqrt()
    return [x * inverse * scale, inverse]


def _skip_layer_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Optional = None, bias: Optional = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = plus(x, skip, bias)
    return [*torch.native_layer_norm(total, total.shape[-1:], gamma, beta, epsilon), total]


def _skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Optional = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    normed, inverse = _rms_norm(total := plus(x, skip, bias), gamma, epsilon=epsilon)
    return [normed, torch.zeros_like(inverse), inverse, total]


def _embed_layer_norm(
    ids: Tensor,
    segment_ids: Optional,
    words: Tensor,
    positions: Tensor,
    segments: Optional,
    gamma: Tensor,
    beta: Tensor,
    mask: Optional = None,
    position_ids: Optional = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    position_ids = torch.arange(ids.shape[1]) if position_ids is None else position_ids
    total = plus(words[ids], positions[position_ids], None if segments is None else segments[segment_ids])
    lengths = torch.zeros(len(ids)) if mask is None else (mask == 1).sum(1)
    return [functional.layer_norm(total, total.shape[-1:], gamma, beta, epsilon), lengths.int(), total]


def _heads(x: Tensor, count: int) -> Tensor:
    """As [batch, head, token, width], which a tensor of four axes is already."""
    return x if x.ndim == 4 else torch.unflatten(x, -1, (count, -1)).transpose(1, 2)


def _after(past: Optional, new: Tensor) -> Tensor:
    return new if past is None else torch.cat([past, new], 2)


def _kept_keys(mask: Tensor, batch: int, keys: int) -> Tensor:
    """A mask has lengths, or ends and then starts, or a truth value for each key or for each pair."""
    if mask.ndim == 1 and len(mask) in (batch, 2 * batch):
        ends, starts = mask.chunk(2) if len(mask) > batch else (mask, torch.zeros_like(mask))
        mask = (torch.arange(keys) < ends[:, None]) & (torch.arange(keys) >= starts[:, None])
    if mask.ndim not in (2, 3):
        raise NotImplementedError("this kind of mask")
    return mask.view(batch, 1, -1, keys) > 0


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Optional = None,
    bias: Optional = None,
    *,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    local_window_size: int = -1,
    softcap: float = 0,
) -> Tensor:
    key, value = (one.repeat_interleave(query.shape[1] // one.shape[1], 1) for one in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    scores = plus((scores / softcap).tanh() * softcap if softcap else scores, bias)
    queries, keys = scores.shape[-2:]
    if mask is not None:
        scores = scores + torch.where(_kept_keys(mask, len(query), keys), 0, mask_filter_value)
    if unidirectional:
        distances = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        is_hidden = (distances < 0) | (distances >= (local_window_size if local_window_size > 0 else keys))
        scores = scores.masked_fill(is_hidden, -math.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)


def projected_attention(
    projected: Tensor,
    mask: Optional = None,
    past: Optional = None,
    bias: Optional = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **options: Any,
) -> list[Tensor]:
    parts = projected.split_with_sizes(qkv_hidden_sizes, -1) if qkv_hidden_sizes else projected.chunk(3, -1)
    query, key, value = (_heads(part, num_heads) for part in parts)
    if past is not None:
        key, value = _after(past[0], key), _after(past[1], value)
    present = [torch.stack([key, value])] if key.shape == value.shape else []
    return [_attend(query, key, value, mask, bias, **options), *present]


def _attention(x: Tensor, weights: Tensor, bias: Optional = None, *rest: Optional, **options: Any) -> list[Tensor]:
    return projected_attention(plus(x @ weights, bias), *rest, **options)


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    biases: Optional = None,
    mask: Optional = None,
    bias: Optional = None,
    past_key: Optional = None,
    past_value: Optional = None,
    *,
    num_heads: int,
    **options: Any,
) -> list[Tensor]:
    if biases is not None:
        width = query.shape[-1]
        query = query + biases[:width]
        if key.ndim == 3:
            key, value = key + biases[width : 2 * width], value + biases[2 * width :]
    key, value = _after(past_key, _heads(key, num_heads)), _after(past_value, _heads(value, num_heads))
    return [_attend(_heads(query, num_heads), key, value, mask, bias, **options), key, value]


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` is split into heads. What lies beyond twice the tables' width is not turned."""
    cos, sin, width = cos[positions][:, None], sin[positions][:, None], 2 * cos.shape[-1]
    first, second = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, -1)
    pair = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([torch.stack(pair, -1 if interleaved else -2).flatten(-2), x[..., width:]], -1)


def _rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    if positions.ndim < 2:  # the first token's
        positions = positions + torch.arange(heads.shape[2])[None]
    turned = _rotated(heads, positions, cos, sin, interleaved)
    return turned if x.ndim == 4 else turned.transpose(1, 2).flatten(2)


def _group_query_attention(
    query: Tensor,
    key: Optional,
    value: Optional,
    past_key: Optional,
    past_value: Optional,
    last_positions: Tensor,
    total: Tensor,
    cos: Optional = None,
    sin: Optional = None,
    *absent: Optional,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    **options: Any,
) -> list[Tensor]:
    tokens, past = query.shape[1], 0 if past_key is None else past_key.shape[2]
    if any(one is not None for one in absent) or (last_positions + 1 != total).any() or past + tokens != total:
        raise NotImplementedError("padding, or a cache of fixed size")
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = _heads(query, sum(counts)).split_with_sizes(counts, 1)
    query, key, value = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    if do_rotary and cos is not None and sin is not None:
        positions = torch.arange(past, past + tokens)[None]
        query, key = (_rotated(one, positions, cos, sin, rotary_interleaved) for one in (query, key))
    key, value = _after(past_key, key), _after(past_value, value)
    return [_attend(query, key, value, unidirectional=1, **options), key, value]


OPERATORS: dict[str, Callable[..., Any]] = {
    "SimplifiedLayerNormalization": _rms_norm,  # ONNX Runtime puts it in the default domain
    "com.microsoft::Attention": _attention,
    "com.microsoft::BiasGelu": lambda x, bias: functional.gelu(x + bias),
    "com.microsoft::EmbedLayerNormalization": _embed_layer_norm,
    "com.microsoft::FastGelu": lambda x, bias=None: functional.gelu(plus(x, bias), approximate="tanh"),
    "com.microsoft::FusedConv": _fused_conv,
    "com.microsoft::FusedGemm": _fused_gemm,
    "com.microsoft::FusedMatMul": product,
    "com.microsoft::Gelu": lambda x: functional.gelu(x),
    "com.microsoft::GroupQueryAttention": _group_query_attention,
    "com.microsoft::MultiHeadAttention": _multi_head_attention,
    "com.microsoft::QuickGelu": lambda x, alpha=1.702: x * (alpha * x).sigmoid(),
    "com.microsoft::RotaryEmbedding": _rotary_embedding,
    "com.microsoft::SkipLayerNormalization": _skip_layer_norm,
    "com.microsoft::SkipSimplifiedLayerNormalization": _skip_rms_norm,
}
