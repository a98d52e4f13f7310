"""OpenVINO writes no events. It computes in bfloat16 on x86 CPUs that have it, and in float16 on Arm, GPUs and NPUs."""

from inspector.backends.backend import Backend
from inspector.ir.arithmetic import Arithmetic

BACKEND = Backend("OpenvinoBackend", arithmetic=Arithmetic(narrow_type="bfloat16"))
