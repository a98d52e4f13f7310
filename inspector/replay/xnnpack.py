"""Where XNNPACK computes something else than the graph says, the replay does what XNNPACK does.

A dynamically quantized graph chooses one scale a tensor. XNNPACK chooses one a row (for a convolution,
one a batch item), over the whole int8 range. A tolerance wide enough for that difference would hide faults.

Generated tests embed the three functions' source, so they may use nothing but torch.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from inspector.formats.graph import Graph, Node
from inspector.replay.operators import Implementation


def implementations(graph: Graph, nodes: Iterable[Node]) -> dict[Node, Implementation]:
    """Replacements for some of one delegate's `nodes`."""
    replaced: dict[Node, Implementation] = {}
    for node in nodes:
        if node.op != "quantized_decomposed.choose_qparams.tensor":
            continue
        users = graph.consumers.get(node.outputs[0], [])
        layers = [layer for user in users for layer in graph.consumers.get(user.outputs[0], [])]
        replaced[node] = partial(choose_by_row, per_item=any(layer.family == "convolution" for layer in layers))
        for user in users:
            replaced[user] = quantize_by_row if user.family.startswith("quantize") else dequantize_by_row
    return replaced


def choose_by_row(input: torch.Tensor, per_item: bool, **_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    dims = tuple(range(1, input.ndim)) if per_item else -1
    low, high = input.amin(dims, keepdim=True).clamp(max=0), input.amax(dims, keepdim=True).clamp(min=0)
    steps_per_unit = torch.where(low == high, 1.0, torch.full_like(low, 255) / (high - low))
    low, high = low * steps_per_unit, high * steps_per_unit
    zero_point = torch.where(low + high > 1, -128 - low, 127 - high)
    return 1 / steps_per_unit, zero_point.clamp(-128, 127).round()


def quantize_by_row(input: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, **_: Any) -> torch.Tensor:
    return ((input / scale).round() + zero_point).clamp(-128, 127).to(torch.int8)


def dequantize_by_row(input: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, **_: Any) -> torch.Tensor:
    return (input - zero_point) * scale
