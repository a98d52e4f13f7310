"""A backend that skips roundings may read a value that its float16 tap cannot show: one that overflows, underflows, or
has its digits swamped by a mask."""

from dataclasses import replace
from functools import cached_property

import torch

from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.graph import Values
from inspector.ir.trace import Trace
from inspector.replay.interpreter import Computed, in_float32, replay


class UnroundedValues:
    """Of one run. They are worked out only once an output is in doubt."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._oracle = trace, in_float32(trace.oracle)

    def without_rounding(self, subgraph: Subgraph) -> Subgraph | None:
        """With the output that follows if nothing on the way is rounded to float16. None if the backend must round."""
        if not (subgraph.arithmetic.skips_roundings and "float16" in self._trace.graph.dtypes):
            return None
        given = {name: self._taps.get(name, value) for name, value in subgraph.given().items()}
        wide = subgraph.recompute(self._oracle, given)
        fits = torch.is_tensor(wide) and wide.shape == subgraph.actual.shape
        return replace(subgraph, expected=wide.to(subgraph.expected.dtype)) if fits else None

    @cached_property
    def _taps(self) -> Values:
        """A replay in float32, which takes the device's element wherever its own does not round to that."""
        trace, taps = self._trace, Values()

        def anchor(computed: Computed) -> Values:
            for name, wide in computed.results.items():
                if (actual := trace.device(name, computed.iteration)) is not None:
                    is_half = torch.is_tensor(wide) and (actual.dtype, actual.shape) == (torch.float16, wide.shape)
                    taps[name] = wide.where(wide.half() == actual, actual.float()) if is_half else actual
            return {name: taps[name] for name in computed.results if name in taps}

        replay(trace.graph, trace.given, self._oracle, on_node=anchor)
        return taps
