"""Turns the JSON of an exported program, schema 5.3 to 5.6, into a Graph."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from inspector.aten import mutation
from inspector.aten.facts import described
from inspector.aten.mutation import with_loop_copies, with_write_backs
from inspector.aten.origins import read_origin, with_borrowed_origins
from inspector.io import limits
from inspector.ir.graph import (
    TAP,
    Graph,
    Node,
    Placeholder,
    Ref,
    TensorSpec,
    TorchName,
    Unsupported,
    check_flow,
    references,
    renamed,
)
from inspector.runtimes.executorch.etrecord import late_graph

Json = dict[str, Any]

# A record's own numbering, which is not the dump's.
_DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    14: "uint16",
    15: "float8_e5m2",
    16: "float8_e4m3fn",
}
_TORCH_NAMES = {
    "as_scalar_type": _DTYPES,
    "as_memory_format": {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"},
    "as_layout": {7: "strided"},
}
_LITERALS = {"as_int": int, "as_float": float, "as_bool": bool, "as_string": str}
_SYMBOLIC = {"as_sym_int", "as_sym_bool", "as_sym_float"}
_OP_PREFIX = re.compile(r"^(executorch\.exir\.dialects\.\w+\.ops\.|torch\.ops\.)")


def read_graph(program: Json, handles: dict[int, int | None] | None = None) -> Graph:
    """`handles` are the kernels' debug handles by instruction, which a graph that was saved late has lost."""
    inner_graphs = {
        label: with_write_backs(_read_module(lowered["original_module"]["graph_module"], f"{label}.", {}))
        for label, lowered in lowered_modules(program)
    }
    graph = _read_module(program["graph_module"], "", handles or {})
    graph = _without_whole_taps(graph)
    if inner_graphs:
        graph = late_graph.with_delegates_inlined(graph, inner_graphs)
    graph = with_write_backs(with_borrowed_origins(graph))
    check_flow(graph)
    bounds = {symbol: _bounds(ends) for symbol, ends in (program.get("range_constraints") or {}).items()}
    return replace(graph, bounds=bounds)


def _without_whole_taps(graph: Graph) -> Graph:
    """ExecuTorch takes its taps out after the graph is recorded. One that returns a whole tensor leaves nothing."""
    taps = {node for node in graph.nodes if node.op == TAP and node.argument("reducer_name") == "FULL_TENSOR"}
    names = {made: read for tap in taps for made, read in zip(tap.outputs, tap.inputs, strict=True)}
    nodes = tuple(renamed(node, names) for node in graph.nodes if node not in taps)
    return replace(graph, nodes=nodes, results=tuple(renamed(list(graph.results), names))) if taps else graph


def _bounds(ends: Json) -> tuple[float, float]:
    """A missing end is null, infinite or, in early releases, about the largest 64-bit integer."""
    low, high = (end if isinstance(end, int) and end < 1 << 62 else None for end in (ends["min_val"], ends["max_val"]))
    return max(low or 0, 0), math.inf if high is None else high


def lowered_modules(program: Json) -> Iterator[tuple[str, Json]]:
    """For each delegate in a graph that was saved after lowering: its name and its content."""
    for node in program["graph_module"]["graph"]["nodes"]:
        if node["target"].endswith(late_graph.CALL_DELEGATE):
            module = node["inputs"][0]
            yield str(module["name"]), json.loads(module["arg"]["as_string"])


def _read_module(module: Json, scope: str, handles: dict[int, int | None]) -> Graph:
    graph = _Parser().graph(module["graph"], scope)
    signature = module["signature"]
    placeholders = tuple(
        _placeholder(unnamed, *_union(spec))
        for unnamed, spec in zip(graph.placeholders, signature["input_specs"], strict=True)
    )
    graph = replace(graph, placeholders=placeholders)
    if late_graph.was_emitted(graph):  # its signature is out of date, and it returns just what the method does
        return late_graph.without_planned_memory(graph, handles)
    by_key = {placeholder.key: placeholder.name for placeholder in placeholders}
    results, writes = [], {}
    for result, spec in zip(graph.results, signature["output_specs"], strict=True):
        kind, detail = _union(spec)
        if kind == "buffer_mutation":
            writes[by_key[detail["buffer_name"]]] = result.name
        elif kind != "token":
            results.append(result)
        if kind == "user_input_mutation":
            writes[scope + detail["user_input_name"]] = result.name
    return replace(graph, results=tuple(results), writes=writes)


def read_number(value: Any) -> int:
    if not -1 <= (number := int(value)) < 1 << 31:
        raise ValueError(f"{number} is no instruction or handle")
    return number


def _union(value: Json) -> tuple[str, Any]:
    ((kind, payload),) = value.items()
    return kind, payload


def _placeholder(unnamed: Placeholder, kind: str, detail: Json) -> Placeholder:
    if kind in ("parameter", "buffer", "tensor_constant"):
        return Placeholder(unnamed.name, "weight", str(detail[f"{kind}_name"]))
    return unnamed if kind in ("user_input", "constant_input") else Placeholder(unnamed.name, "opaque")


class _Parser:
    def __init__(self) -> None:
        self.specs: dict[str, TensorSpec] = {}
        self.sizes: dict[str, str] = {}
        self.op_counts: dict[str, int] = {}
        self.module: str | None = None
        self.node_count = 0

    def graph(self, graph: Json, scope: str) -> Graph:
        self.node_count += len(graph["nodes"])
        if self.node_count > limits.NODES or scope.count(".") > limits.NESTING:
            raise ValueError(f"over the limit of {limits.NODES:,} nodes or {limits.NESTING} levels of nesting")
        for name, meta in graph["tensor_values"].items():
            dtype = _DTYPES.get(meta["dtype"], f"type {meta['dtype']}")
            self.specs[scope + name] = TensorSpec(dtype, tuple(map(_size, meta["sizes"])), _dim_order(meta))
        self.sizes.update({scope + name: str(_size(size)) for name, size in graph.get("sym_int_values", {}).items()})
        inputs = [self.argument(argument, scope) for argument in graph["inputs"]]
        placeholders = tuple(
            Placeholder(value.name, "input") if isinstance(value, Ref) else Placeholder(f"<{index}>", "literal")
            for index, value in enumerate(inputs)
        )
        nodes = tuple(node for raw in graph["nodes"] for node in with_loop_copies(self.node(raw, scope), self.specs))
        results = tuple(self.argument(argument, scope) for argument in graph["outputs"])
        return Graph(placeholders, nodes, results, self.specs, self.sizes)

    def node(self, node: Json, scope: str) -> Node:
        op = _OP_PREFIX.sub("", node["target"])
        results = [self.argument(argument, scope) for argument in node["outputs"]]
        outputs = tuple(references(results))
        listed = any(isinstance(result, list) for result in results)
        packed = len(results) > 1 or listed
        metadata = {key: str(value) for key, value in (node.get("metadata") or {}).items() if value is not None}
        handle = metadata.get("debug_handle", "None")
        outer, origin = self.module, read_origin(metadata)
        # The nodes of a branch or loop have no module of their own.
        self.module = outer if origin.module is None else origin.module
        arguments = tuple((str(given["name"]), self.argument(given["arg"], scope)) for given in node["inputs"])
        origin, self.module = replace(origin, module=self.module), outer
        parsed = Node(
            name=scope + node["name"] if node.get("name") else self.invented_name(op, outputs, packed, scope),
            op=op,
            arguments=arguments,
            outputs=outputs,
            handle=None if handle == "None" else read_number(handle),
            origin=origin,
            packed=packed,
            listed=listed,
            lineage=metadata.get("from_node", ""),
            stack_trace=metadata.get("stack_trace"),
            module_stack=metadata.get("nn_module_stack"),
            written=metadata["torch_fn"].rpartition(".")[2] if "torch_fn" in metadata else None,
            call=metadata.get("torch_fn"),
        )
        return mutation.unwrapped(parsed) if op in mutation.WRAPPERS else described(parsed)

    def invented_name(self, op: str, outputs: tuple[str, ...], packed: bool, scope: str) -> str:
        """Nodes have no names before release 1.0. These are the names that torch.fx gave them."""
        if outputs and not packed:
            return outputs[0]
        name = scope + op.replace(".", "_").lower()
        count = self.op_counts[name] = self.op_counts.get(name, -1) + 1
        return f"{name}_{count}" if count else name

    def argument(self, argument: Json, scope: str) -> Any:
        kind, payload = _union(argument)
        if convert := _LITERALS.get(kind):
            return convert(payload)
        if convert := _LITERALS.get(kind.removesuffix("s")):
            return list(map(convert, payload))
        if kind in _TORCH_NAMES:
            known = _TORCH_NAMES[kind]
            return TorchName(known[payload]) if payload in known else Unsupported(f"{kind} {payload}")
        if kind in _SYMBOLIC:
            return self.argument(payload, scope)
        if kind == "as_optional_tensors" or kind.removesuffix("s") in _SYMBOLIC:
            return [self.argument(item, scope) for item in payload]
        match kind:
            case "as_none":
                return None
            case "as_name":
                return Ref(scope + payload)
            case "as_tensor":  # a bare name inside optional tensors of early releases
                return Ref(scope + (payload if isinstance(payload, str) else payload["name"]))
            case "as_tensors":
                return [Ref(scope + item["name"]) for item in payload]
            case "as_device":
                return "cpu"
            case "as_operator":
                return _OP_PREFIX.sub("", payload)
            case "as_graph":
                return self.graph(payload["graph"], f"{scope}{payload['name']}.")
        return Unsupported(kind)


def _dim_order(meta: Json) -> tuple[int, ...]:
    strides = [
        stride.get("as_int") or (stride.get("as_expr", {}).get("hint") or {}).get("as_int")
        for stride in meta["strides"]
    ]
    if len(strides) != len(meta["sizes"]) or not all(strides):
        return ()
    order = sorted(range(len(strides)), key=lambda dim: -(strides[dim] or 0))
    return () if order == sorted(order) else tuple(order)


def _size(size: Json) -> int | str:
    kind, payload = _union(size)
    return int(payload) if kind == "as_int" else str(payload["expr_str"] if kind == "as_expr" else size)
