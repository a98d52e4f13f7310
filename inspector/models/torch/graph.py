"""Reads the Graph of a live exported program."""

import json
import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec

from inspector.aten import mutation
from inspector.aten.facts import described
from inspector.aten.origins import source_line, with_borrowed_origins
from inspector.ir.graph import (
    Graph,
    Node,
    Origin,
    Placeholder,
    Ref,
    TensorSpec,
    TorchName,
    Unsupported,
    Values,
)
from inspector.numerics.names import dtype_name

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def read_graph(program: ExportedProgram) -> Graph:
    """The program must be functional. Values have the names of their nodes there."""
    signature = program.graph_signature
    owners = {
        spec.arg.name: str(spec.target).rpartition(".")[0] for spec in signature.input_specs if spec.kind in _WEIGHTS
    }
    graph = _Reader().graph(program.graph_module, "", Origin(), owners)
    nodes = program.graph.find_nodes(op="placeholder")
    placeholders = tuple(_placeholder(node, spec) for node, spec in zip(nodes, signature.input_specs, strict=True))
    names = {placeholder.key or placeholder.name: placeholder.name for placeholder in placeholders}
    results, writes = [], {}
    for result, spec in zip(graph.results, signature.output_specs, strict=True):
        if spec.kind.name == "USER_OUTPUT":
            results.append(result)
        elif spec.kind.name.endswith("_MUTATION"):
            writes[names[str(spec.target)]] = result.name
    bounds = {str(symbol): _bounds(ends) for symbol, ends in program.range_constraints.items()}
    graph = replace(graph, placeholders=placeholders, results=tuple(results), writes=writes, bounds=bounds)
    return mutation.with_write_backs(with_borrowed_origins(graph))


def read_weights(program: ExportedProgram, graph: Graph) -> Values:
    stored: dict[str, Any] = {**program.constants, **program.state_dict}
    weights = (placeholder for placeholder in graph.placeholders if placeholder.kind == "weight")
    return {weight.name: stored[str(weight.key)].detach().cpu() for weight in weights}


def _placeholder(node: fx.Node, spec: InputSpec) -> Placeholder:
    if spec.kind in _WEIGHTS:
        return Placeholder(node.name, "weight", spec.target)
    if spec.kind != InputKind.USER_INPUT:
        return Placeholder(node.name, "opaque")
    varies = isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
    return Placeholder(node.name, "input" if varies else "literal")


def _bounds(ends: Any) -> tuple[float, float]:
    low = max(int(ends.lower), 0) if ends.lower.is_Integer else 0
    return low, int(ends.upper) if ends.upper.is_Integer else math.inf


class _Reader:
    def __init__(self) -> None:
        self._specs: dict[str, TensorSpec] = {}
        self._sizes: dict[str, str] = {}
        self._names: dict[fx.Node, str] = {}

    def graph(self, module: fx.GraphModule, scope: str, outer: Origin, owners: dict[str, str]) -> Graph:
        """`outer` is the origin of the branch or loop that it is the body of. `owners` has each weight's module."""
        placeholders, nodes = [], []
        for node in module.graph.nodes:
            if node.op == "placeholder":
                placeholders.append(Placeholder(self._name(node, scope), "input"))
            elif node.op == "call_function" and node not in self._names and node.meta.get("val") is not None:
                nodes.append(self._node(node, scope, _origin(node, outer, owners), owners))
        returned = module.graph.output_node().args[0]
        results = self._argument(returned if isinstance(returned, list | tuple) else [returned])
        return Graph(tuple(placeholders), tuple(nodes), tuple(results), self._specs, self._sizes)

    def _node(self, node: fx.Node, scope: str, origin: Origin, owners: dict[str, str]) -> Node:
        arguments = []
        for name, value in _named_arguments(node):
            if isinstance(value, fx.Node) and value.op == "get_attr":
                body = operator.attrgetter(str(value.target))(node.graph.owning_module)
                arguments.append(
                    (name, self.graph(body, f"{scope}{value.target}.", origin, _passed(node, body, owners)))
                )
            else:
                arguments.append((name, self._argument(value)))
        is_packed = isinstance(node.meta["val"], list | tuple)
        outputs = self._members(node, scope) if is_packed else (self._name(node, scope),)
        returns = getattr(getattr(node.target, "_schema", None), "returns", ())
        read = Node(
            scope + node.name,
            _operator_name(node.target),
            tuple(arguments),
            outputs,
            origin=origin,
            packed=is_packed,
            listed=is_packed and len(returns) == 1,
            lineage=json.dumps([{"name": _ancestor(node), "from_node": []}]),
        )
        return described(mutation.unwrapped(read) if read.op in mutation.WRAPPERS else read)

    def _members(self, node: fx.Node, scope: str) -> tuple[str, ...]:
        """Names each of an operator's several results after the first node that picks it."""
        names = []
        for index, value in enumerate(node.meta["val"]):
            pickers = [user for user in node.users if user.target is operator.getitem and user.args[1] == index]
            name = scope + (pickers[0].name if pickers else f"{node.name}_unused_{index}")
            self._names |= dict.fromkeys(pickers, name)
            if value is not None:
                self._describe(name, value)
                names.append(name)
        return tuple(names)

    def _name(self, node: fx.Node, scope: str) -> str:
        self._names[node] = name = scope + node.name
        self._describe(name, node.meta.get("val"))
        return name

    def _describe(self, name: str, value: Any) -> None:
        if torch.is_tensor(value):
            shape = tuple(_size(size) for size in value.shape)
            self._specs[name] = TensorSpec(dtype_name(value.dtype), shape, _dim_order(value))
        elif isinstance(value, torch.SymInt):
            self._sizes[name] = str(_size(value))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return Ref(self._names[value]) if value in self._names else None
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return TorchName(dtype_name(value))
        if isinstance(value, torch.device):
            return "cpu"
        if hasattr(value, "_schema"):
            return _operator_name(value)
        return value if isinstance(value, int | float | complex | str | None) else Unsupported(type(value).__name__)


def _named_arguments(node: fx.Node) -> list[tuple[str, Any]]:
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else [""] * len(node.args)
    return [*zip(names, node.args, strict=False), *node.kwargs.items()]


def _operator_name(target: Any) -> str:
    if hasattr(target, "_schema"):
        return str(target)
    return f"{getattr(target, 'namespace', target.__module__)}.{target.__name__}"


def _origin(node: fx.Node, outer: Origin, owners: dict[str, str]) -> Origin:
    """Export gives no module to the nodes of a branch or a loop. There, a layer is known by its weights."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    if paths and not paths[-1].startswith("_empty_nn_module_stack"):
        module = paths[-1]
    elif outer.module is None or any(read.op == "get_attr" for read in node.all_input_nodes):
        module = outer.module
    else:
        module = next((owners[read.name] for read in node.all_input_nodes if read.name in owners), outer.module)
    source, code = source_line(node.meta.get("stack_trace") or "")
    return Origin(module, source, code) if source else replace(outer, module=module)


def _passed(node: fx.Node, body: fx.GraphModule, owners: dict[str, str]) -> dict[str, str]:
    """The owners of the weights that a body is handed, by its names for them. They are the node's last operands."""
    operands: list[Any] = [value for group in node.args if isinstance(group, list | tuple) for value in group]
    pairs = zip(reversed(body.graph.find_nodes(op="placeholder")), reversed(operands), strict=False)
    return {inner.name: owners[outer.name] for inner, outer in pairs if getattr(outer, "name", None) in owners}


def _ancestor(node: fx.Node) -> str:
    name, earlier = node.name, node.meta.get("from_node")
    while earlier:
        name, earlier = earlier[0].name, earlier[0].from_node
    return name


def _size(size: int | torch.SymInt) -> int | str:
    text = str(size)
    return int(text) if text.isdecimal() else text


def _dim_order(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.layout != torch.strided:
        return ()
    strides = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in tensor.stride()]
    if not all(strides):
        return ()
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return () if order == sorted(order) else tuple(order)
