"""Puts a model of any kind that we know on a target."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from inspector import targets
from inspector.exceptions import InspectorError
from inspector.models.model import ChooseTaps, Deployment
from inspector.models.running import Pace
from inspector.models.torch import deploying as pytorch
from inspector.targets.runner import Target

AnyModel = pytorch.TorchModel


def deploy(
    model: AnyModel, inputs: Any, target: Target, pace: Pace, choose_taps: ChooseTaps | None = None
) -> Deployment:
    """Without `choose_taps`, the first capture is the plain run: what the user would really ship."""
    if not isinstance(model, AnyModel):
        raise InspectorError(f"the model is a {type(model).__name__}; give a torch.nn.Module or an ExportedProgram")
    if not callable(target) or isinstance(target, torch.nn.Module):
        raise InspectorError(f"the target is a {type(target).__name__}; give one such as inspector.targets.eager()")
    if any(target is getattr(targets, name) for name in targets.__all__):
        raise InspectorError(f"that function makes a target, so call it: {target.__name__}()")
    return pytorch.deploy(model, inputs, target, pace, choose_taps)


@contextmanager
def quiet_export() -> Iterator[None]:
    """torch warns of its own code each time that a program is copied, which is dozens of times a lowering."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        yield
