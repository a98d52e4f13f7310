"""LiteRT's accelerators, as `targets.litert` sets them up."""

from dataclasses import replace

from inspector.backends.backend import Backend
from inspector.ir.arithmetic import Arithmetic, Basis, Quantizes

_STATED = Arithmetic(Basis.STATED, step_noise=0.01)

CPU = Backend("litert on cpu", arithmetic=_STATED)
# A shader hands a result on to the next operator unrounded, also where the file has integers.
_ON_GPU = replace(_STATED, skips_roundings=True)
GPU_IN_FLOAT32 = Backend("litert on gpu in float32", arithmetic=_ON_GPU)
GPU_IN_FLOAT16 = Backend("litert on gpu in float16", arithmetic=replace(_ON_GPU, narrow_type="float16"))

# In a PyTorch model that is quantized dynamically for LiteRT, nothing shows that each layer will round its input.
DYNAMIC = {
    backend.name: Backend(
        f"{backend.name}, with dynamic int8", arithmetic=replace(backend.arithmetic, quantizes=Quantizes.PRODUCTS)
    )
    for backend in (CPU, GPU_IN_FLOAT32, GPU_IN_FLOAT16)
}

BACKENDS = (CPU, GPU_IN_FLOAT32, GPU_IN_FLOAT16, *DYNAMIC.values())
