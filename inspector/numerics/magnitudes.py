"""How large tensors and their errors are. NaN and Inf are left out of every size."""

import math

import torch

from inspector.numerics.blocks import numeric


def is_inexact(tensor: torch.Tensor) -> bool:
    """Whether arithmetic in its type rounds."""
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """As real numbers, in a type in which differences neither wrap nor round much."""
    real = numeric(tensor)
    return real if real.dtype == torch.float32 else real.double()


def norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def finite_norm(tensor: torch.Tensor) -> float:
    return norm(tensor.nan_to_num(0, 0, 0))


def typical(tensor: torch.Tensor) -> float:
    """The root mean square."""
    size, count = norm(tensor), tensor.numel()
    if not math.isfinite(size):
        size, count = finite_norm(tensor), int(tensor.isfinite().sum())
    return size / math.sqrt(max(count, 1))


def spread(tensor: torch.Tensor, relative: float, typical_size: float | None = None) -> torch.Tensor:
    """An error for each element. Half of it follows the element's size, and half the tensor's, as in a sum."""
    shared = (typical(tensor) if typical_size is None else typical_size) * relative
    return torch.hypot(tensor.nan_to_num(0, 0, 0) * relative, tensor.new_tensor(shared)) / 2**0.5


def errors_of(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each element's absolute error: 0 where both sides are the same NaN or Inf, infinite where only one is."""
    a, e = widened(actual), widened(expected)
    error = (a - e).abs_()
    if not error.sum().isfinite():
        error = error.nan_to_num(math.inf, math.inf).masked_fill((a == e) | (a.isnan() & e.isnan()), 0)
    # float64 cannot tell the largest integers apart.
    return error.maximum((actual != expected).to(error.dtype)) if actual.dtype == torch.int64 else error
