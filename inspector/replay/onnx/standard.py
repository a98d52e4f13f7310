"""The other standard operators that ONNX's own reference computes slowly, wrongly, or only in their newest version."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def along_axis(function: Callable[[Tensor, int], Tensor], x: Tensor, opset: int, axis: int | None) -> Tensor:
    """Before opset 13, these operators take all the axes from `axis` on as one."""
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    return function(x.flatten(1 if axis is None else axis), -1).view(x.shape)


def _on_rows(function: Callable[[Tensor, int], Tensor], x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
    return along_axis(function, x, opset, axis)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def _batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise NotImplementedError("training")
    shape = (-1, *[1] * (x.ndim - 2)) if spatial else x.shape[1:]
    scale, bias, mean, variance = (one.view(shape) for one in (scale, bias, mean, variance))
    return (x - mean) / (variance + epsilon).sqrt() * scale + bias


def _lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    squares = functional.pad(x.square().movedim(1, -1), [(size - 1) // 2, size // 2])
    sums = squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)
    return x / (bias + alpha / size * sums).pow(beta)


def _stft(
    signal: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    window = torch.ones(int(length)) if window is None and length is not None else window
    assert window is not None
    signal = signal[..., None] if signal.ndim == 2 else signal  # as torch exports it
    samples = signal[..., 0] if signal.shape[-1] == 1 else torch.view_as_complex(signal.contiguous())
    spectra = torch.fft.fft(samples.unfold(1, len(window), int(step)) * window)
    return torch.view_as_real(spectra[..., : len(window) // 2 + 1] if onesided else spectra)


def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, indices.long().where(indices >= 0, indices + x.shape[axis]))


def _normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    x = x.float()
    sizes = x.amax(-1, keepdim=True) if norm == "MAX" else x.norm(1 if norm == "L1" else 2, -1, keepdim=True)
    return x / sizes.where(sizes != 0, 1)


OPERATORS: dict[str, Callable[..., Any]] = {
    "ai.onnx.ml::Normalizer": _normalizer,
    "BatchNormalization": _batch_normalization,
    "Erf": lambda x: x.erf(),
    "GatherElements": _gather_elements,
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "Hardmax": partial(_on_rows, _hardmax),
    "LogSoftmax": partial(_on_rows, torch.log_softmax),
    "LRN": _lrn,
    "MatMul": lambda a, b: a @ b,
    "Scatter": lambda x, indices, updates, axis=0: x.scatter(axis, indices.long() % x.shape[axis], updates),
    "Sigmoid": lambda x: x.sigmoid(),
    "Softmax": partial(_on_rows, torch.softmax),
    "Softplus": lambda x: x.logaddexp(torch.zeros_like(x)),
    "STFT": _stft,
}
