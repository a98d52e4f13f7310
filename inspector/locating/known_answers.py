"""Measures a target's arithmetic on a small program of its own, so that no error of the user's model has a say.

Each test is a dot product whose answer is just over 1. If the target gives, bit for bit, what it gives for 1 itself, it
has dropped those digits. A target that scales or disturbs its results drops none, and so earns no allowance.
"""

from dataclasses import replace

import torch

from inspector.exceptions import InspectorError
from inspector.ir.arithmetic import Arithmetic, Basis, Quantizes
from inspector.ir.graph import HALF_TYPES
from inspector.models.model import Model
from inspector.models.running import Pace, capture_with_taps
from inspector.targets.runner import Target

_TERMS, _ROWS = 1024, 32  # large enough for a backend to use its usual kernels
_STEPS = {name: torch.finfo(getattr(torch, name)).eps for name in ("bfloat16", "float16")}  # the coarsest first
# Rounding drops a quarter of a step. Only truncation drops three quarters.
_EXCESSES = [0.0, *(quarters * step / 4 for step in _STEPS.values() for quarters in (1, 3))]
_PLACES = 3  # at which digits can be lost: the input, the weight and the result
_LONG_SUM = len(_EXCESSES) * _PLACES  # the row in which each of many terms is too small to add to 1 in float16
# In the two rows after it, the answer is a small input or a small weight, which any float keeps and 8 bits do not.
_LONE_SMALL, _SMALL_NUMBER = _LONG_SUM + 1, 2.0**-10
_LARGE_PAIR = _LONE_SMALL + 2  # 1 + 1, whose terms in 8 bits are as large as they can be
_LIGHT_WEIGHT, _LIGHT_NUMBER = _LARGE_PAIR + 1, 2.0**-5  # 8 bits keep it, and 4 do not
_SMALL_TERM = _STEPS["float16"] / 4


def measure_arithmetic(model: Model, target: Target, known: Arithmetic, pace: Pace) -> Arithmetic | None:
    """Returns the `known` arithmetic with what the tests show. None if the target does not run them."""
    half_types = [name for name in HALF_TYPES if name in model.graph.dtypes]
    dtypes = [getattr(torch, name) for name in ("float32", *half_types)]
    inputs, weights = _operands()
    try:
        layers, families = model.layers([(inputs.to(dtype), weights.to(dtype)) for dtype in dtypes])
        run = capture_with_taps(layers, target, (), pace).runs[0]
    except InspectorError:
        return None
    outputs = [output.read() for output in run.outputs]
    if run.failure or any(output.shape != (_ROWS, _ROWS) for output in outputs):
        return None
    answers = [output.diagonal().double() for output in outputs]
    if not all(((answer[:_LONG_SUM] - 1).abs() < 0.2).all() for answer in answers):
        return None

    if any((answer[_LONE_SMALL : _LONE_SMALL + 2] == 0).any() for answer in answers):
        return replace(
            known,
            basis=Basis.MEASURED,
            narrow_type=None,
            quantizes=Quantizes.PRODUCTS,
            weight_bits=4 if any(answer[_LIGHT_WEIGHT] == 0 for answer in answers) else 8,
            saturates=any(answer[_LARGE_PAIR] < 1.5 for answer in answers),
        )

    by_type = [answers[start : start + len(families)] for start in range(0, len(answers), len(families))]
    narrow_type = next((name for name, step in _STEPS.items() if _drops(by_type[0], step / 4)), None)
    truncates, float32_sums = False, set(families)
    for name, own in zip([narrow_type, *half_types], by_type, strict=True):
        if name:
            truncates |= _drops(own, 3 * _STEPS[name] / 4)
        if name == "float16":
            float32_sums -= {family for family, answer in zip(families, own, strict=True) if not _sums_all(answer)}
    return replace(
        known,
        basis=Basis.MEASURED,
        narrow_type=narrow_type,
        truncates=truncates,
        float32_sums=(*known.float32_sums, *sorted(float32_sums)),
    )


def _operands() -> tuple[torch.Tensor, torch.Tensor]:
    """Each test is a row of the inputs times the same row of the weights."""
    inputs, weights = torch.zeros(_ROWS, _TERMS), torch.zeros(_ROWS, _TERMS)
    inputs[:, 0] = weights[:, 0] = 1
    for index, excess in enumerate(_EXCESSES):
        row = index * _PLACES
        inputs[row, 0] += excess
        weights[row + 1, 0] += excess
        inputs[row + 2, 1], weights[row + 2, 1] = excess, 1
    inputs[_LONG_SUM, 1:], weights[_LONG_SUM] = _SMALL_TERM, 1
    inputs[_LONE_SMALL, :2], weights[_LONE_SMALL, :2] = torch.tensor([[1, _SMALL_NUMBER], [0, 1]])
    inputs[_LONE_SMALL + 1, :2], weights[_LONE_SMALL + 1, :2] = torch.tensor([[0, 1], [1, _SMALL_NUMBER]])
    inputs[_LARGE_PAIR, 1] = weights[_LARGE_PAIR, 1] = 1
    inputs[_LIGHT_WEIGHT, :2], weights[_LIGHT_WEIGHT, :2] = torch.tensor([[0, 1], [1, _LIGHT_NUMBER]])
    return inputs, weights


def _drops(answers: list[torch.Tensor], excess: float) -> bool:
    row = _EXCESSES.index(excess) * _PLACES
    return any(bool((answer[row : row + _PLACES] == answer[:_PLACES]).any()) for answer in answers)


def _sums_all(answer: torch.Tensor) -> bool:
    """Whether the long sum is right, but for the rounding of its result and of 1."""
    return bool(abs(answer[_LONG_SUM] / answer[0] - 1 - (_TERMS - 1) * _SMALL_TERM) < 2 * _STEPS["float16"])
