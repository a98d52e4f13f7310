"""The table of quantizers."""

import math
from typing import Any

import pandas as pd

from inspector.analysis.quantization.quantizers import WEIGHT, Quantizer
from inspector.analysis.quantization.study import Reading, Study
from inspector.exceptions import InspectorError
from inspector.formats.graph import Node

GROUPINGS = ("quantizer", "layer", "module")
MEASURED, KEPT, NO_ORIGINAL, NOT_REPLAYED = "measured", "kept in float", "no float weight", "not replayed"

_COLUMNS = (
    *("method", "node", "layer", "module", "source", "kind", "granularity", "bits", "scale", "zero_point", "status"),
    *("sqnr_db", "rmse_over_scale", "clipped", "impact", "trouble", "evidence", "twin_of", "output_error"),
)


def quantizer_table(studies: list[Study], kept: frozenset[Node], by: str) -> pd.DataFrame:
    if by not in GROUPINGS:
        raise InspectorError(f"quantizers cannot be grouped by {by!r}; choose from {', '.join(GROUPINGS)}")
    rows = [
        {
            "method": study.method,
            "output_error": study.predict(kept)[0],
            **_row(quantizer, study.readings[quantizer], kept),
        }
        for study in studies
        for quantizer in study.model.quantizers
    ]
    table = pd.DataFrame(rows, columns=_COLUMNS).astype({"bits": "Int64", "zero_point": "Int64"})
    table = table if by == "quantizer" else grouped(table, by)
    return table.sort_values("impact", ascending=False, kind="stable", ignore_index=True)


def grouped(table: pd.DataFrame, by: str | list[str]) -> pd.DataFrame:
    """Rounding errors are nearly independent, so impacts add as squares. A twin adds nothing to its elder."""
    table = table.assign(square=(table["impact"] ** 2).mask(table["twin_of"].notna(), 0))
    groups = table.sort_values("impact", ascending=False).groupby(
        ["method", *([by] if isinstance(by, str) else by)], dropna=False
    )
    summary = groups.agg(
        quantizers=("node", "size"),
        sqnr_db=("sqnr_db", "min"),
        clipped=("clipped", "max"),
        impact=("square", lambda squares: math.sqrt(squares.sum(min_count=1))),
        trouble=("trouble", "first"),
        output_error=("output_error", "first"),
    )
    return summary.reset_index()


def _row(quantizer: Quantizer, readings: list[Reading], kept: frozenset[Node]) -> dict[str, Any]:
    origin = quantizer.node.origin
    row = {"node": quantizer.node.name, "layer": quantizer.layer, "module": origin.module, "source": origin.source}
    row |= {"kind": quantizer.kind, "twin_of": quantizer.twin_of.node.name if quantizer.twin_of else None}
    if not readings:
        return row | {"status": NOT_REPLAYED}
    grid = readings[0].grid
    zero_points = {int(bound) for reading in readings for bound in reading.grid.zero_point.aminmax()}
    described = {
        # A weight's rows are its output channels.
        "granularity": "channel" if (quantizer.kind, grid.granularity) == (WEIGHT, "row") else grid.granularity,
        "bits": grid.bits,
        "scale": sum(float(reading.grid.scale.median()) for reading in readings) / len(readings),
        "zero_point": zero_points.pop() if len(zero_points) == 1 else None,
    }
    fits = [reading.fit for reading in readings if reading.fit]
    if not fits:
        return {**row, **described, "status": NO_ORIGINAL}
    count, signal, noise = (sum(getattr(fit, name) for fit in fits) for name in ("count", "signal", "noise"))
    worst = max(fits, key=lambda fit: fit.noise / fit.signal if fit.signal else 0)
    is_kept = all(needs <= kept for needs in quantizer.needs.values())
    measured = {
        "status": KEPT if is_kept else MEASURED,
        "sqnr_db": 10 * math.log10(signal / noise) if signal and noise else math.inf if count else math.nan,
        "rmse_over_scale": math.sqrt(sum(fit.noise_in_steps for fit in fits) / count) if count else math.nan,
        "clipped": sum(fit.clipped for fit in fits) / count if count else math.nan,
        "impact": 0.0 if is_kept else sum(reading.impact for reading in readings) / len(readings),
    }
    return {**row, **described, **measured, "trouble": worst.trouble, "evidence": worst.evidence}
