"""Declares a program's inputs with strides that ExecuTorch's runtime can be given."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_map

from inspector.exceptions import InspectorError
from inspector.targets.program_io import all_nodes, placeholders, user_inputs

_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_VIEWS = ("aten.view.default", "aten._unsafe_view.default")


def with_plain_inputs(program: ExportedProgram) -> ExportedProgram:
    """The program as if its examples had been contiguous or channels-last. If they were, it is returned as it is.

    An export keeps the strides of its examples, and ExecuTorch's kernels refuse any others.
    """
    nodes = placeholders(program)
    examples = [nodes[spec.arg.name].meta.get("val") for spec in user_inputs(program)]
    strided = [example for example in examples if _has_odd_strides(example)]
    if not strided:
        return program

    program = program.run_decompositions({})  # a copy, in which nothing is written through a view
    if any(_layout(example) is None for example in strided):
        _stop_relying_on_strides(program)
    nodes = placeholders(program)
    for spec in user_inputs(program):
        node = nodes[spec.arg.name]
        node.meta["val"] = _plain(node.meta.get("val"))
    if program.example_inputs is not None:
        program.example_inputs = tree_map(_plain, program.example_inputs)
    retraced: ExportedProgram = program.run_decompositions({})  # carries the new strides through the graph
    return retraced


def _stop_relying_on_strides(program: ExportedProgram) -> None:
    for node in all_nodes(program):
        if "as_strided" in str(node.target):
            raise InspectorError(
                "the model calls as_strided and has an input that is neither contiguous nor channels-last, "
                "which ExecuTorch cannot take; give it input.contiguous()"
            )
        if str(node.target) in _VIEWS:
            node.target = torch.ops.aten.reshape.default
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            module.recompile()


def _layout(example: Any) -> torch.memory_format | None:
    return next((layout for layout in _LAYOUTS if example.is_contiguous(memory_format=layout)), None)


def _has_odd_strides(example: object) -> bool:
    """torch ignores the stride of an axis of size 1, but ExecuTorch takes its dim order from that too."""
    if not isinstance(example, torch.Tensor):
        return False
    layout = _layout(example)
    return layout is None or example.stride() != torch.empty_like(example, memory_format=layout).stride()


def _plain(example: Any) -> Any:
    if _has_odd_strides(example):
        return example.detach().clone(memory_format=_layout(example) or torch.contiguous_format)
    return example
