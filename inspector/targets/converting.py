"""Converts a model to another float type, as `model.to(dtype)` does, also where it has been exported.

An export in float32 has that type written wherever the model said `x.dtype`, and `to` cannot reach it there. Nor can
those places be told for certain from the model's own `.float()`, so the rules here only come near to the real model.
"""

from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only

_CASTS = ("aten::to", "aten::_to_copy")
_POSITIONS = ("aten::arange", "aten::linspace")  # a model that asks for these in float32 means it
_NEAR_LEAST = -1e30  # a number below this stands for the least of its type


def convert(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Converts the module in place, and returns it."""
    for graph_module in exported_parts(module):
        for node in list(graph_module.graph.nodes):
            if hasattr(node.target, "_schema"):
                _follow_type(node, dtype)
        graph_module.recompile()
    return module.to(dtype)


def exported_parts(module: torch.nn.Module) -> list[fx.GraphModule]:
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    return [part for part in parts if any(hasattr(node.target, "_schema") for node in part.graph.nodes)]


def needs_converting(module: torch.nn.Module, inputs: list[Any], dtype: torch.dtype) -> bool:
    tensors = [*module.parameters(), *module.buffers(), *filter(torch.is_tensor, inputs)]
    return any(tensor.is_floating_point() and tensor.dtype != dtype for tensor in tensors)


def _follow_type(node: fx.Node, dtype: torch.dtype) -> None:
    """Has the operator decide its types when it runs, by what it is given then."""
    operator: Any = node.target
    if operator._schema.name == "aten::_assert_tensor_metadata":
        node.graph.erase_node(node)
    else:
        node.target, node.args = _in_type, (operator, dtype, *node.args)


def _in_type(operator: Any, narrow: torch.dtype, *arguments: Any, **keywords: Any) -> Any:
    call = arguments, keywords
    floats = [leaf for leaf in tree_leaves(call) if torch.is_tensor(leaf) and leaf.is_floating_point()]
    if operator._schema.name in _CASTS:
        # A cast of what is float32 already is the way back from an earlier one.
        names_the_model_type = arguments[0].dtype == torch.float32
    else:
        is_factory = "device" in keywords or "pin_memory" in keywords
        names_the_model_type = is_factory and operator._schema.name not in _POSITIONS
    if names_the_model_type:
        call = tree_map_only(torch.dtype, lambda dtype: narrow if dtype == torch.float32 else dtype, call)
    elif len({tensor.dtype for tensor in floats}) > 1 and torch.Tag.pointwise not in operator.tags:
        common = floats[0].dtype if operator._schema.is_mutable else narrow
        call = tree_map_only(torch.Tensor, lambda tensor: _cast(tensor, common), call)
    arguments, keywords = tree_map_only(float, lambda number: _within(number, narrow), call)
    return operator(*arguments, **keywords)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _within(number: float, dtype: torch.dtype) -> float:
    return torch.finfo(dtype).min if -torch.inf < number < _NEAR_LEAST else number
