"""Writes some nodes as a .tflite model of their own. Our conversions become properties of tensors again."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from inspector.ir.graph import Node, Ref, Values
from inspector.numerics.names import dtype_name
from inspector.tflite import nodes
from inspector.tflite.files import ABSENT, FlatModel, schema, unpack
from inspector.tflite.options import write_options
from inspector.tflite.tensors import as_bytes, type_number

_LAST_OLD_CODE = 127  # operators with a higher number have it in a second field


def model_of(
    layers: Sequence[Node],
    values: Values,
    inputs: Collection[str],
    outputs: Sequence[str],
    conversions: Mapping[str, Node] | None = None,
) -> FlatModel:
    """Those of the `values` that are not among the `inputs` become constants.

    `conversions` has, for those of the inputs that stand for integers, the node that made them real numbers.
    """
    called = next((node.argument(nodes.SUBGRAPHS) for node in layers if node.argument(nodes.SUBGRAPHS)), None)
    writer = _Writer(values, inputs, called and unpack(values[called.name].numpy().tobytes(), "a called graph"))
    for name in inputs:
        writer.add_input(name, (conversions or {}).get(name))
    for node in layers:
        writer.add(node)
    return writer.finish(outputs)


class _Writer:
    def __init__(self, values: Values, inputs: Collection[str], base: FlatModel | None) -> None:
        """The new graph takes the place of the first in `base`."""
        self._flat, self._values, self._inputs = schema(), values, inputs
        self._model = base or self._flat.ModelT(3, [], [None], buffers=[self._flat.BufferT()])
        self._graph = self._model.subgraphs[0] = self._flat.SubGraphT([], [], [], [])
        self._indices: dict[str, int] = {}

    def add_input(self, name: str, conversion: Node | None) -> None:
        self._graph.inputs.append(self._index(name))
        if conversion:
            self._convert(self._index(name), conversion)

    def add(self, node: Node) -> None:
        operands = [self._index(operand.name) if operand else ABSENT for operand in nodes.operands(node)]
        if node.argument(nodes.STORED_AS):
            self._convert(operands[0], node, self._values.get(node.inputs[0]))
        if node.op in (nodes.TO_INTEGERS, nodes.TO_REALS):
            self._indices[node.outputs[0]] = operands[0]
            return
        for position in node.argument(nodes.VARIABLES, ()):
            variable = self._graph.tensors[operands[position]]
            variable.isVariable, variable.buffer = True, 0
        types = node.argument(nodes.TYPES, ["float32"])
        shapes = node.argument(nodes.SHAPES) or [self._graph.tensors[operands[0]].shape]
        results = [self._new_tensor(*result) for result in zip(node.outputs, types, shapes, strict=True)]

        custom = node.op if node.argument(nodes.IS_CUSTOM) else None
        number = getattr(self._flat.BuiltinOperator, "CUSTOM" if custom else node.op, None)
        if number is None:
            raise NotImplementedError(f"this release of LiteRT has no {node.op}")
        code = self._flat.OperatorCodeT(min(number, _LAST_OLD_CODE), custom, node.argument(nodes.VERSION, 1), number)
        operator = self._flat.OperatorT(len(self._model.operatorCodes), operands, results)
        operator.customOptions = node.argument(nodes.CUSTOM_OPTIONS)
        if table := node.argument(nodes.OPTIONS):
            write_options(operator, table, nodes.options(node))
        self._model.operatorCodes.append(code)
        self._graph.operators.append(operator)

    def finish(self, outputs: Sequence[str]) -> FlatModel:
        self._graph.outputs = [self._indices[name] for name in outputs]
        return self._model

    def _index(self, name: str) -> int:
        if name not in self._indices:
            value, dtype = self._values[name], dtype_name(self._values[name].dtype)
            tensor = self._graph.tensors[self._new_tensor(name, dtype, list(value.shape))]
            if name not in self._inputs:
                tensor.buffer = self._new_buffer(value, dtype)
        return self._indices[name]

    def _convert(self, index: int, conversion: Node, elements: torch.Tensor | None = None) -> None:
        """Gives a tensor the type and the scales of a conversion."""
        tensor, stored_as = self._graph.tensors[index], conversion.argument(nodes.STORED_AS)
        tensor.type = type_number(stored_as)
        if tensor.buffer and elements is not None:
            narrowed = elements.to(getattr(torch, stored_as)) if elements.is_floating_point() else elements
            self._model.buffers[tensor.buffer].data = as_bytes(narrowed, stored_as)
        scale, zero_point = (self._numbers(conversion.argument(name)) for name in ("scale", "zero_point"))
        if block_size := conversion.argument("block_size"):
            scales = self._new_tensor(f"scales of {index}", "float16", list(scale.shape))
            self._graph.tensors[scales].buffer = self._new_buffer(scale.half(), "float16")
            tensor.quantization = self._flat.QuantizationParametersT(
                detailsType=self._flat.QuantizationDetails.BlockwiseQuantization,
                details=self._flat.BlockwiseQuantizationT(scales, ABSENT, block_size),
            )
        elif scale is not None:
            tensor.quantization = self._flat.QuantizationParametersT(
                scale=scale.tolist(), zeroPoint=zero_point.tolist(), quantizedDimension=conversion.argument("axis", 0)
            )

    def _numbers(self, argument: Any) -> Any:
        if argument is None:
            return None
        return self._values[argument.name] if isinstance(argument, Ref) else torch.tensor([argument])

    def _new_tensor(self, name: str, dtype: str, shape: list[int]) -> int:
        self._indices[name] = len(self._graph.tensors)
        self._graph.tensors.append(self._flat.TensorT(shape, type_number(dtype), 0, name, hasRank=True))
        return self._indices[name]

    def _new_buffer(self, elements: torch.Tensor, dtype: str) -> int:
        self._model.buffers.append(self._flat.BufferT(as_bytes(elements, dtype)))
        return len(self._model.buffers) - 1
