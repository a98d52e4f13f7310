"""Reads a ModelProto as a `Graph`, with no need of torch or of the weights.

Calls of local functions are written out, and so is each `If` whose branch is known. Constants become weights.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper, numpy_helper

from inspector.aten.origins import with_borrowed_origins
from inspector.exceptions import InspectorError
from inspector.io import limits
from inspector.ir.graph import ONNX, Graph, Node, Origin, Placeholder, Ref, TorchName, Unsupported, renamed
from inspector.onnx.facts import described
from inspector.onnx.nodes import CAPTURED, GRID, ON_INTEGER_WEIGHTS, OPSET, SLOTS, UNPACK, op_name
from inspector.onnx.origins import origin_of
from inspector.onnx.types import TORCH_NAMES

_FLOWS = ("If", "Loop", "Scan")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_PLAIN_CONSTANTS = {"float": np.float32, "int": np.int64, "string": np.object_}


@dataclass(frozen=True)
class Entered:
    """A node whose inside was written out."""

    position: int  # among the nodes of the graph or function that has it
    branch: str | None = None  # of an If, the attribute with the branch. None for the call of a function


@dataclass(frozen=True)
class Address:
    """Where a value is made in the file."""

    path: tuple[Entered, ...]
    name: str


@dataclass(frozen=True)
class FileGraph:
    graph: Graph  # it has no specs
    constants: dict[str, TensorProto]  # by the names of the weights
    addresses: dict[str, Address]  # of the values outside loops and open branches


def read_graph(model: onnx.ModelProto, name: str, branches: Mapping[str, bool] | None = None) -> FileGraph:
    """`branches` says, by the name of an If node, which way it goes. `name` is the model's, for messages."""
    try:
        return _Reader(model, branches or {}).read()
    except (ValueError, LookupError, TypeError) as error:
        raise InspectorError(f"{name}: not a valid ONNX model ({error}); check it with onnx.checker") from None


def model_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Old files list their weights among the inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


@dataclass(frozen=True)
class _Scope:
    """A graph or a function's body, as it is being read."""

    opsets: dict[str, int]
    names: MutableMapping[str, str]  # ours, by the file's
    nodes: list[Node]
    path: tuple[Entered, ...] | None = ()  # None within a subgraph that stays one
    prefix: str = ""
    attributes: dict[str, AttributeProto] = field(default_factory=dict)  # of the call
    origin: Origin | None = None  # of the call
    depth: int = 0

    def entering(self, step: Entered, **changes: Any) -> "_Scope":
        path = None if self.path is None else (*self.path, step)
        return replace(self, path=path, depth=self.depth + 1, **changes)


class _Reader:
    def __init__(self, model: onnx.ModelProto, branches: Mapping[str, bool]) -> None:
        self._model, self._branches = model, branches
        self._functions = {(one.domain, one.name, one.overload): one for one in model.functions}
        self._constants: dict[str, TensorProto] = {}
        self._opaque: list[str] = []
        self._addresses: dict[str, Address] = {}
        self._stored: set[str] = set()  # the constants of every type
        self._dequantized: dict[str, bool] = {}  # whether each is a weight
        self._node_names: set[str] = set()
        # Values of the main graph keep their names, so an inner one must not take any of them.
        self._value_names = {name for node in model.graph.node for name in node.output}
        self._value_names |= {one.name for one in (*model.graph.input, *model.graph.initializer)}

    def read(self) -> FileGraph:
        inputs = [value.name for value in model_inputs(self._model)]
        scope = _Scope(_opsets(self._model.opset_import), {name: name for name in inputs}, [])
        results = self._graph(self._model.graph, scope)
        placeholders = (
            *(Placeholder(name, "weight", name) for name in self._constants),
            *(Placeholder(name, "opaque", f"no reference for the sparse tensor {name}") for name in self._opaque),
            *(Placeholder(name, "input") for name in inputs),
        )
        graph = Graph(placeholders, tuple(scope.nodes), tuple(map(Ref, results)), operators=ONNX)
        return FileGraph(with_borrowed_origins(graph), self._constants, self._addresses)

    def _graph(self, graph: GraphProto, scope: _Scope) -> list[str]:
        """Adds its nodes to the scope's, and returns its results."""
        for tensor in graph.initializer:
            self._constant(self._define(tensor.name, scope), tensor, scope)
        self._opaque += [self._define(sparse.values.name, scope) for sparse in graph.sparse_initializer]
        return self._nodes(graph.node, [value.name for value in graph.output], scope)

    def _nodes(self, nodes: Sequence[NodeProto], results: Sequence[str], scope: _Scope) -> list[str]:
        if scope.depth > limits.NESTING:
            raise ValueError(f"it is over the limit of {limits.NESTING} levels of subgraphs and functions")
        for position in _in_order(nodes):
            self._node(nodes[position], position, scope)
        return [_looked_up(name, scope) for name in results]

    def _node(self, proto: NodeProto, position: int, scope: _Scope) -> None:
        if len(self._node_names) > limits.NODES:
            raise ValueError(f"it is over the limit of {limits.NODES:,} nodes")
        name = _unique(scope.prefix + (proto.name or f"{proto.op_type}_{position}"), self._node_names)
        op, attributes = op_name(_domain(proto.domain), proto.op_type), _attributes(proto, scope)
        origin = origin_of(proto, self._constants)
        if scope.origin and (scope.origin.module or origin.module is None):
            origin = replace(origin, module=scope.origin.module)

        if op == "Constant" and (tensor := _constant_tensor(attributes)):
            return self._constant(self._define(proto.output[0], scope), tensor, scope)
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            inner = scope.entering(
                Entered(position),
                opsets=scope.opsets | _opsets(function.opset_import),
                names=dict.fromkeys(function.input, "")
                | {
                    formal: _looked_up(given, scope) for formal, given in zip(function.input, proto.input, strict=False)
                },
                prefix=f"{name}/",
                attributes={default.name: default for default in function.attribute_proto} | attributes,
                origin=origin,
            )
            return self._hand_over(self._nodes(function.node, function.output, inner), proto, name, origin, scope)
        if op == "If" and name in self._branches:
            branch = "then_branch" if self._branches[name] else "else_branch"
            inner = scope.entering(Entered(position, branch), names=ChainMap({}, scope.names))
            return self._hand_over(self._graph(attributes[branch].g, inner), proto, name, origin, scope)

        inputs = [_looked_up(value, scope) for value in proto.input]
        arguments: dict[str, Any] = {str(index): Ref(value) if value else None for index, value in enumerate(inputs)}
        arguments |= {key: self._attribute(name, key, attribute, scope) for key, attribute in attributes.items()}
        arguments |= self._subgraphs(op, name, attributes, scope) | self._grid(op, inputs, attributes)
        arguments[OPSET] = scope.opsets.get(_domain(proto.domain), 1)
        if not all(proto.output):
            arguments[SLOTS] = [slot for slot, value in enumerate(proto.output) if value]
        if op in ("MatMul", "Gemm") and self._dequantized.get(inputs[1]) and inputs[0] not in self._dequantized:
            arguments[ON_INTEGER_WEIGHTS] = True
        outputs = tuple(self._define(value, scope) for value in proto.output if value)
        if proto.op_type == "DequantizeLinear":
            self._dequantized[outputs[0]] = inputs[0] in self._stored
        return scope.nodes.append(described(Node(name, op, tuple(arguments.items()), outputs, origin=origin)))

    def _hand_over(self, results: list[str], proto: NodeProto, name: str, origin: Origin, scope: _Scope) -> None:
        """Gives the results of what was written out the names of the node's outputs."""
        for slot, (result, output) in enumerate(zip(results, proto.output, strict=False)):
            if output:
                own_name = _unique(name, self._node_names) if slot else name
                arguments = ("0", Ref(result)), (OPSET, scope.opsets.get("", 1))
                outputs = (self._define(output, scope),)
                scope.nodes.append(described(Node(own_name, "Identity", arguments, outputs, origin=origin)))

    def _define(self, name: str, scope: _Scope) -> str:
        if not scope.depth and name in scope.names:
            raise ValueError(f"{name} is made twice")
        ours = _unique(scope.prefix + name, self._value_names) if scope.depth else name
        scope.names[name] = ours
        if scope.path is not None:
            self._addresses[ours] = Address(scope.path, name)
        return ours

    def _constant(self, name: str, tensor: TensorProto, scope: _Scope) -> None:
        self._stored.add(name)
        if tensor.data_type in TORCH_NAMES:
            self._constants[name] = tensor
        else:
            packed = _unique(f"{name} (packed)", self._value_names)
            self._constants[packed] = tensor
            scope.nodes.append(described(Node(_unique(name, self._node_names), UNPACK, (("0", Ref(packed)),), (name,))))

    def _attribute(self, node: str, key: str, attribute: AttributeProto, scope: _Scope) -> Any:
        match attribute.type:
            case AttributeProto.INT if key in _TYPE_ATTRIBUTES and attribute.i in TORCH_NAMES:
                return TorchName(TORCH_NAMES[attribute.i])
            case AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT | AttributeProto.FLOATS:
                return helper.get_attribute_value(attribute)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.TENSOR:
                self._constant(name := _unique(f"{node}.{key}", self._value_names), attribute.t, scope)
                return Ref(name)
        return Unsupported(AttributeProto.AttributeType.Name(attribute.type).lower())

    def _subgraphs(self, op: str, node: str, attributes: dict[str, AttributeProto], scope: _Scope) -> dict[str, Any]:
        """Each becomes a function of its own inputs and of all the outer values that any of them reads."""
        bodies = {}
        for key, attribute in attributes.items():
            if attribute.type == AttributeProto.GRAPH:
                inner = replace(scope, names=ChainMap({}, scope.names), nodes=[], path=None, depth=scope.depth + 1)
                inputs = tuple(Placeholder(self._define(value.name, inner), "input") for value in attribute.g.input)
                results = tuple(map(Ref, self._graph(attribute.g, inner)))
                bodies[key] = Graph(inputs, tuple(inner.nodes), results, operators=ONNX)
        if not bodies:
            return {}
        captured = list(dict.fromkeys(name for body in bodies.values() for name in _read_from_outside(body)))
        arguments: dict[str, Any] = {CAPTURED: list(map(Ref, captured))}
        for key, body in bodies.items() if op in _FLOWS else ():
            own = {name: _unique(f"{name} (in {node})", self._value_names) for name in captured}
            arguments[key] = replace(
                body,
                placeholders=(*body.placeholders, *(Placeholder(name, "input") for name in own.values())),
                nodes=tuple(renamed(one, own) for one in body.nodes),
                results=tuple(renamed(result, own) for result in body.results),
            )
        return arguments

    def _grid(self, op: str, inputs: list[str], attributes: dict[str, AttributeProto]) -> dict[str, Any]:
        if not op.endswith(("QuantizeLinear", "DequantizeLinear")) or op.startswith("Dynamic"):
            return {}
        given = [self._constants.get(name) for name in inputs[1:] if name]
        tensors = [one for one in given if one and np.prod(one.dims) == 1 and one.data_location != one.EXTERNAL]
        if len(tensors) != len(given) or (len(tensors) < 2 and "output_dtype" in attributes):
            return {}
        scale, zero_point, *_ = *map(numpy_helper.to_array, tensors), np.uint8(0)
        if zero_point.dtype.kind not in "iu":
            return {}
        limit = np.iinfo(zero_point.dtype)
        return {GRID: [float(scale.item()), int(zero_point.item()), int(limit.min), int(limit.max)]}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _unique(name: str, taken: set[str]) -> str:
    found, number = name, len(taken)
    while found in taken:
        found, number = f"{name}#{number}", number + 1
    taken.add(found)
    return found


def _looked_up(name: str, scope: _Scope) -> str:
    if name and name not in scope.names:
        raise ValueError(f"nothing makes {name}")
    return name and scope.names[name]


def _attributes(node: NodeProto, scope: _Scope) -> dict[str, AttributeProto]:
    """In a function, an attribute may stand for one of the call's."""
    found = {one.name: scope.attributes.get(one.ref_attr_name) if one.ref_attr_name else one for one in node.attribute}
    return {name: attribute for name, attribute in found.items() if attribute is not None}


def _constant_tensor(attributes: dict[str, AttributeProto]) -> TensorProto | None:
    ((name, attribute),) = attributes.items()
    if name == "value":
        return attribute.t
    dtype = _PLAIN_CONSTANTS.get(name.removeprefix("value_").removesuffix("s"))
    return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype)) if dtype else None


def _read_from_outside(body: Graph) -> list[str]:
    own = {*body.inputs, *(name for node in body.nodes for name in node.outputs)}
    read = [*(name for node in body.nodes for name in node.inputs), *(result.name for result in body.results)]
    return [name for name in read if name not in own]


def _in_order(nodes: Sequence[NodeProto]) -> Iterator[int]:
    """Their positions, each after those of the nodes that it reads from. Runtimes also take files that are unsorted."""
    makers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    entered, done = set[int](), set[int]()
    for last in range(len(nodes)):
        pending = [last]
        while pending:
            position = pending[-1]
            if position in entered:
                pending.pop()
                if position not in done:
                    done.add(position)
                    yield position
            else:
                entered.add(position)
                sources = (makers.get(name, position) for name in _names_read(nodes[position]))
                pending += (source for source in sources if source not in entered)


def _names_read(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from (name for inner in attribute.g.node for name in _names_read(inner))
            yield from (value.name for value in attribute.g.output)
