"""Teach inspector what it does not know."""

from collections.abc import Callable
from typing import Any

import torch

from inspector.backends import registry as _backends
from inspector.comparing import trees as _trees
from inspector.replay import operators as _operators

__all__ = ["register_backend", "register_operator", "register_tensor"]


def register_operator(op: str, implementation: Callable[..., Any]) -> None:
    """Gives the replay a reference for an operator, in place of any that it has.

    `op` is the name in the `op` column, such as "vendor.fused_gelu.default"; without its last part it covers
    every overload. "vendor::fused_gelu" works too. The implementation is called with the operator's arguments
    as keywords, under their names in its schema. It may write only to those that the schema marks as written,
    of which it gets copies.

    An ONNX operator is "Gelu" or "com.example::Fused". It gets its inputs by position, and its attributes as keywords.
    """
    if not callable(implementation):
        raise TypeError(f"the implementation of {op} must be callable")
    _operators.register(op.replace("::", "."), implementation)


def register_tensor(
    kind: type,
    to_torch: Callable[[Any], torch.Tensor],
    *,
    from_torch: Callable[[torch.Tensor, Any], Any] | None = None,
    synchronize: Callable[[Any], object] | None = None,
) -> None:
    """Lets `compare` and `validate` take another library's tensors, and those of their subclasses.

    Args:
        from_torch: given a torch tensor and a value of this kind, makes one like that value. `validate` needs it to
            return the reference's output.
        synchronize: given a value of this kind, waits until its device is idle. `validate` calls it around timing.
    """
    _trees.register(kind, _trees.Adapter(to_torch, from_torch, synchronize))


def register_backend(
    name: str,
    *,
    signature: str | None = None,
    parse_metadata: Callable[[bytes], Any] | None = None,
    to_nanoseconds: Callable[[str, Any], Any] | None = None,
    transform: Callable[[str, torch.Tensor], torch.Tensor] | None = None,
) -> None:
    """Says how to read what a backend logs. `name` is its name in the record, as in the `backend` column.

    Args:
        signature: a regular expression that only its events' names match, to know it by without a record.
        parse_metadata: turns an event's bytes into what the profile's `metadata` column shows.
        to_nanoseconds: given an event's name and an array of its durations in ticks, returns nanoseconds. Its
            events are then taken to be on a clock of their own.
        transform: given its identifier and a tensor logged inside the delegate, returns the tensor in the graph's
            type and layout, for example dequantized and permuted.
    """
    hooks = {"parse_metadata": parse_metadata, "to_nanoseconds": to_nanoseconds, "transform": transform}
    _backends.amend(name, signature=signature, **hooks)
