"""Runs a module, and finds the first of its submodules in which a narrow value has no headroom, or that raises."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from inspector.accuracy.judging.masks import MASK, MASK_IN_FLOAT16
from inspector.comparing.transfers import tensors_in
from inspector.models.running import own_random_state
from inspector.targets.calls import Call
from inspector.targets.on_torch import moved

# A value must fit its type this many times over. Other inputs give other peaks, and those of one kind differ by less.
HEADROOM = 2
_CARRYING = ("add", "sub", "mul")


@dataclass(frozen=True)
class Trouble:
    module: str
    largest: float | None  # None if it raised


@dataclass
class Watched:
    callers: dict[str, set[str]] = field(default_factory=dict)  # of each module that ran, in order
    computing: set[str] = field(default_factory=set)  # those that have operators of their own
    last: set[str] = field(default_factory=set)  # those after which nothing more is computed
    trouble: Trouble | None = None


def watched(
    module: torch.nn.Module, calls: list[Call], device: torch.device | None, dtype: torch.dtype | None
) -> Watched:
    """It adds hooks to the module. A cast in another hook counts for the module that it is hooked to."""
    found, running = Watched(), list[str]()

    def enter(name: str, *_: Any) -> None:
        found.callers.setdefault(name, set()).update(running[-1:])
        running.append(name)

    def leave(*_: Any) -> None:
        found.last.add(running.pop())

    for name, part in module.named_modules():
        if not isinstance(part, torch.jit.ScriptModule):  # which takes no hooks
            part.register_forward_pre_hook(partial(enter, name), prepend=True)
            part.register_forward_hook(leave)
    module = module.to(device) if device else module
    try:
        for call in calls:
            with torch.no_grad(), own_random_state(), _Watch(dtype, running, found) as watch:
                results = moved(call.copy(), device, None).of(module)
            watch.refuse(tensors_in(results))
    except _TooLargeError as error:
        found.trouble = error.trouble
    except Exception:  # as of operands of two types, or of a kernel that the type lacks
        found.trouble = Trouble(running[-1] if running else "", None)
    return found


class _TooLargeError(Exception):
    def __init__(self, trouble: Trouble) -> None:
        self.trouble = trouble


@dataclass(frozen=True)
class _AtRisk:
    """A tensor that is too large, or that is made from one."""

    tensor: torch.Tensor  # which keeps its id from being used again
    elements: torch.Tensor
    trouble: Trouble


class _Watch(TorchDispatchMode):
    """A value may overflow on its way into a tanh that it saturates, as the cube in GELU does. No other may."""

    def __init__(self, dtype: torch.dtype | None, running: list[str], found: Watched) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype, self._limit = dtype, torch.finfo(dtype).max / HEADROOM if dtype else math.inf
        self._running, self._found, self._at_risk = running, found, dict[int, _AtRisk]()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, operands = operator(*args, **(kwargs or {})), tree_leaves((args, kwargs))
        name, risks = operator.overloadpacket.__name__, [self._at_risk.get(id(one)) for one in operands]
        if not operator.is_view:
            self._found.computing.update(self._running[-1:])
            self._found.last.clear()
        risk = next(filter(None, risks), None)
        if risk is None:
            for tensor in tree_leaves(result) if not operator.is_view and "empty" not in name else ():
                self._look_at(tensor, operands)
        elif name in _CARRYING and result.shape == risk.tensor.shape:
            self._at_risk[id(result)] = replace(risk, tensor=result)
        elif name != "tanh" or (result[risk.elements].abs() != 1).any():
            self.refuse(operands)
        return result

    def refuse(self, values: list[Any]) -> None:
        for value in values:
            if risk := self._at_risk.get(id(value)):
                raise _TooLargeError(risk.trouble)

    def _look_at(self, tensor: Any, operands: list[Any]) -> None:
        for sign in (1, -1) if torch.is_tensor(tensor) and tensor.dtype == self._dtype else ():
            largest = _peak(tensor, sign)
            if largest > self._limit and not any(_is_mask(operand, sign) for operand in operands):
                trouble = Trouble(self._running[-1], largest)
                self._at_risk[id(tensor)] = _AtRisk(tensor, tensor.abs() > self._limit, trouble)


def _peak(value: Any, sign: int) -> float:
    if torch.is_tensor(value):
        has_numbers = value.is_floating_point() and value.numel()
        return sign * float(value.amax() if sign > 0 else value.amin()) if has_numbers else 0.0
    return sign * value if isinstance(value, float) else 0.0


def _is_mask(operand: Any, sign: int) -> bool:
    """A mask is meant to be huge, and so is what is made from it. In float32, real values get larger than float16's."""
    is_wide = torch.is_tensor(operand) and operand.dtype != torch.float16 and operand.numel() > 1
    peak = _peak(operand, sign)
    return peak > -(MASK if is_wide else MASK_IN_FLOAT16) or peak == torch.finfo(torch.float16).max
