"""Pairs the parts of two builds.

Nodes' names shift when one is added, and a backend keeps whole some operators that are otherwise decomposed. So it is
the model's own operators that pair, by module, kind and order, and then the nodes that each became.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher

from inspector.diffing.parts import Level, Part

BOTH, ADDED, REMOVED, REWRITTEN = "both", "added", "removed", "rewritten"

Group = list[Part]
Likeness = Callable[[Group], object]


@dataclass(frozen=True)
class Match:
    old: Part | None
    new: Part | None
    presence: str

    @property
    def labels(self) -> dict[str, str | None]:
        """The candidate's, where it has them."""
        return {
            key: text for part in (self.old, self.new) if part for key, text in part.labels.items() if text is not None
        }


def _ops(group: Group) -> object:
    return tuple(part.op for part in group)


_KEYS: dict[Level, list[Likeness]] = {
    "node": [lambda group: (group[-1].kind, group[-1].likeness), lambda group: group[-1].kind, _ops],
    "module": [lambda group: group[-1].name],
    "instruction": [_ops],
}


def align(baseline: list[Part], candidate: list[Part], level: Level) -> list[Match]:
    """In the candidate's order, and then those that only the baseline has."""
    modules: dict[str | None, tuple[dict[object, Group], ...]] = defaultdict(lambda: ({}, {}))
    for side, parts in enumerate((baseline, candidate)):
        for part in parts:
            modules[part.module][side].setdefault(part.name if part.group is None else part.group, []).append(part)
    keys = _KEYS[level]
    twins = (pair for old, new in modules.values() for pair in _matched([*old.values()], [*new.values()], keys))
    pairs = [pair for old, new in twins for pair in _members(old, new, level)]
    olds, news = {pair.old: pair for pair in pairs}, {pair.new: pair for pair in pairs}
    lone = (olds.get(part, Match(part, None, REMOVED)) for part in baseline)
    return [*(news.get(part, Match(None, part, ADDED)) for part in candidate), *(pair for pair in lone if not pair.new)]


def _matched(old: list[Group], new: list[Group], keys: list[Likeness]) -> Iterator[tuple[Group, Group]]:
    """What the first key leaves between its matches is tried with the next."""
    first, second = ([keys[0](group) for group in side] for side in (old, new))
    if first == second:
        yield from zip(old, new, strict=True)
        return
    for tag, i, j, k, m in SequenceMatcher(None, first, second, autojunk=False).get_opcodes():
        if tag == "equal":
            yield from zip(old[i:j], new[k:m], strict=True)
        elif tag == "replace" and keys[1:]:
            yield from _matched(old[i:j], new[k:m], keys[1:])


def _members(old: Group, new: Group, level: Level) -> Iterator[Match]:
    if level == "module" or _ops(old) == _ops(new):
        yield from (Match(*parts, BOTH) for parts in zip(old, new, strict=True))
        return
    # Only their results can be compared. A view is never logged, so its input stands for it.
    first, second = ([part for part in side if ".view_copy." not in str(part.op)] or side for side in (old, new))
    yield Match(first[-1], second[-1], REWRITTEN)
    yield from (Match(part, None, REWRITTEN) for part in old if part is not first[-1])
    yield from (Match(None, part, REWRITTEN) for part in new if part is not second[-1])
