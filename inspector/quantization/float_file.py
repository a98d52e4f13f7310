"""What `TwoFiles` needs of the float model's file. Each format provides it."""

from abc import ABC, abstractmethod
from typing import Any

from inspector.exceptions import InspectorError
from inspector.ir.file_inputs import Declared
from inspector.ir.graph import Values
from inspector.quantization.twins import Side, Swap


class FloatFile(ABC):
    """It takes and returns what the captured graph does, under the same names."""

    name: str
    content: Any  # in its format's own terms
    inputs: list[Declared]

    @abstractmethod
    def side(self, runs: list[Values], others: list[Values] | None) -> Side:
        """Its graph as the captured runs go through it. It must serve for the `others` too."""

    @abstractmethod
    def code_to_keep(self, swaps: list[Swap]) -> str:
        """The lines that tell the format's quantizer to leave these in float."""


def other_borders(capture_name: str) -> InspectorError:
    return InspectorError(
        f"{capture_name}: has other inputs or outputs than the float model; give the file that it was made from"
    )
