"""Finds the float weights that a graph's integer weights were made from. Each is checked by quantizing it again."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from inspector.ir.graph import Values
from inspector.quantization.qparams import QParams, qparams_of
from inspector.quantization.quantizers import Quantizer

# Root-mean-square distance from the stored integers, in steps. Plain rounding leaves 0.29. Methods that
# adjust weights as they round leave more, which is accepted of a tensor that has the layer's own name.
_ROUNDED, _ADJUSTED = 0.35, 1.0
_BATCH_NORM_EPS = 1e-5


def find_originals(quantizers: list[Quantizer], weights: Values, offered: Mapping[str, Any]) -> Values:
    """By the quantizers' sources. Those that are not found are left out."""
    floats = {
        key: value.detach() for key, value in offered.items() if torch.is_tensor(value) and value.is_floating_point()
    }
    found = {}
    for quantizer in quantizers:
        stored = weights[quantizer.node.inputs[0]] if quantizer.is_stored else None
        if stored is None or not set(quantizer.node.inputs) <= set(weights):
            continue
        if (qparams := qparams_of(quantizer.node, weights, stored.shape)) is not None:
            candidates = _candidates(floats, stored.shape, quantizer.node.origin.module or "")
            match = next((tensor for tensor, bound in candidates if _distance(qparams, tensor, stored) < bound), None)
            if match is not None:
                found[quantizer.source] = match.cpu().float()
    return found


def _candidates(
    floats: dict[str, torch.Tensor], shape: torch.Size, module: str
) -> Iterator[tuple[torch.Tensor, float]]:
    alike = [key for key, tensor in floats.items() if tensor.shape == shape]
    named = [
        key
        for key in alike
        if f".{key.rpartition('.')[0]}".endswith(f".{module}") or module.endswith(f".{key.rpartition('.')[0]}")
    ]
    for key in dict.fromkeys(named + alike):
        yield floats[key], _ROUNDED
    # A batch norm that follows a convolution is folded into it before quantization.
    norms = [
        key.removesuffix("running_var")
        for key in floats
        if key.endswith("running_var") and floats[key].shape == shape[:1]
    ]
    for key in named or alike:
        for norm in norms:
            gain = floats.get(f"{norm}weight", 1) / (floats[f"{norm}running_var"] + _BATCH_NORM_EPS).sqrt()
            yield floats[key] * gain.view(-1, *[1] * (len(shape) - 1)), _ROUNDED
    for key in named:
        yield floats[key], _ADJUSTED


def _distance(qparams: QParams, candidate: torch.Tensor, stored: torch.Tensor) -> float:
    levels = qparams.levels(candidate.cpu()).clamp(qparams.lowest, qparams.highest)
    return float(torch.linalg.vector_norm(levels - stored)) / math.sqrt(max(stored.numel(), 1))
