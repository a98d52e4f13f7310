"""Teach inspector what it does not know."""

from collections.abc import Callable
from typing import Any

import torch

from inspector.numerics import adapters as _adapters
from inspector.replay import operators as _operators

__all__ = ["register_operator", "register_tensor"]


def register_operator(op: str, implementation: Callable[..., Any]) -> None:
    """Gives the replay a reference for an operator, in place of any that it has.

    `op` is the name in the `op` column, such as "vendor.fused_gelu.default"; without its last part it covers
    every overload. "vendor::fused_gelu" works too. The implementation is called with the operator's arguments
    as keywords, under their names in its schema, and must not change them.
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
    _adapters.register(kind, _adapters.Adapter(to_torch, from_torch, synchronize))
