"""Measures conditioning: computes a subgraph as a sound but unlucky device might, with noise at every rounding."""

import math
from typing import Any

import torch

from inspector.accuracy.judging.rounding import rounding
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.graph import Node, Values
from inspector.ir.op_info import CHOOSE_QPARAMS, DEQUANTIZE, QUANTIZE
from inspector.numerics.magnitudes import is_inexact, spread, typical

# However small the tensor, a quantizer gets noise enough to move about this many elements. One flip in a tiny tensor
# is rare, but it is a large error when a device has it, and with three expected a probe has none 5% of the time.
_FEWEST_FLIPS = 3
# A value within this many roundings of a step may fall on either side. The roundings are generous already, so four of
# them are well past the largest error of a sound kernel.
_TIE_REACH = 4


def requantizers(subgraph: Subgraph) -> set[Node]:
    """The quantizers with fixed scales that round the results of arithmetic inside a delegate or a fused kernel."""
    computed: set[str] = set()
    found = set()
    for node in subgraph.ran:
        reads_computed = not computed.isdisjoint(node.inputs)
        if node.info.quantizer_role == QUANTIZE and reads_computed and node.info.grid:
            found.add(node)
        if reads_computed or not (node.info.is_exact or node.info.quantizer_role == QUANTIZE):
            computed.update(node.outputs)
    return found


def probe(subgraph: Subgraph, value: str, seed: int) -> Any:
    return subgraph.recompute(_Noise(subgraph, seed).evaluate, value=value)


def _is_stepwise(node: Node, result: torch.Tensor) -> bool:
    """Whether the least change in the first argument can make the result jump."""
    is_cast_to_integer = node.info.is_cast and not is_inexact(result)
    return node.info.is_step or is_cast_to_integer or node.info.rounds_before_step


class _Noise:
    def __init__(self, subgraph: Subgraph, seed: int) -> None:
        self._subgraph = subgraph
        self._generator = torch.Generator().manual_seed(seed)
        self._requantizers = requantizers(subgraph)
        self._last_steps = self._last_dequantizers()
        self._carried: dict[str, float] = {}  # the rounding behind each value so far, conditioning apart

    def evaluate(self, node: Node, values: Values) -> list[Any]:
        evaluate, own = self._subgraph.trace.oracle, self._subgraph.roundings.get(node, 0.0)
        carried = max((self._carried.get(name, 0.0) for name in node.inputs), default=0.0)
        self._carried.update(dict.fromkeys(node.outputs, math.hypot(carried, own)))
        inputs = {name: values[name] for name in node.inputs}
        if node in self._requantizers and node.info.grid:
            return evaluate(node, self._dithered(node.inputs[0], inputs, node.info.grid.scale))
        if node.info.quantizer_role == CHOOSE_QPARAMS:
            return evaluate(node, inputs)
        if own and node.info.quantizer_role != DEQUANTIZE and not node.info.is_exact:
            # Noise in the terms of a sum shows how much they cancel.
            weights = self._subgraph.trace.graph.weights
            for name in [name for name in inputs if name not in weights] or node.inputs:
                inputs[name] = self._jittered(name, inputs[name], own)
        results = evaluate(node, inputs)
        if torch.is_tensor(results[0]) and node.inputs and _is_stepwise(node, results[0]):
            reach = math.hypot(carried, rounding(torch.float32)) if node.info.rounds_before_step else carried
            return [self._across_ties(node, inputs, results[0], _TIE_REACH * reach)]
        if node in self._last_steps and node.info.grid and torch.is_tensor(results[0]):
            return [results[0] + self._noise(results[0]).sign() * node.info.grid.scale / 2]
        return [self._jittered(name, result, own) for name, result in zip(node.outputs, results, strict=True)]

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=self._generator, dtype=torch.float32).to(like.dtype)

    def _jittered(self, name: str, value: Any, relative: float) -> Any:
        if relative and torch.is_tensor(value) and value.is_complex():
            return torch.complex(self._jittered(name, value.real, relative), self._jittered(name, value.imag, relative))
        if not (relative and torch.is_tensor(value) and value.is_floating_point() and value.itemsize > 1):
            return value
        is_ordinary = self._subgraph.unmasked(value, name).isfinite()
        return torch.where(is_ordinary, value + value * relative * self._noise(value), value)

    def _dithered(self, name: str, inputs: Values, scale: float) -> Values:
        steps = min(0.5, max(self._subgraph.arithmetic.step_noise, _FEWEST_FLIPS / max(inputs[name].numel(), 1)))
        return inputs | {name: inputs[name] + self._noise(inputs[name]) * steps * scale}

    def _across_ties(self, node: Node, inputs: Values, result: torch.Tensor, reach: float) -> torch.Tensor:
        """The result with every element that lies near a step on the step's other side."""
        name = node.inputs[0]
        if not (reach and torch.is_tensor(inputs[name]) and inputs[name].is_floating_point()):
            return result
        margin = spread(inputs[name], reach, typical(self._subgraph.unmasked(inputs[name], name)))
        above, below = (
            self._subgraph.trace.oracle(node, inputs | {name: inputs[name] + side * margin})[0] for side in (1, -1)
        )
        if result.dtype == torch.bool:
            flipped: torch.Tensor = result ^ (above != below)
            return flipped
        farther = (above.double() - result.double()).abs() > (below.double() - result.double()).abs()
        return torch.where(farther, above, below)

    def _last_dequantizers(self) -> set[Node]:
        """Those that float arithmetic follows, such as a softmax. There, one element's step may outweigh the rest."""
        graph = self._subgraph.trace.graph
        members, found = set(self._subgraph.ran), set()
        feeds_quantizer, feeds_arithmetic = set(), set()
        for node in reversed(self._subgraph.ran):
            users = [user for user in graph.users(node) if user in members]
            if any(user in feeds_quantizer or user in self._requantizers for user in users):
                feeds_quantizer.add(node)
            elif any(user in feeds_arithmetic or not user.info.is_exact for user in users):
                feeds_arithmetic.add(node)
                if node.info.quantizer_role == DEQUANTIZE and graph.producers.get(node.inputs[0]) in self._requantizers:
                    found.add(node)
        return found
