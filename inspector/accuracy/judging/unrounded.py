"""A backend that skips roundings also skips their overflows. A tap then shows an Inf that no operator ever read."""

from dataclasses import replace

import torch

from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.graph import Values
from inspector.replay.interpreter import in_float32

_HALF = torch.finfo(torch.float16)


class UnroundedValues:
    """Of one run: what its float16 taps may really have been, where that is beyond float16's range."""

    def __init__(self) -> None:
        self._values: Values = {}

    def remember(self, subgraph: Subgraph) -> None:
        actual = subgraph.actual
        if not (actual.dtype == torch.float16 and _may_skip(subgraph)):
            return
        is_out_of_range = actual.isinf() | (actual.abs() < _HALF.smallest_normal)
        if is_out_of_range.any() and (wide := self._in_float32(subgraph)) is not None:
            is_lost = is_out_of_range & (wide.half() == actual) & (wide != actual)
            if is_lost.any():
                self._values[subgraph.value] = wide.where(is_lost, actual.float())

    def without_range(self, subgraph: Subgraph) -> Subgraph | None:
        """With the output that follows if nothing on the way is rounded to float16. None if the backend must round."""
        wide = self._in_float32(subgraph) if _may_skip(subgraph) else None
        return None if wide is None else replace(subgraph, expected=wide.to(subgraph.expected.dtype))

    def _in_float32(self, subgraph: Subgraph) -> torch.Tensor | None:
        given = {name: self._values.get(name, value) for name, value in subgraph.given().items()}
        wide = subgraph.recompute(in_float32(subgraph.trace.oracle), given)
        return wide if torch.is_tensor(wide) and wide.shape == subgraph.actual.shape else None


def _may_skip(subgraph: Subgraph) -> bool:
    return subgraph.arithmetic.skips_roundings and "float16" in subgraph.trace.graph.dtypes
