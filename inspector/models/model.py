"""What `locate` and `capture` know of a model. Each framework or file format provides it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from inspector.ir.finding import Finding
from inspector.ir.graph import Graph
from inspector.runtimes.captures.capture import Capture, ModelTensors
from inspector.targets.calls import Call
from inspector.targets.runner import Target

ChooseTaps = Callable[[Graph], Collection[str]]


@dataclass(frozen=True)
class Program:
    """One form of a model, for one use by a target."""

    content: Any  # what the target is handed, such as an ExportedProgram
    graph: Graph
    taps: tuple[str, ...]  # the values that it returns after the graph's results
    restore: tuple[Callable[[Any], Any], ...] = ()  # for each tap, if they come in another form than their values have


@dataclass
class Model(ABC):
    """A model's graph, with the inputs of its runs."""

    graph: Graph
    tensors: ModelTensors
    calls: list[Call]  # the inputs again, as the target's function takes them
    findings: dict[int, tuple[Finding, ...]] = field(default_factory=dict)  # by run: where it is not the user's model
    notes: tuple[str, ...] = ()
    is_converted: bool = False  # it is the user's model in another float type
    is_cheap_to_tap: bool = False  # so that even a run that leaves no doubt is looked into
    unchecked: tuple[str, ...] = ()  # what of each run's results cannot be seen

    @abstractmethod
    def with_taps(self, taps: Collection[str]) -> Program:
        """Returns a program that also returns these values, and that a target may change.

        With no taps it is what the user would ship, and has been through no rewrite of ours.
        """

    @abstractmethod
    def layers(self, operands: list[tuple[Any, Any]]) -> tuple["Model", tuple[str, ...]]:
        """Returns a small model in the same format, and the operators that it tests: a linear layer and a convolution.

        For each pair of input and weight matrices, and for each operator, it returns `inputs @ weights.T`.
        """

    @abstractmethod
    def written_inputs(self, call: Call) -> dict[str, Any]:
        """Returns those of a call's tensors that the graph writes to, by its names for them."""


@dataclass(frozen=True)
class Deployment:
    """A model on a target: its first capture, and the ways to look inside it."""

    first: Capture
    model: Model | None  # None if it has no graph that computes what it does
    target: Target  # which takes that model's programs
    by_modules: Callable[[], Iterator[Capture]] | None = None  # captures that need no graph, the finest first
    # If the target runs modules as they are: given a path and a run, that submodule with its call, if it gets one.
    submodule: Callable[[str, int], tuple[Any, Call] | None] | None = None
    adapt: Callable[[Target], Target] = lambda target: target  # as `target` was made from the user's
