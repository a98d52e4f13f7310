"""XNNPACK: what its kernels' names say about a delegate, and where it computes something else than the graph says.

A dynamically quantized graph chooses one scale a tensor. XNNPACK chooses one a row (for a convolution, one a batch
item), over the whole int8 range. A tolerance wide enough for that difference would hide faults, so the replay does
what XNNPACK does. Generated tests embed those functions' source, and timings must not import torch, so they use
nothing but their arguments.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from inspector.backends.backend import Backend
from inspector.ir.arithmetic import Arithmetic
from inspector.ir.graph import Graph, Node
from inspector.ir.recording import FROM_CPU, TO_CPU

# Each of these layers is one kernel, of one of these kinds. Other operators may be fused, split or dropped.
_PRODUCT = ("Fully Connected", "Dynamic Fully Connected", "Batch Matrix Multiply")
_KERNELS: dict[str, tuple[str, ...]] = {"convolution": ("Convolution", "Deconvolution", "Fully Connected")}
_KERNELS |= dict.fromkeys(("linear", "addmm", "mm", "bmm"), _PRODUCT)
_HEAVY = (*_KERNELS["convolution"], *_PRODUCT)

# Transposes, copies, conversions and clamps are inserted or fused at will, so they are never tied.
_LIGHT = {
    "Add": ("add",),
    "Subtract": ("sub",),
    "Multiply": ("mul", "silu"),
    "Divide": ("div",),
    "Mean": ("mean",),
    "Sigmoid": ("sigmoid", "silu"),
    "TanH": ("tanh",),
    "Softmax": ("_softmax",),
    "GELU": ("gelu",),
    "HardSwish": ("hardswish",),
    "Max Pooling": ("max_pool2d",),
    "Average Pooling": ("avg_pool2d",),
}

# These kernels come from these operators alone.
_TELLTALES = {"Sigmoid": ("sigmoid", "silu"), "TanH": ("tanh",), "Softmax": ("_softmax",), "GELU": ("gelu",)}


_REMEDIES = {
    "scaled_dot_product_attention": (
        'Load a model of Transformers with attn_implementation="eager". In your own, write attention as '
        "softmax(q @ k.mT * scale + mask) @ v, which differs only in a row that is wholly masked. Export adds these "
        "kernels to guard against such rows"
    )
}


def _borders(events: list[str], nodes: Sequence[Node]) -> dict[str, str]:
    """The transposes at its two ends, if it has more of them than the graph asks for. Convolutions run in NHWC."""

    def is_transpose(event: str) -> bool:
        return event.startswith("Transpose")

    if sum(map(is_transpose, events)) <= sum(node.family == "permute_copy" for node in nodes):
        return {}
    first, last = takewhile(is_transpose, events), takewhile(is_transpose, reversed(events))
    return dict.fromkeys(first, FROM_CPU) | dict.fromkeys(last, TO_CPU)


def _contradicts(events: list[str], nodes: Sequence[Node]) -> bool:
    families, kernels = {node.family for node in nodes}, {name.partition(" ")[0] for name in events}
    if any(kernel in kernels and families.isdisjoint(sources) for kernel, sources in _TELLTALES.items()):
        return True
    return bool(events) and _tie_layers(events, nodes) is None


def _tie_layers(names: list[str], nodes: Sequence[Node]) -> dict[str, Node] | None:
    """The layer behind each convolution and product, since they run in the delegate's order. None if they differ."""
    kernels = [name for name in names if name.startswith(_HEAVY)]
    layers = [node for node in nodes if node.family in _KERNELS]
    if len(kernels) != len(layers):
        return None
    tied = dict(zip(kernels, layers, strict=True))
    return tied if all(name.startswith(_KERNELS[node.family]) for name, node in tied.items()) else None


def _infer_nodes(names: list[str], nodes: Sequence[Node]) -> dict[str, Node]:
    """Those of other kinds too, where a kind has exactly as many kernels as nodes."""
    if (tied := _tie_layers(names, nodes)) is None:
        return {}
    for kind, families in _LIGHT.items():
        kernels = [name for name in names if name.startswith(f"{kind} (")]
        alike = [node for node in nodes if node.family in families]
        if len(kernels) == len(alike):
            tied.update(zip(kernels, alike, strict=True))
    return tied


def _replacements(graph: Graph, nodes: Sequence[Node], kernels: list[str]) -> dict[str, Callable[..., Any]]:
    """Replacements for some of one delegate's `nodes`, by name. `kernels` names what it ran, if that was logged."""
    choosers = {}
    for node in nodes:
        if node.op == "quantized_decomposed.choose_qparams.tensor":
            layers = [layer for user in graph.users(node) for layer in graph.users(user)]
            choosers[node] = [layer for layer in layers if layer.info.is_convolution]
    ran_as_convolutions = sum(name.startswith("Convolution") and "QD8" in name for name in kernels)
    none_rewritten = ran_as_convolutions == sum(map(len, choosers.values()))
    replaced: dict[str, Callable[..., Any]] = {}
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


def dequantize_groups(input: Any, **given: Any) -> Any:
    """XNNPACK stores the scale of each group of weights as bfloat16."""
    scale = given["scale"] if "scale" in given else given["scales"]
    zero_point = given.get("zero_point", given.get("zero_points"))
    groups = input.float().reshape(scale.numel(), -1) - (0 if zero_point is None else zero_point.reshape(-1, 1))
    return (groups * scale.bfloat16().reshape(-1, 1)).reshape(input.shape)


def _is_fully_connected(graph: Graph, convolution: Node) -> bool:
    """XNNPACK runs a plain 1x1 convolution as a fully connected layer, whose rows are pixels."""
    window = graph.specs[convolution.argument("weight").name].shape[2:]
    steps = {*window, *convolution.argument("stride", [1]), convolution.argument("groups", 1)}
    return steps == {1} and not any(convolution.argument("padding", [0]))


def choose_by_row(input: Any, row: str, **_: Any) -> tuple[Any, Any]:
    dims = {"last": (-1,), "pixel": (1,), "item": tuple(range(1, input.ndim))}[row]
    low, high = input.amin(dims, keepdim=True).clamp(max=0), input.amax(dims, keepdim=True).clamp(min=0)
    steps_per_unit = (low.new_full((), 255) / (high - low)).where(low != high, 1.0)
    low, high = low * steps_per_unit, high * steps_per_unit
    zero_point = (-128 - low).where(low + high > 1, 127 - high)
    return 1 / steps_per_unit, zero_point.clamp(-128, 127).round()


def quantize_by_row(input: Any, scale: Any, zero_point: Any, **_: Any) -> Any:
    return ((input / scale).round() + zero_point).clamp(-128, 127).char()


def dequantize_by_row(input: Any, scale: Any, zero_point: Any, **_: Any) -> Any:
    return (input - zero_point) * scale


def rounded_by_row(input: Any, row: str = "last") -> Any:
    """What dynamic quantization leaves of a layer's input."""
    scale, zero_point = choose_by_row(input, row)
    return dequantize_by_row(quantize_by_row(input, scale, zero_point), scale, zero_point)


# It keeps a bias in 32 bits at the scale of its sums, and a multiplier in float32, so both round far below a step.
BACKEND = Backend(
    "XnnpackBackend",
    infer_nodes=_infer_nodes,
    contradicts=_contradicts,
    borders=_borders,
    remedies=_REMEDIES,
    replacements=_replacements,
    arithmetic=Arithmetic(step_noise=0.01, float32_sums=("mean", "sum")),
    weight_key="[0-9a-f]{64}",
    partitioner="XnnpackPartitioner()",
)
