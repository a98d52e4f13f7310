"""Reads one signature of a .tflite file as a `Graph`. nodes.py says in what form."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch

from inspector.exceptions import InspectorError
from inspector.io import limits
from inspector.ir.graph import HALF_TYPES, TFLITE, Graph, Node, Origin, Placeholder, Ref, TensorSpec, Values, check_flow
from inspector.numerics.names import dtype_name
from inspector.tflite import nodes
from inspector.tflite.facts import described
from inspector.tflite.files import ABSENT, FlatModel, listed, names_in, pack, schema, text
from inspector.tflite.options import read_options
from inspector.tflite.origins import module_of
from inspector.tflite.signatures import Signature, spec_of
from inspector.tflite.tensors import Scales, bits_of, dtype_of, scales_of, stored_elements

_ON_INTEGERS = ("BITCAST", "CAST")  # they ignore a tensor's scale


@dataclass(frozen=True)
class ReadGraph:
    graph: Graph
    weights: Values
    tensors: dict[str, int]  # for each value that is one of the subgraph's tensors, or its real numbers: the index
    writes_variables: bool


def read_graph(model: FlatModel, signature: Signature, name: str, runs: int) -> ReadGraph:
    """A variable starts as zeros, so it is known only if there is a single run."""
    if len(listed(model.subgraphs[signature.subgraph].operators)) > limits.NODES:
        raise InspectorError(f"{name}: over the limit of {limits.NODES:,} operators; convert a part of the model")
    try:
        return _Reader(model, signature, knows_variables=runs == 1).read()
    except (ValueError, LookupError, RuntimeError) as error:
        raise InspectorError(f"{name}: damaged, as {error}; copy or convert it again") from None


class _Reader:
    def __init__(self, model: FlatModel, signature: Signature, knows_variables: bool) -> None:
        self._model, self._signature, self._knows_variables = model, signature, knows_variables
        self._subgraph = model.subgraphs[signature.subgraph]
        self._tensors = listed(self._subgraph.tensors)
        self._placeholders: list[Placeholder] = []
        self._nodes: list[Node] = []
        self._specs: dict[str, TensorSpec] = {}
        self._weights: Values = {}
        self._taken: set[str] = set()
        # By a tensor's index, the value with its elements as they are stored, and that with its real numbers.
        self._stored: dict[int, str] = {}
        self._real: dict[int, str] = {}
        self._layers: dict[int, tuple[str, Origin]] = {}  # that make the quantized tensors
        self._given_names = dict(reversed(list(zip(listed(self._subgraph.outputs), signature.outputs, strict=True))))

    def read(self) -> ReadGraph:
        for index, name in zip(listed(self._subgraph.inputs), self._signature.inputs, strict=True):
            spec = spec_of(self._tensors[index])
            shape = tuple(f"{name}.{axis}" if size == "?" else size for axis, size in enumerate(spec.shape))
            self._stored[index] = self._new_value(name, replace(spec, shape=shape))
            self._placeholders.append(Placeholder(self._stored[index], "input"))
        for position, operator in enumerate(listed(self._subgraph.operators)):
            self._add_operator(position, operator)
        results = tuple(Ref(self._stored_value(index)) for index in listed(self._subgraph.outputs))
        graph = Graph(tuple(self._placeholders), tuple(self._nodes), results, self._specs, operators=TFLITE)
        check_flow(graph)
        tensors = {name: index for values in (self._stored, self._real) for index, name in values.items()}
        return ReadGraph(graph, self._weights, tensors, any(node.op == "ASSIGN_VARIABLE" for node in graph.nodes))

    def _add_operator(self, position: int, operator: Any) -> None:
        code, inputs, outputs = self._model.operatorCodes[operator.opcodeIndex], *_operands_and_results(operator)
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        op = names_in("BuiltinOperator").get(number, f"operator {number}")
        is_custom, op = op == "CUSTOM", text(code.customCode) if op == "CUSTOM" else op
        name = f"{op}@{position}"
        if op in ("DENSIFY", "DEQUANTIZE") and not is_custom and self._stored_value(inputs[0]) in self._weights:
            return self._add_weight_conversion(op, name, inputs[0], outputs[0])

        named = [*outputs[:1], *(index for index in inputs[1:2] if index != ABSENT and self._is_constant(index))]
        origin = Origin(module_of(op, [text(self._tensors[index].name) for index in named]))
        read = self._stored_value if op in _ON_INTEGERS else self._real_value
        operands = [None if index == ABSENT else Ref(read(index)) for index in inputs]
        scales = [None if op in _ON_INTEGERS else self._scales(index) for index in outputs]
        made = [self._result(index, own) for index, own in zip(outputs, scales, strict=True)]
        table, options = read_options(operator)
        is_hybrid = not any(scales) and any(self._scales(index) for index in inputs if index != ABSENT)
        details = {
            nodes.VERSION: code.version,
            nodes.OPTIONS: table,
            nodes.TYPES: [spec.dtype for _, spec in made],
            nodes.SHAPES: [listed(self._tensors[index].shape) for index in outputs],
            nodes.IS_CUSTOM: is_custom,
            nodes.CUSTOM_OPTIONS: listed(operator.customOptions),
            nodes.IS_HYBRID: is_hybrid,
            nodes.VARIABLES: [
                at for at, index in enumerate(inputs) if index != ABSENT and self._tensors[index].isVariable
            ],
        }
        if op.startswith(nodes.CALLERS) and len(self._model.subgraphs) > 1:
            details[nodes.SUBGRAPHS] = Ref(self._called_graphs())
        if op in ("ARG_MAX", "ARG_MIN") and self._stored.get(inputs[1]) in self._weights:
            details[nodes.AXIS] = int(self._weights[self._stored[inputs[1]]].flatten()[0])
        arguments = {str(at): operand for at, operand in enumerate(operands)} | options
        arguments |= {key: value for key, value in details.items() if value or key == nodes.AXIS}
        self._add(name, op, arguments, [value for value, _ in made], origin)

        for index, (value, _), own in zip(outputs, made, scales, strict=True):
            if own is None:
                self._stored[index] = value
            else:
                self._add_quantizer(
                    index, value, f"{name}.{outputs.index(index)}" if len(outputs) > 1 else name, origin
                )
        return None

    def _add_weight_conversion(self, op: str, name: str, source: int, result: int) -> None:
        """Such an operator is no layer, but a way to store a weight."""
        if op == "DENSIFY":
            self._stored[result] = self._stored[source]
            return
        stored_as, weight = dtype_of(self._tensors[source]), self._stored[source]
        if stored_as in HALF_TYPES:  # widened here, or its readers would count as computing in that type
            self._weights[weight] = self._weights[weight].float()
            self._specs[weight] = replace(self._specs[weight], dtype="float32")
        self._stored[result] = self._new_value(self._name_of(result), replace(self._specs[weight], dtype="float32"))
        self._add(name, op, self._conversion(source, weight), [self._stored[result]], Origin())

    def _add_quantizer(self, index: int, unrounded: str, layer: str, origin: Origin) -> None:
        """A file's own name goes to the real numbers, unless it returns the integers."""
        own_name = self._name_of(index)
        spec = spec_of(self._tensors[index])
        self._stored[index] = self._new_value(own_name if index in self._given_names else f"{own_name} integers", spec)
        self._layers[index] = layer, origin
        self._add(
            f"{layer}:{spec.dtype}",
            nodes.TO_INTEGERS,
            self._conversion(index, unrounded),
            [self._stored[index]],
            origin,
        )

    def _result(self, index: int, scales: Scales | None) -> tuple[str, TensorSpec]:
        if index in self._stored:
            raise ValueError(f"two operators write to {self._name_of(index)}")
        spec, name = spec_of(self._tensors[index]), self._name_of(index)
        if scales:
            spec, name = replace(spec, dtype="float32"), f"{name} unrounded"
        return self._new_value(name, spec), spec

    def _stored_value(self, index: int) -> str:
        if index not in self._stored:
            tensor = self._tensors[index]
            elements = stored_elements(self._model, tensor)
            if tensor.isVariable and self._knows_variables and dtype_of(tensor) == "float32":
                elements = torch.zeros(listed(tensor.shape))
            if elements is None:
                self._stored[index] = self._new_value(self._name_of(index), None)
                reason = "it reads what an earlier run left" if tensor.isVariable else None
                self._placeholders.append(Placeholder(self._stored[index], "opaque", reason))
            else:
                self._stored[index] = self._new_weight(self._name_of(index), elements)
        return self._stored[index]

    def _real_value(self, index: int) -> str:
        stored = self._stored_value(index)
        if self._scales(index) is None:
            return stored
        if index not in self._real:
            own_name = self._name_of(index)
            spec = replace(self._specs.get(stored) or spec_of(self._tensors[index]), dtype="float32")
            self._real[index] = self._new_value(f"{own_name} real" if own_name in self._taken else own_name, spec)
            layer, origin = self._layers.get(index, (f"tensor@{index}", Origin()))
            self._add(f"{layer}:real", nodes.TO_REALS, self._conversion(index, stored), [self._real[index]], origin)
        return self._real[index]

    def _conversion(self, index: int, source: str) -> dict[str, Any]:
        """The arguments of a node that converts to or from a tensor's type."""
        stored_as, scales = dtype_of(self._tensors[index]), self._scales(index)
        arguments = {"0": Ref(source), nodes.STORED_AS: stored_as, "bits": bits_of(stored_as)}
        if scales is None:
            return arguments
        if scales.is_single:
            return arguments | {"scale": float(scales.scale), "zero_point": int(scales.zero_point.flatten()[0])}
        return arguments | {
            "scale": Ref(self._new_weight(f"{source} scale", scales.scale)),
            "zero_point": Ref(self._new_weight(f"{source} zero point", scales.zero_point)),
            "axis": scales.axis,
            "block_size": scales.block_size,
        }

    def _called_graphs(self) -> str:
        """A weight with a copy of the model in which the signatures' own graphs are empty."""
        name, model, flat = "(called graphs)", copy.copy(self._model), schema()
        if name in self._weights:
            return name
        entries = {0, *(entry.subgraphIndex for entry in listed(model.signatureDefs))}
        model.subgraphs = [
            flat.SubGraphT([], [], [], []) if at in entries else one for at, one in enumerate(model.subgraphs)
        ]
        used = {tensor.buffer for subgraph in model.subgraphs for tensor in listed(subgraph.tensors)}
        model.buffers = [buffer if at in used else flat.BufferT() for at, buffer in enumerate(model.buffers)]
        codes = {operator.opcodeIndex for subgraph in model.subgraphs for operator in listed(subgraph.operators)}
        model.operatorCodes = [
            code if at in codes else flat.OperatorCodeT() for at, code in enumerate(model.operatorCodes)
        ]
        model.signatureDefs = model.metadata = model.metadataBuffer = None
        return self._new_weight(name, torch.frombuffer(bytearray(pack(model)), dtype=torch.uint8))

    def _is_constant(self, index: int) -> bool:
        return self._model.buffers[self._tensors[index].buffer].data is not None

    def _scales(self, index: int) -> Scales | None:
        return scales_of(self._model, self._subgraph, self._tensors[index])

    def _name_of(self, index: int) -> str:
        return self._given_names.get(index) or text(self._tensors[index].name) or f"tensor {index}"

    def _new_weight(self, name: str, elements: torch.Tensor) -> str:
        name = self._new_value(name, TensorSpec(dtype_name(elements.dtype), tuple(elements.shape)))
        self._weights[name] = elements
        self._placeholders.append(Placeholder(name, "weight", name))
        return name

    def _new_value(self, name: str, spec: TensorSpec | None) -> str:
        """The names in a file need not differ."""
        if name in self._taken:
            name = f"{name} #{len(self._taken)}"
        self._taken.add(name)
        if spec and isinstance(getattr(torch, spec.dtype, None), torch.dtype):
            self._specs[name] = spec
        return name

    def _add(self, name: str, op: str, arguments: dict[str, Any], outputs: list[str], origin: Origin) -> None:
        self._nodes.append(described(Node(name, op, tuple(arguments.items()), tuple(outputs), origin=origin)))


def _operands_and_results(operator: Any) -> tuple[list[int], list[int]]:
    return listed(operator.inputs), listed(operator.outputs)
