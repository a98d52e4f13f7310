"""Which of two builds is closer to the float model that both were made from."""

import math
from typing import Any

import torch

from inspector.diffing.parts import FloatOutputs
from inspector.diffing.tolerances import AS_CLOSE, CLOSER, FLOAT32, FURTHER, QUANTIZED, graph_tolerance
from inspector.exceptions import option
from inspector.ir.graph import Graph
from inspector.numerics.magnitudes import finite_norm
from inspector.numerics.metrics import measure
from inspector.numerics.regions import regions

_SAME_MODEL = 1e-3  # two float models agree within this, also with batch norms folded; half-rounded weights do not
_MARGIN = 0.1  # by which one error must exceed the other, beyond what chance gives
# A better recipe may cost one region something. None may go beyond its tolerance with twice the baseline's error.
_REGION_FACTOR = 2
# Two builds of one type round about as much. So many times the baseline's error is a fault, unless it is also so many
# times within the type's tolerance. That tolerance alone is too wide for a model that rounds little.
_MUCH_FURTHER = 4


class AccuracyComparison:
    """Takes the runs in pairs. `problem` says why there is no answer."""

    def __init__(self, graphs: tuple[Graph, Graph], floats: tuple[FloatOutputs, FloatOutputs]) -> None:
        self._graphs, self._floats = graphs, floats
        self._tolerances = [graph_tolerance(graph) for graph in graphs]
        self._squares, self._signal, self._count = [0.0, 0.0], 0.0, 0
        self._wrong_integers = [0, 0]
        self._worse_region: str | None = None
        self.problem: str | None = None

    def add(self, runs: tuple[int, int], outputs: tuple[list[Any], list[Any]]) -> None:
        if self.problem or max(self._tolerances) == FLOAT32:
            return
        floats = [float_outputs(run) for float_outputs, run in zip(self._floats, runs, strict=True)]
        if floats[0] is None or floats[1] is None:
            self.problem = f"a float model is not wholly known; give it with {option('float_model')}"
            return
        sides = [[one for one in side if torch.is_tensor(one)] for side in (*outputs, floats[0], floats[1])]
        if len({tuple((one.shape, one.is_floating_point()) for one in side) for side in sides}) > 1 or not sides[0]:
            self.problem = "their outputs cannot be lined up with the float model's, or its inputs are not known"
            return
        same = max([_SAME_MODEL, *(tolerance for tolerance in self._tolerances if tolerance < QUANTIZED)])
        for index, (old, new, exact, also_exact) in enumerate(zip(*sides, strict=True)):
            if measure(also_exact, exact).rel_l2 > same or _regions_differ(also_exact, exact, same):
                self.problem = "they were not made from the same float model"
            elif exact.is_floating_point():
                self._signal, self._count = self._signal + finite_norm(exact) ** 2, self._count + exact.numel()
                self._squares = [
                    total + _squared_error(one, exact) for total, one in zip(self._squares, (old, new), strict=True)
                ]
                self._worse_region = self._worse_region or self._find_worse_region(index, old, new, exact)
            else:
                wrong = (int((one != exact).sum()) for one in (old, new))
                self._wrong_integers = [sum(pair) for pair in zip(self._wrong_integers, wrong, strict=True)]

    def _find_worse_region(self, index: int, old: torch.Tensor, new: torch.Tensor, exact: torch.Tensor) -> str | None:
        """The sum over all outputs is that of their largest values, so each output and region is looked at too."""
        for region in regions(exact):
            before, after = region.error(old, exact), region.error(new, exact)
            if after > max(region.allowed(self._tolerances[1]), _REGION_FACTOR * before):
                return f"output {index}, in {region.name}, is off by {after:.3g} and was off by {before:.3g}"
        return None

    def row(self) -> dict[str, Any] | None:
        """`decides` if the gate should go by this, and not by the distance between the two builds."""
        if self.problem or not self._signal:
            return None
        old, new = (math.sqrt(squares / self._signal) for squares in self._squares)
        # The norm of n independent errors varies by about 1 / sqrt(2 n), and the ratio of two by 1 / sqrt(n).
        factor = 1 + _MARGIN + 2 / math.sqrt(self._count)
        is_further = new > factor * old or self._wrong_integers[1] > self._wrong_integers[0]
        hidden = None if is_further else self._worse_region
        status = AS_CLOSE
        if is_further or hidden:
            status = FURTHER
        elif old > factor * new:
            status = CLOSER
        # A candidate in a narrower type is meant to be further. With one recipe, a distance is the device's doing.
        is_new_recipe = self._tolerances[0] == QUANTIZED and _recipe(self._graphs[0]) != _recipe(self._graphs[1])
        is_alike = self._tolerances[0] == self._tolerances[1]
        is_much_further = new > max(_MUCH_FURTHER * old, self._tolerances[1] / _MUCH_FURTHER)
        decides = is_new_recipe or status == CLOSER or (is_alike and is_much_further)
        return {"baseline": old, "candidate": new, "status": status, "decides": decides, "region": hidden}


def _regions_differ(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    if not expected.is_floating_point() or torch.equal(actual, expected):
        return False
    return any(region.error(actual, expected) > region.allowed(tolerance) for region in regions(expected))


def _squared_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if (actual.isfinite() != expected.isfinite()).any():
        return math.inf
    return finite_norm(actual.double() - expected.double()) ** 2


def _recipe(graph: Graph) -> set[tuple[object, ...]]:
    """Each quantizer's kind and numbers, whatever its node is called in this lowering."""
    return {
        (node.op, node.origin.module, *(value for _, value in node.arguments if isinstance(value, int | float)))
        for node in graph.walk()
        if node.info.quantizer_role
    }
