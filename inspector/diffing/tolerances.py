"""How far apart two sound builds may be in a tensor. That goes by the narrowest type on the way to it."""

from collections.abc import Iterable

from inspector.ir.graph import Graph, Node

CLOSER, FURTHER, AS_CLOSE = "closer", "further", "about as close"  # to the float model, than the baseline is
# Why two outputs that should be comparable are not.
OTHER_INPUTS, NO_TENSOR = "other inputs", "only one logged a tensor or a number"

# Relative L2 errors.
FLOAT32, QUANTIZED = 1e-4, 5e-2
_ROUNDING = {"float16": 1e-2, "bfloat16": 5e-2}


def type_tolerance(dtypes: Iterable[str]) -> float:
    found = (QUANTIZED if dtype.startswith(("float8", "q")) else _ROUNDING.get(dtype, FLOAT32) for dtype in dtypes)
    return max(found, default=FLOAT32)


def graph_tolerance(graph: Graph) -> float:
    return QUANTIZED if graph.is_quantized else type_tolerance(graph.dtypes)


def value_tolerances(graph: Graph) -> dict[str, float]:
    found = {name: type_tolerance([spec.dtype]) for name, spec in graph.specs.items()}
    while True:  # what a run writes to a buffer, the next one reads
        for node in graph.nodes:
            _pass_on(node, found)
        looser = {
            buffer: found[value] for buffer, value in graph.state.items() if found.get(value, 0) > found.get(buffer, 0)
        }
        if not looser:
            return found
        found |= looser


def _pass_on(node: Node, found: dict[str, float]) -> None:
    """All within a branch or a loop gets one tolerance."""
    nodes = [node, *(inner for body in node.bodies for inner in body.walk())]
    is_quantized = any(one.info.is_quantized for one in nodes)
    names = [name for one in nodes for name in (*one.inputs, *one.outputs)]
    tolerance = QUANTIZED if is_quantized else max((found.get(name, FLOAT32) for name in names), default=FLOAT32)
    found.update((name, tolerance) for one in nodes for name in one.outputs)
