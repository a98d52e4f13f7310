"""Two tensors, a block at a time, widened to float64 on their own device."""

import math
from dataclasses import dataclass

import torch

# Elements a block: enough to keep every thread busy, and few enough for the working arrays to stay in the cache.
BLOCK = 1 << 17
_ACCELERATOR_BLOCK = 1 << 22


@dataclass(frozen=True)
class Chunk:
    """The arrays are scratch space: the next block overwrites them."""

    actual: torch.Tensor
    expected: torch.Tensor
    error: torch.Tensor  # |actual - expected|
    spare: torch.Tensor
    size: torch.Tensor  # |expected|


class Chunks:
    def __init__(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        self.sides = numeric(actual).reshape(-1), numeric(expected).reshape(-1)
        # Apple's GPUs have no float64.
        shared = actual.device == expected.device and actual.device.type != "mps"
        self.device = actual.device if shared else torch.device("cpu")
        self.length = BLOCK if self.device.type == "cpu" else _ACCELERATOR_BLOCK
        self.wide_integers = not any(side.is_floating_point() for side in self.sides) and any(
            side.itemsize == 8 for side in self.sides
        )
        width = min(self.length, len(self.sides[0]))
        self._scratch = Chunk(*torch.empty(5, width, dtype=torch.float64, device=self.device))

    def __len__(self) -> int:
        return math.ceil(len(self.sides[0]) / self.length)

    def raw(self, index: int) -> list[torch.Tensor]:
        return [side[index * self.length : (index + 1) * self.length].to(self.device) for side in self.sides]

    def widened(self, index: int) -> Chunk:
        a, e = self.raw(index)
        block = self._scratch
        if len(a) < len(block.actual):
            block = Chunk(*(array[: len(a)] for array in vars(block).values()))
        block.actual.copy_(a)
        block.expected.copy_(e)
        if self.wide_integers:
            block.error.copy_(difference(a, e))
        else:
            torch.sub(block.actual, block.expected, out=block.error)
        block.error.abs_()
        torch.abs(block.expected, out=block.size)
        return block


def as_tensor(value: torch.Tensor | float) -> torch.Tensor:
    """A Python float keeps all its digits."""
    return torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else torch.as_tensor(value)


def numeric(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as real numbers."""
    tensor = tensor.detach()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.view(torch.uint16) if tensor.dtype == torch.bits16 else tensor


def difference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a - b for 64-bit integers, subtracted before it is rounded: float64 cannot tell 2^53 from 2^53 + 1."""
    (high_a, low_a), (high_b, low_b) = _halves(a), _halves(b)
    return (high_a - high_b).double() * 2.0**32 + (low_a - low_b).double()


def _halves(integers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    unsigned = integers.dtype == torch.uint64
    bits = integers.view(torch.int64) if unsigned else integers.long()
    return (bits >> 32) & 0xFFFFFFFF if unsigned else bits >> 32, bits & 0xFFFFFFFF
