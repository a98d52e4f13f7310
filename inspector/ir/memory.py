"""Where a method keeps its tensors, in terms that no runtime owns."""

from dataclasses import dataclass

WEIGHTS, STATE, ACTIVATIONS, ARENA = "weights", "state", "activations", "arena"
# Where weights are stored. A delegate's blob also holds its graph, and only its backend can tell the two apart.
IN_PROGRAM, IN_DELEGATE, IN_BLOB, EXTERNAL = "program", "delegate", "delegate blob", "external"
INITIAL_STATE = "initial state"  # the values that a mutable buffer starts with, which the program stores as weights
UNPLANNED = "unplanned"  # of state that has no place in the arena


@dataclass(frozen=True)
class Allocation:
    """One tensor. What is not known is None."""

    kind: str
    bytes: int | None
    location: str  # `ARENA`, `UNPLANNED`, or where weights are stored
    first: int | None = None  # the instructions between which it must be kept; for weights, the ones that read it
    last: int | None = None
    node: str | None = None
    module: str | None = None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None  # upper bounds, if it is dynamic
    arena: int | None = None
    offset: int | None = None
    used_bytes: int | None = None  # the most that a run needed
    shared: bool = False  # another method has the same bytes
    inferred: bool = False  # it is tied to its node by its size and order alone


@dataclass(frozen=True)
class MemoryPlan:
    method: str
    arenas: dict[int, int]  # the bytes of each
    allocations: list[Allocation]
    notes: tuple[str, ...] = ()
