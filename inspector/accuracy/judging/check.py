"""The verdict on one of the device's tensors."""

import math
from dataclasses import dataclass

import torch

from inspector.accuracy.judging.output import JudgedOutput
from inspector.ir.finding import Finding
from inspector.ir.unknown import Unknown


@dataclass(frozen=True)
class Check:
    """What is kept of a verdict. It holds no tensors."""

    introduced: float = math.nan
    allowed: float = math.nan
    faulty: bool | None = None
    unknown: Unknown | None = None  # why there is no verdict
    reads: frozenset[str] = frozenset()  # the placeholders that reach it through unlogged values
    refutes: frozenset[str] = frozenset()  # those of them that were assumed, and that its value contradicts
    took_liberties: bool = False  # it passed by what its backend's arithmetic allows, and not as that is at best
    narrow_type: torch.dtype | None = None  # the type that its backend was taken to compute in, if not its own
    has_nonfinite: bool = False
    should_be_zero: bool = False  # all over, so that its relative error says nothing
    is_waived: bool = False  # it has no verdict and needs none: its value is arbitrary, or the user allows anything
    is_misshapen: bool = False  # it has the wrong type or shape, as `finding` says
    finding: Finding | None = None  # of another stage, which accounts for a wrong output

    @property
    def reason(self) -> str | None:
        return self.unknown.reason if self.unknown else None


@dataclass(frozen=True)
class Checked:
    """A check with the tensors that it was made on, if they could be compared."""

    check: Check
    output: JudgedOutput | None = None
