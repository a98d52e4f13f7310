"""Where `capture` and `locate` can run a model.

A target is any callable that takes an `ExportedProgram` and returns a function of the model's inputs, which returns
the program's outputs. For an .onnx file it takes an `onnx.ModelProto`, and for a .tflite file its bytes. These
functions make such callables, so they can be wrapped.
"""

from inspector.targets.on_executorch.target import executorch
from inspector.targets.on_litert.target import litert
from inspector.targets.on_onnxruntime.target import onnxruntime
from inspector.targets.on_torch import compiled, eager

__all__ = ["compiled", "eager", "executorch", "litert", "onnxruntime"]
