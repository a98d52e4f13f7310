"""Runs the user's model along a target's run, module by module.

Each tensor that passes between two modules is noted, and then overwritten with the target's. So each module computes on
the inputs that it really had there, and no error travels.
"""

import inspect
import linecache
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from inspector.accuracy.judging.masks import are_masks, with_masks_of
from inspector.accuracy.judging.rounding import operator_error
from inspector.aten.origins import is_the_model, line_name, running_line
from inspector.comparing.transfers import tensors_in
from inspector.ir.graph import Origin
from inspector.models.running import on_host
from inspector.models.torch.copying import copy_module
from inspector.models.torch.eager import EagerModel, results_of
from inspector.models.torch.passages import Passages, run_ends, watch
from inspector.targets.calls import Call


class Role(Enum):
    RETURNED = auto()
    PASSED = auto()  # to a submodule
    KEPT = auto()  # in a buffer or an input, when the run ends


@dataclass(frozen=True)
class Expected:
    """What a module's own code made of the target's inputs."""

    tensor: torch.Tensor
    origin: Origin
    kind: str  # the module's class
    role: Role
    is_random: bool


class Recomputation:
    """Takes the runs in turn. With `noise`, it computes as a sound but unlucky target might."""

    def __init__(self, eager: EagerModel, paths: Collection[str], noise: "Noise | None" = None) -> None:
        self._module, self._noise = copy_module(eager.module), noise
        self._parts = dict(self._module.named_modules())
        self._actual: dict[str, torch.Tensor] = {}
        self._expected: dict[str, Expected] = {}
        self._passages, self._random_state = Passages(), torch.get_rng_state()
        watch(self._module, paths, self._visit)

    def run(self, call: Call, actual: dict[str, torch.Tensor]) -> dict[str, Expected]:
        """`actual` has the target's tensors. If the model cannot go on from those, the rest are left out."""
        self._actual, self._expected = actual, {}
        self._passages, self._random_state = Passages(), torch.get_rng_state()
        call = call.copy()
        arguments = tensors_in(call.tree)
        try:
            with torch.no_grad(), self._noise.added() if self._noise else nullcontext():
                results = results_of(self._module, call)
        except Exception:  # the model may raise any kind
            return self._expected
        is_random = self._has_drawn()
        for position, (name, (path, value)) in enumerate(run_ends(results, arguments, self._module).items()):
            origin, role = (
                _origin(path, self._definition(path)),
                Role.RETURNED if position < len(results) else Role.KEPT,
            )
            self._note(name, Expected(on_host(value), origin, self._kind(path), role, is_random))
        for name, buffer in self._module.named_buffers():
            self._overwrite(f"{name}.written", buffer)
        return self._expected

    def _visit(self, path: str, is_leaving: bool, tensors: list[torch.Tensor]) -> None:
        passage, running = self._passages.next(path, is_leaving)
        origin = _origin(running, (is_leaving and self._definition(path)) or running_line(results_of))
        role = Role.RETURNED if is_leaving else Role.PASSED
        names, is_random = passage.names(len(tensors)), self._has_drawn()
        for name, tensor in zip(names, tensors, strict=True):
            self._note(name, Expected(on_host(tensor), origin, self._kind(running), role, is_random))
        for name, tensor in zip(names, tensors, strict=True):
            self._overwrite(name, tensor)

    def _note(self, name: str, expected: Expected) -> None:
        if name in self._actual:
            self._expected[name] = replace(expected, tensor=with_masks_of(self._actual[name], expected.tensor))

    def _overwrite(self, name: str, tensor: torch.Tensor) -> None:
        """It is done in place, so that the tensor stays in whatever object holds it."""
        actual = self._actual.get(name)
        if actual is None or actual.shape != tensor.shape or 0 in tensor.stride():  # an expanded one cannot be written
            return
        actual = actual.to(tensor.device)
        if tensor.is_floating_point() and actual.is_floating_point():
            actual = torch.where(are_masks(actual, tensor), tensor, actual.to(tensor.dtype))
        tensor.detach().copy_(self._noise.added_to(actual) if self._noise else actual)

    def _has_drawn(self) -> bool:
        before, self._random_state = self._random_state, torch.get_rng_state()
        return not torch.equal(before, self._random_state)

    def _kind(self, path: str) -> str:
        return type(self._parts[path]).__name__

    def _definition(self, path: str) -> tuple[str, int] | None:
        """Where the module's forward method is, unless it is one of torch's own."""
        module = self._parts[path]
        is_python = not isinstance(module, torch.jit.ScriptModule)
        code = getattr(inspect.unwrap(module.forward), "__code__", None) if is_python else None
        return (code.co_filename, code.co_firstlineno) if code and is_the_model(code.co_filename) else None


def _origin(path: str, line: tuple[str, int] | None) -> Origin:
    return Origin(path, line_name(*line), linecache.getline(*line).strip() or None) if line else Origin(path)


class Noise(TorchDispatchMode):
    """Moves the result of each operator by its rounding, in its own type or in the target's if that is coarser."""

    supports_higher_order_operators = True

    def __init__(self, dtype: torch.dtype | None, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._least = operator_error(dtype) if dtype else 0.0
        self._generator = torch.Generator().manual_seed(seed)

    @contextmanager
    def added(self) -> Iterator[None]:
        """torch.compile gives up for good on a function that it meets under a dispatch mode, even on torch.cond."""
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        schema = getattr(operator, "_schema", None)
        is_alias = schema and any(returned.alias_info for returned in schema.returns)
        is_copy = schema and schema.name in ("aten::_to_copy", "aten::clone")
        return result if is_alias or is_copy else tree_map_only(torch.Tensor, self.added_to, result)

    def added_to(self, tensor: torch.Tensor) -> torch.Tensor:
        """Whole numbers stay as they are, since they are positions, masks and the like."""
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            return tensor
        with _disable_current_modes():
            draws = torch.randn(tensor.shape, generator=self._generator).to(tensor.device)
            moved = tensor * (1 + draws * max(self._least, operator_error(tensor.dtype)))
            return torch.empty_like(tensor).copy_(torch.where(tensor == tensor.round(), tensor, moved))
