"""Splits a quantized embedding into a dequantize node and a lookup, so that its table is a weight like any other."""

from dataclasses import replace

import torch

from inspector.aten.facts import described
from inspector.ir.graph import Graph, Node, Placeholder, Ref, TensorSpec, TorchName, Values
from inspector.replay.quantized import unpack_levels

_DEQUANTIZE = "torchao.dequantize_affine.default"
_BITS = {"embedding_byte": 8, "embedding_4bit": 4, "embedding_2bit": 2}


def with_plain_embeddings(graph: Graph, given: Values) -> tuple[Graph, Values]:
    """The new graph, and the unpacked integers that it reads."""
    nodes, unpacked, specs = list[Node](), Values(), dict(graph.specs)
    for node in graph.nodes:
        table, scales = (node.argument(name) for name in ("weight", "weight_scales"))
        if node.family not in _BITS or not all(
            torch.is_tensor(given.get(getattr(one, "name", ""))) for one in (table, scales)
        ):
            nodes.append(node)
            continue
        bits, levels, floats = _BITS[node.family], f"{table.name}.levels", f"{node.name}.table"
        unpacked[levels] = given[table.name] if bits == 8 else unpack_levels(given[table.name], bits)
        (rows, width), result = unpacked[levels].shape, specs[node.outputs[0]]
        specs |= {levels: TensorSpec("int8", (rows, width)), floats: TensorSpec(result.dtype, (rows, width))}
        arguments = {
            "input": Ref(levels),
            "block_size": [1, width * rows // given[scales.name].numel()],
            "scale": scales,
            "zero_point": node.argument("weight_zero_points"),
            "quant_min": -(2 ** (bits - 1)) if unpacked[levels].is_signed() else 0,
            "quant_max": 2 ** (bits - 1) - 1 if unpacked[levels].is_signed() else 255,
            "input_dtype": TorchName("int8"),
            "output_dtype": TorchName(result.dtype),
        }
        dequantizer = Node(floats, _DEQUANTIZE, tuple(arguments.items()), (floats,), origin=node.origin)
        lookup = ("weight", Ref(floats)), ("indices", node.argument("indices"))
        nodes += map(described, (dequantizer, replace(node, op="aten.embedding.default", arguments=lookup)))
    if not unpacked:
        return graph, {}
    placeholders = (*graph.placeholders, *(Placeholder(name, "weight") for name in unpacked))
    return replace(graph, placeholders=placeholders, nodes=tuple(nodes), specs=specs), unpacked
