"""What a program says of a graph: where its values lie in memory, and which arguments its kernels really get."""

import math
from dataclasses import replace

import torch

from inspector.aten.facts import described
from inspector.io.source import Source
from inspector.io.tensor_files import read_raw
from inspector.ir.graph import Graph, Ref
from inspector.ir.trace import KERNEL, Address, CompiledKernel, Observation
from inspector.numerics.layouts import from_memory
from inspector.replay.operators import parameters
from inspector.runtimes.executorch.pairing.links import InstructionMap, is_numbers, kernel_op
from inspector.runtimes.executorch.program.reader import CompiledMethod, PlannedTensor


def addresses(pairing: InstructionMap, method: CompiledMethod) -> dict[str, Address]:
    """Of the inputs, and of what each instruction writes."""
    inputs = [given.name for given in pairing.graph.placeholders if given.kind in ("input", "literal")]
    pairs: list[tuple[str | None, int]] = []
    if len(inputs) == len(method.inputs):
        pairs += zip(inputs, method.inputs, strict=True)
    for index, link in pairing.links.items():
        if link.certain and index < len(method.instructions):
            positions = method.flattened(method.instructions[index].arguments)
            pairs += zip(reversed(link.outputs), reversed(positions), strict=False)
    tensors = {name: method.values[at] for name, at in pairs if name}
    return {name: one.address for name, one in tensors.items() if isinstance(one, PlannedTensor) and one.address}


def compiled_node(graph: Graph, method: CompiledMethod, file: Source, kernel: Observation) -> CompiledKernel | None:
    """The kernel's operator with the program's numbers and constant tensors, under the name of the kernel's node."""
    if kernel.kind != KERNEL or kernel.node is None or kernel.instruction >= len(method.instructions):
        return None
    instruction = method.instructions[kernel.instruction]
    family = kernel_op(instruction.name or "").partition(".")[0]
    named = [node for node in kernel.nodes if len(kernel.nodes) == 1 or node.family == family]  # of a fused kernel's
    if len(named) != 1:
        return None
    (node,), positions = named, instruction.arguments
    arguments = dict(node.arguments)
    # An out variant takes its operator's arguments in their order, but for some that describe the result.
    for (name, default), at in zip(parameters(node.op).items(), positions, strict=False):
        ours, value = arguments.get(name, default), method.values[at]
        theirs = [method.values[item] for item in value] if isinstance(value, tuple) else value
        if isinstance(theirs, PlannedTensor) and (
            ours is None or (isinstance(ours, Ref) and graph.admits(ours.name, theirs))
        ):
            arguments[name] = ours if (constant := read_constant(file, theirs)) is None else constant
        elif is_numbers(ours) and is_numbers(theirs) and isinstance(ours, list) == isinstance(theirs, list):
            arguments |= {} if ours == theirs else {name: theirs}
    outputs = node.outputs if node is kernel.node else (kernel.key[0],)
    compiled = replace(node, name=kernel.node.name, arguments=tuple(arguments.items()), outputs=outputs)
    return CompiledKernel(described(compiled), parameters(node.op))


def read_constant(file: Source, tensor: PlannedTensor) -> torch.Tensor | None:
    dtype, count = getattr(torch, tensor.dtype, None), math.prod(tensor.shape)
    if tensor.position is None or dtype is None or sorted(tensor.dim_order) != list(range(len(tensor.shape))):
        return None
    if tensor.position + count * dtype.itemsize > file.size:
        return None
    return from_memory(read_raw(file, tensor.position, count, dtype), tensor.shape, tensor.dim_order)
