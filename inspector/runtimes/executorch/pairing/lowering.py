"""Makes the changes to a recorded graph that lowering made to the program: integer inputs and outputs, and copies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from inspector.aten.facts import described
from inspector.ir.graph import Graph, Node, Ref, outside_inputs, renamed
from inspector.runtimes.executorch.etdump.events import Logged, flatten
from inspector.runtimes.executorch.etdump.runs import Step
from inspector.runtimes.executorch.etrecord.record import Method
from inspector.runtimes.executorch.pairing.links import Link, fits, is_copy, kernel_link
from inspector.runtimes.executorch.program.reader import CompiledMethod

_COPY = "dim_order_ops._to_dim_order_copy.default"

# Runs of one method must share their nodes, so each changed graph is made once.
_changed: WeakKeyDictionary[Graph, dict[object, Graph]] = WeakKeyDictionary()


def with_integer_edges(
    graph: Graph, method: Method, steps: list[Step], outputs: list[Logged], compiled: CompiledMethod | None
) -> Graph:
    """QuantizeInputs takes away the quantizer behind an input, and QuantizeOutputs the dequantizer before an output."""
    inputs = [given.name for given in graph.placeholders if given.kind in ("input", "literal")]
    taken = [compiled.values[at] for at in compiled.inputs] if compiled else []
    returned = [compiled.values[at] for at in compiled.outputs] if compiled else flatten(outputs)
    results = [result.name if isinstance(result, Ref) else "" for result in graph.results]
    edges: dict[Node, str | None] = {}  # each quantizer, with the type at its edge of the method if that is known
    for name, dtype in _with_dtypes(inputs, taken):
        if len(users := graph.consumers.get(name, [])) == 1 and users[0].family.startswith("quantize_per_tensor"):
            edges[users[0]] = dtype
    for name, dtype in _with_dtypes(results, returned):
        if (last := graph.producers.get(name)) and last.family.startswith("dequantize_per_tensor"):
            edges |= {} if graph.users(last) else {last: dtype}
    gone = tuple(
        node
        for node, dtype in edges.items()
        if ("int" in dtype if dtype else not _has_instruction(node, graph, method, steps))
    )
    if not gone:
        return graph
    known = _changed.setdefault(graph, {})
    if gone not in known:
        names = {node.outputs[0]: node.inputs[0] for node in gone}
        specs = graph.specs | {name: graph.specs[new] for new, name in names.items() if name in graph.inputs}
        nodes = tuple(renamed(node, names) for node in graph.nodes if node not in gone)
        known[gone] = replace(graph, nodes=nodes, results=tuple(renamed(list(graph.results), names)), specs=specs)
    return known[gone]


def _with_dtypes(names: list[str], values: Sequence[object]) -> list[tuple[str, str | None]]:
    dtypes = [getattr(value, "dtype", None) for value in values]
    return list(zip(names, dtypes if len(dtypes) == len(names) else [None] * len(names), strict=True))


def _has_instruction(quantizer: Node, graph: Graph, method: Method, steps: list[Step]) -> bool:
    """It shares its handle with its neighbours, so the instructions that have the handle are counted."""
    ran = {step.instruction: step for step in steps}
    siblings = [node for node in graph.nodes if node.handle == quantizer.handle]
    kernels = [ran.get(index, Step(index, 0)) for index, handle in method.kernels.items() if handle == quantizer.handle]
    listings = {index: delegate.handles.count(quantizer.handle or 0) for index, delegate in method.delegates.items()}
    if not any(listings.values()):
        alike = [node for node in siblings if node.op == quantizer.op]
        return sum(fits(step, quantizer, graph) for step in kernels) >= len(alike)
    if len(kernels) + sum(listings.values()) >= len(siblings):
        return True
    # Views and constants may be missing too. What the instructions logged then decides, if they logged anything.
    logged = [ran[index] for index, count in listings.items() if count and index in ran]
    arguments = [
        tensor for step in logged for tensor in step.tensors[: -(method.delegates[step.instruction].output_count or 1)]
    ]
    is_read = any(graph.admits(quantizer.inputs[0], tensor) for tensor in arguments)
    return is_read or any(step.partial for step in logged) or any(fits(step, quantizer, graph) for step in kernels)


@dataclass(frozen=True)
class _Copy:
    instruction: int
    value: str
    readers: tuple[Node, ...]
    handle: int | None


def with_inserted_copies(
    graph: Graph, method: Method, steps: list[Step], links: dict[int, Link]
) -> tuple[Graph, dict[int, Link]]:
    """A copy that changes a tensor's dim order is put right before the instruction that needs it."""
    copies: list[_Copy] = []
    following: Link | None = None
    for step in reversed(steps):
        if step.instruction in links:
            following = links[step.instruction]
        elif is_copy(step) and following and (copy := _copy_for(graph, method, step, following, copies)):
            copies.append(copy)
    if not copies:
        return graph, links
    known = _changed.setdefault(graph, {})
    if (key := tuple(copies)) not in known:
        known[key] = _inserted(graph, copies)
    changed = known[key]
    moved = {index: link.within(changed) for index, link in links.items()}
    return changed, moved | {copy.instruction: kernel_link(changed.by_name[_name(copy)]) for copy in copies}


def _copy_for(graph: Graph, method: Method, step: Step, reader: Link, found: list[_Copy]) -> _Copy | None:
    """It has the handle of the node whose result it copies, or none if that is an input."""
    handle = method.kernels.get(step.instruction)
    taken = {copy.value for copy in found if copy.readers[0] in reader.nodes}
    values = [
        name
        for name in outside_inputs(reader.nodes)
        if name in graph.specs and name not in taken and all(graph.admits(name, tensor) for tensor in step.tensors)
    ]
    if len(values) > 1:
        values = [name for name in values if getattr(graph.producers.get(name), "handle", None) == handle]
    readers = tuple(node for node in reader.nodes if values and values[0] in node.inputs)
    if len(values) != 1 or not set(graph.nodes).issuperset(readers):
        return None
    return _Copy(step.instruction, values[0], readers, handle)


def _inserted(graph: Graph, copies: list[_Copy]) -> Graph:
    nodes, specs = [], dict(graph.specs)
    for node in graph.nodes:
        own = [copy for copy in copies if node in copy.readers]
        for copy in own:
            if (name := _name(copy)) not in specs:
                specs[name] = replace(specs[copy.value], dim_order=())
                arguments = (("self", Ref(copy.value)),)
                nodes.append(described(Node(name, _COPY, arguments, (name,), copy.handle, node.origin, implicit=True)))
        nodes.append(renamed(node, {copy.value: _name(copy) for copy in own}))
    return replace(graph, nodes=tuple(nodes), specs=specs)


def _name(copy: _Copy) -> str:
    return f"{copy.value}.copy_{copy.instruction}"
