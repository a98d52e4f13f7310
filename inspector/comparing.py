"""Compares tensors, arrays, numbers and nests of them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from inspector.analysis.comparing.pairs import hold
from inspector.analysis.comparing.trees import named_leaves, paired_leaves, to_tensor
from inspector.exceptions import InspectorError
from inspector.formats.writing import write_whole
from inspector.numerics.tolerance import Tolerance
from inspector.results.comparison import Comparison


def compare(
    actual: Any,
    expected: Any,
    *,
    tolerance: Tolerance | None = None,
    inputs: Any = None,
    save: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Comparison:
    """Holds `actual` to `expected`. Shapes never broadcast, and NaN or Inf on one side is a mismatch.

    Args:
        actual, expected: tensors on any device, NumPy arrays, numbers, or lists, tuples and dicts of those.
        tolerance: by default, torch's for the less precise of the two element types.
        inputs: a tensor or a nest of them. Those that broadcast to a tensor's shape are shown at its worst elements.
        save: a file to write both sides and the tolerance to if they fail, for `inspector compare`.
        settings: arguments of `Tolerance`, such as atol=1e-3 or pcc=0.99, which replace those of `tolerance`.
    """
    tolerance = replace(tolerance or Tolerance(), **settings)
    given = {f"input {name}".strip(): to_tensor(leaf) for name, leaf in named_leaves(inputs).items()}
    shown = {name: t.dequantize() if t.is_quantized else t for name, t in given.items() if t is not None}
    outcomes = {}
    for path, *sides in paired_leaves(actual, expected):
        if path in outcomes:
            raise InspectorError(f"two tensors both go by the name {path!r}; rename the key of one")
        outcomes[path] = hold(path, sides[0], sides[1], tolerance, shown)
    comparison = Comparison(outcomes, tolerance)
    if save is not None and not comparison.passed:
        write_whole(Path(save), comparison._packed())
    return comparison


def assert_close(
    actual: Any,
    expected: Any,
    *,
    tolerance: Tolerance | None = None,
    inputs: Any = None,
    save: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> None:
    """Like `compare`, but raises an AssertionError with the report if they fail."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    comparison = compare(actual, expected, tolerance=tolerance, inputs=inputs, save=save, **settings)
    if not comparison.passed:
        raise AssertionError(f"{comparison}" + (f"\n\nSaved for `inspector compare` as {save}" if save else ""))
