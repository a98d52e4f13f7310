"""One run of a model, in terms that no runtime owns."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from inspector.ir.graph import Graph, Node, Origin, Values, layers, outside_inputs

if TYPE_CHECKING:
    import torch

    from inspector.ir.finding import Finding

CPU = "cpu"  # the backend of a kernel
# What made an observation. A backend's own is a tensor from inside a delegate, which is compared but not judged.
KERNEL, DELEGATE, INSIDE_DELEGATE, MODULE = "kernel", "delegate", "backend", "module"
UNKNOWN_TYPE = "unknown element type"  # the problem of a tensor that cannot be read
FAILED = "its instruction failed"  # so that what it logged is no result
NO_NODE = "no node in the graph"

ValueKey = tuple[str, int]  # a value of the graph, and which pass of a loop made it
Address = tuple[int, int]  # in planned memory: an arena, and an offset in bytes


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still on disk. Each read gives a fresh copy."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def loaded(value: Any) -> Any:
    """A stored tensor's elements; anything else as it is."""
    return value.read() if isinstance(value, StoredTensor) else value


@dataclass(frozen=True, eq=False)
class Observation:
    """One output of one instruction. If it cannot be held against the graph, `problem` says why."""

    instruction: int
    iteration: int
    output: int
    kind: str
    tensor: StoredTensor | None
    op: str | None = None
    backend: str | None = None
    origin: Origin = field(default_factory=Origin)
    value: str | None = None  # its name in the graph
    node: Node | None = None  # which makes that value
    nodes: tuple[Node, ...] = ()  # all that the instruction ran
    debug_handle: int | None = None
    problem: str | None = None
    arguments: dict[str, StoredTensor] = field(default_factory=dict)  # the values that a delegate saw, by their names

    @property
    def key(self) -> ValueKey:
        return self.value or "", self.iteration


@dataclass(frozen=True, eq=False)
class Trace:
    """Any part may be absent. A run with no known graph has the empty one."""

    run: int = 0
    method: str | None = None
    complete: bool = True
    graph: Graph = field(default_factory=Graph)
    given: Values = field(default_factory=dict)  # weights and inputs, and mutable buffers as they start out
    assumed: frozenset[str] = frozenset()  # those of the inputs and buffers that may not be what the device had
    observations: list[Observation] = field(default_factory=list)  # in the order that they were made
    outputs: list[Any] = field(default_factory=list)  # what the method returned: stored tensors and numbers
    backends: dict[Node, str] = field(default_factory=dict)  # of the delegated nodes
    # By node name, what a backend computes where that is not what the graph says.
    replacements: dict[str, Callable[..., Any]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # doubts about the above
    offered: Values = field(default_factory=dict)  # the user's inputs. `given` has the device's, where it logged them
    error: str | None = None  # what the runtime said of an incomplete run
    failure: Observation | None = None  # the instruction at which an incomplete run stopped
    addresses: dict[str, Address] = field(default_factory=dict)  # of values, if the files have the memory plan
    # A kernel's node with the numbers and constant tensors that its instruction really has, if the files say.
    compiled: Callable[[Observation], Node | None] = lambda observation: None
    is_own: bool = False  # we ran the model ourselves, so no file can have been mixed up
    findings: tuple[Finding, ...] = ()  # what experiments on the live model showed, which no replay can repeat
    unchecked: tuple[str, ...] = ()  # what of the run's results could not be seen, so that it cannot be healthy
    bounds: dict[str, float] = field(default_factory=dict)  # by value: allowed errors measured on the live model

    @cached_property
    def observed(self) -> dict[ValueKey, Observation]:
        """The device's values of the graph, which are what is judged."""
        return {one.key: one for one in self.observations if not one.problem and one.kind != INSIDE_DELEGATE}

    def device(self, value: str, iteration: int) -> torch.Tensor | None:
        observation = self.observed.get((value, iteration))
        return observation.tensor.read() if observation and observation.tensor else None

    def modules_behind(self, observation: Observation) -> list[str]:
        """The modules of all that an output depends on within its instruction."""
        nodes = list(observation.nodes)
        if observation.value is not None and len(nodes) > 1:
            nodes = self.graph.upstream([observation.value], stop=set(outside_inputs(nodes)))
        return list(dict.fromkeys(node.origin.module for node in layers(nodes) if node.origin.module is not None))
