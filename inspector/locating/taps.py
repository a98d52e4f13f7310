"""Chooses the values of a graph to make extra outputs of: its taps."""

import fnmatch
from collections.abc import Collection, Iterable

from inspector.exceptions import InspectorError
from inspector.ir.graph import Graph, Node, enclosing
from inspector.ir.names import nearest
from inspector.ir.op_info import CHOOSE_QPARAMS, DEQUANTIZE, QUANTIZE

Taps = bool | str | Iterable[str] | None


def layer_taps(graph: Graph) -> list[str]:
    """Returns the end of each layer, in graph order. These taps leave a backend free to fuse what it usually does."""
    written = {graph.producers[write].inputs[0] for write in graph.writes.values()}
    varying = _varying(graph)
    return [name for name in _tappable(graph) if name in written or (name in varying and _ends_a_layer(graph, name))]


def inner_taps(graph: Graph, values: Collection[str]) -> list[str]:
    """Returns those of the values that a tap can show, although it may part what a backend fuses."""
    return [name for name in _tappable(graph) if name in values and not _is_by_a_quantizer(graph, name)]


def module_borders(graph: Graph, values: Collection[str]) -> list[str]:
    """Returns those of the inner taps that one module hands to another."""

    def is_border(name: str) -> bool:
        users, module = graph.consumers[name], graph.producers[name].origin.module
        return any(user.origin.module != module for user in users) and not any(user.info.is_dropout for user in users)

    return list(filter(is_border, inner_taps(graph, values)))


def chosen_taps(graph: Graph, taps: Taps) -> list[str]:
    """`taps` is True for every layer, or patterns of nodes and modules. A module stands for the layers in it."""
    every = layer_taps(graph)
    if taps is True:
        return every
    tappable, varying, found = _tappable(graph), _varying(graph), set[str]()
    layers = [name for name in tappable if name in varying and not _only_moves(graph, name)]
    for pattern in [taps] if isinstance(taps, str) else taps or ():
        named = [name for name in layers if fnmatch.filter(_names(graph.producers[name]), pattern)]
        if pattern in graph.specs and pattern in graph.producers:
            found.add(pattern)
        elif named:
            found.update(_layer_end(graph, name, every) for name in named)
        else:
            known = [*every, *filter(None, graph.modules)]
            raise InspectorError(f"there is nothing to tap in {pattern!r}; {nearest(pattern, known, 'taps=True')}")
    return [name for name in tappable if name in found]


def _names(node: Node) -> list[str]:
    return [node.name, *enclosing(node.origin.module or "")[1:]]


def _tappable(graph: Graph) -> list[str]:
    """The tensors that the graph computes on the way to its results, outside its branches and loops."""
    results = {getattr(result, "name", None) for result in graph.results}
    names = [name for node in graph.nodes if not node.implicit for name in node.outputs]
    return [name for name in names if name in graph.specs and name in graph.needed and name not in results]


def _varying(graph: Graph) -> set[str]:
    return graph.producers.keys() - graph.foldable


def _ends_a_layer(graph: Graph, name: str) -> bool:
    node, users = graph.producers[name], _live_users(graph, name)
    role = node.info.quantizer_role
    if role in (DEQUANTIZE, CHOOSE_QPARAMS):
        return False
    if role == QUANTIZE:  # a dynamic one is fused with the layer that reads it
        is_last = not any(graph.users(user) for user in users)
        maker = graph.producers.get(node.inputs[0])
        follows_a_layer = (maker is not None and maker.info.is_layer) or not _only_moves(graph, node.inputs[0])
        return _is_static(graph, node) and not is_last and follows_a_layer
    if node.info.may_draw and not node.info.is_dropout:  # no replay can say what was drawn
        return True
    if not node.info.is_layer and (_only_moves(graph, name) or "float" not in graph.specs[name].dtype):
        return False
    is_quantized = all(user.info.quantizer_role == QUANTIZE and user.info.grid for user in users)
    is_fused = len(users) == 1 and users[0].info.is_fusable
    return not (is_quantized or is_fused or _is_moved_to_a_quantizer(graph, name))


def _is_static(graph: Graph, quantizer: Node) -> bool:
    return bool(quantizer.info.grid) and any(user.info.quantizer_role == DEQUANTIZE for user in graph.users(quantizer))


def _live_users(graph: Graph, name: str) -> list[Node]:
    return [user for user in graph.consumers.get(name, ()) if not graph.needed.isdisjoint(user.outputs)]


def _only_moves(graph: Graph, name: str) -> bool:
    node = graph.producers.get(name)
    if node is None or node.info.quantizer_role == DEQUANTIZE:
        return True
    return _only_moves(graph, node.inputs[0]) if node.info.is_dropout else node.info.only_moves


def _layer_end(graph: Graph, name: str, ends: list[str]) -> str:
    """A layer that is fused with what follows is tapped after that."""
    while name not in ends and (users := _live_users(graph, name)):
        name = users[0].outputs[0]
    return name


def _is_by_a_quantizer(graph: Graph, name: str) -> bool:
    """A backend does not compute the floats between an integer layer and its quantizers."""
    neighbours = graph.producers[name], *graph.consumers.get(name, ())
    return any(node.info.quantizer_role for node in neighbours) or _is_moved_to_a_quantizer(graph, name)


def _is_moved_to_a_quantizer(graph: Graph, name: str) -> bool:
    """A runtime may quantize such a value early, so as to move integers. A tap would then show it rounded."""
    pending = [graph.producers[name]] if graph.is_quantized and graph.producers[name].info.is_layer else []
    while pending:
        node = pending.pop()
        if node.info.quantizer_role == QUANTIZE and node.info.grid:
            return True
        if node.info.is_exact and not node.info.is_cast:
            pending += (user for user in graph.users(node) if user.inputs[0] in node.outputs)
    return False
