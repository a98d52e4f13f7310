"""How a tensor's elements lie in memory. A dim order lists the dimensions, outermost first."""

from collections.abc import Sequence

import torch

DimOrder = tuple[int, ...]


def contiguous_order(rank: int) -> DimOrder:
    return tuple(range(rank))


def channels_last_order(rank: int) -> DimOrder:
    return (0, *range(2, rank), 1) if rank > 2 else contiguous_order(rank)


def dim_order(tensor: torch.Tensor) -> DimOrder:
    if tensor.is_contiguous():
        return contiguous_order(tensor.ndim)
    return tuple(sorted(range(tensor.ndim), key=lambda dim: (-tensor.stride()[dim], tensor.shape[dim] == 1)))


def order_name(order: DimOrder) -> str:
    if order == contiguous_order(len(order)):
        return "contiguous"
    return "channels-last" if order == channels_last_order(len(order)) else f"in dim order {order}"


def to_memory(tensor: torch.Tensor, order: DimOrder) -> torch.Tensor:
    """Its elements in a row, as that dim order stores them."""
    return tensor.permute(order).flatten().contiguous()


def to_bytes(tensor: torch.Tensor, order: DimOrder | None = None) -> torch.Tensor:
    """Its bytes in a row, as that dim order stores them; by default the contiguous one."""
    elements = to_memory(tensor.detach().resolve_conj().resolve_neg(), order or contiguous_order(tensor.ndim))
    # A lone element counts as contiguous whatever its stride, and torch then refuses to view it as bytes.
    return elements.as_strided(elements.shape, (1,)).view(torch.uint8)


def from_memory(elements: torch.Tensor, shape: Sequence[int], order: DimOrder) -> torch.Tensor:
    stored = elements.reshape([shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(order))])


def misread(tensor: torch.Tensor, written: DimOrder, read: DimOrder) -> torch.Tensor:
    """What comes of storing it in one dim order and reading it in another."""
    return from_memory(to_memory(tensor, written), tensor.shape, read)


def shaped_like(tensor: torch.Tensor, other: object) -> torch.Tensor:
    """A tensor of one element in the shape of another such; any other as it is. Backends blur those with scalars."""
    if isinstance(other, torch.Tensor) and tensor.numel() == other.numel() == 1:
        return tensor.reshape(other.shape)
    return tensor
