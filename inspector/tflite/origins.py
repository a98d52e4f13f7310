"""Finds the module that an operator comes from. A converter writes that into the names of tensors."""

import re

# A fused operator's tensor lists all that went into it, parted by semicolons, and not with the main one first.
_MAIN_PARTS = {
    "CONV_2D": "conv",
    "CONV_3D": "conv",
    "TRANSPOSE_CONV": "conv",
    "DEPTHWISE_CONV_2D": "depthwise|conv",
    "FULLY_CONNECTED": "matmul|linear|dense",
}
_TORCH_SCOPE = r"[\w.]+\._*[^._]+(?:_(.+))?"  # a module's class, and then its attribute: torch.nn.Linear_head
_NO_LAYER = r"(arith\.constant|tfl\.\w+|Identity|.*PartitionedCall|serving_default_.*|.*_output_\d+_output)[_:\d]*|\d*"


def module_of(op: str, names: list[str]) -> str | None:
    """`names` are those of the operator's result, and then of its weights."""
    parts = [part for name in names for part in name.split(";") if not re.fullmatch(_NO_LAYER, part)]
    scoped = [part for part in parts if "/" in part]
    for word in _MAIN_PARTS[op].split("|") if op in _MAIN_PARTS else ():
        if main := next((part for part in scoped if word in part.rpartition("/")[2].lower()), None):
            return _module(main)
    return _module(parts[0]) if parts else None


def _module(part: str) -> str:
    scopes = part.split("/")
    from_torch = [re.fullmatch(_TORCH_SCOPE, scope) for scope in scopes]
    if all(from_torch):
        return ".".join(scope[1] for scope in from_torch[1:] if scope and scope[1])
    return ".".join(scopes[:-1] or scopes)  # TensorFlow ends with the operator's own name
