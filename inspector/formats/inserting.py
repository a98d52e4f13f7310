"""Gives a dump's events other values than those it was read with."""

from dataclasses import dataclass, replace

import numpy as np

from inspector.formats.events import (
    DTYPE_CODES,
    MISSING,
    VALUE_KINDS,
    Column,
    Events,
    Logged,
    TensorRef,
    Tensors,
    Values,
    flatten,
)

_KINDS = {type(None): "null", int: "int", bool: "bool", float: "double", TensorRef: "tensor", list: "tensor_list"}


@dataclass(frozen=True)
class Insertion:
    position: int  # of the event that it follows, or that it comes `before`
    instruction: int
    value: Logged
    before: bool = False


def with_values(events: Events, insertions: list[Insertion]) -> Events:
    """The events with only these values, which are in order."""
    kept = np.sort(np.concatenate([events.spans.position, events.allocations.position])).astype(np.float64)
    added = np.array([item.position + (-0.25 if item.before else 0.25) for item in insertions])

    def renumbered(places: Column) -> Column:
        return (np.searchsorted(kept, places) + np.searchsorted(added, places)).astype(np.int32)

    bounds = renumbered(np.array([(block.start, block.stop) for block in events.blocks]) - 0.5).tolist()
    position = (np.searchsorted(kept, added) + np.arange(len(added))).astype(np.int32)
    return Events(
        events.name,
        [replace(block, start=start, stop=stop) for block, (start, stop) in zip(events.blocks, bounds, strict=True)],
        replace(events.spans, position=renumbered(events.spans.position)),
        *_columns(position, insertions),
        replace(events.allocations, position=renumbered(events.allocations.position)),
        events.strings,
        events.metadata,
    )


def _columns(position: Column, insertions: list[Insertion]) -> tuple[Values, Tensors]:
    logged = [item.value for item in insertions]
    members = [[item for item in flatten([value]) if isinstance(item, TensorRef)] for value in logged]
    tensors = [tensor for group in members for tensor in group]
    instruction, absent = np.array([item.instruction for item in insertions], np.int32), np.full_like(position, MISSING)
    counts = np.array([len(group) for group in members], np.int64)
    values = Values(
        position=position,
        name=absent,
        instruction=instruction,
        delegate_number=absent,
        delegate_text=absent,
        kind=np.array([VALUE_KINDS.index(_KINDS[type(value)]) for value in logged], np.int8),
        is_output=(instruction == MISSING) & (counts > 0),
        integer=np.array([value if isinstance(value, int) else 0 for value in logged], np.int64),
        real=np.array([value if isinstance(value, float) else 0 for value in logged], np.float64),
        tensor_count=counts,
    )
    return values, Tensors(
        dtype=np.array([DTYPE_CODES[tensor.dtype] for tensor in tensors], np.int8),
        offset=np.array([tensor.offset for tensor in tensors], np.int64),
        rank=np.array([len(tensor.shape) for tensor in tensors], np.int64),
        sizes=np.array([size for tensor in tensors for size in tensor.shape], np.int64),
        strides=np.array([stride for tensor in tensors for stride in tensor.strides], np.int64),
    )
