"""ExecuTorch's `llama` operators: attention, its caches, and the other fused steps of a language model.

Generated tests embed these functions' source, so they may use nothing but torch, math and each other.
Attention's tensors are [batch, position, head, feature]. Its kernels ignore `drpout_p`, and so do we.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from inspector.replay.quantized import check_indices, check_result_size, widened


def check_shape(name: str, tensor: torch.Tensor, *shape: int) -> None:
    """Broadcasting would accept shapes that the kernels refuse."""
    if tensor.shape != shape:
        raise ValueError(f"{name} is {list(tensor.shape)}, not {list(shape)}")


def check_positions(start: int, count: int, cache: torch.Tensor) -> None:
    if not 0 <= start <= start + count <= cache.shape[1]:
        raise ValueError(f"{count} positions from {start} do not fit a cache of {cache.shape[1]}")


def update_cache(value: torch.Tensor, cache: torch.Tensor, start_pos: int) -> torch.Tensor:
    """The result is a placeholder, which the kernel leaves unwritten."""
    count = value.shape[1]
    check_shape("value", value, cache.shape[0], count, *cache.shape[2:])
    check_positions(start_pos, count, cache)
    cache[:, start_pos : start_pos + count] = value
    return value.new_zeros(1)


def update_cache_with_indices(
    value: torch.Tensor, cache: torch.Tensor, start_pos: int, indices: torch.Tensor
) -> torch.Tensor:
    """The indices alone say where each token goes. The result is a placeholder."""
    batch, count = indices.shape
    check_shape("value", value, batch, count, *cache.shape[2:])
    check_shape("cache", cache, batch, *cache.shape[1:])
    check_indices(indices, cache.shape[1])
    if value.numel():
        # One token at a time, so that of two with the same index the later stays.
        for token in range(count):
            cache[torch.arange(batch), indices[:, token]] = value[:, token]
    return value.new_zeros(1)


def custom_sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    start_pos: int,
    attn_mask: torch.Tensor | None = None,
    drpout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> torch.Tensor:
    """With a mask, the kernel reads the whole cache. Without one it stops at the last query, causal or not."""
    batch, count, heads, features = query.shape
    _, capacity, key_heads, _ = key.shape
    check_shape("key", key, batch, capacity, key_heads, features)
    check_shape("value", value, *key.shape)
    if not query.numel() or not key.numel() or heads % key_heads:
        raise ValueError(f"a query of {list(query.shape)} cannot attend to keys of {list(key.shape)}")
    if attn_mask is None:
        check_positions(start_pos, count, key)
        key, value = key[:, : start_pos + count], value[:, : start_pos + count]
    elif is_causal or not attn_mask.is_floating_point():
        raise ValueError("attn_mask must be of floats, and cannot go with is_causal")
    else:
        check_shape("attn_mask", attn_mask, count, capacity)

    # Query heads that share a key head become further rows of it, so that the cache is not repeated.
    rows = widened(query).transpose(1, 2).reshape(batch, key_heads, -1, features)
    tokens = torch.arange(count).repeat(heads // key_heads)
    key, value = widened(key).permute(0, 2, 3, 1).contiguous(), widened(value).transpose(1, 2).contiguous()
    blocks = []
    # All the scores at once would take memory in the square of the length.
    for block, block_tokens in zip(torch.split(rows, 64, dim=2), torch.split(tokens, 64), strict=True):
        scores = block @ key * (1 / math.sqrt(features) if scale is None else scale)
        if attn_mask is not None:
            scores = scores + attn_mask[block_tokens].to(scores.dtype)
        elif is_causal:
            future = torch.arange(start_pos + count) > start_pos + block_tokens[:, None]
            scores = scores.masked_fill(future, -math.inf)
        blocks.append(scores.softmax(-1) @ value)
    attended = torch.cat(blocks, dim=2).reshape(batch, heads, count, features)
    return attended.transpose(1, 2).contiguous().to(query.dtype)


def sdpa_with_kv_cache(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    start_pos: int,
    seq_len: int,
    **options: Any,
) -> torch.Tensor:
    """`seq_len` is only checked: the tensors' own lengths say how much is written and read."""
    check_positions(start_pos, seq_len, key_cache)
    update_cache(key, key_cache, start_pos)
    update_cache(value, value_cache, start_pos)
    return custom_sdpa(query, key_cache, value_cache, start_pos, **options)


def dequantize_tokens(
    levels: torch.Tensor, scales: torch.Tensor | None, zero_points: torch.Tensor | None
) -> torch.Tensor:
    if scales is None or zero_points is None:
        raise ValueError("quantized attention needs scales and zero points for query, key and value")
    check_shape("a tensor of scales", scales, *levels.shape[:-1], 1)
    check_shape("a tensor of zero points", zero_points, *scales.shape)
    return (widened(levels) - zero_points) * scales


def custom_quantized_sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    start_pos: int,
    q_zero_points: torch.Tensor | None = None,
    q_scales: torch.Tensor | None = None,
    k_zero_points: torch.Tensor | None = None,
    k_scales: torch.Tensor | None = None,
    v_zero_points: torch.Tensor | None = None,
    v_scales: torch.Tensor | None = None,
    is_seq_at_dim_2: bool = False,
    **options: Any,
) -> torch.Tensor:
    """Only the inputs are quantized: the kernel keeps the scores and the result in float32."""
    position_dim = 2 if is_seq_at_dim_2 else 1
    query = dequantize_tokens(query, q_scales, q_zero_points).transpose(1, position_dim)
    key = dequantize_tokens(key, k_scales, k_zero_points).transpose(1, position_dim)
    value = dequantize_tokens(value, v_scales, v_zero_points).transpose(1, position_dim)
    return custom_sdpa(query, key, value, start_pos, **options).transpose(1, position_dim).contiguous()


def hadamard_28() -> torch.Tensor:
    """Williamson's construction, from four 7 x 7 circulants: +1 on the diagonal and at one distance from it."""
    offset = (torch.arange(7)[:, None] - torch.arange(7)).abs()
    distance = torch.minimum(offset, 7 - offset)
    a, b, c, d = (torch.where((distance == 0) | (distance == chosen), 1.0, -1.0) for chosen in range(4))
    blocks = [[a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a]]
    return torch.cat([torch.cat(row, dim=1) for row in blocks])


def fast_hadamard_transform(mat: torch.Tensor) -> torch.Tensor:
    """Along the last dimension, of 2^n or 28 * 2^n. The kernel normalizes for the 2^n, but not for the 28."""
    if not mat.ndim or not mat.numel():
        return mat.clone()
    width = mat.shape[-1]
    length = width if width % 28 else width // 28
    if length.bit_count() != 1:
        raise ValueError(f"the last dimension is {width}, neither a power of two nor 28 times one")
    values = widened(mat)
    for stage in range(length.bit_length() - 1):
        first, second = values.reshape(-1, 2, 1 << stage).unbind(1)
        values = torch.stack([first + second, first - second], dim=1)
    values = values / math.sqrt(length)
    if length != width:
        values = hadamard_28().to(values.dtype) @ values.reshape(-1, 28, length)
    return values.reshape(mat.shape).to(mat.dtype)


def gated_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Linear attention over [batch, head, position, feature]. Returns the output and the final state.

    The state maps keys to values. Each token fades it, then moves what it holds for the key towards the value.
    """
    batch, heads, count, key_features = query.shape
    _, key_heads, _, value_features = value.shape
    check_shape("key", key, batch, key_heads, count, key_features)
    check_shape("value", value, batch, key_heads, count, value_features)
    check_shape("decay", decay, *(key.shape if decay.ndim == 4 else key.shape[:3]))
    check_shape("beta", beta, batch, key_heads, count)
    check_shape("initial_state", initial_state, batch, key_heads, key_features, value_features)
    if not initial_state.numel() or heads % key_heads:
        raise ValueError(f"a query of {list(query.shape)} cannot read a state of {list(initial_state.shape)}")
    check_result_size(batch, heads, count, value_features)

    queries = widened(query).reshape(batch, key_heads, heads // key_heads, count, key_features)
    state = widened(initial_state).clone()
    output = state.new_zeros(batch, key_heads, heads // key_heads, count, value_features)
    for token in range(count):
        address = widened(key[:, :, token, None])
        state = state * decay[:, :, token].reshape(batch, key_heads, -1, 1)
        correction = (value[:, :, token, None] - address @ state) * beta[:, :, token, None, None]
        state = state + address.mT @ correction
        output[:, :, :, token] = queries[:, :, :, token] @ state
    return output.flatten(1, 2).to(query.dtype), state.to(initial_state.dtype)


def unpack_expert(packed: torch.Tensor, rows: int, columns: int, group_size: int, bits: int) -> torch.Tensor:
    """A [rows, columns] weight, from torchao's "universal" packing.

    After the header comes a record for each 8 rows and each group of columns: the levels, in tiles of
    8 x 8, then 8 float32 scales, then 8 int32 sums that we do not need.
    """
    if bits not in (4, 8) or min(rows, columns, group_size) < 1 or group_size % 16 or columns % group_size:
        raise ValueError(f"no packing has {[rows, columns]} weights of {bits} bits in groups of {group_size}")
    header_bytes, level_bytes = 64, group_size * bits
    bands, groups = math.ceil(rows / 8), columns // group_size
    size = header_bytes + bands * groups * (level_bytes + 32 + 32)
    if packed.dtype != torch.uint8 or packed.ndim != 1 or len(packed) < size:
        raise ValueError(f"an expert's weight needs {size} bytes, found {list(packed.shape)} of {packed.dtype}")
    # Other layouts exist for Arm. Read as this one, they would give plausible but wrong weights.
    _magic, layout, *parameters = packed[:header_bytes].clone().view(torch.int32).tolist()
    if layout != 1 or parameters[:6] != [bits, 0, 0, 8, 16, 2]:  # no zero points, no bias, then the tiling
        raise ValueError("an expert's weight is not in torchao's universal packing of 8 x 16 tiles")

    records = packed[header_bytes:size].reshape(bands, groups, -1)
    scales = records[..., level_bytes : level_bytes + 32].flatten().clone().view(torch.float32)
    if bits == 8:
        levels = records[..., :level_bytes].view(torch.int8)
    else:
        # 16 bytes hold 16 levels in their low halves, and the next 16 in their high halves.
        pairs = records[..., :level_bytes].reshape(-1, 16)
        levels = torch.cat([pairs & 15, pairs >> 4], dim=1).to(torch.int8) - 8
    tiles = levels.reshape(bands, groups, -1, 8, 8) * scales.reshape(bands, groups, 1, 8, 1)
    return tiles.permute(0, 3, 1, 2, 4).reshape(-1, columns)[:rows]


def route_tokens(
    logits: torch.Tensor, bias: torch.Tensor, count: int, score_func: str, route_scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's experts, and their shares. The bias sways the choice only; a tie goes to the first expert."""
    if score_func not in ("sigmoid", "softmax") or not 0 < count <= logits.shape[1]:
        raise ValueError(f"cannot choose {count} of {logits.shape[1]} experts by {score_func!r}")
    scores = logits.sigmoid() if score_func == "sigmoid" else logits
    ranking = scores
    if bias.numel():
        check_shape("expert_bias", bias, logits.shape[1])
        ranking = scores + bias
    chosen = ranking.argsort(dim=1, descending=True, stable=True)[:, :count]
    scores = scores.gather(1, chosen)
    if score_func == "softmax":
        return chosen, scores.softmax(1)
    total = scores.sum(1, keepdim=True).clamp(min=torch.finfo(torch.float32).smallest_normal)
    return chosen, scores / total * route_scale


def quantized_moe_ffn(
    x: torch.Tensor,
    gate_weight: torch.Tensor,
    expert_bias: torch.Tensor,
    packed_w13: torch.Tensor,
    packed_w2: torch.Tensor,
    num_activated_experts: int,
    num_experts: int,
    hidden_dim: int,
    dim: int,
    group_size: int,
    weight_nbit: int,
    score_func: str,
    route_scale: float,
) -> torch.Tensor:
    """A mixture of SwiGLU experts, as the portable kernel has it. The Arm kernel also rounds activations to int8."""
    check_shape("x", x, len(x), dim)
    check_shape("gate_weight", gate_weight, num_experts, dim)
    check_shape("packed_w13", packed_w13, num_experts, packed_w13.shape[-1])
    check_shape("packed_w2", packed_w2, num_experts, packed_w2.shape[-1])
    check_result_size(len(x), max(num_experts, 2 * hidden_dim))
    inputs = widened(x)
    logits = inputs @ gate_weight.to(inputs.dtype).T
    chosen, shares = route_tokens(logits, expert_bias, num_activated_experts, score_func, route_scale)
    output = torch.zeros_like(inputs)
    for expert in chosen.flatten().bincount().nonzero().flatten().tolist():
        tokens, ranks = torch.where(chosen == expert)
        up = unpack_expert(packed_w13[expert], 2 * hidden_dim, dim, group_size, weight_nbit).to(inputs.dtype)
        down = unpack_expert(packed_w2[expert], dim, hidden_dim, group_size, weight_nbit).to(inputs.dtype)
        gate, hidden = (inputs[tokens] @ up.T).chunk(2, dim=1)
        output[tokens] += (torch.nn.functional.silu(gate) * hidden) @ down.T * shares[tokens, ranks, None]
    return output.to(x.dtype)


def fallback(input: torch.Tensor) -> torch.Tensor:
    """It only marks where a model is cut into shards."""
    return input


OPERATORS: dict[str, Callable[..., Any]] = {
    "llama.channelwise_gated_delta_rule.default": gated_delta_rule,
    "llama.custom_quantized_sdpa.default": custom_quantized_sdpa,
    "llama.custom_sdpa.default": custom_sdpa,
    "llama.fallback.default": fallback,
    "llama.fast_hadamard_transform.default": fast_hadamard_transform,
    "llama.gated_delta_rule.default": gated_delta_rule,
    "llama.quantized_moe_ffn.default": quantized_moe_ffn,
    "llama.sdpa_with_kv_cache.default": sdpa_with_kv_cache,
    "llama.update_cache.default": update_cache,
    "llama.update_cache_with_indices.default": update_cache_with_indices,
}
