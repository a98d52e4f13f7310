"""Finds the few of many things that are needed for an effect, by halves."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def fewest(items: Sequence[T], suffice: Callable[[list[T]], bool], needed: Sequence[T] = ()) -> list[T]:
    """Returns some of the items that suffice together with those `needed`, and of which none can be spared.

    All of them together must suffice, and the needed alone must not. Earlier items are preferred.
    """
    if len(items) < 2:
        return list(items)
    first, second = list(items[: len(items) // 2]), list(items[len(items) // 2 :])
    if suffice([*needed, *first]):
        return fewest(first, suffice, needed)
    of_second = fewest(second, suffice, [*needed, *first])
    if suffice([*needed, *of_second]):
        return of_second
    return [*fewest(first, suffice, [*needed, *of_second]), *of_second]
