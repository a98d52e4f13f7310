"""One signature of a .tflite file as a Model."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from inspector.exceptions import InspectorError
from inspector.ir.graph import Node, Ref, Values
from inspector.ir.op_info import DEQUANTIZE, QUANTIZE
from inspector.models.model import Model, Program
from inspector.models.tflite.taps import with_outputs
from inspector.runtimes.captures.capture import ModelTensors
from inspector.targets.calls import Call
from inspector.tflite import nodes
from inspector.tflite.files import FlatModel, pack, unpack
from inspector.tflite.graph import read_graph
from inspector.tflite.signatures import signatures
from inspector.tflite.writing import model_of

_WRITES_VARIABLES = "the model writes to variables, which LiteRT does not show"


@dataclass(kw_only=True)
class TfliteModel(Model):
    """It is the file's first signature, which has the first subgraph."""

    content: bytes
    flat: FlatModel
    tensor_indices: dict[str, int]

    @classmethod
    def of(cls, content: bytes, flat: FlatModel, name: str, runs: list[Values]) -> "TfliteModel":
        read = read_graph(flat, signatures(flat)[0], name, len(runs))
        if unreadable := [result.name for result in read.graph.results if result.name not in read.graph.specs]:
            raise InspectorError(f"{name}: returns {unreadable[0]}, which is of no type that torch has; leave it out")
        return cls(
            read.graph,
            ModelTensors(read.weights, [dict(zip(read.graph.inputs, run.values(), strict=True)) for run in runs], []),
            [Call(tuple(inputs.values()), {}) for inputs in runs],
            unchecked=(_WRITES_VARIABLES,) if read.writes_variables else (),
            is_cheap_to_tap=True,
            content=content,
            flat=flat,
            tensor_indices=read.tensors,
        )

    def with_taps(self, taps: Collection[str]) -> Program:
        """A tap on a quantized tensor shows its real numbers."""
        wanted = {self._real_numbers_of(name) for name in taps} & self.tensor_indices.keys()
        ordered = tuple(name for node in self.graph.nodes for name in node.outputs if name in wanted)
        if not ordered:
            return Program(self.content, self.graph, ())
        tapped, restore = with_outputs(self.flat, [self.tensor_indices[name] for name in ordered])
        return Program(pack(tapped), self.graph, ordered, restore)

    def _real_numbers_of(self, name: str) -> str:
        if self.graph.producers[name].info.quantizer_role != QUANTIZE:
            return name
        readers = (user for user in self.graph.consumers[name] if user.info.quantizer_role == DEQUANTIZE)
        return next((reader.outputs[0] for reader in readers), "")

    def layers(self, operands: list[tuple[Any, Any]]) -> tuple[Model, tuple[str, ...]]:
        if len(operands) > 1:
            raise InspectorError("LiteRT's kernels take no half types")
        ((rows, matrix),) = operands
        count, terms, channels = len(rows), rows.shape[1], len(matrix)
        values = {
            "rows": rows,
            "matrix": matrix,
            "filters": matrix[:, None, None],
            "bias": torch.zeros(channels),
            "image shape": torch.tensor([1, count, 1, terms], dtype=torch.int32),
            "result shape": torch.tensor([count, channels], dtype=torch.int32),
        }
        strides = {nodes.OPTIONS: "Conv2DOptions", "stride_w": 1, "stride_h": 1}
        outputs = ["product", "convolution"]
        steps = [
            ("FULLY_CONNECTED", ["rows", "matrix", "bias"], "product", [count, channels], {}),
            ("RESHAPE", ["rows", "image shape"], "image", [1, count, 1, terms], {}),
            ("CONV_2D", ["image", "filters", "bias"], "pixels", [1, count, 1, channels], strides),
            ("RESHAPE", ["pixels", "result shape"], "convolution", [count, channels], {}),
        ]
        content, name = pack(model_of([_node(*step) for step in steps], values, ["rows"], outputs)), "the test program"
        return TfliteModel.of(content, unpack(content, name), name, [{"rows": rows}]), ("FULLY_CONNECTED", "CONV_2D")

    def written_inputs(self, call: Call) -> dict[str, Any]:
        return {}


def _node(op: str, operands: list[str], result: str, shape: list[int], options: dict[str, Any]) -> Node:
    arguments = {str(position): Ref(name) for position, name in enumerate(operands)} | options | {nodes.SHAPES: [shape]}
    return Node(result, op, tuple(arguments.items()), (result,))
