"""Finds the module, and the source line if the exporter kept it, that an ONNX node comes from."""

import re
from collections.abc import Container

import onnx

from inspector.aten.origins import NO_MODULE, source_line
from inspector.ir.graph import Origin

_SCOPES, _STACK_TRACE = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.stack_trace"


def origin_of(node: onnx.NodeProto, weights: Container[str]) -> Origin:
    """An optimizer gives a fused node a new name, but its outputs and its weights keep theirs."""
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    scopes = re.findall(r"'([^']*)'", metadata.get(_SCOPES, ""))  # the modules from the model down, and then the node
    of_weights = [
        name.rpartition(".")[0] for name in node.input if name in weights and re.fullmatch(r"[\w.]+\.\D\w*", name)
    ]
    # torch's exporter folds a batch norm into the layer before it, and gives the result the norm's scope and line.
    if scopes and "batch_norm" in scopes[-1] and node.op_type in ("Conv", "ConvTranspose", "Gemm") and of_weights:
        return Origin(of_weights[0])
    modules = [
        *(scope for scope in scopes[-2:-1] if not scope.startswith(NO_MODULE)),
        *(_module(name) for name in (node.name, *node.output) if "/" in name),
        *of_weights,
    ]
    return Origin(next(iter(modules), None), *source_line(metadata.get(_STACK_TRACE, "")))


def _module(name: str) -> str:
    """/layer1/layer1.0/conv1/Conv is in layer1.0.conv1: a numbered child repeats its parent's name."""
    parts: list[str] = []
    for part in filter(None, name.partition(";")[0].split("/")[:-1]):
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)
