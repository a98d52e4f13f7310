"""A float model as an .onnx file."""

import os
from typing import Any

import onnx

from inspector.exceptions import InspectorError, option
from inspector.ir.graph import Graph, Values, references
from inspector.onnx.files import read_model
from inspector.onnx.inputs import declared_inputs
from inspector.quantization.float_file import FloatFile, other_borders
from inspector.quantization.quantizers import DYNAMIC, STATIC
from inspector.quantization.twins import Side, Swap
from inspector.replay.onnx.oracle import OnnxOracle
from inspector.replay.onnx.survey import surveyed_graph

_QUANTIZED_AGAIN = ("Conv", "ConvTranspose", "Gemm")  # by ONNX Runtime, if they lie between quantizers


class OnnxFile(FloatFile):
    def __init__(self, given: Any, captured: Graph, capture_name: str) -> None:
        if not isinstance(given, onnx.ModelProto | str | os.PathLike):
            raise InspectorError(
                f"{capture_name}: this needs the float model that it was made from; "
                f"give that .onnx file with {option('float_model')}"
            )
        self.content = given if isinstance(given, onnx.ModelProto) else read_model(given)
        self.name = "the float model" if isinstance(given, onnx.ModelProto) else os.fspath(given)
        self.inputs = declared_inputs(self.content, self.name)
        outputs = {value.name for value in self.content.graph.output}
        has_outputs = outputs.issuperset(references(list(captured.results)))
        if {value.name for value in self.inputs} != set(captured.inputs) or not has_outputs:
            raise other_borders(capture_name)

    def side(self, runs: list[Values], others: list[Values] | None) -> Side:
        floating = surveyed_graph(self.content, self.name, runs)
        if others is not None and surveyed_graph(self.content, self.name, others).branches != floating.branches:
            raise InspectorError("those inputs take other branches than the capture's did; capture the model on them")
        return Side(floating.graph, floating.weights, OnnxOracle())

    def code_to_keep(self, swaps: list[Swap]) -> str:
        # quantize_dynamic makes a MatMul of each Gemm, under a new name, before it reads the list.
        renamed = [f"{swap.main.name}_MatMul" for swap in swaps if (swap.main.op, swap.kind) == ("Gemm", DYNAMIC)]
        names = dict.fromkeys([*(swap.main.name for swap in swaps), *renamed])
        lines = ["nodes_to_exclude = [", *(f"    {name!r}," for name in names), "]"]
        if any(swap.kind == STATIC and swap.main.op in _QUANTIZED_AGAIN for swap in swaps):
            lines.append('disabled_optimizers = ["WeightBiasQuantization"]  # or the session quantizes them again')
        return "\n".join(lines)
