"""Finds the function behind an operator's name. A name from a file reaches nothing but tensor arithmetic."""

import math
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # registers quantized_decomposed
from torch.utils._pytree import tree_map_only

from inspector.replay import affine, llama, quantized

Implementation = Callable[..., Any]

_NAMESPACES = ("aten", "quantized_decomposed")

# These touch files, the terminal or global state.
_REFUSED = ("from_file", "_print", "_cufft", "set_", "_foobar")

# These have no one right answer, so the device's stands.
_UNDEFINED: tuple[str, ...] = (
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
)
_UNDEFINED += ("_empty_dim_order",)
# torch tags these as random, but they are so only in training, and then only with some chance of a dropout.
_RANDOM_IN_TRAINING_ONLY = ("attention", "dropout", "lstm", "gru", "rnn", "rrelu")


def copy_as(**arguments: Any) -> torch.Tensor:
    """A change of memory order alone does not change a value."""
    tensor: torch.Tensor = arguments["self"]
    return tensor.to(arguments.get("dtype") or tensor.dtype)


def _power(base: float, exponent: float) -> Any:
    math.pow(base, exponent)  # raises on overflow, where integer powers would fill the memory
    return base**exponent


_ARITHMETIC = ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "pos", "and_", "or_")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

# Size arithmetic takes its arguments in order, whatever the record calls them.
_SCALAR: dict[str, Implementation] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC + _COMPARISONS},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    "_operator.pow": _power,
    "builtins.round": round,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_int": int,
    "torch.sym_float": float,
    "torch.sym_not": operator.not_,
    "torch._sym_sqrt": math.sqrt,
    "torch.sym_ite": lambda condition, then, otherwise: then if condition else otherwise,
}

# A graph that was saved late has them under the names of the runtime's primitives.
_PRIMITIVES = {f"executorch_prim.{op.rpartition('.')[2]}.Scalar": op for op in _SCALAR}

_OWN: dict[str, Implementation] = {
    "dim_order_ops._to_dim_order_copy.default": copy_as,
    "dim_order_ops._clone_dim_order.default": copy_as,
    "torchao.choose_qparams_affine.default": affine.choose_affine,
    "torchao.quantize_affine.default": affine.quantize_affine,
    "torchao.dequantize_affine.default": affine.dequantize_affine,
    **llama.OPERATORS,
    **quantized.OPERATORS,
}

REGISTERED: dict[str, Implementation] = {}


def register(op: str, implementation: Implementation) -> None:
    REGISTERED[op] = implementation


def find(op: str) -> Implementation | None:
    return REGISTERED.get(op) or REGISTERED.get(op.rpartition(".")[0]) or _built_in(op)


def spelling(op: str) -> str | None:
    """How code that imports torch, math and operator calls it. Our own functions go by their names."""
    if find(op) is None or find(op) is not _built_in(op):
        return None
    op = _functional(op)
    if op in _OWN:
        return _OWN[op].__name__
    return op.removeprefix("_").removeprefix("builtins.") if op in _SCALAR else f"torch.ops.{op}"


def is_random(op: str, arguments: dict[str, Any]) -> bool:
    """Whether it draws numbers, given these arguments. A fresh draw would say nothing of the device's."""
    if torch.Tag.nondeterministic_seeded not in getattr(find(op), "tags", ()):
        return False
    if not any(word in op for word in _RANDOM_IN_TRAINING_ONLY):
        return True
    in_training = arguments.get("train", arguments.get("training", "rrelu" not in op)) is not False
    chance = arguments.get("dropout_p", arguments.get("dropout", arguments.get("p", "attention" not in op)))
    return in_training and bool(chance)


def is_uninitialised(op: str) -> bool:
    return [*op.split("."), ""][1] in _UNDEFINED


def is_pointwise(op: str) -> bool:
    found = in_place(op) or _built_in(op)
    return found is copy_as or torch.Tag.pointwise in getattr(found, "tags", ())


def in_place(op: str) -> Implementation | None:
    """Of a torch operator that writes to an argument, the form that does. `find` gives one that writes to a copy."""
    found = _built_in(op)
    return found.args[0] if isinstance(found, partial) and found.func is _on_copies else None


def parameters(op: str) -> dict[str, Any]:
    """A torch operator's, in order and with their defaults. Those that describe its result are left out."""
    schema = getattr(in_place(op) or _built_in(op), "_schema", None)
    return {given.name: given.default_value for given in _inputs(schema.arguments)} if schema else {}


def optional_parameters(op: str) -> dict[str, Any]:
    schema = getattr(in_place(op) or _built_in(op), "_schema", None)
    given = _inputs(schema.arguments) if schema else []
    return {
        one.name: one.default_value for one in given if one.has_default_value() or one.type.kind() == "OptionalType"
    }


@cache
def _built_in(op: str) -> Implementation | None:
    op = _functional(op)
    if op in _SCALAR:
        return _on_numbers(_SCALAR[op])
    if op in _OWN:
        return _OWN[op]
    namespace, name, overload = [*op.split(".", 2), "", ""][:3]
    if namespace not in _NAMESPACES or name.startswith(_REFUSED) or name in _UNDEFINED:
        return None
    # torch.ops also holds TorchScript's built-ins, such as save. Only the dispatcher's operators count.
    known = f"{namespace}::{name}" + ("" if overload == "default" else f".{overload}")
    if known not in _dispatcher_operators() and op not in ("aten.sym_size.int", "aten.sym_numel.default"):
        return None
    found = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    return partial(_on_copies, found) if found._schema.is_mutable else found


@cache
def _functional(op: str) -> str:
    """A graph that was saved late names each kernel's out variant. This is the operator that it was made from."""
    namespace, name, overload = [*op.split(".", 2), "", ""][:3]
    own = f"{namespace}.{name}.{overload.removesuffix('out').removesuffix('_') or 'default'}"
    if op in _PRIMITIVES or own in _OWN:
        return _PRIMITIVES.get(op, own)
    if namespace == "quantized_decomposed":
        return own.replace(".Tensor", ".tensor")
    if namespace == "aten" and f"aten::{name}.{overload}" in _dispatcher_operators():
        packet = getattr(torch.ops.aten, name)
        arguments = getattr(packet, overload)._schema.arguments
        if any(argument.is_out for argument in arguments):
            for other in packet.overloads():
                schema = getattr(packet, other)._schema
                if not schema.is_mutable and _signature(schema.arguments) == _signature(arguments):
                    return f"aten.{name}.{other}"
    return op


def _signature(arguments: list[Any]) -> list[tuple[str, str]]:
    return [(given.name, str(given.type)) for given in _inputs(arguments)]


def _inputs(arguments: list[Any]) -> list[Any]:
    """Less those that describe the result, which an out variant gets from the tensor that it is handed."""
    of_result = ("dtype", "layout", "device", "pin_memory")
    return [given for given in arguments if not given.is_out and given.name not in of_result]


@cache
def _dispatcher_operators() -> frozenset[str]:
    return frozenset(torch._C._dispatch_get_all_op_names())


def _on_numbers(function: Implementation) -> Implementation:
    def call(*positional: Any, **named: Any) -> Any:
        numbers = (*positional, *named.values())
        if not all(isinstance(number, int | float) for number in numbers):
            raise TypeError("size arithmetic takes numbers")
        if isinstance(result := function(*numbers), int) and result.bit_length() > 64:
            raise OverflowError("a size does not fit in 64 bits")
        return result

    return call


def _on_copies(overload: Any, /, **named: Any) -> Any:
    """Weights and the device's tensors are shared between replays, so an in-place operator gets copies."""
    written = {argument.name for argument in overload._schema.arguments if argument.is_write}
    copies = {name: tree_map_only(torch.Tensor, torch.clone, named[name]) for name in written & named.keys()}
    return overload(**named | copies)
