"""Exports a module for the calls that the user gave, whatever objects it takes and returns."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from inspector.comparing.transfers import copied, tensors_in
from inspector.exceptions import InspectorError
from inspector.io.silence import silence
from inspector.models.running import own_random_state
from inspector.models.torch.copying import copy_module
from inspector.models.torch.eager import flat_results
from inspector.render.text import reason
from inspector.targets.calls import Call, is_object, with_tensors

Exporter = Callable[..., ExportedProgram]  # torch.export.export, perhaps as a target's own tools call it


class ExportError(InspectorError):
    """No one exported program serves the model's runs."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"{reason}. Give an ExportedProgram of your own, or the submodule that you suspect. "
            "The targets eager() and compiled() need no export, unless taps= is given"
        )
        self.reason = reason


def export(
    module: torch.nn.Module, calls: list[Call], exporter: Exporter, calibration: Sequence[Call] = ()
) -> tuple[ExportedProgram, list[Call]]:
    """Returns the program, and the calls as it takes them. A size that differs between the calls is dynamic.

    The program must also take the `calibration`. One of another form is left for the quantizer to refuse.
    """
    unpacked = [call.unpacked() for call in calls]
    form = tree_flatten(unpacked[0].tree)[1]
    others = [call for call in map(Call.unpacked, calibration) if tree_flatten(call.tree)[1] == form]
    largest = _largest_sizes(unpacked + others)
    # Export takes a size of 1 for fixed, so the example has none where it can be helped.
    chosen = max(range(len(calls)), key=lambda run: _least_dynamic_size(unpacked[run], largest))
    # Each tensor is copied apart, or export would take two arguments that are one tensor here for always the same.
    example = tree_map_only(torch.Tensor, lambda tensor: copied(tensor, to_host=False), unpacked[chosen].tree)
    shapes: Any = ShapesCollection()  # type: ignore[no-untyped-call]
    for position, sizes in largest.items():
        shapes[tree_leaves(example)[position]] = {dim: Dim.AUTO(max=size) for dim, size in sizes.items()}
    try:
        with torch.no_grad(), own_random_state(), silence():
            adapted = _taking_tensors(copy_module(module), calls[chosen])
            return exporter(adapted, *example, dynamic_shapes=shapes if largest else None), unpacked
    except Exception as error:  # the exporter raises many kinds, and so may the model
        raise ExportError(f"torch.export cannot export the model: {reason(error)}") from error


def _taking_tensors(module: torch.nn.Module, call: Call) -> torch.nn.Module:
    """Has the module take an unpacked call, and return a flat tuple. A wrapper would change the names of its parts."""
    leaves, structure = tree_flatten(call.tree)
    passed: list[Any] = []
    before: list[torch.Tensor] = []

    def repack(_: torch.nn.Module, arguments: Any, keywords: Any) -> Any:
        given = zip(leaves, structure.flatten_up_to((arguments, keywords)), strict=True)
        passed[:] = structure.unflatten(
            [with_tensors(leaf, list(one)) if is_object(leaf) else one for leaf, one in given]
        )
        before[:] = tensors_in(passed)
        return tuple(passed)

    if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks, and which export refuses
        module.register_forward_pre_hook(repack, with_kwargs=True, prepend=True)
        module.register_forward_hook(lambda _, __, output: tuple(flat_results(output, passed, before)))
    return module


def _largest_sizes(calls: list[Call]) -> dict[int, dict[int, int]]:
    """For each dimension in which the calls differ, its largest size; by the tensor's position and the dimension."""
    structure = tree_flatten(calls[0].tree)[1]
    try:
        runs = [structure.flatten_up_to(call.tree) for call in calls]
    except ValueError:
        raise ExportError("the runs pass other arguments, and one export takes one form of them") from None
    largest: dict[int, dict[int, int]] = {}
    for position, values in enumerate(zip(*runs, strict=True)):
        if all(map(torch.is_tensor, values)):
            for dim, sizes in enumerate(zip(*(value.shape for value in values), strict=False)):
                if len(set(sizes)) > 1:
                    largest.setdefault(position, {})[dim] = max(sizes)
    return largest


def _least_dynamic_size(call: Call, largest: dict[int, dict[int, int]]) -> int:
    leaves = tree_leaves(call.tree)
    return min((leaves[position].shape[dim] for position, sizes in largest.items() for dim in sizes), default=0)
