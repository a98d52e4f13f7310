"""Chooses layers to keep in float. Impacts draw up a short list, and replays of the whole model pick from it."""

import math

import pandas as pd

from inspector.analysis.quantization.float_model import nodes_named
from inspector.analysis.quantization.quantizers import WEIGHT, layer_name
from inspector.analysis.quantization.study import Study
from inspector.exceptions import InspectorError, warn
from inspector.formats.graph import Node
from inspector.progress import progress

COLUMNS = ("method", "layer", "output_error", "cosine", "added_bytes", "time", "unit")

_SHORT_LIST = 4


def suggest(study: Study, target: float | None, most: int | None, profile: pd.DataFrame) -> pd.DataFrame:
    """One row a layer. Each has the error predicted with it and all above it in float."""
    if target is not None and not target >= 0:
        raise InspectorError(f"{target} is not a target; give a relative L2 error from 0 up, such as 0.01")
    search = _Search(study)
    chosen: list[str] = []
    limit = len(search.layers) if most is None else most
    for _ in progress(range(limit), "choosing", "layer"):
        if target is not None and search.error(chosen) <= target:
            break
        if not (moves := search.moves(chosen, limit - len(chosen))):
            break
        now = search.error(chosen) ** 2
        chosen += max(moves, key=lambda move: (now - search.error([*chosen, *move]) ** 2) / len(move))
    if target is not None and search.error(chosen) > target:
        warn(f"the target is not reached: these layers bring the error of {study.method} to {search.error(chosen):.3g}")
    elif target is not None:
        for layer in chosen[-2::-1]:  # a later choice may have made an earlier one needless
            if search.error(rest := [other for other in chosen if other != layer]) <= target:
                chosen = rest
    rows = [
        (
            study.method,
            layer,
            *study.predict(search.nodes(chosen[: index + 1])),
            search.added_bytes(layer),
            *_time(profile, study, layer),
        )
        for index, layer in enumerate(chosen)
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


class _Search:
    def __init__(self, study: Study) -> None:
        self._study, graph = study, study.model.graph
        # The squared error that goes once all of some layers are in float. A quantizer's readers share it evenly.
        self._gains: dict[frozenset[str], float] = {}
        for quantizer in study.model.quantizers:
            impacts = [reading.impact for reading in study.readings[quantizer] if reading.fit]
            for needs in quantizer.needs.values() if impacts else ():
                layers = frozenset(layer_name(graph, node) for node in needs)
                share = (sum(impacts) / len(impacts)) ** 2 / len(quantizer.needs) * (quantizer.twin_of is None)
                self._gains[layers] = self._gains.get(layers, 0) + share
        self.layers = frozenset().union(*self._gains)

    def nodes(self, layers: list[str]) -> frozenset[Node]:
        return nodes_named([self._study.model.graph], layers)

    def error(self, layers: list[str]) -> float:
        return self._study.predict(self.nodes(layers))[0]

    def moves(self, chosen: list[str], room: int) -> list[list[str]]:
        """The most promising layers to add. Where two layers need one quantizer, they go together."""

        def promise(move: list[str]) -> float:
            kept = {*chosen, *move}
            return sum(
                gain for layers, gain in self._gains.items() if layers <= kept and not layers.isdisjoint(move)
            ) / len(move)

        moves = dict.fromkeys(tuple(sorted(layers.difference(chosen))) for layers in self._gains)
        return sorted((list(move) for move in moves if 0 < len(move) <= room), key=promise, reverse=True)[:_SHORT_LIST]

    def added_bytes(self, layer: str) -> int:
        """Float32 weights, less the packed integers. Scales are not counted."""
        nodes, graph, total = self.nodes([layer]), self._study.model.graph, 0
        for quantizer in self._study.model.quantizers:
            readings = self._study.readings[quantizer]
            if quantizer.kind == WEIGHT and readings and any(needs <= nodes for needs in quantizer.needs.values()):
                count = math.prod(map(int, graph.specs[quantizer.node.inputs[0]].shape))
                total += count * (32 - readings[0].grid.bits) // 8
        return total


def _time(profile: pd.DataFrame, study: Study, layer: str) -> tuple[float, str]:
    """What the layer takes now, quantized. NaN if no event is tied to it."""
    rows = profile[(profile["method"] == study.method) & ((profile["module"] == layer) | (profile["node"] == layer))]
    return rows["self_time"].sum(min_count=1), next(iter(rows["unit"]), profile["unit"].iloc[-1])
