"""Teach inspector what it does not know."""

from collections.abc import Callable
from typing import Any

from inspector.replay import operators as _operators

__all__ = ["register_operator"]


def register_operator(op: str, implementation: Callable[..., Any]) -> None:
    """Gives the replay a reference for an operator, in place of any that it has.

    `op` is the name in the `op` column, such as "vendor.fused_gelu.default"; without its last part it covers
    every overload. "vendor::fused_gelu" works too. The implementation is called with the operator's arguments
    as keywords, under their names in its schema, and must not change them.
    """
    if not callable(implementation):
        raise TypeError(f"the implementation of {op} must be callable")
    _operators.register(op.replace("::", "."), implementation)
