"""Puts a model of any kind that we know on a target."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import torch
from torch.export import ExportedProgram

from inspector import targets
from inspector.exceptions import InspectorError, option
from inspector.io.extras import optional_module
from inspector.models.model import ChooseTaps, Deployment
from inspector.models.running import Pace
from inspector.targets.runner import Target
from inspector.tflite.files import is_tflite_file

if TYPE_CHECKING:
    import onnx

AnyModel: TypeAlias = "torch.nn.Module | ExportedProgram | onnx.ModelProto | str | os.PathLike[str] | bytes"


def deploy(
    model: AnyModel,
    inputs: Any,
    target: Target,
    pace: Pace,
    choose_taps: ChooseTaps | None = None,
    signature: str | None = None,
) -> Deployment:
    """Without `choose_taps`, the first capture is the plain run: what the user would really ship."""
    check_arguments(model, target, signature)
    if isinstance(model, bytes) or _is_tflite(model):
        from inspector.models.tflite import deploying as tflite_file

        return tflite_file.deploy(model, inputs, target, pace, choose_taps, signature)
    if isinstance(model, torch.nn.Module | ExportedProgram):
        from inspector.models.torch import deploying as pytorch

        if inputs is None:
            raise InspectorError("there is nothing to run; give the model's inputs")
        return pytorch.deploy(model, inputs, target, pace, choose_taps)
    optional_module("onnx", "onnxruntime")
    from inspector.models.onnx import deploying as onnx_file

    return onnx_file.deploy(model, inputs, target, pace, choose_taps)


def check_arguments(model: AnyModel, target: Target, signature: str | None) -> None:
    is_file = isinstance(model, str | os.PathLike | bytes) or type(model).__name__ == "ModelProto"
    if not (is_file or isinstance(model, torch.nn.Module | ExportedProgram)):
        raise InspectorError(
            f"the model is a {type(model).__name__}; "
            "give a torch.nn.Module, an ExportedProgram, or the path of an .onnx or a .tflite file"
        )
    if not callable(target) or isinstance(target, torch.nn.Module):
        raise InspectorError(f"the target is a {type(target).__name__}; give one such as inspector.targets.eager()")
    if any(target is getattr(targets, name) for name in targets.__all__):
        raise InspectorError(f"that function makes a target, so call it: {target.__name__}()")
    if signature is not None and not _is_tflite(model):
        raise InspectorError(f"only a .tflite file has signatures; leave {option('signature')} out")


def _is_tflite(model: AnyModel) -> TypeGuard[str | os.PathLike[str] | bytes]:
    return isinstance(model, bytes) or (isinstance(model, str | os.PathLike) and is_tflite_file(model))


@contextmanager
def quiet_export() -> Iterator[None]:
    """torch warns of its own code each time that a program is copied, which is dozens of times a lowering."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        yield
