"""Computes a subgraph as a sound device of a given arithmetic might, with noise at every rounding.

A device rounds in other places, so its result is not the simulator's. But if it is sound, it is about as far from the
reference. Sums that cancel, functions that amplify and layers that average errors away all show by themselves, and so
does the scale of each part of a result.
"""

import math
from typing import Any

import torch

from inspector.accuracy.judging.rounding import Rounding, operator_error, roundoff
from inspector.accuracy.judging.subgraph import Subgraph
from inspector.ir.arithmetic import Arithmetic, Quantizes
from inspector.ir.graph import HALF_TYPES, Node, Values, outside_inputs, references
from inspector.ir.op_info import CHOOSE_QPARAMS, DEQUANTIZE, QUANTIZE
from inspector.numerics.magnitudes import is_inexact, spread, typical
from inspector.replay.interpreter import in_float32

# However small the tensor, a quantizer gets noise enough to move about this many elements. One flip in a tiny tensor
# is rare, but it is a large error when a device has it, and with three expected a run has none 5% of the time.
_FEWEST_FLIPS = 3
# A value within this many roundings of a step may fall on either side. The roundings are generous already, so four of
# them are well past the largest error of a sound kernel.
_TIE_REACH = 4
# Of a result, the noise that a cancelled 1 may leave. With the safety factor, the bound is then about 10%.
_MOST_CANCELLED = 0.04


def simulate(subgraph: Subgraph, value: str, seed: int, strength: float = 1) -> Any:
    """Returns one of the subgraph's values. A `strength` above 1 multiplies the noise, to show how far it can reach."""
    device = _Device(subgraph, seed, strength)
    return subgraph.recompute(device.evaluate, device.given(), value)


def requantizers(subgraph: Subgraph) -> set[Node]:
    """The quantizers with fixed scales that round the results of arithmetic inside a delegate or a fused kernel.

    An integer layer that rounds its own result is one too.
    """
    computed: set[str] = set()
    found = set()
    for node in subgraph.ran:
        reads_computed = not computed.isdisjoint(node.inputs)
        if node.info.requantizes or (node.info.quantizer_role == QUANTIZE and reads_computed and node.info.grid):
            found.add(node)
        if reads_computed or not (node.info.is_exact or node.info.quantizer_role == QUANTIZE):
            computed.update(node.outputs)
    return found


class _Device:
    def __init__(self, subgraph: Subgraph, seed: int, strength: float) -> None:
        self._subgraph, self._graph, self._strength = subgraph, subgraph.trace.graph, strength
        self._oracle = in_float32(subgraph.trace.oracle)
        self._generator = torch.Generator().manual_seed(seed)
        self._requantizers = requantizers(subgraph)
        self._last_steps = _last_steps(subgraph, self._requantizers)
        self._unrounded = _unrounded_operands(subgraph)
        self._carried = dict(self._unrounded)  # the rounding behind each value so far, conditioning apart

    def given(self) -> Values:
        given = self._subgraph.given()
        for name, step in _steps_of_operands(self._subgraph).items():
            given[name] = given[name] + self._noise(given[name].shape) * (step / math.sqrt(12))
        return given

    def evaluate(self, node: Node, values: Values) -> list[Any]:
        rounding = self._subgraph.roundings.get(node, Rounding())
        carried = max((self._carried.get(name, 0.0) for name in node.inputs), default=0.0)
        self._carried.update(dict.fromkeys(node.outputs, math.hypot(carried, rounding.total)))
        operands = {name: self._stored(name, values[name], rounding) for name in node.inputs}
        if not (node.info.is_exact or node.info.is_step):
            operands = {name: self._jittered(name, one, self._unrounded.get(name, 0)) for name, one in operands.items()}
        if node in self._requantizers and not node.info.requantizes:
            return self._oracle(node, self._dithered(node, operands))
        if node.info.quantizer_role == CHOOSE_QPARAMS:
            return self._oracle(node, operands)

        computes = bool(rounding.total) and not node.info.is_exact
        if computes and node.info.quantizer_role != DEQUANTIZE:
            operands = self._noisy_operands(node, operands, rounding)
        results = self._in_eight_bits(node, operands) if self._quantizes(node) else self._oracle(node, operands)
        if node.inputs and _is_stepwise(node, results[0]):
            results = [self._across_ties(node, operands, results[0], carried), *results[1:]]
        elif node.info.requantizes and torch.is_tensor(results[0]) and not is_inexact(results[0]):
            results = [self._with_flips(node, results[0])]
        elif computes:
            results = [self._noisy_result(node, *one, rounding) for one in zip(node.outputs, results, strict=True)]
        return [self._stored(name, result, rounding) for name, result in zip(node.outputs, results, strict=True)]

    def _quantizes(self, node: Node) -> bool:
        quantizes = self._subgraph.arithmetic.quantizes
        if quantizes is Quantizes.PRODUCTS:
            return node.info.is_product or node.info.looked_up is not None
        return quantizes is Quantizes.EVERYTHING or node.info.may_quantize

    def _in_eight_bits(self, node: Node, operands: Values) -> list[Any]:
        """Each tensor gets the noise of one scale that just covers it. A bias keeps more bits."""
        if node.info.looked_up:  # only the rows that it takes need any
            return [self._on_grid(node.outputs[0], self._oracle(node, operands)[0], like=operands[node.inputs[0]])]
        rounded = {
            name: self._on_grid(name, value, like=value, by_row=node.info.quantizes_rows)
            for name, value in operands.items()
            if torch.is_tensor(value)
            and not (name in self._graph.constants and (value.ndim < 2 or node.info.may_quantize))
        }
        results = self._oracle(node, operands | rounded)
        if self._subgraph.arithmetic.quantizes is not Quantizes.EVERYTHING:
            return results
        return [self._on_grid(name, result, like=result) for name, result in zip(node.outputs, results, strict=True)]

    def _on_grid(self, name: str, value: Any, like: torch.Tensor, by_row: bool = False) -> Any:
        if not (_takes_noise(value) and value.numel()):
            return value
        sizes, bits = (
            self._subgraph.unmasked(like, name).nan_to_num(0, 0, 0).abs(),
            self._subgraph.arithmetic.weight_bits,
        )
        if bits < 8 and name in self._graph.constants:
            # The largest of a block's weights is about three times their root mean square.
            step: Any = 2 * 3 * typical(sizes) / (2**bits - 1)
        else:
            step = 2 * (sizes.amax(-1, keepdim=True) if by_row else float(sizes.max())) / 255
        return value + self._noise(value.shape) * (step / math.sqrt(12))

    def _noisy_operands(self, node: Node, operands: Values, rounding: Rounding) -> Values:
        """Noise in the terms of a sum shows how much they cancel."""
        # What is not elementwise may be done in several steps, with a rounding after each.
        relative = rounding.working if node.info.is_elementwise else rounding.total
        settings = set(references([node.argument(name) for name in node.info.settings]))
        data = [name for name in operands if name not in settings]
        noisy = [name for name in data if name not in self._graph.weights]
        if not noisy or (rounding.stored and self._strength > 1):  # weights are rounded again if they are folded
            noisy = data
        operands = operands | {name: self._jittered(name, operands[name], relative) for name in noisy}
        if node.info.is_attention and rounding.stored:
            # It rounds its scores and its weights on the way. Moving whole keys and values has the same effect.
            operands |= {name: self._jittered(name, operands[name], rounding.stored, -1) for name in node.inputs[:3]}
        return operands

    def _noisy_result(self, node: Node, name: str, result: Any, rounding: Rounding) -> Any:
        result = self._jittered(name, result, rounding.total)
        if not _takes_noise(result):
            return result
        if node.info.is_approximated:
            # Such a function is accurate beside 1, and not beside its own tail: 1 + erf(x) cancels.
            result = result + self._noise(result.shape) * (min(typical(result), 1) * rounding.total)
        if node.info.cancels_one:
            # Rounding the number that is near 1 moves the result by as much, however small that is. In a half type that
            # can swamp a result, and a kernel that lets it is at fault.
            bearable = max(typical(result) * _MOST_CANCELLED, 8 * roundoff(torch.float32))
            result = result + self._noise(result.shape) * min(rounding.total, bearable)
        if node.info.is_fourier:
            result = result + self._noise(result.shape) * (typical(result) * rounding.total)
        if self._strength > 1 and not node.info.mixes_channels:
            # A constant that is rounded scales all elements alike.
            result = self._jittered(name, result, rounding.stored, *range(result.ndim))
        return result

    def _noise(self, shape: Any) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float32).normal_(std=self._strength, generator=self._generator)

    def _jittered(self, name: str, value: Any, relative: float, *shared_axes: int) -> Any:
        """The elements along the `shared_axes` get the same noise. Masks are set, not computed, and get none."""
        if relative and torch.is_tensor(value) and value.is_complex():
            return torch.complex(self._jittered(name, value.real, relative), self._jittered(name, value.imag, relative))
        if not (relative and _takes_noise(value)):
            return value
        shape = list(value.shape)
        for axis in shared_axes:
            shape[axis] = 1
        moved = torch.addcmul(value, value, self._noise(shape), value=relative)
        return moved.where(self._subgraph.unmasked(value, name).isfinite(), value)

    def _stored(self, name: str, value: Any, rounding: Rounding) -> Any:
        """The value after rounding to the type that the device keeps it in. It is handed on as float32."""
        if not _takes_noise(value) or value.dtype == torch.float64:
            return value
        spec = self._graph.specs.get(name)
        is_half = spec is not None and spec.dtype in HALF_TYPES
        dtype = getattr(torch, spec.dtype) if spec and is_half else rounding.narrow_type
        if dtype is None or value.dtype == dtype:
            return value.float()
        rounded = value.to(dtype)
        if self._subgraph.arithmetic.truncates:
            rounded = rounded.nextafter(torch.zeros_like(rounded)).where(rounded.abs() > value.abs(), rounded)
        # An overflow that the graph does not have is no rounding, and must not widen a bound.
        return rounded.float() if is_half else rounded.float().where(rounded.isfinite(), value)

    def _dithered(self, quantizer: Node, operands: Values) -> Values:
        name, grid = quantizer.inputs[0], quantizer.info.grid
        value = operands[name]
        if grid is None or not torch.is_tensor(value):
            return operands
        return operands | {name: value + self._step_noise(quantizer, value) * grid.scale}

    def _with_flips(self, node: Node, levels: torch.Tensor) -> torch.Tensor:
        """An integer kernel does not show where between two steps each result lay, so that is drawn too."""
        between = torch.rand(levels.shape, generator=self._generator) - 0.5
        limit = torch.iinfo(levels.dtype)
        flips = (between + self._step_noise(node, levels)).round().clamp(-1, 1)
        return (levels.float() + flips).clamp(limit.min, limit.max).to(levels.dtype)

    def _step_noise(self, quantizer: Node, value: torch.Tensor) -> torch.Tensor:
        maker = self._graph.producers.get(quantizer.inputs[0], quantizer)
        is_tabulated = quantizer.info.is_tabulated or (maker.info.is_tabulated and not quantizer.info.requantizes)
        arithmetic = Arithmetic() if is_tabulated else self._subgraph.arithmetic
        steps = min(0.5, max(arithmetic.step_noise, _FEWEST_FLIPS / max(value.numel(), 1)))
        steps = max(steps, arithmetic.step_noise * quantizer.info.coarseness)
        noise = self._noise(value.shape) * steps
        # Any element of a last quantizer may be the one that flips, and what follows, such as a softmax, may weigh it.
        if quantizer in self._last_steps and (self._strength > 1 or self._last_steps[quantizer]):
            return noise.sign() * self._strength * max(steps, 0.5)
        return noise

    def _across_ties(self, node: Node, operands: Values, result: torch.Tensor, carried: float) -> torch.Tensor:
        """The result with every element that lies near a step on the step's other side."""
        name = node.inputs[0]
        reach = math.hypot(carried, operator_error(torch.float32)) if node.info.rounds_before_step else carried
        if not (reach and _takes_noise(operands[name])):
            return result
        margin = spread(operands[name], _TIE_REACH * reach, typical(self._subgraph.unmasked(operands[name], name)))
        above, below = (self._oracle(node, operands | {name: operands[name] + side * margin})[0] for side in (1, -1))
        if result.dtype == torch.bool:
            flipped: torch.Tensor = result ^ (above != below)
            return flipped
        farther = (above.double() - result.double()).abs() > (below.double() - result.double()).abs()
        return torch.where(farther, above, below)


def _takes_noise(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point() and value.itemsize > 1


def _unrounded_operands(subgraph: Subgraph) -> dict[str, float]:
    """The tapped values of which the device may have read more digits than the taps show, with that difference."""
    graph = subgraph.trace.graph
    tapped = [name for name in outside_inputs(subgraph.nodes) if name in graph.producers and name in graph.specs]
    halves = [name for name in tapped if graph.specs[name].dtype in HALF_TYPES and subgraph.arithmetic.skips_roundings]
    return {name: roundoff(getattr(torch, graph.specs[name].dtype)) / 2 for name in halves}


def _steps_of_operands(subgraph: Subgraph) -> dict[str, float]:
    """The same for quantized values, with the size of a step. A GPU keeps those as floats between its layers."""
    producers = subgraph.trace.graph.producers
    tapped = [name for name in outside_inputs(subgraph.nodes) if name in producers]
    grids = {name: producers[name].info.grid for name in tapped if producers[name].info.quantizer_role == DEQUANTIZE}
    return {name: grid.scale for name, grid in grids.items() if grid and subgraph.arithmetic.skips_roundings}


def _is_stepwise(node: Node, result: Any) -> bool:
    """Whether the least change in the first argument can make the result jump."""
    if not torch.is_tensor(result):
        return False
    is_cast_to_integer = node.info.is_cast and not is_inexact(result)
    return node.info.is_step or is_cast_to_integer or node.info.rounds_before_step


def _last_steps(subgraph: Subgraph, quantizers: set[Node]) -> dict[Node, bool]:
    """Those of the quantizers that no other follows, each with whether float arithmetic does."""
    graph, members = subgraph.trace.graph, set(subgraph.ran)
    before_quantizer: set[Node] = set()
    before_arithmetic: set[Node] = set()
    for node in reversed(subgraph.ran) if quantizers else ():
        users = [user for user in graph.users(node) if user in members]
        if any(user in before_quantizer or user in quantizers for user in users):
            before_quantizer.add(node)
        elif any(user in before_arithmetic or not (user.info.is_exact or user.info.quantizer_role) for user in users):
            before_arithmetic.add(node)
    return {node: node in before_arithmetic for node in quantizers - before_quantizer}
