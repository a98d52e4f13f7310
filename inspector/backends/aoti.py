"""CUDA and Metal run a library that AOTInductor compiled. It and its weights are stored apart from their blobs."""

from inspector.backends.backend import Backend

# The library, all weights as one, or one weight by its name (aoti_backend.py and cuda_weight_collector.py).
_WEIGHT_KEY = r"\w+_(so|weights)_blob|cuda_fqn_weight:.+"

BACKENDS = (Backend("CudaBackend", weight_key=_WEIGHT_KEY), Backend("MetalBackend", weight_key=_WEIGHT_KEY))
