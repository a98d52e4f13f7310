"""Undoes what lowering did to a graph that was saved late, so that it reads like any other.

After `to_backend()` a delegate is one node, with its own graph inside as text. After `to_executorch()` kernels also
write into tensors that they are handed, and buffers are written in place.
"""

from dataclasses import replace

from inspector.aten.facts import described
from inspector.aten.mutation import written_arguments
from inspector.ir.graph import DelegateCall, Graph, Node, Ref, TorchName, references, renamed

CALL_DELEGATE = "higher_order.executorch_call_delegate"
ALLOC, VIEW = "memory.alloc", "executorch.exir.memory.view"
_COPY = "aten.copy_.default"

# The out variants of these have no `dtype` argument: they take the type of the tensor that they are handed.
_TYPED_BY_OUT = (
    *("arange", "full", "full_like", "ones", "ones_like", "scalar_tensor", "zeros", "zeros_like"),
    *("_to_copy", "_to_dim_order_copy"),
)


def with_delegates_inlined(graph: Graph, inner_graphs: dict[str, Graph]) -> Graph:
    """`inner_graphs` are by the delegates' names. A call's first argument has that name."""
    placeholders, writes = list(graph.placeholders), dict(graph.writes)
    nodes: list[Node] = []
    calls = []
    names: dict[str, str] = {}  # of a call's outputs -> those of the inner values that they are
    for node in graph.nodes:
        node = renamed(node, names)
        if node.op != CALL_DELEGATE:
            nodes.append(node)
            continue
        inner = inner_graphs[node.arguments[0][0]]
        passed = [value.name for _, value in node.arguments if isinstance(value, Ref)]
        given = dict(zip(inner.inputs, passed, strict=True))
        members = [renamed(member, given) for member in inner.nodes]
        results = [given.get(name, name) for name in references(list(inner.results))]
        names.update(zip(node.outputs, results[len(results) - len(node.outputs) :], strict=True))
        placeholders += [placeholder for placeholder in inner.placeholders if placeholder.kind != "input"]
        writes |= {given.get(target, target): value for target, value in inner.writes.items()}
        graph.specs.update(inner.specs)
        graph.sizes.update(inner.sizes)
        nodes += members
        own = tuple(member.name for member in members if not member.implicit)
        calls.append(DelegateCall(own, tuple(passed), tuple(names[name] for name in node.outputs)))
    return replace(
        graph,
        placeholders=tuple(placeholders),
        nodes=tuple(nodes),
        results=tuple(renamed(list(graph.results), names)),
        writes={target: names.get(value, value) for target, value in writes.items()},
        delegate_calls=tuple(calls),
    )


def was_emitted(graph: Graph) -> bool:
    return any(node.op in (ALLOC, VIEW) for node in graph.walk())


def without_planned_memory(graph: Graph, handles: dict[int, int | None]) -> Graph:
    """The emitter overwrote each kernel's debug handle with its instruction. `handles` has them by instruction."""
    allocated = {name for node in graph.nodes if node.op == ALLOC for name in node.outputs}
    placeholders = {placeholder.name for placeholder in graph.placeholders}
    nodes, writes = [], {}
    latest: dict[str, str] = {}  # a tensor that was written in place -> the value that it holds now
    for original in graph.nodes:
        node = renamed(_functional(original, graph, allocated, handles), latest)
        target = original.argument("self") if node.op == _COPY else None
        if isinstance(target, Ref) and target.name in placeholders:
            writes[target.name] = latest[node.outputs[0]] = node.argument("src").name
            continue
        for argument in written_arguments(node.op):
            target, value = original.argument(argument).name, f"{node.name}.{argument}"
            graph.specs[value], latest[target] = graph.specs[target], value
            writes |= {target: value} if target in placeholders else {}
            node = replace(node, outputs=(*node.outputs, value), mutates=(*node.mutates, argument), packed=True)
        if node.op.startswith("aten.") and node.family.endswith("_") and node.inputs[0] in placeholders:
            writes[node.inputs[0]] = node.outputs[0]
        if node.op != ALLOC:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes), results=tuple(renamed(list(graph.results), latest)), writes=writes)


def _functional(node: Node, graph: Graph, allocated: set[str], handles: dict[int, int | None]) -> Node:
    """It keeps its out variant's name, from which the replay finds the functional one."""
    if node.op == VIEW:  # a view has no handle in the map, so it keeps one that now means something else
        arguments = tuple(zip(("self", "size"), (value for _, value in node.arguments), strict=True))
        return described(replace(node, op="aten.view_copy.default", arguments=arguments, handle=None))
    kept = [
        (name, without_planned_memory(value, {}) if isinstance(value, Graph) else value)
        for name, value in node.arguments
        if allocated.isdisjoint(references(value))
    ]
    if node.family in _TYPED_BY_OUT:
        kept.append(("dtype", TorchName(graph.specs[node.outputs[0]].dtype)))
    return replace(node, arguments=tuple(kept), handle=None if node.handle is None else handles.get(node.handle))
