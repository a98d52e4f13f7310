"""The targets that are a Python call away: PyTorch itself, ONNX Runtime, and the user's own."""

from dataclasses import replace

from inspector.backends.backend import Backend
from inspector.ir.arithmetic import Arithmetic, Basis
from inspector.ir.graph import HALF_TYPES

# It could compute in anything, down to truncated bfloat16.
UNNAMED = Backend(
    "target", arithmetic=Arithmetic(Basis.UNKNOWN, narrow_type="bfloat16", truncates=True, skips_roundings=True)
)

# Where it has no float16 kernel, it casts to float32 and stays there for as long as it can. Its integer kernels
# keep a bias in 32 bits and a multiplier in float32, so both round far below a step.
ONNX_RUNTIME = Backend("onnxruntime", arithmetic=Arithmetic(skips_roundings=True, may_saturate=True, step_noise=0.01))

_TORCH = Arithmetic(Basis.STATED, works_in_float16=False)  # its kernels sum half types in float32

BACKENDS = (
    UNNAMED,
    Backend("torch on cpu", arithmetic=_TORCH),
    Backend("torch.compile", arithmetic=replace(_TORCH, skips_roundings=True)),
    Backend("torch in float16", arithmetic=replace(_TORCH, narrow_type="float16")),
    Backend("torch in bfloat16", arithmetic=replace(_TORCH, narrow_type="bfloat16")),
    # On CUDA, convolutions round to TF32 by default, which has the digits of float16.
    Backend("torch on cuda", arithmetic=replace(_TORCH, narrow_type="float16")),
    ONNX_RUNTIME,
    Backend("onnxruntime on cuda", arithmetic=Arithmetic(Basis.STATED, narrow_type="float16", skips_roundings=True)),
    Backend("onnxruntime on webgpu", arithmetic=Arithmetic(Basis.STATED, skips_roundings=True, step_noise=0.01)),
)


def converted_type(backend: str) -> str | None:
    """The type to which a backend of this name converts the model, if it is one of those of `eager(dtype=)`."""
    return next((name for name in HALF_TYPES if backend == torch_backend("cpu", name)), None)


def torch_backend(device: str, dtype: str) -> str:
    return f"torch in {dtype.removeprefix('torch.')}" if dtype.endswith("float16") else f"torch on {device}"
