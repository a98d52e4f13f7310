"""Calls a target's function for a model file as its user would, and returns torch's tensors in order."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from inspector.numerics.arrays import to_numpy, to_torch
from inspector.targets.runner import TargetError


@dataclass(frozen=True)
class Style:
    """How the user gave the inputs, which is how a target's function gets them."""

    by_name: bool
    as_torch: bool

    @classmethod
    def of(cls, run: Any) -> "Style":
        values = run.values() if isinstance(run, Mapping) else run if isinstance(run, tuple) else [run]
        return cls(isinstance(run, Mapping), any(map(torch.is_tensor, values)))


@dataclass(frozen=True)
class AdaptedFunction:
    """A target's function, with all its attributes. It takes torch's tensors in order, and returns torch's."""

    _function: Callable[..., Any]
    _inputs: list[str]
    _outputs: list[str]
    _style: Style
    _skipped: Collection[str] = ()  # of the outputs

    def __call__(self, *tensors: torch.Tensor) -> list[Any]:
        values = tensors if self._style.as_torch else tuple(map(to_numpy, tensors))
        named = dict(zip(self._inputs, values, strict=True))
        by_name = self._accepts(**named) and (self._style.by_name or not self._accepts(*values))
        returned = self._function(**named) if by_name else self._function(*values)
        if isinstance(returned, Mapping):
            returned = [returned[name] for name in self._outputs if name in returned]
        results = returned if isinstance(returned, list | tuple) else [returned]
        if len(results) != len(self._outputs):
            raise TargetError(
                f"the target returned {len(results)} values, and the model has {len(self._outputs)} outputs",
                "Run the very model that it gets, and return all its outputs in order",
            )
        return [to_torch(one) for name, one in zip(self._outputs, results, strict=True) if name not in self._skipped]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def _accepts(self, /, *arguments: Any, **keywords: Any) -> bool:
        try:
            inspect.signature(self._function).bind(*arguments, **keywords)
        except TypeError:
            return False
        except ValueError:  # a native function does not tell
            return True
        return True
