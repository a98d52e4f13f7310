"""A method's graph, as plain data that needs no torch. Value names are unique across nested graphs."""

import json
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol

from inspector.ir.op_info import DEQUANTIZE, OpInfo

COND, MAP, SCAN = "higher_order.cond", "higher_order.map_impl", "higher_order.scan"
ATEN, ONNX, TFLITE = "aten", "onnx", "tflite"  # the operator sets
TAP = "executorch_devtools.tap.Tensor"  # returns a value, or statistics of it, for debugging
MOST_LAYERS = 3  # of one fused group, such as a convolution, its batch norm and its activation
HALF_TYPES = ("float16", "bfloat16")
_UNDESCRIBED = OpInfo()

Values = dict[str, Any]  # tensors and numbers, by their names in a graph


class Shaped(Protocol):
    """A tensor as a dump or a program describes it."""

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class Ref:
    """An argument that is another value of the graph."""

    name: str


@dataclass(frozen=True)
class TorchName:
    """An argument that is a constant of torch's, such as `float32` or `channels_last`."""

    name: str


@dataclass(frozen=True)
class Unsupported:
    """An argument of a kind that we cannot rebuild."""

    kind: str


@dataclass(frozen=True)
class TensorSpec:
    """A symbolic size is its expression's text."""

    dtype: str
    shape: tuple[int | str, ...]
    dim_order: tuple[int, ...] = field(default=(), compare=False)  # outermost first; empty if that is their own order

    def admits(self, dtype: str, shape: tuple[int, ...]) -> bool:
        # The runtime has no uint16 of its own in some releases, and logs bits16 for it.
        if dtype.replace("bits16", "uint16") != self.dtype:
            return False
        if len(shape) != len(self.shape):
            return {*shape, *self.shape} <= {1}  # backends blur a scalar with a tensor of one element
        return all(isinstance(ours, str) or ours == theirs for ours, theirs in zip(self.shape, shape, strict=True))

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Origin:
    """Where in the model a node comes from. The model itself is the module ""."""

    module: str | None = None
    source: str | None = None
    code: str | None = None


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str  # "aten.add.Tensor", or ONNX's "Add"
    arguments: tuple[tuple[str, Any], ...]  # positional ones have the name ""
    outputs: tuple[str, ...]
    handle: int | None = None
    origin: Origin = Origin()
    packed: bool = False  # the operator returns a sequence, even if of one
    listed: bool = False  # the sequence is one list, not several results
    implicit: bool = False  # a copy that the runtime makes on its own; its value is its argument's
    mutates: tuple[str, ...] = ()  # the arguments that it writes to; its last outputs are their new values
    lineage: str = ""  # JSON: the nodes of earlier exports that it came from
    stack_trace: str | None = None
    module_stack: str | None = None
    written: str | None = None  # the function that the model called, if the node is a part of that
    call: str | None = None  # tells that call from others of the same function
    info: OpInfo = _UNDESCRIBED  # set by the graph's reader, and again by whoever changes the operator or its numbers

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The values that the node reads, in order of first use."""
        return tuple(dict.fromkeys(references([value for _, value in self.arguments])))

    @property
    def results(self) -> tuple[str, ...]:
        """The outputs that the operator itself returns."""
        return self.outputs[: len(self.outputs) - len(self.mutates)]

    @cached_property
    def ancestor(self) -> str:
        """The name that the node, or the one that it was decomposed from, had in the first export."""
        name = self.name
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            earlier = json.loads(self.lineage)
            while earlier:
                name, earlier = str(earlier[0]["name"]), earlier[0]["from_node"]
        return name

    @cached_property
    def bodies(self) -> list["Graph"]:
        return [value for _, value in self.arguments if isinstance(value, Graph)]

    @cached_property
    def family(self) -> str:
        return family_of(self.op)

    def argument(self, name: str, default: Any = None) -> Any:
        return dict(self.arguments).get(name, default)


Evaluate = Callable[[Node, Values], list[Any]]  # given a node and the values at hand, returns the node's outputs


@dataclass(frozen=True)
class Placeholder:
    name: str
    kind: Literal["weight", "input", "literal", "opaque"]
    key: str | None = None  # a weight's name in the state dict or among the constants


@dataclass(frozen=True)
class DelegateCall:
    """Names, in the order of the delegate's arguments. Only a graph that was saved after lowering has these."""

    nodes: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Graph:
    placeholders: tuple[Placeholder, ...] = ()
    nodes: tuple[Node, ...] = ()
    results: tuple[Any, ...] = ()  # what the runtime returns: mutated inputs, then the model's outputs
    specs: dict[str, TensorSpec] = field(default_factory=dict)  # of nested graphs too
    sizes: dict[str, str] = field(default_factory=dict)  # integer value -> its expression's text
    writes: dict[str, str] = field(default_factory=dict)  # mutated buffer or input -> its value after a run
    delegate_calls: tuple[DelegateCall, ...] = ()  # in the order that they run
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)  # size symbol -> its least and greatest value
    has_dataflow: bool = True  # False if each node only stands for a module's recorded result, and reads no other
    operators: str = ATEN

    @cached_property
    def state(self) -> dict[str, str]:
        """The writes that last until the next run."""
        return {target: value for target, value in self.writes.items() if target not in self.inputs}

    @cached_property
    def inputs(self) -> list[str]:
        return [placeholder.name for placeholder in self.placeholders if placeholder.kind == "input"]

    @cached_property
    def weights(self) -> frozenset[str]:
        return frozenset(placeholder.name for placeholder in self.placeholders if placeholder.kind == "weight")

    @cached_property
    def constants(self) -> frozenset[str]:
        """The weights that no run changes, and all that follows from them alone. A compiler may compute it ahead."""
        constants = set(self.weights - self.writes.keys())
        for node in self.nodes:
            if constants.issuperset(node.inputs):
                constants.update(node.outputs)
        return frozenset(constants)

    @cached_property
    def foldable(self) -> frozenset[str]:
        """The constants that are the same in every run, which those that follow from a random draw are not."""
        drawn: set[str] = set()
        for node in self.nodes:
            if node.info.may_draw or not drawn.isdisjoint(node.inputs):
                drawn.update(node.outputs)
        return self.constants - drawn

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.walk()}

    @cached_property
    def parent_modules(self) -> frozenset[str]:
        """The modules that hold others."""
        return frozenset(module.rpartition(".")[0] for module in self.modules)

    @cached_property
    def modules(self) -> dict[str, list[Node]]:
        """Each module's nodes, with those of all that it holds."""
        modules: dict[str, list[Node]] = {}
        for node in self.walk():
            for module in enclosing(node.origin.module or ""):
                modules.setdefault(module, []).append(node)
        return modules

    def walk(self) -> Iterator[Node]:
        """All nodes, those of nested graphs too."""
        return with_nested(self.nodes)

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.walk() for name in node.outputs}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        consumers: dict[str, list[Node]] = {}
        for node in self.walk():
            for name in node.inputs:
                consumers.setdefault(name, []).append(node)
        return consumers

    @cached_property
    def returned(self) -> frozenset[str]:
        """Values that outlive this graph or one nested in it."""
        nested = (name for node in self.nodes for body in node.bodies for name in body.returned)
        return frozenset([*references(list(self.results)), *self.writes.values(), *nested])

    @cached_property
    def needed(self) -> frozenset[str]:
        """The values that the results or the state depend on."""
        if not self.has_dataflow:
            return frozenset(self.producers)
        return self.returned.union(*(node.inputs for node in self.upstream(self.returned)))

    @cached_property
    def dtypes(self) -> frozenset[str]:
        return frozenset(spec.dtype for spec in self.specs.values())

    @cached_property
    def is_quantized(self) -> bool:
        return any(node.info.is_quantized for node in self.walk())

    @cached_property
    def order(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.walk())}

    def upstream(self, values: Iterable[str], stop: Container[str] = ()) -> list[Node]:
        """The nodes that make `values` and all they need, in graph order, going no further back than `stop`."""
        found: set[Node] = set()
        pending = list(values)
        while pending:
            if (node := self.producers.get(pending.pop())) is not None and node not in found:
                found.add(node)
                pending += (name for name in node.inputs if name not in stop)
        return sorted(found, key=self.order.__getitem__)

    def shared_quantizers(self, values: Iterable[str]) -> dict[str, str]:
        """For each of these that is dequantized with a fixed scale from integers that others read too, the integers.

        That is how a quantized value is tapped.
        """
        found = {}
        for name in values:
            node = self.producers.get(name)
            if node and node.info.quantizer_role == DEQUANTIZE and node.info.grid and len(node.inputs) == 1:
                integers = node.inputs[0]
                if integers in self.producers and len(self.consumers[integers]) > 1:
                    found[name] = integers
        return found

    def users(self, node: Node) -> list[Node]:
        return [user for name in node.outputs for user in self.consumers.get(name, ())]

    def is_used(self, value: str) -> bool:
        return value in self.consumers or value in self.returned or not self.has_dataflow

    def admits(self, value: str, tensor: Shaped) -> bool:
        return value in self.specs and self.specs[value].admits(tensor.dtype, tensor.shape)


def family_of(op: str) -> str:
    """An operator's name without namespace and overload: "add", or "Add"."""
    if "::" in op:
        return op.rpartition("::")[2]
    return op.split(".")[1] if "." in op else op


def check_flow(graph: Graph) -> None:
    """Raises ValueError unless each value is made once, and before it is read, so no walk can go round in circles."""
    known = {placeholder.name for placeholder in graph.placeholders}
    for node in graph.walk():
        known.update(node.inputs)
        if not known.isdisjoint(node.outputs) or len(set(node.outputs)) < len(node.outputs):
            raise ValueError(f"{node.name} makes a value that is already in use")
        known.update(node.outputs)
    made = {placeholder.name for placeholder in graph.placeholders}.union(*(node.outputs for node in graph.nodes))
    if missing := {*references(list(graph.results)), *graph.writes.values()} - made:
        raise ValueError(f"it returns {min(missing)}, which nothing makes")


def enclosing(module: str) -> list[str]:
    """The model, and each module from there down to this one."""
    names = module.split(".") if module else []
    return [".".join(names[:depth]) for depth in range(len(names) + 1)]


def common_module(modules: list[str]) -> str | None:
    """The innermost module that holds all of `modules`."""
    shared = []
    for parts in zip(*(module.split(".") for module in modules), strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return ".".join(shared) if modules else None


def layers(nodes: Collection[Node]) -> list[Node]:
    """The nodes that speak for a group. Quantizers borrow their neighbours' modules, so they count last."""
    return [node for node in nodes if not node.info.quantizer_role and not node.info.is_dropout] or list(nodes)


def main_layer(nodes: Collection[Node]) -> Node | None:
    """The one that a fused group goes by: its convolution or product, or else the last that computes anything.

    None if they are too many to be one group.
    """
    heavy = [node for node in nodes if node.info.is_product]
    computing = [node for node in layers(nodes) if not node.info.is_exact] or layers(nodes)
    return None if len(heavy) > 1 or not nodes else (heavy or computing)[-1]


def outside_inputs(nodes: Collection[Node]) -> list[str]:
    """What the nodes read and do not make."""
    made = {name for node in nodes for name in node.outputs}
    return list(dict.fromkeys(name for node in nodes for name in node.inputs if name not in made))


def nodes_that_ran(nodes: list[Node], value: str, inside: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """The nodes that make `value`, with each branch or loop replaced by what ran `inside` it and counts for that."""
    if inside.keys().isdisjoint(nodes):
        return nodes
    wanted = {value, *(name for node in nodes for name in node.inputs)}
    ran: list[Node] = []
    for node in nodes:
        if node in inside:
            feeding = _feeding(node, wanted)
            ran += [inner for inner in inside[node] if inner in feeding and not inner.bodies]
        else:
            ran.append(node)
    return ran or nodes


def _feeding(flow: Node, wanted: Container[str]) -> set[Node]:
    """The nodes inside a branch or a loop that its `wanted` outputs may depend on."""
    if flow.op in (SCAN, "Scan", "Loop"):  # one pass's results feed the next
        return set(with_nested([flow]))
    feeding: set[Node] = set()
    for body in flow.bodies:
        results = [result for result, name in zip(body.results, flow.outputs, strict=False) if name in wanted]
        feeding.update(with_nested(body.upstream(references(results))))
    return feeding


def with_nested(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, each after all those of its branches or its loop's body."""
    for node in nodes:
        for body in node.bodies:
            yield from body.walk()
        yield node


def renamed(item: Any, names: Mapping[str, str]) -> Any:
    """A node or an argument, reading the values that `names` gives in place of its own."""
    if isinstance(item, Node) and not names.keys().isdisjoint(item.inputs):
        return replace(item, arguments=tuple((name, renamed(value, names)) for name, value in item.arguments))
    if isinstance(item, list):
        return [renamed(member, names) for member in item]
    return Ref(names.get(item.name, item.name)) if isinstance(item, Ref) else item


def references(argument: Any) -> Iterator[str]:
    if isinstance(argument, Ref):
        yield argument.name
    elif isinstance(argument, list):
        for item in argument:
            yield from references(item)
