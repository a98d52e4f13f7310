"""The targets that are a Python call away: PyTorch itself, and the user's own."""

from inspector.backends.backend import Backend

UNNAMED = Backend("target", narrow_types=("float16", "bfloat16"))

BACKENDS = (
    UNNAMED,
    Backend("torch in float16", narrow_types=("float16",)),
    Backend("torch in bfloat16", narrow_types=("bfloat16",)),
    # Its convolutions round to TF32 by default, which has the digits of float16.
    Backend("torch on cuda", narrow_types=("float16",)),
)


def torch_backend(device: str, dtype: str) -> str:
    return f"torch in {dtype.removeprefix('torch.')}" if dtype.endswith("float16") else f"torch on {device}"
