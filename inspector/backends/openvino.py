"""OpenVINO writes no events. It computes in bfloat16 on x86 CPUs that have it, and in float16 on Arm, GPUs and NPUs."""

from inspector.backends.backend import Backend

BACKEND = Backend("OpenvinoBackend", narrow_types=("float16", "bfloat16"))
