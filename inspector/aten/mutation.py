"""Gives every operator that writes to an argument one form: a node that also returns the argument's new value."""

from dataclasses import replace
from typing import Any

from inspector.aten.facts import described
from inspector.ir.graph import MAP, SCAN, Graph, Node, Origin, Placeholder, Ref, TensorSpec, Unsupported

WRAPPERS = ("higher_order.auto_functionalized", "higher_order.auto_functionalized_v2")

# Only the second wrapper says which arguments are written. Without it, these are the ones that we know of.
_WRITTEN = {
    "llama.update_cache": ("cache",),
    "llama.update_cache_with_indices": ("cache",),
    "llama.sdpa_with_kv_cache": ("key_cache", "value_cache"),
}


def written_arguments(op: str) -> tuple[str, ...]:
    return _WRITTEN.get(op.rpartition(".")[0], ())


def unwrapped(wrapper: Node) -> Node:
    """The operator inside `auto_functionalized`, whose outputs are its results and then all that it wrote to."""
    (_, op), *given = wrapper.arguments
    arguments = {name: value for name, value in given if not name.startswith("_")}
    extras = {name: value for name, value in given if name.startswith("_")}
    bases: list[Ref] = extras.pop("_all_bases", [])
    written = dict(enumerate(written_arguments(op))) if not bases else {}
    for key, index in extras.items():
        name = key.removeprefix("_").removesuffix("_base_index")
        if not key.endswith("_base_index") or index in written:
            arguments[name] = Unsupported("written view or list")
        elif index is None:
            arguments[name] = None
        else:
            arguments[name], written[index] = bases[index], name
    mutates = tuple(name for _, name in sorted(written.items()))
    return described(replace(wrapper, op=op, arguments=tuple(arguments.items()), mutates=mutates))


COPY, SELECT = "aten.copy_.default", "aten.select_copy.int"


def with_write_backs(graph: Graph) -> Graph:
    """Each of the graph's writes becomes a copy, unless it is one already."""
    copies = {}
    for target, value in graph.writes.items():
        producer = graph.producers.get(value)
        if producer is None or not producer.implicit:
            copies[target] = _copy(f"{target}.written", COPY, Ref(value), producer.origin if producer else Origin())
            graph.specs[copies[target].name] = graph.specs[target]
    written = {target: node.name for target, node in copies.items()}
    return replace(graph, nodes=(*graph.nodes, *copies.values()), writes=graph.writes | written)


def with_loop_copies(loop: Node, specs: dict[str, TensorSpec]) -> list[Node]:
    """A loop slices its sequences at the top of each pass. A scan also copies what it carries, first and last."""
    if loop.op not in (MAP, SCAN):
        return [loop]
    body, *groups = (value for _, value in loop.arguments)
    carried, sequences = (groups[0], groups[1]) if loop.op == SCAN else ([], groups[0])

    def copied(name: str, op: str, value: Any, like: str) -> Node:
        specs[name] = specs[like]
        return _copy(name, op, value, loop.origin)

    placeholders, slices = list(body.placeholders), []
    for index in range(len(carried), len(carried) + len(sequences)):
        name = placeholders[index].name
        placeholders[index] = Placeholder(f"{name}.slice", "input")
        specs[f"{name}.slice"] = specs[name]
        slices.append(copied(name, SELECT, Ref(f"{name}.slice"), name))
    names = [placeholder.name for placeholder in placeholders[: len(carried)]]
    first = [copied(f"{name}.first", COPY, value, name) for name, value in zip(names, carried, strict=True)]
    last = [copied(f"{name}.next", COPY, value, name) for name, value in zip(names, body.results, strict=False)]
    body = replace(
        body,
        placeholders=tuple(placeholders),
        nodes=(*slices, *body.nodes, *last),
        results=(*(Ref(node.name) for node in last), *body.results[len(last) :]),
    )
    if loop.op == SCAN:
        groups[0] = [Ref(node.name) for node in first]
    return [*first, replace(loop, arguments=tuple(("", value) for value in (body, *groups)))]


def _copy(name: str, op: str, value: Any, origin: Origin) -> Node:
    return described(Node(name, op, (("self", value),), (name,), origin=origin, implicit=True))
