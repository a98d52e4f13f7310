"""How far sound floating-point arithmetic strays, by element type and length of sum."""

import math

import torch

# Units of roundoff for one operator, and more for each square root of a sum's length. They are generous: float32
# kernels approximate their functions to several units. bfloat16 sums are accumulated in float32.
_UNITS = {torch.float16: (2, 0.5), torch.bfloat16: (1, 0)}
_DEFAULT_UNITS = (16, 2)

# Values this low are taken for attention masks, which say nothing about the size of their neighbours.
MASK = -9e3


def rounding(dtype: torch.dtype, sum_length: int = 0) -> float:
    """The relative error of one operator."""
    each, growth = _UNITS.get(dtype, _DEFAULT_UNITS) if dtype.itemsize > 1 else (1, 0)
    return torch.finfo(dtype).eps / 2 * (each + growth * math.sqrt(sum_length))


def is_inexact(tensor: torch.Tensor) -> bool:
    """Whether arithmetic in its type rounds."""
    return tensor.is_floating_point() or tensor.is_complex()


def typical(tensor: torch.Tensor) -> float:
    """The root mean square of the finite elements, masks apart."""
    if not tensor.numel():
        return 0.0
    low, high = tensor.aminmax()
    if not (low > MASK and high < math.inf):
        tensor = tensor[(tensor > MASK) & (tensor < math.inf)]
    return norm(tensor) / math.sqrt(max(tensor.numel(), 1))


def norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def spread(tensor: torch.Tensor, relative: float) -> torch.Tensor:
    """An error for each element. Half of it follows the element's size, and half the tensor's, as in a sum."""
    return torch.hypot(tensor.nan_to_num(0, 0, 0) * relative, tensor.new_tensor(typical(tensor) * relative)) / 2**0.5


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """In a type in which differences neither wrap nor round much."""
    return tensor if tensor.dtype == torch.float32 else tensor.double()
