"""Makes further outputs of the tensors of a model's first subgraph."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from inspector.tflite.files import FlatModel, listed, schema
from inspector.tflite.tensors import dtype_of, scales_of

Restore = Callable[[torch.Tensor], torch.Tensor]  # from what the target returns for a tap to the tensor's real numbers


def with_outputs(model: FlatModel, indices: list[int]) -> tuple[FlatModel, tuple[Restore, ...]]:
    """On the GPU, an output that other operators also read can hold garbage. So a float tap is a negated copy."""
    flat, tapped, subgraph = schema(), copy.copy(model), copy.copy(model.subgraphs[0])
    tapped.subgraphs = [subgraph, *model.subgraphs[1:]]
    subgraph.tensors, subgraph.outputs = listed(subgraph.tensors), listed(subgraph.outputs)
    negate = flat.BuiltinOperator.NEG
    tapped.operatorCodes = [*model.operatorCodes, flat.OperatorCodeT(negate, builtinCode=negate)]

    taps, restores, negations = list[int](), list[Restore](), {}
    for index in indices:
        tensor = subgraph.tensors[index]
        if dtype_of(tensor) == "float32":
            negated = copy.copy(tensor)
            negated.name, negated.buffer = f"inspector_tap_{len(taps)}", 0
            negations[index] = flat.OperatorT(len(model.operatorCodes), [index], [len(subgraph.tensors)])
            index = len(subgraph.tensors)
            subgraph.tensors.append(negated)
        taps.append(index)
        restores.append(torch.neg if dtype_of(tensor) == "float32" else _to_reals(scales_of(model, subgraph, tensor)))

    # Each follows its operator at once, so that a delegate takes the two together.
    operators, subgraph.operators = subgraph.operators, []
    for operator in operators:
        subgraph.operators += [operator, *(negations[made] for made in listed(operator.outputs) if made in negations)]
    subgraph.outputs += taps
    if model.signatureDefs:
        first = copy.copy(model.signatureDefs[0])
        first.outputs = [*first.outputs, *(flat.TensorMapT(f"inspector_tap_{at}", tap) for at, tap in enumerate(taps))]
        tapped.signatureDefs = [first, *model.signatureDefs[1:]]
    return tapped, tuple(restores)


def _to_reals(scales: Any) -> Restore:
    if scales is None:
        return torch.clone
    return lambda levels: (levels.long() - int(scales.zero_point[0])).float() * float(scales.scale[0])
