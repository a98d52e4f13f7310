"""What `repair` knows of a model on a target. PyTorch's models and model files each provide it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from inspector.ir.change import Change, Fault, Fix, Point
from inspector.locating.trials import Subject
from inspector.numerics.user_metric import Sample
from inspector.targets.calls import Call
from inspector.targets.runner import Target
from inspector.targets.toolchain import Workarounds


@dataclass(frozen=True)
class Built:
    """The model with a fix, on its target."""

    function: Callable[..., Any]  # as the user calls it
    results: Callable[[int], list[torch.Tensor]]  # makes one of the runs
    runner: Any  # the target's own function, which may know its backend and its time
    first_call: Call  # as that takes it
    nbytes: float  # of what ships; NaN if the target does not say


class Repairable(ABC):
    samples: list[Sample]  # one for each run
    digests: list[bytes]  # of each run's inputs

    @abstractmethod
    def build(self, fix: Fix) -> Built:
        """Runs the fix's code on copies, and puts the result on the target."""

    @abstractmethod
    def for_locate(self, fix: Fix, runs: list[int]) -> tuple[Subject, Target]:
        """What `locate` takes to examine the same."""

    @abstractmethod
    def workarounds(self, fix: Fix, faults: list[Fault]) -> Iterator[Change]:
        """Ways round the faults that remain with a fix, the least drastic first."""


def changed_target(target: Target, fix: Fix) -> Target:
    own = workarounds_of(target)
    if own is None or not fix.at(Point.TOOLCHAIN).changes:
        return target
    return own.target(fix.run(Point.TOOLCHAIN, **own.variables()))


def workarounds_of(target: Target) -> Workarounds | None:
    """A target of the user's own has none, even if it wraps one of ours: we could not make it anew."""
    return getattr(getattr(target, "toolchain", None), "workarounds", None)
