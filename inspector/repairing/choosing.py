"""Chooses the few layers that must stay in float for a model to reach a loss."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from statistics import fmean

Loss = Callable[[frozenset[str]], float]  # with these layers in float


class LayerChoice:
    def __init__(self, added_bytes: dict[str, int], loss: Loss) -> None:
        """`added_bytes` has what each layer grows by in float, in the order in which they run."""
        self._loss, self._all = cache(loss), frozenset(added_bytes)
        # Each layer also costs its time and its casts, so one without weights is not free.
        overhead = max(fmean(added_bytes.values()) / 4, 1) if added_bytes else 1
        self._costs = {layer: max(size, 0) + overhead for layer, size in added_bytes.items()}

    def layers(self, aim: float) -> list[str]:
        """In the order in which they run. If all together do not reach the aim, those that come near to their best."""
        aim = max(aim, 1.25 * self._loss(self._all))
        if not math.isfinite(aim) or self._loss(frozenset()) <= aim:
            return []
        ranked = self._ranked(aim)
        count = bisect_left(range(len(ranked)), True, key=lambda count: self._loss(frozenset(ranked[:count])) <= aim)
        chosen = frozenset(ranked[:count])
        for layer in sorted(chosen, key=lambda layer: (-self._costs[layer], -ranked.index(layer))):
            if self._loss(chosen - {layer}) <= aim:  # a later one has made it needless
                chosen -= {layer}
        return [layer for layer in self._costs if layer in chosen]

    def _ranked(self, aim: float) -> list[str]:
        """By the loss that each makes alone, for its cost. A run of harmless layers is measured as one."""
        order, size = list(self._costs), math.isqrt(len(self._costs))
        blocks = [order[start : start + size] for start in range(0, len(order), size)]
        floor, power = self._loss(self._all), self._power(blocks)

        def impact(layers: list[str]) -> float:
            return max(self._loss(self._all.difference(layers)) ** power - floor**power, 0)

        impacts: dict[str, float] = {}
        for block in blocks:
            is_harmless = impact(block) <= aim**power / (2 * len(blocks))
            impacts |= {layer: impact(block) / len(block) if is_harmless else impact([layer]) for layer in block}
        return sorted(order, key=lambda layer: -impacts[layer] / self._costs[layer])

    def _power(self, blocks: list[list[str]]) -> int:
        """Relative errors add up as squares, and a loss such as 1 - cosine is a square already."""
        parts, whole = [self._loss(self._all.difference(block)) for block in blocks], self._loss(frozenset())
        return 1 if abs(sum(parts) - whole) < abs(math.hypot(*parts) - whole) else 2
