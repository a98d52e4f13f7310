"""Checks the rebuilt float model against the real one, before anything is worked out from it."""

from dataclasses import dataclass
from typing import Any

from inspector.accuracy.real_float import largest_error
from inspector.accuracy.stages.precision import most_rounding
from inspector.ir.graph import HALF_TYPES
from inspector.quantization.float_model import FloatModel

NOT_THE_REAL_ONE = "the rebuilt float model is not the real one"

# Folding a batch norm moves an output by about 1e-6, and rounding to 8 bits by about 1e-2. A gap under this limit
# therefore changes no figure of an 8-bit model by more than a tenth.
_SAME_IN_FLOAT32 = 1e-3


@dataclass(frozen=True)
class Disagreement:
    error: float
    note: str


def disagreement(
    model: FloatModel, method: str | None, rebuilt: list[list[Any]], real: list[list[Any]]
) -> Disagreement | None:
    """Takes the outputs of both models for each of some inputs."""
    dtypes = model.graph.dtypes
    error = max(map(largest_error, rebuilt, real))
    if error <= (_SAME_IN_FLOAT32 if dtypes.isdisjoint(HALF_TYPES) else most_rounding(dtypes)):
        return None
    if model.notes:
        reason = "It lacks some float weights"
    else:
        reason = f"Either {'the quantizer' if model.quantizers else 'the export'} changed the model, or it is another"
    note = f"the float model that is rebuilt from the graph of {method} is off the real one by {error:.3g}"
    return Disagreement(error, f"{note}, so no figure that rests on it is given. {reason}")
