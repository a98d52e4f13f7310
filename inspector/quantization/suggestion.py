"""Chooses layers to keep in float. Impacts draw up a short list, and replays of the whole model pick from it."""

import math
from collections.abc import Callable

import pandas as pd

from inspector.exceptions import warn
from inspector.ir.graph import Node
from inspector.profiling.phases import DECODE, PREFILL
from inspector.progress import progress
from inspector.quantization.float_model import nodes_named
from inspector.quantization.quantizers import WEIGHT, layer_name
from inspector.quantization.sensitivity import Sensitivity

COLUMNS = ("method", "layer", "output_error", "cosine", "added_bytes", "time", "unit")

_SHORT_LIST = 4


def suggest(sensitivity: Sensitivity, target: float | None, most: int | None, profile: pd.DataFrame) -> pd.DataFrame:
    """One row a layer. Each has the error predicted with it and all above it in float."""
    if sensitivity.disagreement:
        return pd.DataFrame([], columns=COLUMNS)
    target = None if target is None else sensitivity.bound(target)
    search = LayerSearch(sensitivity)
    limit = len(search.layers) if most is None else most
    # Replays see how errors interact, but also chance: any change reshuffles the rounding after it. Try both ways.
    tries = [search.choose(target, limit, short_list) for short_list in (1, _SHORT_LIST)]
    chosen = min(tries, key=lambda layers: (max(search.error(layers), target or 0), len(layers), search.error(layers)))
    if target is not None and search.error(chosen) > target:
        warn(
            f"the target is not reached: these layers bring the error of {sensitivity.method} "
            f"to {search.error(chosen):.3g}"
        )
    elif target is not None:
        for layer in chosen[-2::-1]:  # a later choice may have made an earlier one needless
            if search.error(rest := [other for other in chosen if other != layer]) <= target:
                chosen = rest
    rows = [
        (
            sensitivity.method,
            layer,
            *sensitivity.predict(search.nodes(chosen[: index + 1])),
            search.added_bytes(search.nodes([layer])),
            *_time(profile, sensitivity, layer),
        )
        for index, layer in enumerate(chosen)
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


class LayerSearch:
    def __init__(self, sensitivity: Sensitivity) -> None:
        self._sensitivity, graph = sensitivity, sensitivity.model.graph
        # The squared error that goes once all of some layers are in float. A quantizer's readers share it evenly.
        self._gains: dict[frozenset[str], float] = {}
        for quantizer in sensitivity.model.quantizers:
            impacts = [measurement.impact for measurement in sensitivity.measurements[quantizer] if measurement.fit]
            for needs in quantizer.needs.values() if impacts else ():
                layers = frozenset(layer_name(graph, node) for node in needs)
                share = (sum(impacts) / len(impacts)) ** 2 / len(quantizer.needs) * (quantizer.twin_of is None)
                self._gains[layers] = self._gains.get(layers, 0) + share
        self.layers = frozenset().union(*self._gains)
        # A module whose quantized layers all read one quantizer, as attention's three projections do, is one layer.
        self._fused: dict[str, frozenset[str]] = {}
        for quantizer in sensitivity.model.quantizers:
            readers = frozenset(layer_name(graph, node) for needs in quantizer.needs.values() for node in needs)
            if readers == {layer for layer in self.layers if layer.startswith(f"{quantizer.layer}.")}:
                self._fused[quantizer.layer] = readers

    def nodes(self, layers: list[str]) -> frozenset[Node]:
        return nodes_named([self._sensitivity.model.graph], layers)

    def error(self, layers: list[str]) -> float:
        return self._sensitivity.predict(self.nodes(layers))[0]

    def choose(self, target: float | None, limit: int, short_list: int) -> list[str]:
        chosen: list[str] = []
        for _ in progress(range(limit), "choosing", "layer"):
            now = self.error(chosen)
            moves = self.moves(chosen, limit - len(chosen), cost=len)[:short_list]
            if not moves or (target is not None and now <= target):
                break
            chosen += max(moves, key=lambda move: (now**2 - self.error([*chosen, *move]) ** 2) / len(move))
        while chosen and self.error(chosen) >= self.error(chosen[:-1]):
            chosen.pop()
        return chosen

    def moves(self, chosen: list[str], room: int, cost: Callable[[list[str]], float]) -> list[list[str]]:
        """Layers to add, the most promising for their cost first. Where two need one quantizer, they go together."""
        kept = self.members(chosen)

        def promise(move: list[str]) -> float:
            after = kept | self.members(move)
            gains = (gain for layers, gain in self._gains.items() if layers <= after and not layers <= kept)
            return sum(gains) / cost(move)

        moves = dict.fromkeys(tuple(sorted(layers - kept)) for layers in self._gains)
        moves |= {(name,): None for name, members in self._fused.items() if members.isdisjoint(kept)}
        return sorted((list(move) for move in moves if 0 < len(move) <= room), key=promise, reverse=True)

    def members(self, names: list[str]) -> frozenset[str]:
        return frozenset(member for name in names for member in self._fused.get(name, (name,)))

    def added_bytes(self, nodes: frozenset[Node]) -> int:
        """Float32 weights, less the packed integers. Scales are not counted."""
        graph = self._sensitivity.model.graph
        added = {}  # by weight, since a layer that is called twice may dequantize it twice
        for quantizer in self._sensitivity.model.quantizers:
            measurements = self._sensitivity.measurements[quantizer]
            if quantizer.kind == WEIGHT and measurements and any(needs <= nodes for needs in quantizer.needs.values()):
                count = math.prod(map(int, graph.specs[quantizer.node.inputs[0]].shape))
                added[quantizer.node.inputs[0]] = count * (32 - measurements[0].qparams.bits) // 8
        return sum(added.values())


def _time(profile: pd.DataFrame, sensitivity: Sensitivity, layer: str) -> tuple[float, str]:
    """What the layer takes now, quantized. NaN if no event is tied to it; of a language model, a decode step's."""
    inside = (profile["module"].fillna("") + ".").str.startswith(f"{layer}.")
    rows = profile[(profile["method"] == sensitivity.method) & (inside | (profile["node"] == layer))]
    rows = rows[rows["phase"] != PREFILL] if (rows["phase"] == DECODE).any() else rows
    return rows["self_time"].sum(min_count=1), next(iter(rows["unit"]), profile["unit"].iloc[-1])
