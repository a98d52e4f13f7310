"""Refuses an operator whose result would be huge, before it takes the memory.

A record's own shapes cannot vouch for that, so the arguments decide. torch's shape functions are exact, but take
two seconds to import; a generous bound spares nearly every model that.
"""

import math
from itertools import zip_longest
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from inspector.io import limits
from inspector.ir.graph import Node
from inspector.replay.operators import Implementation, is_pointwise

_WIDEST_ELEMENT = 8
_NO_LARGER = (
    *("_native_batch_norm", "native_layer_norm", "native_group_norm", "_softmax", "_log_softmax", "mean", "sum", "any"),
    *("amax", "amin", "argmax", "argmin", "max_pool", "avg_pool", "view", "permute", "squeeze", "unsqueeze", "slice"),
    *("select", "split", "alias", "_to_", "index_put", "quantize_", "dequantize_", "choose_qparams", "full_like"),
    *("batch_norm", "layer_norm", "group_norm", "rms_norm", "softmax", "log_softmax", "dropout", "flatten", "reshape"),
    *("transpose", "contiguous", "chunk", "unbind", "unflatten", "detach", "_assert", "lift_fresh", "copy_", "gelu"),
)
# Values decide these ones' sizes, but not beyond those of their arguments.
_SELECTING = ("nonzero", "masked_select", "_local_scalar_dense", "unique", "_unique")
_FACTORS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "addmm": ("mat1", "mat2"), "linear": ("input", "weight")}


def check_size(node: Node, implementation: Implementation, positional: list[Any], named: dict[str, Any]) -> None:
    if "pool" in node.family and node.family.endswith("_backward") and "indices" in named:
        _check_indices(named["indices"], named["self"].shape[-3 if "3d" in node.family else -2 :])
    if not node.op.startswith("aten.") or node.family.startswith(_NO_LARGER + _SELECTING):
        return
    unbounded = torch.Tag.dynamic_output_shape in getattr(implementation, "tags", ()) and node.family != "index"
    if not unbounded and not positional and _bound(node, named) * _WIDEST_ELEMENT <= limits.COMPUTED_BYTES:
        return
    hollow, keywords = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (positional, named))
    if any(
        argument.name == "device" for argument in getattr(getattr(implementation, "_schema", None), "arguments", ())
    ):
        keywords["device"] = "meta"
    for result in filter(torch.is_tensor, tree_leaves(implementation(*hollow, **keywords))):
        if _extent(result.shape) * result.itemsize > limits.COMPUTED_BYTES:
            raise ValueError(f"its result {list(result.shape)} is over the limit of {limits.COMPUTED_BYTES >> 30} GiB")


def _check_indices(indices: torch.Tensor, plane: torch.Size) -> None:
    """torch writes where they point, and does not check them."""
    if indices.numel() and not 0 <= indices.min() <= indices.max() < math.prod(plane):
        raise IndexError("an index is out of range")


def _bound(node: Node, named: dict[str, Any]) -> float:
    """No result has more elements than this."""
    values = tree_leaves(named)
    shapes = [value.shape for value in values if isinstance(value, torch.Tensor)]
    if is_pointwise(node.op):
        return math.prod(max(*sizes, 1) for sizes in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1))
    if node.family in _FACTORS:
        left, right = (named[name].shape for name in _FACTORS[node.family])
        return _extent(left[:-1]) * _extent(right[:1] if node.family == "linear" else right[-1:])
    if node.family == "embedding":
        return _extent(named["indices"].shape) * _extent(named["weight"].shape[1:])
    if node.family == "cat":
        return sum(map(_extent, shapes))
    if node.info.is_convolution and not (named.get("transposed") or "transpose" in node.family):
        padding = max(named["padding"]) if isinstance(named.get("padding"), list) else 0
        batch, _, *sides = (1, *named["input"].shape)[-named["weight"].ndim :]
        return _extent((batch, named["weight"].shape[0], *(side + 2 * padding for side in sides)))
    if node.family == "adaptive_avg_pool2d":
        return _extent((*shapes[0][:-2], *named["output_size"]))
    if node.family == "scaled_dot_product_attention":
        return _extent(named["query"].shape[:-1]) * _extent(named["key"].shape)
    numbers = [abs(value) for value in values if isinstance(value, int | float) and value and math.isfinite(value)]
    if "size" in named and node.family in ("full", "expand_copy"):
        return _extent(named["size"]) * (_extent(shapes[0]) if -1 in named["size"] else 1)
    return math.prod(map(_extent, shapes)) * math.prod(2 * max(number, 1 / number) for number in numbers)


def _extent(shape: Any) -> int:
    """An empty tensor counts by its other sizes, which a sum would bring out."""
    return math.prod(max(size, 1) for size in shape)
