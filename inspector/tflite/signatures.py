"""A file's entry points, with the inputs that each declares."""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from inspector.exceptions import InspectorError
from inspector.ir.file_inputs import Declared
from inspector.ir.graph import TensorSpec
from inspector.numerics.arrays import SHARED_TYPES
from inspector.tflite.files import FlatModel, listed, text
from inspector.tflite.tensors import Scales, dtype_of, scales_of


@dataclass(frozen=True)
class Signature:
    """An older file has none. Then it has one with no key, whose names are those of the tensors."""

    key: str | None
    subgraph: int
    inputs: list[str]  # in the order of the subgraph's
    outputs: list[str]

    def declared(self, model: FlatModel, model_name: str) -> list[Declared]:
        subgraph = model.subgraphs[self.subgraph]
        specs = (spec_of(subgraph.tensors[index]) for index in listed(subgraph.inputs))
        declared = [Declared(name, spec) for name, spec in zip(self.inputs, specs, strict=True)]
        for one in declared:
            if one.spec.dtype not in SHARED_TYPES:
                raise InspectorError(
                    f"{model_name}: takes {one.name} as {one.form}, and only tensors of torch's types can be given; "
                    "convert the model without the operators that read it"
                )
        return declared

    def quantized_borders(self, model: FlatModel) -> dict[str, tuple[torch.dtype, Scales]]:
        """Its inputs and outputs that have a scale, by name."""
        subgraph = model.subgraphs[self.subgraph]
        tensors = (subgraph.tensors[index] for index in (*listed(subgraph.inputs), *listed(subgraph.outputs)))
        found = zip((*self.inputs, *self.outputs), tensors, strict=True)
        scales = ((name, dtype_of(tensor), scales_of(model, subgraph, tensor)) for name, tensor in found)
        return {name: (getattr(torch, dtype), own) for name, dtype, own in scales if own}


def signatures(model: FlatModel) -> list[Signature]:
    found = []
    for entry in listed(model.signatureDefs):
        subgraph = model.subgraphs[entry.subgraphIndex]
        inputs, outputs = _in_order(entry.inputs, subgraph.inputs), _in_order(entry.outputs, subgraph.outputs)
        found.append(Signature(text(entry.signatureKey), entry.subgraphIndex, inputs, outputs))
    if found:
        return found
    first = model.subgraphs[0]
    return [Signature(None, 0, _tensor_names(first, first.inputs), _tensor_names(first, first.outputs))]


def with_first(model: FlatModel, signature: Signature) -> FlatModel:
    """Returns a model in which this is the first signature and has the first subgraph, which a target runs."""
    moved, exchanged = copy.copy(model), {0: signature.subgraph, signature.subgraph: 0}
    moved.subgraphs = [model.subgraphs[exchanged.get(index, index)] for index in range(len(model.subgraphs))]
    entries = map(copy.copy, model.signatureDefs)
    moved.signatureDefs = sorted(entries, key=lambda entry: text(entry.signatureKey) != signature.key)
    for entry in moved.signatureDefs:
        entry.subgraphIndex = exchanged.get(entry.subgraphIndex, entry.subgraphIndex)
    return moved


def spec_of(tensor: Any) -> TensorSpec:
    sizes = listed(tensor.shapeSignature) or listed(tensor.shape)
    return TensorSpec(dtype_of(tensor), tuple(size if size >= 0 else "?" for size in sizes))


def _in_order(entries: Any, indices: Any) -> list[str]:
    """A tensor may be returned under several names."""
    names: dict[int, list[str]] = {}
    for entry in listed(entries):
        names.setdefault(entry.tensorIndex, []).append(text(entry.name))
    return [names[index].pop(0) if len(names[index]) > 1 else names[index][0] for index in listed(indices)]


def _tensor_names(subgraph: Any, indices: Any) -> list[str]:
    names = [text(subgraph.tensors[index].name) for index in listed(indices)]
    are_distinct = all(names) and len(set(names)) == len(names)
    return names if are_distinct else [f"tensor {index}" for index in listed(indices)]
