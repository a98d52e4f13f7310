"""What the names of XNNPACK's kernels say about a delegate. Of a wholly delegated model, a dump has little else."""

import re

from inspector.formats.runs import Step
from inspector.mapping.links import XNNPACK, Link

# Each of these layers is one of these kernels. Other operators may be fused, split or dropped.
_HEAVY_KERNEL = re.compile(r"Convolution|Deconvolution|(Dynamic )?Fully Connected|Batch Matrix Multiply")
_HEAVY_LAYERS = ("convolution", "linear", "addmm", "mm", "bmm")

# These kernels come from these operators alone.
_TELLTALES = {"Sigmoid": ("sigmoid", "silu"), "TanH": ("tanh",), "Softmax": ("_softmax",), "GELU": ("gelu",)}


def contradicts(step: Step, link: Link) -> bool:
    if link.backend != XNNPACK or not link.certain or not step.inside:
        return False
    families = [node.family for node in link.nodes]
    kernels = {name.partition(" ")[0] for name in step.inside}
    if any(kernel in kernels and set(families).isdisjoint(sources) for kernel, sources in _TELLTALES.items()):
        return True
    return sum(bool(_HEAVY_KERNEL.match(name)) for name in step.inside) != sum(
        map(_HEAVY_LAYERS.__contains__, families)
    )
