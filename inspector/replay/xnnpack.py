"""Where XNNPACK computes something else than the graph says, the replay does what XNNPACK does.

A dynamically quantized graph chooses one scale a tensor. XNNPACK chooses one a row (for a convolution,
one a batch item), over the whole int8 range. A tolerance wide enough for that difference would hide faults.

Generated tests embed the replacements' source, so they may use nothing but torch.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch

from inspector.formats.graph import Graph, Node
from inspector.replay.operators import Implementation


def implementations(graph: Graph, nodes: Collection[Node], kernels: list[str]) -> dict[str, Implementation]:
    """Replacements for some of one delegate's `nodes`, by name. `kernels` names what it ran, if that was logged."""
    choosers = {}
    for node in nodes:
        if node.op == "quantized_decomposed.choose_qparams.tensor":
            layers = [layer for user in graph.users(node) for layer in graph.users(user)]
            choosers[node] = [layer for layer in layers if layer.family == "convolution"]
    ran_as_convolutions = sum(name.startswith("Convolution") and "QD8" in name for name in kernels)
    none_rewritten = ran_as_convolutions == sum(map(len, choosers.values()))
    replaced: dict[str, Implementation] = {}
    for node, convolutions in choosers.items():
        by_pixel = not none_rewritten and all(_is_fully_connected(graph, layer) for layer in convolutions)
        replaced[node.name] = partial(
            choose_by_row, row="last" if not convolutions else "pixel" if by_pixel else "item"
        )
        for user in graph.users(node):
            replaced[user.name] = quantize_by_row if user.family.startswith("quantize") else dequantize_by_row
    if not kernels or any("QB4W" in name for name in kernels):
        replaced |= {node.name: dequantize_groups for node in nodes if _is_grouped_4_bit(graph, node)}
    return replaced


def _is_grouped_4_bit(graph: Graph, node: Node) -> bool:
    grouped = node.family in ("dequantize_affine", "dequantize_per_channel_group")
    return grouped and node.inputs[0] in graph.weights and node.argument("quant_max") == 7


def dequantize_groups(input: torch.Tensor, **given: Any) -> torch.Tensor:
    """XNNPACK stores the scale of each group of weights as bfloat16."""
    scale = given["scale"] if "scale" in given else given["scales"]
    zero_point = given.get("zero_point", given.get("zero_points"))
    groups = input.float().reshape(scale.numel(), -1) - (0 if zero_point is None else zero_point.reshape(-1, 1))
    weights: torch.Tensor = (groups * scale.bfloat16().reshape(-1, 1)).reshape(input.shape)
    return weights


def _is_fully_connected(graph: Graph, convolution: Node) -> bool:
    """XNNPACK runs a plain 1x1 convolution as a fully connected layer, whose rows are pixels."""
    window = graph.specs[convolution.argument("weight").name].shape[2:]
    steps = {*window, *convolution.argument("stride"), convolution.argument("groups")}
    return steps == {1} and not any(convolution.argument("padding"))


def choose_by_row(input: torch.Tensor, row: str, **_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    dims = {"last": (-1,), "pixel": (1,), "item": tuple(range(1, input.ndim))}[row]
    low, high = input.amin(dims, keepdim=True).clamp(max=0), input.amax(dims, keepdim=True).clamp(min=0)
    steps_per_unit = torch.where(low == high, 1.0, torch.full_like(low, 255) / (high - low))
    low, high = low * steps_per_unit, high * steps_per_unit
    zero_point = torch.where(low + high > 1, -128 - low, 127 - high)
    return 1 / steps_per_unit, zero_point.clamp(-128, 127).round()


def quantize_by_row(input: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, **_: Any) -> torch.Tensor:
    return ((input / scale).round() + zero_point).clamp(-128, 127).to(torch.int8)


def dequantize_by_row(input: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, **_: Any) -> torch.Tensor:
    return (input - zero_point) * scale
