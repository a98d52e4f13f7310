"""Code that takes away the few huge values which would set the scale of all the others."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from inspector.ir.change import Change, Point

SMOOTHED, SMALLER_MASK = "smoothed outliers", "smaller mask"

_MASK = -1000  # a constant up to this is taken for a mask
# The first suits scores that lie within a few units. A softmax gives e**-20 no weight that 8 bits could hold.
_SMALLER_MASKS = (-20.0, -100.0)


def smoothing(model: torch.nn.Module, calibration: list[Any]) -> Iterator[Change]:
    """SmoothQuant (Xiao et al., 2022), with its usual strength of one half."""
    if not any(type(module) is torch.nn.Linear for module in model.modules()):
        return
    code = f"""\
# Before the model is exported, move half of each outlier from a linear layer's inputs to its weights.
import copy
import torch
observed, peaks = copy.deepcopy(model), {{}}
def observe(name, x):
    peak = x.detach().abs().reshape(-1, x.shape[-1]).amax(0)
    peaks[name] = peak.maximum(peaks.get(name, peak))
for name, layer in observed.named_modules():
    if type(layer) is torch.nn.Linear:
        layer.register_forward_pre_hook(lambda _, given, name=name: observe(name, given[0]))
for inputs in copy.deepcopy(calibration):
    observed({_spread(calibration[0])})
for name, peak in peaks.items():
    layer = model.get_submodule(name)
    scale = (peak.clamp(min=1e-5) / layer.weight.detach().abs().amax(0).clamp(min=1e-5)).sqrt()
    layer.weight = torch.nn.Parameter(layer.weight.detach() * scale)
    layer.register_buffer("smoothing", scale)
    layer.register_forward_pre_hook(lambda layer, given: (given[0] / layer.smoothing,))"""
    yield Change(SMOOTHED, Point.MODEL, code)


def smaller_masks(program: ExportedProgram) -> Iterator[Change]:
    numbers = (value for node in program.graph.nodes for value in node.args if isinstance(value, float))
    tensors = (one for one in (*program.state_dict.values(), *program.constants.values()) if torch.is_tensor(one))
    if not (any(number <= _MASK for number in numbers) or any(map(_is_mask, tensors))):
        return
    for mask in _SMALLER_MASKS:
        code = f"""\
# After program = torch.export.export(...), mask with {mask:g}. A huge mask sets the scale of the scores.
import torch
for node in program.graph.nodes:
    node.args = tuple({mask} if isinstance(one, float) and one <= {_MASK} else one for one in node.args)
program.graph_module.recompile()
for tensors in (program.state_dict, program.constants):
    for name, one in tensors.items():
        if type(one) is torch.Tensor and one.is_floating_point() and ((one == 0) | (one <= {_MASK})).all():
            tensors[name] = one.clamp(min={mask})"""
        yield Change(f"{SMALLER_MASK} ({mask:g})", Point.PROGRAM, code)


def _is_mask(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_floating_point()
    return is_plain and bool(((tensor == 0) | (tensor <= _MASK)).all() and tensor.any())


def _spread(entry: Any) -> str:
    """How a call passes one entry of the calibration."""
    if isinstance(entry, Mapping):
        return "**inputs"
    if isinstance(entry, tuple) and len(entry) == 2 and type(entry[0]) is tuple and isinstance(entry[1], Mapping):
        return "*inputs[0], **inputs[1]"
    return "*inputs" if type(entry) is tuple else "inputs"
