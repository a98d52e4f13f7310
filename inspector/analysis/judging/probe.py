"""Measures conditioning: computes a scene again as a sound but unlucky device might, with noise at every rounding."""

import math
from typing import Any

import torch

from inspector.analysis.judging import traits
from inspector.analysis.judging.scene import Scene
from inspector.formats.graph import Node
from inspector.mapping.links import XNNPACK
from inspector.numerics.rounding import MASK, rounding, spread
from inspector.replay.interpreter import Values

# Integer backends round biases and multipliers. This is the noise of that before each quantizer, in steps.
_STEP_NOISE = {XNNPACK: 0.01}
_UNTRIED_STEP_NOISE = 0.1
_FEWEST_FLIPS = 3  # however small the tensor, a quantizer gets noise enough to move about this many elements
_TIE_REACH = 4  # a value within this many roundings of a step may fall on either side


def requantizers(scene: Scene) -> set[Node]:
    """The quantizers with fixed scales that round the results of arithmetic inside a delegate or a fused kernel."""
    computed: set[str] = set()
    found = set()
    for node in scene.nodes:
        reads_computed = not computed.isdisjoint(node.inputs)
        if traits.quantizes(node) and reads_computed and isinstance(node.argument("scale"), float):
            found.add(node)
        if reads_computed or not (traits.is_exact(node) or traits.quantizes(node)):
            computed.update(node.outputs)
    return found


def probe(scene: Scene, value: str, seed: int) -> Any:
    return scene.recompute(_Noise(scene, seed).visit, value=value)


class _Noise:
    def __init__(self, scene: Scene, seed: int) -> None:
        self._scene = scene
        self._generator = torch.Generator().manual_seed(seed)
        self._requantizers = requantizers(scene)
        self._last_steps = self._last_dequantizers()
        self._carried: dict[str, float] = {}  # the rounding behind each value so far, conditioning apart

    def visit(self, node: Node, _: int, values: Values) -> list[Any]:
        evaluate, own = self._scene.evidence.evaluate, self._scene.roundings.get(node, 0.0)
        carried = max((self._carried.get(name, 0.0) for name in node.inputs), default=0.0)
        self._carried.update(dict.fromkeys(node.outputs, math.hypot(carried, own)))
        inputs = {name: values[name] for name in node.inputs}
        if node in self._requantizers:
            return evaluate(node, self._dithered(node, inputs))
        if node.family.startswith("choose_qparams"):
            return evaluate(node, inputs)
        if own and not node.family.startswith("dequantize") and not traits.is_exact(node):
            # Noise in the terms of a sum shows how much they cancel.
            weights = self._scene.evidence.graph.weights
            for name in [name for name in inputs if name not in weights] or node.inputs:
                inputs[name] = self._jittered(inputs[name], own)
        results = evaluate(node, inputs)
        if torch.is_tensor(results[0]) and node.inputs and traits.is_stepwise(node, results):
            reach = math.hypot(carried, rounding(torch.float32)) if traits.rounds_then_steps(node) else carried
            return [self._across_ties(node, inputs, results[0], _TIE_REACH * reach)]
        if node in self._last_steps and torch.is_tensor(results[0]):
            return [results[0] + self._noise(results[0]).sign() * node.argument("scale") / 2]
        return [self._jittered(result, own) for result in results]

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=self._generator, dtype=torch.float32).to(like.dtype)

    def _jittered(self, value: Any, relative: float) -> Any:
        if relative and torch.is_tensor(value) and value.is_complex():
            return torch.complex(self._jittered(value.real, relative), self._jittered(value.imag, relative))
        if not (relative and torch.is_tensor(value) and value.is_floating_point() and value.itemsize > 1):
            return value
        return torch.where((value > MASK) & (value < math.inf), value + value * relative * self._noise(value), value)

    def _dithered(self, node: Node, inputs: Values) -> Values:
        name, link = node.inputs[0], self._scene.slot.link
        steps = _STEP_NOISE.get((link and link.backend) or "", _UNTRIED_STEP_NOISE)
        steps = min(0.5, max(steps, _FEWEST_FLIPS / max(inputs[name].numel(), 1)))
        return inputs | {name: inputs[name] + self._noise(inputs[name]) * steps * node.argument("scale")}

    def _across_ties(self, node: Node, inputs: Values, result: torch.Tensor, reach: float) -> torch.Tensor:
        """The result with every element that lies near a step on the step's other side."""
        name = node.inputs[0]
        if not (reach and torch.is_tensor(inputs[name]) and inputs[name].is_floating_point()):
            return result
        margin = spread(inputs[name], reach)
        above, below = (
            self._scene.evidence.evaluate(node, inputs | {name: inputs[name] + side * margin})[0] for side in (1, -1)
        )
        if result.dtype == torch.bool:
            flipped: torch.Tensor = result ^ (above != below)
            return flipped
        farther = (above.double() - result.double()).abs() > (below.double() - result.double()).abs()
        return torch.where(farther, above, below)

    def _last_dequantizers(self) -> set[Node]:
        """Those that float arithmetic follows, such as a softmax. There, one element's step may outweigh the rest."""
        graph = self._scene.evidence.graph
        members, found = set(self._scene.nodes), set()
        feeds_quantizer, feeds_arithmetic = set(), set()
        for node in reversed(self._scene.nodes):
            users = [user for user in graph.users(node) if user in members]
            if any(user in feeds_quantizer or user in self._requantizers for user in users):
                feeds_quantizer.add(node)
            elif any(user in feeds_arithmetic or not traits.is_exact(user) for user in users):
                feeds_arithmetic.add(node)
                if node.family.startswith("dequantize") and graph.producers.get(node.inputs[0]) in self._requantizers:
                    found.add(node)
        return found
