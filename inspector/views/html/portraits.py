"""What a page keeps of one output: pooled maps, histograms and the worst elements, never the tensor."""

import math
from typing import Any

import torch
from torch.nn import functional

from inspector.analysis.closeup import Contrast
from inspector.numerics.blocks import numeric
from inspector.views.closeup import worst_cells
from inspector.views.html.tables import table_columns

_ROWS, _COLUMNS, _BINS, _WORST = 32, 40, 41, 6


def portrait(contrast: Contrast) -> dict[str, Any]:
    actual, expected = numeric(contrast.actual).double(), numeric(contrast.expected).double()
    errors = contrast.errors
    worst, key = worst_cells(contrast.worst(_WORST))
    nonfinite = int((~actual.isfinite()).sum())
    differing = int((errors > 0).sum())
    return {
        "count": errors.numel(),
        "differing": differing,
        "wrong": int(contrast.wrong.sum()),
        "maps": _maps(errors) if differing and errors.ndim else [],
        "errors": _histogram({"device - reference": actual - expected}) if differing else None,
        "values": _histogram({"device": actual, "reference": expected}),
        "worst": table_columns(worst),
        "nonfinite": nonfinite,
        "broken": table_columns(worst_cells(contrast.nonfinite(_WORST))[0]) if nonfinite else None,
        "key": key,
    }


def _maps(errors: torch.Tensor) -> list[dict[str, Any]]:
    last = errors.ndim - 1
    if not last:
        return [_map(errors[None], "", "index")]
    plane = _map(errors.reshape(-1, *errors.shape[-2:]).amax(0), f"dimension {last - 1}", f"dimension {last}")
    if errors.ndim < 4:
        return [plane]
    return [plane, _map(errors.amax(0).flatten(1), "dimension 1 (channel)", "position in the rest")]


def _map(errors: torch.Tensor, down: str, across: str) -> dict[str, Any]:
    """Each cell has the worst error that it covers, in hundredths of the peak; None for a one-sided NaN or Inf."""
    block = math.ceil(errors.shape[0] / _ROWS), math.ceil(errors.shape[1] / _COLUMNS)
    pooled = functional.max_pool2d(errors[None].double(), block, ceil_mode=True)[0]
    peak = float(pooled.nan_to_num(0, 0).max())
    shares = (pooled / (peak or 1) * 100).ceil().tolist()  # up, so that no error reads as none
    cells = [[int(share) if math.isfinite(share) else None for share in row] for row in shares]
    return {"cells": cells, "peak": peak, "block": block, "down": down, "across": across}


def _histogram(sides: dict[str, torch.Tensor]) -> dict[str, Any] | None:
    """Of the finite values, on bins that the sides share."""
    finite = {name: values[values.isfinite()] for name, values in sides.items()}
    ends = [float(end) for values in finite.values() if len(values) for end in values.aminmax()]
    if not ends:
        return None
    low, width = min(ends), max(ends) / _BINS - min(ends) / _BINS
    bins = {name: (values / width - low / width if width else values * 0) for name, values in finite.items()}
    counts = {name: places.long().clamp(0, _BINS - 1).bincount().tolist() for name, places in bins.items()}
    return {"low": low, "width": width, "counts": counts}
