"""Metrics of a run's outputs, one value an output."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inspector.io.writing import write_whole
from inspector.render.text import digits

Results = list[float | None]


def pair_metric(metric: str, expected: Any, actual: Any) -> float:
    """NaN if a NaN or Inf is on one side only, since these interfaces have no other way to tell of it."""
    import torch

    from inspector.numerics.closeness import Closeness
    from inspector.numerics.metrics import Scan

    actual, expected = (
        side if torch.is_tensor(side) else torch.as_tensor(side, dtype=torch.float64) for side in (actual, expected)
    )
    scan = Scan(actual, expected, Closeness(0, 0))
    if scan.nonfinite_mismatches:
        return math.nan
    if metric == "l1":
        return scan.metrics().mean_abs * (len(scan.blocks.sides[0]) - scan.nonfinite)
    return float(getattr(scan.metrics(), metric))


def calculate_mse(ref_values: Sequence[Any], values: Sequence[Any]) -> Results:
    return _each("mse", ref_values, values)


def calculate_snr(ref_values: Sequence[Any], values: Sequence[Any]) -> Results:
    return _each("snr_db", ref_values, values)


def calculate_cosine_similarity(ref_values: Sequence[Any], values: Sequence[Any]) -> Results:
    return _each("cosine", ref_values, values)


def compare_results(
    reference_output: Sequence[Any], run_output: Sequence[Any], metrics: list[str] | None = None, plot: bool = False
) -> dict[str, Results]:
    """Prints each metric or, with `plot`, shows it and saves it as `<metric>_output_plot.png`."""
    known = {"snr": calculate_snr, "mse": calculate_mse, "cosine_similarity": calculate_cosine_similarity}
    wanted = list(known) if metrics is None else [metrics] if isinstance(metrics, str) else metrics
    if unknown := set(wanted) - set(known):
        raise ValueError(f"{unknown.pop()!r} is not a metric; choose from {', '.join(known)}")
    results = {name: calculate(reference_output, run_output) for name, calculate in known.items() if name in wanted}
    for name, values in results.items():
        if plot:
            _show(name, values)
        else:
            lines = (f"{index:<5}{'-' if value is None else digits(value)}" for index, value in enumerate(values))
            print(name, "-" * 20, *lines, "", sep="\n")
    return results


def _each(metric: str, expected: Sequence[Any] | None, actual: Sequence[Any] | None) -> Results:
    import torch

    if expected is None or actual is None:
        raise ValueError("one side has no outputs; reference outputs come from the record of a bundled program")
    if len(expected) != len(actual):
        raise ValueError(f"the reference has {len(expected)} outputs and the run {len(actual)}; give both the same")
    pairs = zip(expected, actual, strict=True)
    return [pair_metric(metric, *pair) if all(map(torch.is_tensor, pair)) else None for pair in pairs]


def _show(name: str, values: Results) -> None:
    from matplotlib import pyplot

    from inspector.render.figures.style import axes_for
    from inspector.render.palette import BLUE
    from inspector.render.text import number

    figure, ax = axes_for(None, 6.4, 4.8)
    heights = [value if value is not None and math.isfinite(value) else 0 for value in values]
    bars = ax.bar(range(len(values)), heights, width=0.5, color=BLUE)
    ax.bar_label(
        bars, ["not a tensor" if value is None else "NaN" if math.isnan(value) else number(value) for value in values]
    )
    ax.set(title=f"{name} of each output", xlabel="output", ylabel=name, xlim=(-1, len(values)))
    ax.set_xticks(range(0, len(values), 1 + len(values) // 20))
    figure.savefig(picture := io.BytesIO(), format="png")
    write_whole(Path(f"{name}_output_plot.png"), picture.getvalue())
    if figure.canvas.required_interactive_framework or "inline" in pyplot.get_backend():
        pyplot.show()
    pyplot.close(figure)
