"""ONNX Runtime, through torch's ONNX exporter."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from inspector.backends import qualcomm
from inspector.targets.runner import Runner, Target, optional_module


def onnxruntime(**options: Any) -> Target:
    """Runs the program in an `onnxruntime.InferenceSession(**options)`, by default on its CPU provider."""
    runtime = optional_module("onnxruntime", "onnxruntime")
    optional_module("onnxscript", "onnxruntime")
    if "sess_options" not in options:
        options.setdefault("providers", ["CPUExecutionProvider"])

    def target(program: ExportedProgram) -> Runner:
        converted = torch.onnx.export(program, dynamo=True, verbose=False)
        assert converted is not None
        session = runtime.InferenceSession(converted.model_proto.SerializeToString(), **options)
        names = [given.name for given in session.get_inputs()]

        def run(*arguments: Any, **keywords: Any) -> Any:
            tensors = [leaf.numpy(force=True) for leaf in tree_leaves((arguments, keywords)) if torch.is_tensor(leaf)]
            return session.run(None, dict(zip(names, tensors, strict=True)))

        return Runner(
            run, qualcomm.BACKEND.name if "QNNExecutionProvider" in session.get_providers() else "onnxruntime"
        )

    return target
