"""Writes some nodes of a `Graph` as an ONNX model of their own."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from inspector.ir.graph import Graph, Node, Ref, TensorSpec, TorchName, Unsupported, Values, with_nested
from inspector.numerics.arrays import to_numpy
from inspector.onnx.arrays import unpacked
from inspector.onnx.nodes import CAPTURED, OPSET, UNPACK, attributes, domain_and_type, operands, slots
from inspector.onnx.types import NUMBERS

_LOOP_COUNTERS = TensorSpec("int64", ()), TensorSpec("bool", ())  # a body need not read them, but must declare them


def model_of(
    nodes: Sequence[Node],
    values: Values,
    inputs: Collection[str],
    outputs: Sequence[str],
    specs: Mapping[str, TensorSpec],
) -> onnx.ModelProto:
    """`values` has all that the nodes read. Those that are not among the `inputs` become initializers."""
    protos = [_node(node, values, specs) for node in nodes]
    read = [
        operand for node in nodes if node.op != UNPACK for operand in (*operands(node), *node.argument(CAPTURED, []))
    ]
    constants = dict.fromkeys(one.name for one in read if one and one.name in values and one.name not in inputs)
    graph = helper.make_graph(
        protos,
        nodes[-1].name,
        [_described(name, values[name]) for name in inputs],
        [_declared(name, specs.get(name)) for name in outputs],
        [numpy_helper.from_array(to_numpy(values[name]), name) for name in constants],
    )
    versions = {domain_and_type(node.op)[0]: node.argument(OPSET) for node in with_nested(nodes) if node.op != UNPACK}
    # ONNX Runtime's own operators may be defined by standard ones.
    opsets = [helper.make_opsetid(*entry) for entry in ({"": 21} | versions).items()]
    ir_version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), 8)
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def _node(node: Node, values: Values, specs: Mapping[str, TensorSpec]) -> onnx.NodeProto:
    if node.op == UNPACK:
        tensor = numpy_helper.from_array(unpacked(values[node.inputs[0]]))
        return helper.make_node("Constant", [], node.outputs, node.name, value=tensor)
    domain, op_type = domain_and_type(node.op)
    by_slot = dict(zip(slots(node), node.outputs, strict=True))
    inputs = [operand.name if operand else "" for operand in operands(node)]
    outputs = [by_slot.get(slot, "") for slot in range(max(by_slot) + 1)]
    proto = helper.make_node(op_type, inputs, outputs, node.name, domain=domain)
    for name, value in attributes(node).items():
        if isinstance(value, Graph):
            counters = dict(zip(value.inputs, _LOOP_COUNTERS, strict=False)) if node.op == "Loop" else {}
            captured = [ref.name for ref in node.argument(CAPTURED)]
            value = _subgraph(value, name, captured, values, {**counters, **specs})
        kind = AttributeProto.INTS if value == [] else None
        proto.attribute.append(helper.make_attribute(name, _attribute(value, values), attr_type=kind))
    return proto


def _attribute(value: Any, values: Values) -> Any:
    match value:
        case Ref(name):
            return numpy_helper.from_array(to_numpy(values[name]))
        case TorchName(name):
            return NUMBERS[name]
        case Unsupported(kind):
            raise NotImplementedError(f"an attribute of kind {kind}")
    return value


def _subgraph(
    body: Graph, name: str, captured: list[str], values: Values, specs: Mapping[str, TensorSpec]
) -> onnx.GraphProto:
    count = len(body.inputs) - len(captured)
    outer = dict(zip(body.inputs[count:], captured, strict=True))
    values = {inner: values[name] for inner, name in outer.items() if name in values}
    nodes = [helper.make_node("Identity", [name], [inner]) for inner, name in outer.items()]
    nodes += [_node(node, values, specs) for node in body.nodes]
    inputs = [_declared(name, specs.get(name)) for name in body.inputs[:count]]
    outputs = [_declared(result.name, specs.get(result.name)) for result in body.results]
    return helper.make_graph(nodes, name, inputs, outputs)


def _described(name: str, value: Any) -> onnx.ValueInfoProto:
    array = to_numpy(value)
    if not hasattr(array, "dtype"):
        return helper.make_empty_tensor_value_info(name)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def _declared(name: str, spec: TensorSpec | None) -> onnx.ValueInfoProto:
    if spec is None:
        return helper.make_empty_tensor_value_info(name)
    shape = [size if isinstance(size, int) else None for size in spec.shape]
    return helper.make_tensor_value_info(name, NUMBERS.get(spec.dtype, TensorProto.UNDEFINED), shape)
