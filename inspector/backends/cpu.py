"""ExecuTorch's own kernels, where they compute something else than torch's.

Generated tests embed the replacements' source, so they may use nothing but their arguments.
"""

from collections.abc import Callable, Sequence
from typing import Any

from inspector.backends.backend import Backend
from inspector.ir.graph import Graph, Node
from inspector.ir.trace import CPU


def _replacements(graph: Graph, nodes: Sequence[Node], events: list[str]) -> dict[str, Callable[..., Any]]:
    return {node.name: choose_by_token for node in nodes if node.family == "choose_qparams_per_token_asymmetric"}


def choose_by_token(input: Any, **_: Any) -> tuple[Any, Any]:
    """The kernel has a higher floor for a scale than torch has, and a scale of its own for a token of zeros."""
    low, high = input.amin(-1, keepdim=True).clamp(max=0), input.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 255).where(high > low, 0.1)
    zero_point = (-128 - low / scale).where((low + high) / scale > 1, 127 - high / scale)
    return scale.clamp(min=6.1e-5).double(), zero_point.clamp(-128, 127).round().long()


BACKEND = Backend(CPU, replacements=_replacements)
