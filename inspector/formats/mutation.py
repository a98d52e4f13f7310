"""Gives every operator that writes to an argument one form: a node that also returns the argument's new value."""

from dataclasses import replace

from inspector.formats.graph import Node, Ref, Unsupported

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
    return replace(wrapper, op=op, arguments=tuple(arguments.items()), mutates=mutates)
