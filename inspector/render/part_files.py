"""A part of an .onnx or a .tflite model as a model of that format."""

from typing import Any

import torch

from inspector.accuracy.judging.judge import on_grid
from inspector.ir.graph import Node, TensorSpec, Values
from inspector.ir.op_info import DEQUANTIZE
from inspector.ir.part import Part


def as_onnx(part: Part) -> Any:
    """Its outputs have their types and ranks declared, but not their sizes, since the part may have been shrunk."""
    from inspector.onnx.protos import model_of

    specs = part.graph.specs
    open_sizes = {
        name: TensorSpec(specs[name].dtype, ("?",) * len(specs[name].shape)) for name in part.outputs if name in specs
    }
    return model_of(part.nodes, part.values, part.inputs, part.outputs, specs | open_sizes)


def as_tflite(part: Part) -> tuple[bytes, Values]:
    """With its inputs. A quantized tensor is an input or an output as its integers."""
    from inspector.tflite.files import pack
    from inspector.tflite.writing import model_of

    inputs, made_real = part.inputs, conversions(part)
    content = pack(model_of(part.nodes, part.values, inputs, part.outputs, made_real))
    for name, node in made_real.items():
        if name in inputs and node.info.grid:
            dtype = getattr(torch, part.graph.specs[node.inputs[0]].dtype)
            inputs[name] = on_grid(inputs[name], node.info.grid).to(dtype)
    return content, inputs


def conversions(part: Part) -> dict[str, Node]:
    """For those of a .tflite part's inputs and outputs that stand for integers, the node that makes them real."""
    producers = part.graph.producers
    makers = {name: producers[name] for name in (*part.inputs, *part.outputs) if name in producers}
    return {name: node for name, node in makers.items() if node.info.quantizer_role == DEQUANTIZE}
