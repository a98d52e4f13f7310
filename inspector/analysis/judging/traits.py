"""What judging needs to know about operators."""

from collections.abc import Callable
from typing import Any

import torch

from inspector.formats.graph import Node
from inspector.numerics.rounding import is_inexact, rounding
from inspector.replay.interpreter import Values, resolve

# These move or choose values and compute none, so they must be exact.
_EXACT = frozenset(
    [
        "abs",
        "adaptive_max_pool2d",
        "alias",
        "amax",
        "amin",
        "argmax",
        "argmin",
        "as_strided",
        "cat",
        "clamp",
        "clamp_max",
        "clamp_min",
        "clone",
        "_clone_dim_order",
        "constant_pad_nd",
        "copy",
        "copy_",
        "detach",
        "diagonal",
        "embedding",
        "expand",
        "flip",
        "gather",
        "hardtanh",
        "index",
        "index_copy",
        "index_select",
        "lift_fresh",
        "masked_fill",
        "max",
        "max_pool2d",
        "max_pool2d_with_indices",
        "max_pool3d_with_indices",
        "maximum",
        "min",
        "minimum",
        "narrow",
        "neg",
        "permute",
        "pixel_shuffle",
        "pixel_unshuffle",
        "reflection_pad1d",
        "reflection_pad2d",
        "reflection_pad3d",
        "relu",
        "repeat",
        "replication_pad1d",
        "replication_pad2d",
        "replication_pad3d",
        "roll",
        "select",
        "select_scatter",
        "slice",
        "slice_scatter",
        "sort",
        "split",
        "split_with_sizes",
        "squeeze",
        "stack",
        "t",
        "topk",
        "transpose",
        "tril",
        "triu",
        "unbind",
        "unfold",
        "unsqueeze",
        "update_cache",
        "update_cache_with_indices",
        "upsample_nearest1d",
        "upsample_nearest2d",
        "view",
        "view_as_complex",
        "view_as_real",
        "where",
        "_to_copy",
        "_to_dim_order_copy",
    ]
)
_STEPS = ("round", "floor", "ceil", "trunc", "sign", "lt", "le", "gt", "ge", "eq", "ne")
_DIVIDING_STEPS = ("floor_divide", "remainder", "fmod")
_PRODUCTS = {"linear": "input", "addmm": "mat1", "baddbmm": "batch1", "mm": "self", "bmm": "self", "matmul": "self"}
_ALONG_DIM = ("_softmax", "_log_softmax", "softmax", "log_softmax", "cumsum")
_RANKINGS = ("max.dim", "min.dim", "topk.default", "sort.default", "sort.stable", "kthvalue.default", "median.dim")


def is_exact(node: Node) -> bool:
    return node.implicit or node.family.removesuffix("_copy") in _EXACT or node.family in _EXACT


def quantizes(node: Node) -> bool:
    return node.family.startswith("quantize_")


def is_product(node: Node) -> bool:
    return node.family in _PRODUCTS


def is_stepwise(node: Node, results: list[Any]) -> bool:
    """Whether the least change in the first argument can make the result jump."""
    to_integer = node.family.startswith("_to_") and not results[0].is_floating_point()
    return node.family in _STEPS or to_integer or rounds_then_steps(node)


def rounds_then_steps(node: Node) -> bool:
    """Whether the operator itself rounds on the way to its step, and so has ties even on exact inputs."""
    return quantizes(node) or node.family in _DIVIDING_STEPS or node.argument("rounding_mode") is not None


def own_rounding(node: Node, values: Values, results: list[Any], precision: torch.dtype | None) -> float:
    """The relative error that a sound implementation of the node adds, computing in `precision` if one is stated."""
    made = [result for result in results if torch.is_tensor(result) and is_inexact(result)]
    if not made:
        return 0.0
    read = [value for name in node.inputs if torch.is_tensor(value := values[name])]
    if is_exact(node) and precision is None and any(value.dtype == made[0].dtype for value in read):
        return 0.0
    dtypes = {tensor.dtype.to_real() for tensor in made + read if is_inexact(tensor)} | {
        precision or made[0].dtype.to_real()
    }
    length = sum_length(node, values, made)
    return max(rounding(dtype, length) for dtype in dtypes)


def sum_length(node: Node, values: Values, results: list[Any]) -> int:
    """How many terms each element of the result sums; 0 if it is no sum."""
    made = [result for result in results if torch.is_tensor(result)]
    first = next((value for name in node.inputs if torch.is_tensor(value := values[name])), None)
    if is_exact(node) or first is None or not made:
        return 0
    if node.family in _PRODUCTS:
        return int(resolve(node.argument(_PRODUCTS[node.family]), values).shape[-1])
    if node.family == "convolution":
        return int(resolve(node.argument("weight"), values).numel()) // max(made[0].shape[1], 1)
    if "sdpa" in node.family:  # its sums run over a head's elements, and then over the keys
        return max(size for name in node.inputs if torch.is_tensor(value := values[name]) for size in (0, *value.shape))
    if node.family.startswith(("_fft", "mixed_")):
        return max(first.shape, default=0)
    if node.family in _ALONG_DIM and first.ndim:
        return int(first.shape[node.argument("dim")])
    # A reduction's result, or a normalization's statistics, has one element for each sum.
    smallest = min((tensor.numel() for tensor in made if tensor.numel()), default=0)
    return first.numel() // smallest if 0 < smallest < first.numel() else 0


def chooser(node: Node, output: int) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None:
    """If the output is indices into the node's first argument, a function from both to the values chosen."""
    if "pool" in node.family and output == 1:
        spatial = 3 if "3d" in node.family else 2
        return lambda source, index: source.flatten(-spatial).gather(-1, index.flatten(-spatial)).view(index.shape)
    if node.family in ("argmax", "argmin"):
        dim = node.argument("dim")
    elif node.op.endswith(_RANKINGS) and output == 1:
        dim = node.argument("dim", -1)
    else:
        return None

    def choose(source: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        if dim is None:
            return source.flatten().gather(0, index.flatten()).view(index.shape)
        return source.gather(dim, index if index.ndim == source.ndim else index.unsqueeze(dim)).view(index.shape)

    return choose
