"""Finds tensors of the wrong type or shape in our own traces.

In a dump, such a tensor means that the files do not belong together. In our own trace it is the target's fault.
"""

from typing import Any

import torch

from inspector.accuracy.judging.check import Check
from inspector.ir.finding import OUTPUT, Finding, Place
from inspector.ir.graph import TensorSpec
from inspector.ir.trace import Trace
from inspector.ir.unknown import Unknown
from inspector.numerics.names import dtype_name

# Takes the place of such a tensor, and so of all that is computed from it.
MISSHAPEN = Unknown("it follows from a tensor of the wrong type or shape")

_REMEDIES = {
    "wrong type": "check that the target keeps this type, and casts it back if it computes in another",
    "wrong shape": "check that the target keeps this shape and its order of axes, at these sizes of the inputs",
}


def misshapen_check(trace: Trace, name: str, actual: torch.Tensor, expected: Any, place: Place) -> Check | None:
    """A check with a finding, if the device's tensor for a value has another type or shape than the model's."""
    device, model = _spec_of(actual), trace.graph.specs.get(name)
    if torch.is_tensor(expected):  # it has the sizes that are symbolic in the graph
        model = TensorSpec(model.dtype if model else dtype_name(expected.dtype), tuple(expected.shape))
    if model is None or model.admits(device.dtype, tuple(actual.shape)):
        return None
    cause = "wrong type" if device.dtype != model.dtype else "wrong shape"
    evidence = f"it is {device}, and the model's is {model}"
    return Check(is_misshapen=True, finding=Finding(OUTPUT, place, cause, evidence, _REMEDIES[cause]))


def _spec_of(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(dtype_name(tensor.dtype), tuple(tensor.shape))
