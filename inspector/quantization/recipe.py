"""Simulates changes to the quantization recipe, each on its own, and ranks them by what they save and what they add."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import pandas as pd
import torch

from inspector.aten.facts import described
from inspector.backends.xnnpack import rounded_by_row
from inspector.ir.graph import Graph, Node, TorchName, Values
from inspector.numerics.names import element_bytes
from inspector.progress import progress
from inspector.quantization.qparams import QParams
from inspector.quantization.quantizers import STATIC, WEIGHT, Quantizer
from inspector.quantization.recipe_code import (
    DYNAMIC_SCALES,
    KEEP_FLOAT,
    PER_CHANNEL,
    RECALIBRATE,
    SIXTEEN_BITS,
    Recipe,
    likely_recipe,
)
from inspector.quantization.sensitivity import Sensitivity
from inspector.quantization.suggestion import LayerSearch

COLUMNS = ("method", "change", "layers", "output_error", "error_now", "added_bytes", "code")
UNKNOWN_CHANGE = "unknown"  # nothing can be predicted, as the rebuilt float model is not the real one

# Any change reshuffles the rounding after it, which moves the error by a few percent either way.
LEAST_SAVING = 0.05
# A change counts as adding at least this share of the weights, or any free one would come first, however slight.
_LEAST_COST = 0.05
# A range that is fitted to a few inputs always does somewhat better on those. Only a clear gain shows a bad range.
_CLEAR_SAVING = 0.25
_MOST_FLOAT_LAYERS = 6
_INT16 = torch.iinfo(torch.int16)


@dataclass(frozen=True)
class _Change:
    kind: str
    layers: list[str]
    error: float
    added_bytes: int


def suggest_changes(sensitivity: Sensitivity, backends: set[str]) -> pd.DataFrame:
    """`backends` are those that ran the method, which tell what quantizer made it."""
    if sensitivity.disagreement:
        now = sensitivity.predict(frozenset())[0]
        return pd.DataFrame([(sensitivity.method, UNKNOWN_CHANGE, [], math.nan, now, 0, "")], columns=COLUMNS)
    quantizers = sensitivity.model.quantizers
    recipe = likely_recipe(
        backends, any(one.node.family.endswith("_affine") for one in quantizers if one.kind != STATIC)
    )
    simulation = _Simulation(sensitivity, recipe)
    changes = [
        *simulation.per_channel(),
        *simulation.recalibrated(),
        *simulation.sixteen_bits(),
        *simulation.dynamic(),
        *simulation.in_float(),
    ]
    changes = [change for change in changes if simulation.saving(change) >= LEAST_SAVING]
    changes.sort(key=lambda change: (change.kind not in recipe.lacks, simulation.worth(change)), reverse=True)
    rows = [
        (
            sensitivity.method,
            one.kind,
            one.layers,
            one.error,
            simulation.now,
            one.added_bytes,
            recipe.change(one.kind, one.layers).code,
        )
        for one in changes
    ]
    return pd.DataFrame(rows, columns=COLUMNS).astype({"output_error": float, "error_now": float, "added_bytes": int})


class _Simulation:
    def __init__(self, sensitivity: Sensitivity, recipe: Recipe) -> None:
        self._sensitivity, self._recipe, self._graph = sensitivity, recipe, sensitivity.model.graph
        self._grids = {one: found[0].qparams for one, found in sensitivity.measurements.items() if found}
        self._activations = [
            one for one, grid in self._grids.items() if one.kind == STATIC and len(one.node.inputs) == 1
        ]
        self.now = sensitivity.predict(frozenset())[0]
        bits = {one.node.inputs[0]: grid.bits for one, grid in self._grids.items() if one.kind == WEIGHT}
        weights = [name for name in self._graph.weights - self._graph.state.keys() if name in self._graph.specs]
        self._model_bytes = max(sum(_bytes(self._graph, name, bits.get(name)) for name in weights), 1)

    def saving(self, change: _Change) -> float:
        return 1 - change.error / self.now if self.now else 0.0

    def worth(self, change: _Change) -> float:
        return self.saving(change) / (_LEAST_COST + change.added_bytes / self._model_bytes)

    def per_channel(self) -> Iterator[_Change]:
        """Calibration sees the float model, so the activations keep their scales."""
        weights, added_bytes, layers = self._weights_by_channel()
        if weights:
            yield _Change(PER_CHANNEL, layers, self._sensitivity.predict_changed(self._graph, weights)[0], added_bytes)

    def dynamic(self) -> Iterator[_Change]:
        """Each row of a linear layer's input gets a scale of its own, and all other activations stay in float.

        XNNPACK's quantizer leaves some convolutions in float and not others, so a model with those is not predicted.
        """
        stored = [quantizer for quantizer in self._grids if quantizer.kind == WEIGHT]
        products = {
            node.name for one in stored for needs in one.needs.values() for node in needs if node.info.is_product
        }
        graph = self._sensitivity.model.variant(lambda quantizer, _: quantizer.kind == STATIC)
        nodes = [node for node in graph.nodes if node.name in products]
        if (
            DYNAMIC_SCALES in self._recipe.offers
            and self._activations
            and nodes
            and all(one.info.left_factor for one in nodes)
        ):
            rounded = {node.name: (node.argument(str(node.info.left_factor)).name, rounded_by_row) for node in nodes}
            weights, added_bytes, _ = self._weights_by_channel()
            error, _ = self._sensitivity.predict_changed(graph, weights, rounded)
            yield _Change(DYNAMIC_SCALES, list(dict.fromkeys(one.layer for one in stored)), error, added_bytes)

    def _weights_by_channel(self) -> tuple[Values, int, list[str]]:
        """Of those that have one scale now: their new values, the bytes of their new scales, and their layers."""
        weights, scales, layers = Values(), dict[str, int](), dict[str, None]()
        for quantizer, grid in self._grids.items():
            if quantizer.kind == WEIGHT and grid.granularity == "tensor" and self._sensitivity.model.covers(quantizer):
                weight = self._sensitivity.float_weight(quantizer)
                axis = int(any(reader and reader.argument("transposed") for reader in quantizer.needs))
                if weight.ndim > 1:
                    weights |= dict.fromkeys(
                        quantizer.outputs, _by_channel(weight, axis, grid, self._recipe.least_scale)
                    )
                    scales[quantizer.source], layers[quantizer.layer] = weight.shape[axis] - 1, None
        return weights, 4 * sum(scales.values()), list(layers)

    def recalibrated(self) -> Iterator[_Change]:
        """Each range is set to the least and greatest value on our inputs. Those that had one range keep one."""
        if not self._activations:
            return
        ranges: dict[object, tuple[float, float]] = {}
        for quantizer, (low, high) in self._sensitivity.float_ranges(self._activations).items():
            known = ranges.get(quantizer.node.arguments[1:], (low, high))
            ranges[quantizer.node.arguments[1:]] = min(known[0], low), max(known[1], high)
        arguments = {}
        for quantizer in self._activations:
            (low, high), grid = ranges[quantizer.node.arguments[1:]], self._grids[quantizer]
            least = min(self._recipe.least_scale, 2.0 ** -(grid.bits + 4))  # finer grids come with finer observers
            scale = max((high - low) / (grid.highest - grid.lowest), least)
            arguments[quantizer] = {"scale": scale, "zero_point": min(grid.lowest - round(low / scale), grid.highest)}
        change = self._with_arguments(RECALIBRATE, arguments, 0)
        if self.saving(change) >= _CLEAR_SAVING:
            yield change

    def sixteen_bits(self) -> Iterator[_Change]:
        """The same ranges in finer steps. What it adds is not to the file, but to the largest layer's tensors."""
        arguments = {}
        for quantizer in (one for one in self._activations if self._grids[one].bits <= 8):
            grid = self._grids[quantizer]
            finer = (_INT16.max - _INT16.min) / (grid.highest - grid.lowest)
            zero_point = _INT16.min + round((int(grid.zero_point) - grid.lowest) * finer)
            arguments[quantizer] = {"scale": float(grid.scale) / finer, "zero_point": zero_point}
            arguments[quantizer] |= {"quant_min": _INT16.min, "quant_max": _INT16.max, "dtype": TorchName("int16")}  # type: ignore[dict-item]
        if arguments:
            by_layer: dict[Node, int] = {}
            for quantizer in arguments:
                for node in frozenset().union(*quantizer.needs.values()):
                    by_layer[node] = by_layer.get(node, 0) + _bytes(self._graph, quantizer.source, 8)
            yield self._with_arguments(SIXTEEN_BITS, arguments, max(by_layer.values(), default=0))

    def in_float(self) -> Iterator[_Change]:
        """Layers are added by their promise for their bytes. This gives the list that is worth most and, if it is
        clearly more exact, the most exact."""
        search, chosen, changes = LayerSearch(self._sensitivity), list[str](), list[_Change]()
        bytes_of = cache(lambda layer: search.added_bytes(search.nodes([layer])))

        def cost(move: list[str]) -> float:
            return sum(map(bytes_of, move)) + _LEAST_COST * self._model_bytes * len(move) / _MOST_FLOAT_LAYERS

        for _ in progress(range(_MOST_FLOAT_LAYERS), "choosing", "layer"):
            if not (moves := search.moves(chosen, _MOST_FLOAT_LAYERS - len(chosen), cost)):
                break
            chosen += moves[0]
            # A quantizer can be told only of modules, so all of a module's own operators go together.
            modules = {node.origin.module for node in search.nodes(list(search.members(chosen)))}
            nodes = frozenset(node for node in self._graph.walk() if node.origin.module in modules - {None})
            layers = [module for module in self._graph.modules if module in modules]
            changes.append(_Change(KEEP_FLOAT, layers, self._sensitivity.predict(nodes)[0], search.added_bytes(nodes)))
        if helpful := [change for change in changes if self.saving(change) >= LEAST_SAVING]:
            yield (best := max(helpful, key=self.worth))
            if (closest := min(helpful, key=lambda change: change.error)).error < (1 - 2 * LEAST_SAVING) * best.error:
                yield closest

    def _with_arguments(self, kind: str, arguments: dict[Quantizer, dict[str, Any]], added_bytes: int) -> _Change:
        """Each quantizer's own go to its quantize node and to the dequantize nodes that read that."""
        changed = {node: new for one, new in arguments.items() for node in (one.node, *self._graph.users(one.node))}
        error, _ = self._sensitivity.predict_changed(_edited(self._graph, changed), {})
        return _Change(kind, list(dict.fromkeys(quantizer.layer for quantizer in arguments)), error, added_bytes)


def _edited(graph: Graph, changed: dict[Node, dict[str, Any]]) -> Graph:
    def edited(node: Node) -> Node:
        new = changed.get(node, {}) if node.info.quantizer_role else {}
        if not (new or node.bodies):
            return node
        arguments = ((name, new.get(name, value)) for name, value in node.arguments)
        rewritten = tuple((name, _edited(one, changed) if isinstance(one, Graph) else one) for name, one in arguments)
        return described(replace(node, arguments=rewritten))

    return replace(graph, nodes=tuple(map(edited, graph.nodes)))


def _by_channel(weight: torch.Tensor, axis: int, grid: QParams, least_scale: float) -> torch.Tensor:
    """Quantized symmetrically with one scale a channel, and dequantized."""
    largest = weight.abs().amax([dim for dim in range(weight.ndim) if dim != axis], keepdim=True)
    scale = (largest / ((grid.highest - grid.lowest) / 2)).clamp(min=least_scale)
    middle = (grid.lowest + grid.highest + 1) // 2
    return (weight / scale).round().clamp(grid.lowest - middle, grid.highest - middle) * scale


def _bytes(graph: Graph, value: str, bits: int | None) -> int:
    """A dynamic size counts as its bound."""
    spec = graph.specs[value]
    sizes = [size if isinstance(size, int) else graph.bounds.get(size, (1, 1))[1] for size in spec.shape]
    count = math.prod(int(size) for size in sizes if math.isfinite(size))
    return count * (bits or 8 * element_bytes(spec.dtype)) // 8
