"""What the names of XNNPACK's kernels say about a delegate. Of a wholly delegated model, a dump has little else."""

from inspector.formats.graph import Node
from inspector.formats.runs import Step
from inspector.mapping.links import XNNPACK, Link

# Each of these layers is one kernel, of one of these kinds. Other operators may be fused, split or dropped.
_PRODUCT = ("Fully Connected", "Dynamic Fully Connected", "Batch Matrix Multiply")
_KERNELS: dict[str, tuple[str, ...]] = {"convolution": ("Convolution", "Deconvolution", "Fully Connected")}
_KERNELS |= dict.fromkeys(("linear", "addmm", "mm", "bmm"), _PRODUCT)
_HEAVY = (*_KERNELS["convolution"], *_PRODUCT)

# Transposes, copies, conversions and clamps are inserted or fused at will, so they are never tied.
_LIGHT = {
    "Add": ("add",),
    "Subtract": ("sub",),
    "Multiply": ("mul", "silu"),
    "Divide": ("div",),
    "Mean": ("mean",),
    "Sigmoid": ("sigmoid", "silu"),
    "TanH": ("tanh",),
    "Softmax": ("_softmax",),
    "GELU": ("gelu",),
    "HardSwish": ("hardswish",),
    "Max Pooling": ("max_pool2d",),
    "Average Pooling": ("avg_pool2d",),
}

# These kernels come from these operators alone.
_TELLTALES = {"Sigmoid": ("sigmoid", "silu"), "TanH": ("tanh",), "Softmax": ("_softmax",), "GELU": ("gelu",)}


def contradicts(step: Step, link: Link) -> bool:
    if link.backend != XNNPACK or not link.certain or not step.inside:
        return False
    families = [node.family for node in link.nodes]
    kernels = {name.partition(" ")[0] for name in step.inside}
    if any(kernel in kernels and set(families).isdisjoint(sources) for kernel, sources in _TELLTALES.items()):
        return True
    return tie_kernels(step.inside, link) is None


def tie_kernels(names: list[str], link: Link) -> dict[str, Node] | None:
    """The layer behind each convolution and product, since they run in the delegate's order. None if they differ."""
    kernels = [name for name in names if name.startswith(_HEAVY)]
    layers = [node for node in link.nodes if node.family in _KERNELS]
    if len(kernels) != len(layers):
        return None
    tied = dict(zip(kernels, layers, strict=True))
    return tied if all(name.startswith(_KERNELS[node.family]) for name, node in tied.items()) else None


def tie_all_kernels(names: list[str], link: Link) -> dict[str, Node]:
    """Those of other kinds too, where a kind has exactly as many kernels as nodes."""
    if (tied := tie_kernels(names, link)) is None:
        return {}
    for kind, families in _LIGHT.items():
        kernels = [name for name in names if name.startswith(f"{kind} (")]
        nodes = [node for node in link.nodes if node.family in families]
        if len(kernels) == len(nodes):
            tied.update(zip(kernels, nodes, strict=True))
    return tied
