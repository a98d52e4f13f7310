"""What a built-in target says of its own insides, so that a search can find a step at fault, and a way round it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from inspector.ir.change import Change, Fault
from inspector.ir.experiment import Runtime
from inspector.ir.graph import MOST_LAYERS
from inspector.targets.runner import Target

_USED: ContextVar[list["Toolchain"] | None] = ContextVar("used toolchains", default=None)
_IS_TIMING = ContextVar("operators are timed", default=False)


@dataclass(frozen=True)
class ToolchainStep:
    name: str  # empty for one that is the user's own
    target: Target  # which ends with this step, and runs what it made in the plainest way
    passes: Callable[[], list[str]] = list  # that can be turned off. Of two that would do, the earlier is named
    without: Callable[[list[str]], Target] | None = None


@dataclass(frozen=True)
class Workarounds:
    """The toolchain's own ways round a fault. Each is code that sets or edits some variables."""

    changes: Callable[[list[Fault]], Iterable[Change]]  # the least drastic first
    target: Callable[[dict[str, Any]], Target]  # from the variables as that code leaves them
    variables: Callable[[], dict[str, Any]] = dict  # new ones for the code to find


@dataclass(frozen=True)
class Toolchain:
    """The steps are in order, and the last one's target is the whole toolchain."""

    for_programs: list[ToolchainStep]
    for_files: list[ToolchainStep] = field(default_factory=list)
    runtime: Runtime | None = None  # None if it has options that a script cannot spell
    workarounds: Workarounds | None = None
    times_operators: bool = False  # within `timing_operators`, its functions have a method `operator_times`

    def announce(self) -> None:
        used = _USED.get()
        if used is not None and not any(self is other for other in used):
            used.append(self)


@dataclass(frozen=True)
class BuiltInTarget:
    prepare: Target
    toolchain: Toolchain
    exporter: Callable[..., Any] | None = None  # in place of torch.export.export

    def __call__(self, model: Any) -> Callable[..., Any]:
        self.toolchain.announce()
        return self.prepare(model)


@contextmanager
def toolchains_used() -> Iterator[list[Toolchain]]:
    """Lists those that take a model within the block, also behind a wrapper of the user's."""
    used: list[Toolchain] = []
    token = _USED.set(used)
    try:
        yield used
    finally:
        _USED.reset(token)


@contextmanager
def timing_operators() -> Iterator[None]:
    """A target that takes a model within the block keeps what it needs to tie its operators' times to the model.

    Its function's `operator_times` is given a function that makes all runs again, on whatever that is called with.
    """
    token = _IS_TIMING.set(True)
    try:
        yield
    finally:
        _IS_TIMING.reset(token)


def is_timing_operators() -> bool:
    return _IS_TIMING.get()


def guilty_passes(faults: list[Fault], step: str) -> list[str]:
    return list(dict.fromkeys(name for fault in faults if fault.step == step for name in fault.passes))


def module_choices(faults: list[Fault]) -> list[tuple[str, ...]]:
    """Sets of modules to route round: one of each fault's at a time, and then all of them."""
    placed = [fault.modules for fault in faults if fault.modules]
    count = min(max(map(len, placed), default=0), MOST_LAYERS)
    choices = [[modules[min(position, len(modules) - 1)] for modules in placed] for position in range(count)]
    choices += [[module for modules in placed for module in modules]] if placed else []
    return list(dict.fromkeys(tuple(dict.fromkeys(choice)) for choice in choices))


def is_plain_data(value: Any) -> bool:
    if isinstance(value, dict):
        return is_plain_data([*value, *value.values()])
    if isinstance(value, list | tuple):
        return all(map(is_plain_data, value))
    return isinstance(value, str | int | float | None)
