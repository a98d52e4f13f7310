"""Makes further outputs of a model's values, also of those inside its functions and branches."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice

import onnx
from onnx import helper

from inspector.onnx.graph import Address, Entered

_PAIR = ["QuantizeLinear", "DequantizeLinear"]

Nodes = Sequence[onnx.NodeProto]


def add_outputs(model: onnx.ModelProto, taps: Sequence[tuple[Address, int]]) -> None:
    """Each tap has the number of its element type, or 0 if that is not known."""
    exposer = _Exposer(model)
    # All are exposed before any node is inserted, since an address counts positions.
    exposed = [(exposer.exposed(model.graph.node, place.path, place.name, kind), kind) for place, kind in taps]
    for name, kind in exposed:
        model.graph.output.append(_output(exposer.requantized(name) if kind == onnx.TensorProto.INT8 else name, kind))
    exposer.complete_calls()


def _output(name: str, element_type: int) -> onnx.ValueInfoProto:
    if element_type:
        return helper.make_tensor_value_info(name, element_type, None)
    return helper.make_empty_tensor_value_info(name)


class _Exposer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._names = model, (f"inspector_tap_{number}" for number in count())
        self._functions: Mapping[object, onnx.FunctionProto] = {_key(one, one.name): one for one in model.functions}
        self._slots: dict[tuple[object, object], int] = {}  # all calls of a function share its further outputs

    def exposed(self, nodes: Nodes, path: tuple[Entered, ...], name: str, element_type: int) -> str:
        """Returns what the value is called among these nodes."""
        if not path:
            return name
        node, inner = nodes[path[0].position], (path[1:], name, element_type)
        if path[0].branch is None:
            function = self._functions[key := _key(node, node.op_type)]
            if (key, inner) not in self._slots:
                self._slots[key, inner] = len(function.output)
                function.output.append(self._copy(function.node, self.exposed(function.node, *inner)))
            self._complete(node, function)
            return str(node.output[self._slots[key, inner]])
        for branch in node.attribute:
            if branch.name == path[0].branch:
                result = self._copy(branch.g.node, self.exposed(branch.g.node, *inner))
            else:  # it never runs, but must have as many outputs
                result, empty = next(self._names), helper.make_tensor("", element_type or 1, [0], [])
                branch.g.node.append(helper.make_node("Constant", [], [result], value=empty))
            branch.g.output.append(_output(result, element_type))
        node.output.append(next(self._names))
        return str(node.output[-1])

    def requantized(self, name: str) -> str:
        """Returns a copy of a quantizer's result, if the result itself must stay hidden from the outputs.

        On x86, ONNX Runtime turns a quantizer to int8 and its one dequantizer into uint8, and only then makes integer
        kernels of their neighbours. So such a pair is doubled, with the copy taken from the floats between the two.
        """
        nodes = self._model.graph.node
        position = next((at for at, node in enumerate(nodes) if name in node.output), None)
        readers = [node for node in _with_nested(nodes) if name in node.input]
        if position is None or [node.op_type for node in (nodes[position], *readers)] != _PAIR:
            return name
        quantizer, (dequantizer,) = nodes[position], readers
        levels, floats, negated, again, twin, copy = islice(self._names, 6)
        added = [
            _like(dequantizer, levels, floats),
            helper.make_node("Neg", [floats], [negated]),  # an Identity would be optimized away
            helper.make_node("Neg", [negated], [again]),
            _like(quantizer, again, name),
            helper.make_node("Max", [again], [twin]),
            _like(quantizer, twin, copy),
        ]
        quantizer.output[0] = levels
        for offset, node in enumerate(added, position + 1):
            nodes.insert(offset, node)
        return copy

    def complete_calls(self) -> None:
        changed = {key for key, _ in self._slots}
        for owner in (self._model.graph, *self._model.functions) if changed else ():
            for node in _with_nested(owner.node):
                if (key := _key(node, node.op_type)) in changed:
                    self._complete(node, self._functions[key])

    def _complete(self, call: onnx.NodeProto, function: onnx.FunctionProto) -> None:
        call.output.extend([next(self._names) for _ in function.output[len(call.output) :]])

    def _copy(self, nodes: Nodes, name: str) -> str:
        """The value may be an output already, and must not be listed twice."""
        copy = next(self._names)
        nodes.append(helper.make_node("Identity", [name], [copy]))  # type: ignore[attr-defined]
        return copy


def _like(quantizer: onnx.NodeProto, source: str, result: str) -> onnx.NodeProto:
    node = helper.make_node(quantizer.op_type, [source, *quantizer.input[1:]], [result], domain=quantizer.domain)
    node.attribute.extend(quantizer.attribute)
    return node


def _key(proto: onnx.NodeProto | onnx.FunctionProto, name: str) -> tuple[str, str, str]:
    return proto.domain, name, proto.overload


def _with_nested(nodes: Nodes) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        yield from (inner for attribute in node.attribute for inner in _with_nested(attribute.g.node))
