"""What the user says about allowed errors and precision, by operator type, module or backend."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

from inspector.exceptions import InspectorError
from inspector.ir.graph import Node, enclosing
from inspector.ir.names import nearest
from inspector.ir.recording import Run
from inspector.ir.trace import CPU
from inspector.numerics.names import dtype_name, dtype_spelled

T = TypeVar("T")

Allowed = float | Mapping[str, float] | None
Precision = str | torch.dtype | Mapping[str, str | torch.dtype] | None

EVERYTHING = "*"
DELEGATES = "delegate"
_PRECISIONS = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


@dataclass(frozen=True)
class Policy:
    _allowed: tuple[tuple[str, float], ...] = ()
    _precision: tuple[tuple[str, torch.dtype], ...] = ()

    @classmethod
    def stated(cls, allowed: Allowed, precision: Precision) -> "Policy":
        bounds = allowed if isinstance(allowed, Mapping) else {} if allowed is None else {EVERYTHING: allowed}
        types = precision if isinstance(precision, Mapping) else {} if precision is None else {DELEGATES: precision}
        return cls(
            tuple((key.casefold(), _bound(value)) for key, value in bounds.items()),
            tuple((key.casefold(), _dtype(value)) for key, value in types.items()),
        )

    def check(self, runs: list[Run]) -> None:
        """A name that matches nothing is most likely misspelt."""
        if stated := {key for key, _ in (*self._allowed, *self._precision)} - {EVERYTHING, DELEGATES}:
            with_graphs = {run.graph: run.backends for run in runs if run.graph}
            known = {name for graph in with_graphs for node in graph.walk() for name in _names(node, None)}
            known |= {backend.casefold() for backends in with_graphs.values() for backend in backends.values()}
            for key in sorted(stated - known):
                raise InspectorError(f"the model has no operator, module or backend {key!r}; {nearest(key, known)}")

    @property
    def overall(self) -> float | None:
        """The allowed error that was stated for everything, if one was."""
        return dict(self._allowed).get(EVERYTHING)

    @property
    def states_precision(self) -> bool:
        return bool(self._precision)

    @property
    def flags(self) -> list[str]:
        """What states it on the command line."""
        bounds = [("allowed", name, EVERYTHING, str(bound)) for name, bound in self._allowed]
        types = [("precision", name, DELEGATES, dtype_name(dtype)) for name, dtype in self._precision]
        return [
            f"--{flag} {shlex.quote(value if name == default else f'{name}={value}')}"
            for flag, name, default, value in (*bounds, *types)
        ]

    def allowed(self, node: Node, backend: str | None) -> float | None:
        return _most_specific(dict(self._allowed), node, backend)

    def names(self, node: Node, backend: str | None) -> bool:
        """Whether a bound was stated for it by a name, and not for everything."""
        return not dict(self._allowed).keys().isdisjoint(set(_names(node, backend)) - {EVERYTHING})

    def precision(self, node: Node, backend: str | None) -> torch.dtype | None:
        return _most_specific(dict(self._precision), node, backend)


def _most_specific(table: dict[str, T], node: Node, backend: str | None) -> T | None:
    return next((table[name] for name in _names(node, backend) if name in table), None) if table else None


def _names(node: Node, backend: str | None) -> list[str]:
    """All that the node answers to, the most specific first."""
    modules = enclosing(node.origin.module or "")[:0:-1] or [""]
    operators = [node.op, node.op.rpartition(".")[0], node.family, node.info.alias or node.family]
    places = [backend, DELEGATES] if backend else [CPU]
    return [name.casefold() for name in (node.name, *modules, *operators, *places, EVERYTHING)]


def _bound(value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise InspectorError(f"{value!r} is not an allowed error; give a relative L2 error from 0 up, such as 1e-3")
    return float(value)


def _dtype(value: str | torch.dtype) -> torch.dtype:
    name = dtype_spelled(value)
    if name not in _PRECISIONS:
        raise InspectorError(f"{value!r} is not a precision; choose from {', '.join(_PRECISIONS)}")
    return _PRECISIONS[name]
