"""What an operator of a .tflite file should give: the result of LiteRT's reference kernel for it, on real numbers."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from inspector.backends.xnnpack import choose_by_row, dequantize_by_row, quantize_by_row
from inspector.ir.graph import HALF_TYPES, Node, Values
from inspector.ir.unknown import Unknown, no_reference
from inspector.numerics.names import dtype_name
from inspector.replay.interpreter import failure, first_unknown, resolve
from inspector.replay.operators import REGISTERED
from inspector.tflite import nodes
from inspector.tflite.files import pack
from inspector.tflite.runtime import on_reference_kernels
from inspector.tflite.writing import model_of

_ON_RESOURCES = ("HASHTABLE", "READ_VARIABLE", "VAR_HANDLE")  # their results are not in their operands


def evaluate(node: Node, values: Values) -> list[Any]:
    if unknown := first_unknown(node, values):
        return [unknown] * len(node.outputs)
    registered, given = REGISTERED.get(node.op), {name: values[name] for name in node.inputs}
    if not registered and (node.argument(nodes.IS_CUSTOM) or node.op.startswith(_ON_RESOURCES)):
        return [no_reference(node.op)] * len(node.outputs)
    if node.info.may_draw:
        return [Unknown(f"random: {node.op}", op=node.op, is_arbitrary=True)] * len(node.outputs)
    try:
        operands, options = resolve(nodes.operands(node), given), nodes.options(node)
        if registered:
            result = registered(*operands, **options)
            return [
                one
                for one, _ in zip(result if isinstance(result, tuple | list) else [result], node.outputs, strict=True)
            ]
        if stored_as := node.argument(nodes.STORED_AS):
            convert = _to_integers if node.op == nodes.TO_INTEGERS else _to_reals
            return [convert(operands[0], stored_as, **{name: resolve(one, given) for name, one in options.items()})]
        if node.op in ("QUANTIZE", "DEQUANTIZE"):  # the conversions around it do its work
            return [operands[0].to(getattr(torch, node.argument(nodes.TYPES)[0]))]
        if node.info.may_quantize and node.info.is_product:
            given |= _dynamically_rounded(node, given)
        return _by_reference_kernel(node, given)
    except Exception as error:  # one node's failure must cost only its own rows
        return failure(node, error)


def _to_integers(reals: torch.Tensor, stored_as: str, scale: Any, zero_point: Any, bits: int) -> Any:
    """LiteRT rounds halves away from zero."""
    steps, limits = (reals / scale).double(), torch.iinfo(getattr(torch, stored_as))
    levels = (steps.abs() + 0.5).floor() * steps.sign() + zero_point
    return levels.nan_to_num().clamp(limits.min, limits.max).to(getattr(torch, stored_as))


def _to_reals(
    levels: torch.Tensor,
    stored_as: str,
    bits: int,
    scale: Any = None,
    zero_point: Any = 0,
    axis: int = 0,
    block_size: int = 0,
) -> Any:
    if scale is None:
        return levels
    if block_size:
        return (levels.reshape(-1, block_size) * scale.reshape(-1, 1)).view(levels.shape)
    if torch.is_tensor(scale):
        # A bias has one axis, and older converters give it the number of its filters' axis.
        shape = [-1 if dim == min(axis, levels.ndim - 1) else 1 for dim in range(levels.ndim)]
        scale, zero_point = scale.view(shape), zero_point.view(shape)
    return (levels.long() - zero_point).float() * scale


def _dynamically_rounded(node: Node, given: Values) -> Values:
    """A layer with integer weights rounds its input as XNNPACK does: each row, or each image, to its own range."""
    name = nodes.operands(node)[2 if node.op.startswith("TRANSPOSE") else 0].name
    scale, zero_point = choose_by_row(given[name], "item" if node.info.is_convolution else "last")
    return {name: dequantize_by_row(quantize_by_row(given[name], scale, zero_point), scale, zero_point)}


def _by_reference_kernel(node: Node, given: Values) -> list[Any]:
    """Half types are computed in float32 and rounded once. Integers are constants, as many kernels want of sizes."""
    types = node.argument(nodes.TYPES)
    widened = ["float32" if dtype in HALF_TYPES else dtype for dtype in types]
    node = replace(node, arguments=tuple((dict(node.arguments) | {nodes.TYPES: widened}).items()))
    given = {name: one.float() if dtype_name(one.dtype) in HALF_TYPES else one for name, one in given.items()}
    variables = {nodes.operands(node)[position].name for position in node.argument(nodes.VARIABLES, ())}
    inputs = [name for name, one in given.items() if one.is_floating_point() and name not in variables]
    content = pack(model_of([node], given, inputs, node.outputs))
    results = on_reference_kernels(content, [given[name].contiguous().numpy() for name in inputs])
    return [
        torch.as_tensor(np.asarray(one)).to(getattr(torch, dtype)) for one, dtype in zip(results, types, strict=True)
    ]
