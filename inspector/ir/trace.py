"""One run of a model, in terms that no runtime owns."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from inspector.ir.arithmetic import Arithmetic
from inspector.ir.graph import Evaluate, Graph, Node, Origin, Values, layers, outside_inputs, with_nested
from inspector.ir.unknown import no_reference
from inspector.numerics.names import dtype_name

if TYPE_CHECKING:
    import torch

    from inspector.ir.finding import Finding

CPU = "cpu"  # the backend of a kernel
CPUS = (CPU, "CPUExecutionProvider")  # what an accelerator falls back to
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

    @property
    def all_nodes(self) -> list[Node]:
        """`nodes`, and those inside their branches and loops."""
        return list(with_nested(self.nodes))


@dataclass(frozen=True)
class CompiledKernel:
    """A kernel's node with the numbers and constant tensors that its instruction really has."""

    node: Node
    defaults: dict[str, Any]  # of its operator's arguments, for those that the graph leaves out


def _no_oracle(node: Node, values: Values) -> list[Any]:
    return [no_reference(node.op)] * len(node.outputs)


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
    oracle: Evaluate = _no_oracle  # what each node should give, on the backend that ran it
    # The names of the nodes for which the oracle has had to ask the runtime's own kernel. It adds to them as it works.
    borrowed: Container[str] = ()
    arithmetic: Mapping[str, Arithmetic] = field(default_factory=dict)  # by backend
    notes: tuple[str, ...] = ()  # doubts about the above
    offered: Values = field(default_factory=dict)  # the user's inputs. `given` has the device's, where it logged them
    failure: Observation | None = None  # the instruction at which an incomplete run stopped
    addresses: dict[str, Address] = field(default_factory=dict)  # of values, if the files have the memory plan
    compiled: Callable[[Observation], CompiledKernel | None] = lambda observation: None  # if the files say
    is_own: bool = False  # we ran the model ourselves, so no file can have been mixed up
    is_converted: bool = False  # the graph is the user's model in another float type, so its reference is widened
    findings: tuple[Finding, ...] = ()  # what experiments on the live model showed, which no replay can repeat
    unchecked: tuple[str, ...] = ()  # what of the run's results could not be seen, so that it cannot be healthy
    bounds: dict[str, float] = field(default_factory=dict)  # by value: allowed errors measured on the live model

    @cached_property
    def observed(self) -> dict[ValueKey, Observation]:
        """The device's values of the graph, which are what is judged."""
        return {one.key: one for one in self.observations if not one.problem and one.kind != INSIDE_DELEGATE}

    @cached_property
    def positions(self) -> dict[Observation, int]:
        return {one: position for position, one in enumerate(self.observations)}

    @cached_property
    def opaque_flow(self) -> frozenset[Node]:
        """The branches and loops that are judged as one operator, since the device shows nothing inside them."""
        flows = [node for node in self.graph.walk() if node.bodies]
        if flows and not self.is_own:  # a runtime follows a branch itself, unless it lies inside a delegate
            delegated = {node for one in self.observations if one.kind == DELEGATE for node in one.all_nodes}
            flows = [node for node in flows if node in delegated]
        seen = {name for name, _ in self.observed}
        return frozenset(node for node in flows if all(seen.isdisjoint(body.producers) for body in node.bodies))

    def contradicts_graph(self, value: str, tensor: torch.Tensor) -> bool:
        """Whether our own trace has a tensor of another type or shape for a value than the graph states."""
        spec = self.graph.specs.get(value)
        return self.is_own and spec is not None and not spec.admits(dtype_name(tensor.dtype), tuple(tensor.shape))

    def arithmetic_of(self, backend: str | None) -> Arithmetic:
        return self.arithmetic.get(backend or CPU, Arithmetic())

    def device(self, value: str, iteration: int) -> torch.Tensor | None:
        observation = self.observed.get((value, iteration))
        if observation is None or observation.tensor is None:
            return None
        tensor, spec = observation.tensor.read(), self.graph.specs.get(value)
        if spec and tensor.numel() == 1 and set(spec.shape) <= {1}:  # backends blur a scalar with one element
            return tensor.reshape([1] * len(spec.shape))
        return tensor

    def modules_behind(self, observation: Observation) -> list[str]:
        """The modules of all that an output depends on within its instruction."""
        nodes = list(observation.nodes)
        if observation.value is not None and len(nodes) > 1:
            nodes = self.graph.upstream([observation.value], stop=set(outside_inputs(nodes)))
        return list(dict.fromkeys(node.origin.module for node in layers(nodes) if node.origin.module is not None))
