"""A Graph as JSON, and back."""

import math
from dataclasses import astuple, replace
from typing import Any

from inspector.aten import facts as aten
from inspector.io import limits
from inspector.ir.graph import (
    ATEN,
    ONNX,
    TFLITE,
    Graph,
    Node,
    Origin,
    Placeholder,
    Ref,
    TensorSpec,
    TorchName,
    Unsupported,
    check_flow,
)
from inspector.onnx import facts as onnx
from inspector.tflite import facts as tflite

Json = dict[str, Any]

_NAMED = {"ref": Ref, "torch": TorchName, "unsupported": Unsupported}
_DESCRIBERS = {ATEN: aten.described, ONNX: onnx.described, TFLITE: tflite.described}
_KINDS = ("weight", "input", "literal", "opaque")


def graph_to_json(graph: Graph) -> Json:
    return _body_to_json(graph) | {
        "operators": graph.operators,
        "specs": {name: astuple(spec) for name, spec in graph.specs.items()},
        "sizes": graph.sizes,
        "writes": graph.writes,
        "bounds": {symbol: [low, high if high < math.inf else None] for symbol, (low, high) in graph.bounds.items()},
        "has_dataflow": graph.has_dataflow,
    }


def graph_from_json(stored: Json) -> Graph:
    """Raises ValueError, TypeError or LookupError for what is no graph."""
    specs = {
        name: TensorSpec(str(dtype), tuple(map(_size, shape)), tuple(map(int, order)))
        for name, (dtype, shape, order) in stored["specs"].items()
    }
    sizes = {name: str(text) for name, text in stored["sizes"].items()}
    body = _body_from_json(stored, Graph(specs=specs, sizes=sizes, operators=stored["operators"]), depth=0)
    graph = Graph(
        body.placeholders,
        body.nodes,
        body.results,
        specs,
        sizes,
        writes={name: str(value) for name, value in stored["writes"].items()},
        bounds={
            name: (int(low), math.inf if high is None else int(high)) for name, (low, high) in stored["bounds"].items()
        },
        has_dataflow=bool(stored["has_dataflow"]),
        operators=body.operators,
    )
    check_flow(graph)
    return graph


def _body_to_json(graph: Graph) -> Json:
    return {
        "placeholders": [astuple(placeholder) for placeholder in graph.placeholders],
        "nodes": [_node_to_json(node) for node in graph.nodes],
        "results": _argument_to_json(list(graph.results)),
    }


def _node_to_json(node: Node) -> Json:
    plain = {name: getattr(node, name) for name in ("name", "op", "outputs", "packed", "listed", "implicit", "mutates")}
    arguments = [(name, _argument_to_json(value)) for name, value in node.arguments]
    return plain | {"arguments": arguments, "origin": astuple(node.origin), "lineage": node.lineage}


def _argument_to_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_argument_to_json(item) for item in value]
    if isinstance(value, Graph):
        return {"graph": _body_to_json(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, Ref):
        return {"ref": value.name}
    if isinstance(value, TorchName):
        return {"torch": value.name}
    return {"unsupported": value.kind} if isinstance(value, Unsupported) else value


def _body_from_json(stored: Json, shared: Graph, depth: int) -> Graph:
    """`shared` has what a graph has in common with those nested in it."""
    if len(stored["nodes"]) > limits.NODES or depth > limits.NESTING:
        raise ValueError(f"over the limit of {limits.NODES:,} nodes or {limits.NESTING} levels of nesting")

    def argument(value: Any) -> Any:
        if isinstance(value, list):
            return [argument(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((key, content),) = value.items()
        if key == "graph":
            return _body_from_json(content, shared, depth + 1)
        return complex(*content) if key == "complex" else _NAMED[key](str(content))

    nodes = [
        Node(
            str(node["name"]),
            str(node["op"]),
            tuple((str(name), argument(value)) for name, value in node["arguments"]),
            tuple(map(str, node["outputs"])),
            origin=origin_from_json(node["origin"]),
            packed=bool(node["packed"]),
            listed=bool(node["listed"]),
            implicit=bool(node["implicit"]),
            mutates=tuple(map(str, node["mutates"])),
            lineage=str(node["lineage"]),
        )
        for node in stored["nodes"]
    ]
    placeholders = tuple(_placeholder(*entry) for entry in stored["placeholders"])
    described = tuple(map(_DESCRIBERS[shared.operators], nodes))
    return replace(shared, placeholders=placeholders, nodes=described, results=tuple(argument(stored["results"])))


def origin_from_json(stored: list[Any]) -> Origin:
    return Origin(*map(text_or_none, stored))


def text_or_none(value: Any) -> str | None:
    return None if value is None else str(value)


def _placeholder(name: Any, kind: Any, key: Any) -> Placeholder:
    if kind not in _KINDS:
        raise ValueError(f"{kind!r} is no kind of placeholder")
    return Placeholder(str(name), kind, text_or_none(key))


def _size(size: Any) -> int | str:
    return size if isinstance(size, int) else str(size)
