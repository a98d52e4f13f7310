"""What a run must have logged, in order: the values that survive, and between them those that the graph implies."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from inspector.ir.graph import Graph, Ref, outside_inputs
from inspector.runtimes.executorch.etdump.events import MISSING, Logged, TensorRef
from inspector.runtimes.executorch.etdump.runs import DELEGATE_CALL, Step
from inspector.runtimes.executorch.pairing.links import InstructionMap, Link, is_loggable
from inspector.runtimes.executorch.salvage.sizes import size_of

Shapes = dict[str, tuple[int, ...]]


class MisfitError(Exception):
    """The evidence does not fit. The message says where."""


@dataclass(frozen=True)
class Entry:
    """One logged value. A `lost` one has no offset yet."""

    name: str | None
    value: Logged
    lost: bool = False
    guessed: bool = False  # it may have changed places with another of its delegate's outputs


@dataclass(frozen=True)
class Group:
    """What one instruction logged or, with no `step`, what the method returned."""

    step: Step | None
    results: list[Entry]
    # A delegate's come first. Their order is in doubt, and so is which of the weights that it reads were passed.
    arguments: list[Entry] = field(default_factory=list)
    weights: list[Entry] = field(default_factory=list)
    results_in_doubt: bool = False  # their order is a guess, and they differ in shape


def expected_groups(
    pairing: InstructionMap, steps: list[Step], outputs: list[Logged] | None, input_shapes: Callable[[], Shapes]
) -> list[Group]:
    """`outputs` is None for a run that did not finish."""
    graph = pairing.graph
    groups = [_of_step(pairing, step) for step in steps]
    if outputs is not None:
        names = [result.name if isinstance(result, Ref) else None for result in graph.results]
        groups.append(Group(None, _merged(graph, names, outputs, "the method's end")))
    entries = [entry for group in groups for entry in (*group.arguments, *group.results)]
    symbols: dict[str, int] = {}
    if any(isinstance(size, str) for entry in entries if entry.lost for size in graph.specs[entry.name or ""].shape):
        seen = {entry.name: entry.value.shape for entry in entries if isinstance(entry.value, TensorRef)}
        for name, shape in (*input_shapes().items(), *seen.items()):
            sizes = graph.specs[name].shape if name in graph.specs and graph.is_used(name) else ()
            symbols |= {text: size for text, size in zip(sizes, shape, strict=False) if isinstance(text, str)}

    def shaped(part: list[Entry]) -> list[Entry]:
        return [replace(item, value=_shaped(graph, item.name or "", symbols)) if item.lost else item for item in part]

    return [
        replace(group, results=shaped(group.results), arguments=shaped(group.arguments), weights=shaped(group.weights))
        for group in groups
    ]


def _of_step(pairing: InstructionMap, step: Step) -> Group:
    graph, link, where = pairing.graph, pairing.links.get(step.instruction), f"instruction {step.instruction}"
    if link and step.call == DELEGATE_CALL:
        return _of_delegate(graph, link, step, where)
    if link is None or not step.kernel or (link.nodes[0].listed and step.values):
        return Group(step, [Entry(None, value) for value in step.values])
    if link.nodes[0].listed:  # the writer gives up on a list after its first tensor
        rest = [Entry(name, None) for name in link.outputs[1:]]
        return Group(step, _merged(graph, link.outputs[:1], [], where) + rest)
    # Kernels from outside the generated libraries have a namespace, and log only their last argument.
    names = link.outputs[-1:] if "::" in (step.kernel or "") else link.outputs
    return Group(step, _merged(graph, names, step.values, where))


def _of_delegate(graph: Graph, link: Link, step: Step, where: str) -> Group:
    if link.exact:
        return Group(step, _merged(graph, [*link.inputs, *link.outputs], step.values, where))
    read = outside_inputs(link.nodes)
    lost = [Entry(name, None, lost=True) for name in read if not is_loggable(graph, name)]
    # A backend keeps most weights to itself, but not the buffers that the model writes to.
    weights = [entry for entry in lost if entry.name in graph.constants]
    split = max(len(step.values) - sum(map(partial(is_loggable, graph), link.outputs)), 0)
    arguments = [Entry(None, value) for value in step.values[:split]] + [item for item in lost if item not in weights]
    results = _merged(graph, link.outputs, step.values[split:], where)
    # Outputs come in the order of their nodes, which a record does not give within one debug handle.
    handles = [graph.producers[name].handle for name in link.outputs if name]
    shapes = {graph.specs[entry.name] for entry in results if entry.name and entry.lost}
    return Group(step, results, arguments, weights, len(set(handles)) < len(handles) and len(shapes) > 1)


def _merged(graph: Graph, names: Sequence[str | None], survivors: list[Logged], where: str) -> list[Entry]:
    if (count := sum(map(partial(is_loggable, graph), names))) != len(survivors):
        if count == len(names):
            return [Entry(None, value) for value in survivors]
        raise MisfitError(f"{where} has {len(survivors)} values left where the graph implies {count}")
    waiting = deque(survivors)
    return [Entry(name, waiting.popleft()) if is_loggable(graph, name) else Entry(name, None, True) for name in names]


def _shaped(graph: Graph, name: str, symbols: dict[str, int]) -> TensorRef:
    spec = graph.specs[name]
    sizes = [size_of(size, symbols) if isinstance(size, str) else size for size in spec.shape]
    shape = tuple(size for size in sizes if size is not None)
    if len(shape) < len(sizes):
        raise MisfitError(f"the shape of {name}, {spec}, follows neither from the inputs nor from a logged tensor")
    order = spec.dim_order or tuple(range(len(shape)))
    strides = (math.prod(max(shape[inner], 1) for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape)))
    return TensorRef(spec.dtype, shape, tuple(strides), MISSING)
