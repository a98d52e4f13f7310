"""Whether each run reached its end, and why it did not."""

import re
from typing import Any

import torch

from inspector.backends.cpu import KERNELS
from inspector.ir.finding import FAILURE, Finding, Place
from inspector.ir.graph import Node, Unknown, Values, outside_inputs
from inspector.ir.trace import DELEGATE, Trace
from inspector.numerics.layouts import DimOrder, contiguous_order, dim_order, order_name
from inspector.numerics.names import dtype_name

_MOST_ARGUMENTS = 4
_READ_THE_LOG = "the runtime's log has the check that failed; build it with EXECUTORCH_ENABLE_LOGGING=ON"
_COMMON_TYPES = (torch.float32, torch.int64, torch.int32, torch.int8, torch.bool)


def failure_finding(trace: Trace, values: Values) -> Finding | None:
    """`values` has what the failed instruction read, and what torch makes of that."""
    if trace.complete:
        return None
    if trace.error:
        remedy = "correct what the message names, or try the submodules in turn"
        return Finding(FAILURE, Place(), "unknown", f"the target raised {trace.error}", remedy)
    if (failed := trace.failure) is None:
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
        if isinstance(result := values.get(next(iter(node.outputs), "")), Unknown) and result.failed:
            cause, reason, remedy = _refused_by_torch(node, values, result)
            return Finding(FAILURE, Place.of(node, [failed]), cause, f"{evidence}. {reason}", remedy)
    made = [name for node in failed.nodes[-1:] for name in node.outputs if torch.is_tensor(values.get(name))]
    orders |= {name: _order(trace, name, values[name]) for name in made}
    cause, reason, remedy = _refused_by_device(orders, values)
    return Finding(FAILURE, Place.observed(failed), cause, f"{evidence}. {reason}", remedy)


def _refused_by_torch(node: Node, values: Values, result: Unknown) -> tuple[str, str, str]:
    message = result.reason.partition("failed: ")[2]
    if re.search("out of (range|bound)", message, re.IGNORECASE):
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


def unstarted_finding(method: Trace, others_ran: bool) -> Finding | None:
    """A dump shows an attempt to load, but not whether it worked. Beside methods that ran, that needs a reason."""
    on_cpu = [node for node in method.graph.walk() if node not in method.backends and not node.implicit]
    evidence = f"{method.method} was being loaded when the dump ends, and never ran"
    missing = [node for node in on_cpu if node.op.startswith("aten.") and node.outputs and node.family not in KERNELS]
    if missing:
        names = ", ".join(dict.fromkeys(node.op for node in missing))
        evidence += f". ExecuTorch's portable library has no kernel for {names}"
        remedy = "rewrite this line with other operators, decompose or delegate it, or register a kernel for it"
        return Finding(FAILURE, Place.of(missing[0], []), "missing kernel", evidence, remedy)
    if others_ran:
        return None
    libraries = ("aten.", "dim_order_ops.", "higher_order.", "_operator.", "builtins.", "math.", "torch.", "executorch")
    custom = [node for node in on_cpu if not node.op.startswith(libraries)]
    needs = [*dict.fromkeys(method.backends.values()), *dict.fromkeys(node.op for node in custom)][:_MOST_ARGUMENTS]
    remedy = f"check that the runtime is built with {', '.join(needs) or 'all its kernels'}, and that the application "
    return Finding(FAILURE, Place.of(next(iter(custom), None), []), "never ran", evidence, f"{remedy}calls the method")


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
