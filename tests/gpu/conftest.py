import pytest
import torch

from inspector import targets


@pytest.fixture(scope="session")
def on():
    """The targets by name. Each keeps its processes from test to test."""
    return {
        "cpu": targets.litert(),
        "gpu32": targets.litert(accelerator="gpu", dtype=torch.float32),
        "gpu16": targets.litert(accelerator="gpu"),
        "webgpu": targets.onnxruntime(providers=["WebGpuExecutionProvider"]),
    }
