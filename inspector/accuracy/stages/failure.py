"""Whether each run reached its end, and why it did not."""

from typing import Any

import torch

from inspector.ir.finding import FAILURE, Finding, Place
from inspector.ir.graph import Node, Values, outside_inputs
from inspector.ir.trace import DELEGATE, Trace
from inspector.ir.unknown import Refusal, Unknown
from inspector.numerics.layouts import DimOrder, contiguous_order, dim_order, order_name
from inspector.numerics.names import dtype_name

_MOST_ARGUMENTS = 4
_READ_THE_LOG = "the runtime's log has the check that failed; build it with EXECUTORCH_ENABLE_LOGGING=ON"
_COMMON_TYPES = (torch.float32, torch.int64, torch.int32, torch.int8, torch.bool)


def failure_finding(trace: Trace, values: Values) -> Finding | None:
    """`values` has what the failed instruction read, and what torch makes of that."""
    if trace.complete:
        return None
    if (failed := trace.failure) is None:
        if any(finding.stage == FAILURE for finding in trace.findings):
            return None
        evidence = "the run stopped before any instruction that the dump shows"
        return Finding(FAILURE, Place(), "unknown", evidence, f"check that every input was set; {_READ_THE_LOG}")
    read = [name for name in outside_inputs(failed.nodes) if torch.is_tensor(values.get(name))]
    if failed.kind == DELEGATE:
        read = [name for name in read if name not in trace.graph.constants]
    orders = {name: _order(trace, name, values[name]) for name in read}
    arguments = [f"{name} {_described(values[name], orders[name])}" for name in read[:_MOST_ARGUMENTS]]
    if failed.kind != DELEGATE and failed.node:
        arguments += [f"{name}={value}" for name, value in failed.node.arguments if _is_numbers(value)]
    what = f"the {failed.backend or 'unknown'} delegate" if failed.kind == DELEGATE else "the kernel"
    evidence = f"{what} returned an error" + (f", given {'; '.join(arguments)}" if arguments else "")

    for node in failed.nodes:
        if isinstance(result := values.get(next(iter(node.outputs), "")), Unknown) and result.refusal:
            cause, reason, remedy = _refused_by_torch(node, values, result.refusal)
            return Finding(FAILURE, Place.of(node, [failed]), cause, f"{evidence}. {reason}", remedy)
    made = [name for node in failed.nodes[-1:] for name in node.outputs if torch.is_tensor(values.get(name))]
    orders |= {name: _order(trace, name, values[name]) for name in made}
    cause, reason, remedy = _refused_by_device(orders, values)
    return Finding(FAILURE, Place.observed(failed), cause, f"{evidence}. {reason}", remedy)


def _refused_by_torch(node: Node, values: Values, refusal: Refusal) -> tuple[str, str, str]:
    message = refusal.message
    if refusal.is_out_of_range:
        indices = {name: values[name] for name in node.inputs if _is_index(values.get(name))}
        ranges = [f"{name} runs from {int(one.min())} to {int(one.max())}" for name, one in indices.items()]
        remedy = "keep the indices within the tensor: check the tokenizer, the position or whatever computes them"
        return "index out of range", f"torch refuses it too: {', and '.join([message, *ranges[-1:]])}", remedy
    remedy = "the model cannot take these values, so correct the input, or the model at this line"
    return "invalid argument", f"torch refuses it too: {message}", remedy


def _refused_by_device(orders: dict[str, DimOrder], values: Values) -> tuple[str, str, str]:
    if any(order != contiguous_order(len(order)) for order in orders.values()):
        forms = " and ".join(dict.fromkeys(map(order_name, orders.values())))
        reason = f"Its tensors are {forms}. Many kernels take only contiguous ones, or only one dim order at a time"
        return "dim order", reason, "call .contiguous() before this line, or export with contiguous inputs"
    rare = dict.fromkeys(dtype_name(values[name].dtype) for name in orders if values[name].dtype not in _COMMON_TYPES)
    hint = f", so it may lack {' or '.join(rare)}" if rare else ""
    return "unknown", f"torch accepts these arguments{hint}", _READ_THE_LOG


def _order(trace: Trace, name: str, tensor: torch.Tensor) -> DimOrder:
    """The device's, where it logged the tensor; the replay's own says nothing."""
    if (name, 0) in trace.observed:
        return dim_order(tensor)
    spec = trace.graph.specs.get(name)
    return spec.dim_order if spec and spec.dim_order else contiguous_order(tensor.ndim)


def _described(tensor: torch.Tensor, order: DimOrder) -> str:
    layout = f", {order_name(order)}" if tensor.ndim > 1 else ""
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}{layout}"


def _is_numbers(argument: Any) -> bool:
    items = argument if isinstance(argument, list) else [argument]
    return bool(items) and all(isinstance(item, int | float) for item in items)


def _is_index(value: Any) -> bool:
    return torch.is_tensor(value) and value.dtype in (torch.int32, torch.int64) and bool(value.numel())
