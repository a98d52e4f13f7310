"""Finds the scores for the next token in a run's output, and measures how far the device's are off."""

import math
from enum import Enum, auto

import torch

from inspector.accuracy.tables import Row
from inspector.numerics.metrics import measure
from inspector.numerics.names import COMPARED
from inspector.tokens.generation import FAULT, NEAR_TIE, NONFINITE

# How far from 1 probabilities may add up. Rounding each to bfloat16 moves their sum by up to 0.4%.
_SUM_TOLERANCE = 0.01
# Two tokens are tied if their logits are this near, which puts their probabilities within about a tenth of each other.
# Two steps of the logits' type are added to it, since a half type cannot tell finer.
_TIE = 0.1
# That of two even tokens whose logits move 0.4 apart. Large logits in a half type would otherwise excuse a lost layer.
_MOST_TIE_DIVERGENCE = 0.02


class _Scale(Enum):
    LOGITS = auto()  # or log-probabilities, which are logits too
    PROBABILITIES = auto()
    UNKNOWN = auto()


def compare_scores(
    actual: torch.Tensor, expected: torch.Tensor, prompt: tuple[int, ...], last: int, bias: torch.Tensor | None = None
) -> Row:
    """The row of a batch's worst item.

    `prompt` is the shape of the run's tokens. `last` is the place of the last real one, or -1 if none is padding.
    `bias` is added to both sides' logits before a token is chosen.
    """
    arranged = _arranged(actual, prompt, last)
    expected_rows = _arranged(expected, prompt, last)
    if arranged is None or expected_rows is None:
        return {"status": f"we cannot tell the last token's scores in an output of shape {list(actual.shape)}"}
    scale = _scale_of(expected.reshape(-1, expected.shape[-1]))
    rows = [_compared(*pair, scale, bias) for pair in zip(arranged, expected_rows, strict=True)]
    return max(rows, key=lambda row: (not row["top1_agrees"], row["status"] != COMPARED, row["kl"]))


def compare_choices(actual: torch.Tensor, expected: torch.Tensor, prompt: tuple[int, ...], last: int) -> Row:
    """For a model that chooses the token itself. It shows the last choice that differs, if any does."""
    if actual.shape == prompt and prompt:  # a choice after each token, of which only the last is the next
        actual, expected = actual[..., last], expected[..., last]
    actual, expected = actual.flatten(), expected.flatten()
    differing = (actual != expected).nonzero().flatten().tolist()
    shown = differing[-1] if differing else -1
    return {
        "status": "it returns tokens, not logits",
        "top1_agrees": not differing,
        "device_token": int(actual[shown]),
        "reference_token": int(expected[shown]),
    }


def _arranged(scores: torch.Tensor, prompt: tuple[int, ...], last: int) -> torch.Tensor | None:
    """The last token's scores, with a row for each item of the batch. None if the shapes do not say which they are."""
    if not scores.ndim:
        return None
    batch, tokens = (1, 1, *prompt)[-2:]
    sizes, vocabulary = _without_ones(scores.shape[:-1]), scores.shape[-1]
    if sizes == _without_ones((batch,)):  # it scores only the last token
        return scores.reshape(batch, vocabulary)
    if sizes in (_without_ones((batch, tokens)), (batch * tokens,)):
        return scores.reshape(batch, tokens, vocabulary)[:, last]
    if sizes == (tokens, batch):
        return scores.reshape(tokens, batch, vocabulary)[last]
    if scores.ndim == 3 and len(scores) == batch:  # it keeps the last few, or has put more before them
        from_end = 1 if last < 0 else tokens - last
        return scores[:, -from_end] if from_end <= scores.shape[1] else None
    return None


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _scale_of(reference: torch.Tensor) -> _Scale:
    """Told from the reference alone, so that a fault cannot change how it is measured."""
    if not reference.is_floating_point():  # quantized, by a scale that the tensor does not carry
        return _Scale.UNKNOWN
    if ((reference < 0) | (reference > 1 + _SUM_TOLERANCE)).any():
        return _Scale.LOGITS
    sums = reference.sum(-1, dtype=torch.float64)
    return _Scale.UNKNOWN if ((sums - 1).abs() > _SUM_TOLERANCE).any() else _Scale.PROBABILITIES


def _compared(actual: torch.Tensor, expected: torch.Tensor, scale: _Scale, bias: torch.Tensor | None) -> Row:
    """Of one row of scores."""
    biased = (scores.double() if bias is None else scores.double() + bias for scores in (actual, expected))
    device_scores, reference_scores = biased
    device_token, reference_token = _choice(device_scores), _choice(reference_scores)
    row: Row = {
        "top1_agrees": None if reference_token is None else device_token == reference_token,
        "device_token": device_token,
        "reference_token": reference_token,
        "kl": math.nan,
    }
    if reference_token is not None and scale is not _Scale.UNKNOWN:
        logits = _log_probabilities(reference_scores, scale)
        row["margin"] = float(logits.topk(2).values.diff().abs()) if len(logits) > 1 else math.nan
        row["difference"] = None if row["top1_agrees"] else FAULT
    if device_token is None or reference_token is None:
        return row | {"status": NONFINITE}
    row["rel_l2"] = measure(actual, expected).rel_l2
    if scale is _Scale.UNKNOWN:
        return row | {"status": "its scores are neither float logits nor probabilities, so they have no KL"}
    if scale is _Scale.PROBABILITIES and _scale_of(actual) is not _Scale.PROBABILITIES:
        return row | {"status": "the device's scores are not probabilities, as the reference's are"}
    device, reference = _log_probabilities(actual, scale), _log_probabilities(expected, scale)
    terms = (reference.exp() * (reference - device)).where(reference != -math.inf, 0)
    row |= {"status": COMPARED, "kl": float(terms.sum().clamp(min=0))}
    gap, tie = float(logits[reference_token] - logits[device_token]), _widest_tie(actual, expected, scale)
    # Noise in the logits that is as wide as a tie makes a divergence of about half its square.
    if row["difference"] and gap <= tie and row["kl"] <= min(tie**2, _MOST_TIE_DIVERGENCE):
        row["difference"] = NEAR_TIE
    return row


def _choice(scores: torch.Tensor) -> int | None:
    """Scores with a NaN or +Inf choose no token, and nor do those that rule out every one."""
    return int(scores.argmax()) if scores.max().isfinite() else None


def _widest_tie(actual: torch.Tensor, expected: torch.Tensor, scale: _Scale) -> float:
    """It follows from the reference and the two types alone, so the device's error cannot widen it."""
    epsilon = max(torch.finfo(side.dtype).eps for side in (actual, expected) if side.is_floating_point())
    size = abs(float(expected.max())) if scale is _Scale.LOGITS else 1
    return _TIE + 2 * epsilon * 2.0 ** (math.frexp(size)[1] - 1)


def _log_probabilities(scores: torch.Tensor, scale: _Scale) -> torch.Tensor:
    logits = scores.double().log() if scale is _Scale.PROBABILITIES else scores.double()
    return logits.log_softmax(0)
