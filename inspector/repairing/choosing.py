"""Chooses the few layers that must stay in float for a model to reach a loss."""

import heapq
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from statistics import fmean

Loss = Callable[[frozenset[str]], float]  # with these layers in float
Group = tuple[str, ...]

_NEAR_THE_BEST = 1.25  # what is aimed at, in losses with all layers in float, if even that misses the goal


class LayerChoice:
    def __init__(self, added_bytes: dict[str, int], loss: Loss, rough_loss: Loss) -> None:
        """`added_bytes` has what each layer grows by in float, in the order in which they run.

        `rough_loss` is a cheaper one, that only ranks them. Both are asked the same several times.
        """
        self._loss, self._rough_loss, self._all = loss, rough_loss, frozenset(added_bytes)
        # Each layer also costs its time and its casts, so one without weights is not free.
        overhead = max(fmean(added_bytes.values()) / 4, 1) if added_bytes else 1
        self._costs = {layer: max(size, 0) + overhead for layer, size in added_bytes.items()}

    def layers(self, aim: float) -> list[str]:
        """In the order in which they run."""
        best, chosen = self._loss(self._all), list[str]()
        aim = aim if best <= aim else _NEAR_THE_BEST * best
        if not math.isfinite(aim) or self._loss(frozenset()) <= aim:
            return []
        for layer in self._worst_first():
            chosen.append(layer)
            if self._loss(frozenset(chosen)) <= aim:
                break
        for layer in sorted(chosen[-2::-1], key=self._costs.__getitem__, reverse=True):
            if self._loss(frozenset(chosen) - {layer}) <= aim:  # a later one has made it needless
                chosen.remove(layer)
        return [layer for layer in self._costs if layer in chosen]

    def _worst_first(self) -> Iterator[str]:
        """By the loss that each makes alone, for its cost.

        No layer makes more than its group, so only the group that may hold the next is halved. One half is measured,
        and the other has the rest.
        """
        pending: list[tuple[float, float, Group]] = []

        def add(group: Group, impact: float) -> None:
            heapq.heappush(pending, (-impact / min(map(self._costs.__getitem__, group)), impact, group))

        add(tuple(self._costs), self._impact(tuple(self._costs)))
        while pending:
            _, impact, group = heapq.heappop(pending)
            if len(group) > 1:
                first, second = _halves(group)
                rest = impact - self._impact(first)
                add(first, self._impact(first))
                add(second, rest if rest > impact / 4 else self._impact(second))  # a small rest is mostly chance
            elif impact != self._impact(group):
                add(group, self._impact(group))
            else:
                yield group[0]

    def _impact(self, group: Group) -> float:
        """Of these alone, in a form that adds up."""
        return max(
            self._rough_loss(self._all.difference(group)) ** self._power - self._rough_loss(self._all) ** self._power, 0
        )

    @cached_property
    def _power(self) -> int:
        """Relative errors add up as squares, and a loss such as 1 - cosine is a square already."""
        parts = [self._rough_loss(self._all.difference(half)) for half in _halves(tuple(self._costs))]
        whole = self._rough_loss(frozenset())
        return 1 if abs(sum(parts) - whole) < abs(math.hypot(*parts) - whole) else 2


def _halves(group: Group) -> tuple[Group, Group]:
    return group[: len(group) // 2], group[len(group) // 2 :]
