"""An ONNX model as a Model."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import onnx
from onnx import helper, numpy_helper

from inspector.exceptions import InspectorError
from inspector.ir.graph import Values
from inspector.models.model import Model, Program
from inspector.models.onnx.taps import add_outputs
from inspector.models.running import own_random_state
from inspector.numerics.arrays import to_numpy
from inspector.numerics.names import dtype_name
from inspector.onnx.graph import Address
from inspector.onnx.types import NUMBERS
from inspector.replay.onnx.survey import surveyed_graph
from inspector.runtimes.captures.capture import ModelTensors
from inspector.targets.calls import Call


@dataclass(kw_only=True)
class OnnxModel(Model):
    """A target gets the file's own model, changed only by further outputs. The graph has only its tensor outputs."""

    proto: onnx.ModelProto
    addresses: dict[str, Address]
    unreplayed: list[str]  # the values whose type and shape only the target can tell

    @classmethod
    def of(cls, proto: onnx.ModelProto, name: str, runs: list[Values], lent: list[Values] | None = None) -> "OnnxModel":
        """`lent` has, by run, the target's values for those that were `unreplayed`."""
        with own_random_state():
            read = surveyed_graph(proto, name, runs, lent)
        specs = read.graph.specs
        outputs = [result.name for result in read.graph.results]
        if len(set(outputs)) < len(outputs):
            raise InspectorError(f"{name}: lists an output twice; check it with onnx.checker")
        results = tuple(result for result in read.graph.results if result.name in specs)
        return cls(
            replace(read.graph, results=results),
            ModelTensors(read.weights, runs, expected=[]),
            [Call(tuple(inputs.values()), {}) for inputs in runs],
            unchecked=tuple(
                f"the output {output} is no tensor of one of torch's types, or could not be replayed"
                for output in outputs
                if output not in specs
            ),
            is_cheap_to_tap=True,
            proto=proto,
            addresses=read.addresses,
            unreplayed=read.unreplayed,
        )

    @property
    def skipped_outputs(self) -> set[str]:
        return {output.name for output in self.proto.graph.output} - {result.name for result in self.graph.results}

    def with_taps(self, taps: Collection[str]) -> Program:
        copy, wanted, specs = onnx.ModelProto(), set(taps), self.graph.specs
        copy.CopyFrom(self.proto)
        ordered = [name for node in self.graph.nodes for name in node.outputs if name in wanted]
        add_outputs(
            copy, [(self.addresses[name], NUMBERS[specs[name].dtype] if name in specs else 0) for name in ordered]
        )
        return Program(copy, self.graph, tuple(ordered))

    def layers(self, operands: list[tuple[Any, Any]]) -> tuple[Model, tuple[str, ...]]:
        graph, inputs = helper.make_graph([], "layers", [], []), Values()
        graph.initializer.append(helper.make_tensor("axes", NUMBERS["int64"], [2], [2, 3]))
        for rows, matrix in operands:
            name = dtype_name(rows.dtype)
            inputs[name] = rows
            graph.input.append(helper.make_tensor_value_info(name, NUMBERS[name], rows.shape))
            graph.initializer.append(numpy_helper.from_array(to_numpy(matrix.T), f"{name}_matrix"))
            graph.initializer.append(numpy_helper.from_array(to_numpy(matrix[:, :, None, None]), f"{name}_filters"))
            steps = [
                ("MatMul", [name, f"{name}_matrix"], f"{name}_product"),
                ("Unsqueeze", [name, "axes"], f"{name}_images"),
                ("Conv", [f"{name}_images", f"{name}_filters"], f"{name}_pixels"),
                ("Squeeze", [f"{name}_pixels", "axes"], f"{name}_convolution"),
            ]
            graph.node.extend(helper.make_node(op, read, [made], made) for op, read, made in steps)
            for output in (f"{name}_product", f"{name}_convolution"):
                graph.output.append(helper.make_tensor_value_info(output, NUMBERS[name], [len(rows), len(matrix)]))
        proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return OnnxModel.of(proto, "the test program", [inputs]), ("MatMul", "Conv")

    def written_inputs(self, call: Call) -> dict[str, Any]:
        return {}
