"""Keeps the elements that a page lists from adding up to a whole input, weight or output.

Each summary lists only a small share of its own tensors. But many operators may read one tensor, and one may repeat
a small tensor throughout a large one. So the values themselves are counted, over the whole page.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from inspector.accuracy.closeup import RunCloseups
from inspector.accuracy.run_results import RunResults
from inspector.accuracy.tensor_summary import TensorSummary
from inspector.ir.trace import loaded
from inspector.numerics.blocks import numeric

_NOT_VALUES = ["index", "wrong"]
_COMMONPLACE = [0, 1, np.inf]  # they turn up everywhere, and say nothing of any one tensor
_LARGEST_WATCHED = 1 << 16  # elements. A run's summaries list under half as many values


def withheld(shown: list[RunCloseups], results: RunResults) -> list[RunCloseups]:
    """Without the rows that would show over half of the distinct values of any tensor of these runs.

    The gravest outputs come first, and so keep theirs.
    """
    tables = [table for run in shown for summary in run.summaries.values() for table in _tables(summary)]
    listed = pd.unique(np.concatenate([np.empty(0), *(_sizes(table).ravel() for table in tables)]))
    if not len(listed):
        return shown
    secret: set[float] = set()
    for tensor in _watched(shown, results):
        sizes = numeric(tensor).double().abs().nan_to_num(0, 0).cpu().numpy()
        own = np.setdiff1d(sizes, _COMMONPLACE)
        secret.update(listed[np.isin(listed, own)][len(own) // 2 :].tolist())
    return [
        replace(run, summaries={key: _without(summary, secret) for key, summary in run.summaries.items()})
        for run in shown
    ]


def _watched(shown: list[RunCloseups], results: RunResults) -> Iterator[torch.Tensor]:
    """The inputs and weights, and the outputs of both the device and the reference."""
    seen: dict[int, object] = {}  # runs share their weights
    for closeups in shown:
        trace = results.trace(closeups.run)
        outputs = [*map(loaded, trace.outputs), *results.reference(closeups.run).outputs]
        for value in (*trace.given.values(), *trace.offered.values(), *outputs):
            if torch.is_tensor(value) and value.numel() <= _LARGEST_WATCHED and id(value) not in seen:
                seen[id(value)] = value
                yield value.dequantize() if value.is_quantized else value.to_dense()


def _tables(summary: TensorSummary) -> list[pd.DataFrame]:
    return [table for table in (summary.first_nonfinite, summary.worst) if table is not None and len(table)]


def _sizes(table: pd.DataFrame) -> NDArray[np.float64]:
    """Without their signs, since a negated value is as telling."""
    return table.drop(columns=_NOT_VALUES).astype(float).abs().to_numpy()


def _without(summary: TensorSummary, secret: set[float]) -> TensorSummary:
    def kept(table: pd.DataFrame) -> pd.DataFrame:
        return table.loc[np.array([secret.isdisjoint(row) for row in _sizes(table).tolist()], bool)]

    if not secret:
        return summary
    broken = None if summary.first_nonfinite is None else kept(summary.first_nonfinite)
    return replace(summary, worst=kept(summary.worst), first_nonfinite=broken)
