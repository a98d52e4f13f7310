"""What a built-in target returns, and what it takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.export import ExportedProgram

from inspector.exceptions import InspectorError


@dataclass(frozen=True)
class Runner:
    """A function of the model's inputs that also names its backend, which decides how its results are judged."""

    function: Callable[..., Any]
    backend: str

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)


Target = Callable[[Any], Callable[..., Any]]  # from a model, in its format's own terms, to a function of the inputs
RunAgain = Callable[[Callable[..., Any]], bool]  # makes a capture's runs on a function, and says whether they finished


class TargetError(InspectorError):
    """The target cannot take one program. It may take another."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(f"{reason}. {remedy}")
        self.reason = reason


class CompileError(Exception):
    """The target raised its `__cause__` as it took the model."""


@dataclass(frozen=True)
class Uncompiled:
    """Stands for the function of a target that could not take the model."""

    error: Exception

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise CompileError from self.error


def compiled_by(target: Target, model: Any) -> Callable[..., Any]:
    """A target's own refusal is still an error. Any other failure shows when its function is called."""
    try:
        return target(model)
    except InspectorError:
        raise
    except Exception as error:  # a compiler raises every kind
        return Uncompiled(error)


def require_program(model: Any) -> None:
    """For a target that runs only PyTorch's models."""
    if not isinstance(model, ExportedProgram):
        raise InspectorError(
            f"this target runs PyTorch's models, and was given a {type(model).__name__}; "
            "use inspector.targets.onnxruntime() for an .onnx file, and litert() for a .tflite file"
        )
