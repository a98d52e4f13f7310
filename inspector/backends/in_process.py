"""The targets that are a Python call away: PyTorch itself, and the user's own."""

from inspector.backends.backend import Backend
from inspector.ir.arithmetic import Arithmetic
from inspector.ir.graph import HALF_TYPES

UNNAMED = Backend("target", arithmetic=Arithmetic(narrow_types=("float16", "bfloat16"), is_unknown=True))

BACKENDS = (
    UNNAMED,
    Backend("torch in float16", arithmetic=Arithmetic(narrow_types=("float16",), is_requested=True)),
    Backend("torch in bfloat16", arithmetic=Arithmetic(narrow_types=("bfloat16",), is_requested=True)),
    # Its convolutions round to TF32 by default, which has the digits of float16.
    Backend("torch on cuda", arithmetic=Arithmetic(narrow_types=("float16",))),
)


def converted_type(backend: str) -> str | None:
    """The type to which a backend of this name converts the model, if it is one of those of `eager(dtype=)`."""
    return next((name for name in HALF_TYPES if backend == torch_backend("cpu", name)), None)


def torch_backend(device: str, dtype: str) -> str:
    return f"torch in {dtype.removeprefix('torch.')}" if dtype.endswith("float16") else f"torch on {device}"
