"""A value that a replay cannot compute: why not, and what the user could supply."""

from dataclasses import dataclass
from enum import Enum, auto


class Need(Enum):
    """What the user could supply, so that something could be checked."""

    INPUTS = auto()
    TENSORS = auto()
    OUTPUTS = auto()
    MATCHING_TENSORS = auto()  # those of this very run
    GRAPH = auto()
    REFERENCE = auto()  # for an operator that has none
    WORKING_REFERENCE = auto()  # for an operator whose own fails
    PRECISION = auto()  # that the target computes in
    TAPS = auto()  # between the layers of a delegate


@dataclass(frozen=True)
class Refusal:
    """What an operator raised when it was replayed."""

    message: str
    is_out_of_range: bool  # it complains of an index


@dataclass(frozen=True)
class Unknown:
    """Stands for a value that cannot be computed, and passes to all that depends on it."""

    reason: str
    need: Need | None = None
    op: str | None = None  # the operator that could not be replayed
    refusal: Refusal | None = None  # if it was run, and raised
    is_arbitrary: bool = False  # random or uninitialised, so that no value is wrong


INPUT_UNKNOWN = Unknown("input unknown", Need.INPUTS)


def no_reference(op: str, is_arbitrary: bool = False) -> Unknown:
    return Unknown(f"no reference for {op}", Need.REFERENCE, op, is_arbitrary=is_arbitrary)
