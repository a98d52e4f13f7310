"""Finds a graph's quantizers, and the layers for whose sake each is there."""

from dataclasses import dataclass

from inspector.ir.graph import Graph, Node, common_module
from inspector.ir.op_info import DEQUANTIZE, QUANTIZE

WEIGHT, STATIC, DYNAMIC = "weight", "activation", "dynamic"

# Besides convolutions and products, the operators that quantizers give integer inputs and outputs of their own.
_QUANTIZED_POINTWISE = ("add", "sub", "mul")
_SHARING = ("mean", "avg_pool2d", "_adaptive_avg_pool2d")  # these keep their input's scale


@dataclass(frozen=True, eq=False)
class Quantizer:
    node: Node  # the quantize node; for a weight stored as integers, the dequantize node
    kind: str
    source: str  # the float value; for a weight stored as integers, a name that the graph does not have
    outputs: tuple[str, ...]  # the dequantized values
    layer: str
    # For each node that reads an output, and None for the graph's results: the layers that need it quantized.
    needs: dict[Node | None, frozenset[Node]]
    twin_of: "Quantizer | None"  # an earlier quantizer with the same scale and zero point, and no arithmetic between

    @property
    def is_stored(self) -> bool:
        return self.node.info.quantizer_role != QUANTIZE


def layer_name(graph: Graph, node: Node) -> str:
    """Its module, unless that holds other modules: keeping such a one in float would keep them all."""
    module = node.origin.module
    return module if module and module not in graph.parent_modules else node.name


def find_quantizers(graph: Graph) -> list[Quantizer]:
    found: dict[Node, Quantizer] = {}
    for node in graph.walk():
        if node.info.quantizer_role == QUANTIZE:
            outputs = tuple(user.outputs[0] for user in graph.users(node) if user.info.quantizer_role == DEQUANTIZE)
            is_weight = all(name in graph.weights and name not in graph.state for name in node.inputs)
            chosen = any(name in graph.producers for name in node.inputs[1:])
            kind, source = WEIGHT if is_weight else DYNAMIC if chosen else STATIC, node.inputs[0]
        elif (
            node.info.quantizer_role == DEQUANTIZE
            and node.inputs[0] in graph.weights
            and node.inputs[0] not in graph.state
        ):
            kind, source, outputs = WEIGHT, f"{node.inputs[0]}.float", node.outputs
        else:
            continue
        maker = _maker(graph, source) if kind == STATIC else None
        needs: dict[Node | None, frozenset[Node]] = {}
        for reader in (reader for name in outputs for reader in graph.consumers.get(name, ())):
            readers = _readers(graph, reader)
            owners = [layer for layer in readers if kind != STATIC or _runs_quantized(graph, layer)]
            needs[reader] = frozenset([*owners, *filter(None, [maker])] or readers or [reader])
        if not graph.returned.isdisjoint(outputs) or not needs:
            needs[None] = frozenset([maker or graph.producers.get(source, node)])
        layer = _shared_name(
            graph, [maker] if maker else sorted(frozenset().union(*needs.values()), key=graph.order.__getitem__)
        )
        found[node] = Quantizer(node, kind, source, outputs, layer, needs, _twin(graph, node, found))
    return list(found.values())


def _passes_on(node: Node) -> bool:
    return node.info.is_exact or node.info.quantizer_role is not None


def _readers(graph: Graph, first: Node) -> list[Node]:
    """The nodes that compute with a value, past those that only move it."""
    found, pending, seen = [], [first], {first}
    while pending:
        if not _passes_on(node := pending.pop()) or node.family == "embedding":
            found.append(node)
            continue
        pending += (user for user in dict.fromkeys(graph.users(node)) if user not in seen)
        seen.update(pending)
    return found


def _maker(graph: Graph, value: str) -> Node | None:
    """The quantized layer whose result a value is."""
    node = graph.producers.get(value)
    while node is not None and node.inputs and (_passes_on(node) or node.family in _SHARING):
        node = graph.producers.get(node.inputs[0])
    return node if node is not None and _runs_quantized(graph, node) else None


def _runs_quantized(graph: Graph, node: Node) -> bool:
    def is_dequantized(value: str) -> bool:
        maker = graph.producers.get(value)
        while maker is not None and maker.info.is_exact and maker.inputs:
            maker = graph.producers.get(maker.inputs[0])
        return maker is not None and maker.info.quantizer_role == DEQUANTIZE

    if node.info.channel_axis:
        return sum(map(is_dequantized, node.inputs)) >= 2
    return node.family in _QUANTIZED_POINTWISE and all(map(is_dequantized, node.inputs))


def _shared_name(graph: Graph, layers: list[Node]) -> str:
    names = list(dict.fromkeys(layer_name(graph, node) for node in layers))
    return (common_module(names) if len(names) > 1 else None) or names[0]


def _twin(graph: Graph, node: Node, earlier: dict[Node, Quantizer]) -> Quantizer | None:
    maker = graph.producers.get(node.inputs[0])
    while (
        maker is not None
        and maker.inputs
        and ((maker.info.is_exact and len(maker.inputs) == 1) or maker.info.quantizer_role == DEQUANTIZE)
    ):
        maker = graph.producers.get(maker.inputs[0])
    if maker not in earlier or maker is None or maker.arguments[1:] != node.arguments[1:]:
        return None
    return earlier[maker].twin_of or earlier[maker]
