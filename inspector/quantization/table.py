"""The table of quantizers."""

import math
from typing import Any

import pandas as pd

from inspector.exceptions import InspectorError
from inspector.ir.graph import Node
from inspector.quantization.qparams import NARROW, OUTLIERS, Fit
from inspector.quantization.quantizers import WEIGHT, Quantizer
from inspector.quantization.sensitivity import Measurement, Sensitivity

GROUPINGS = ("quantizer", "layer", "module")
MEASURED, KEPT, NO_ORIGINAL, NOT_REPLAYED = "measured", "kept in float", "no float weight", "not replayed"

_CLEAN_DB = 40  # about what 8 bits give normally distributed values at best
_FEW = 0.001  # of the values; if no more are clipped, it is they that are unusual, and not the range

_COLUMNS = (
    *("method", "node", "layer", "module", "source", "kind", "granularity", "bits", "scale", "zero_point", "status"),
    *("sqnr_db", "rmse_over_scale", "clipped", "impact", "trouble", "evidence", "twin_of", "output_error"),
    *("float_model", "device_error", "rebuilt_error"),
)


def quantizer_table(sensitivities: list[Sensitivity], kept: frozenset[Node], by: str) -> pd.DataFrame:
    check_grouping(by)
    rows = [
        {
            "method": sensitivity.method,
            "output_error": sensitivity.predict(kept)[0],
            "float_model": sensitivity.source,
            "device_error": math.nan,  # only the recording has it
            "rebuilt_error": sensitivity.disagreement.error if sensitivity.disagreement else math.nan,
            **_row(quantizer, sensitivity.measurements[quantizer], kept),
        }
        for sensitivity in sensitivities
        for quantizer in sensitivity.model.quantizers
    ]
    return ranked(rows, by)


def check_grouping(by: str) -> None:
    if by not in GROUPINGS:
        raise InspectorError(f"quantizers cannot be grouped by {by!r}; choose from {', '.join(GROUPINGS)}")


def ranked(rows: list[dict[str, Any]], by: str) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=_COLUMNS).astype({"bits": "Int64", "zero_point": "Int64"})
    table = table if by == "quantizer" else grouped(table, by)
    return table.sort_values("impact", ascending=False, kind="stable", ignore_index=True)


def grouped(table: pd.DataFrame, by: str | list[str]) -> pd.DataFrame:
    """Rounding errors are nearly independent, so impacts add as squares. A twin adds nothing to its elder."""
    table = table.assign(square=(table["impact"] ** 2).mask(table["twin_of"].notna() & table["impact"].notna(), 0))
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
        float_model=("float_model", "first"),
        device_error=("device_error", "first"),
        rebuilt_error=("rebuilt_error", "first"),
    )
    return summary.reset_index()


def _row(quantizer: Quantizer, measurements: list[Measurement], kept: frozenset[Node]) -> dict[str, Any]:
    origin = quantizer.node.origin
    row = {"node": quantizer.node.name, "layer": quantizer.layer, "module": origin.module, "source": origin.source}
    row |= {"kind": quantizer.kind, "twin_of": quantizer.twin_of.node.name if quantizer.twin_of else None}
    if not measurements:
        return row | {"status": NOT_REPLAYED}
    qparams = measurements[0].qparams
    zero_points = {int(bound) for measurement in measurements for bound in measurement.qparams.zero_point.aminmax()}
    described = {
        # A weight's rows are its output channels.
        "granularity": "channel" if (quantizer.kind, qparams.granularity) == (WEIGHT, "row") else qparams.granularity,
        "bits": qparams.bits,
        "scale": sum(float(measurement.qparams.scale.median()) for measurement in measurements) / len(measurements),
        "zero_point": zero_points.pop() if len(zero_points) == 1 else None,
    }
    fits = [measurement.fit for measurement in measurements if measurement.fit]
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
        "impact": 0.0 if is_kept else sum(measurement.impact for measurement in measurements) / len(measurements),
    }
    return {**row, **described, **measured, **({} if is_kept else _trouble(worst, measured))}


def _trouble(worst: Fit, figures: dict[str, Any]) -> dict[str, str | None]:
    """That of the worst input, unless the row's own figures, which are of all inputs, speak against it."""
    # Outliers raise the signal as much as the noise, so a high ratio does not speak against them.
    if figures["sqnr_db"] >= _CLEAN_DB and worst.trouble != OUTLIERS:
        return {}
    if worst.trouble == NARROW and figures["clipped"] < _FEW:
        few = f"clipping {worst.clipped:,} of {worst.count:,} values makes most of its error"
        return {"trouble": OUTLIERS, "evidence": f"{few}: {worst.evidence}"}
    return {"trouble": worst.trouble, "evidence": worst.evidence}
