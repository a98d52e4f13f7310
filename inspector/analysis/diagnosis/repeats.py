"""Finds runs that had the same inputs and state, and yet gave different values."""

from collections.abc import Callable
from typing import Any

from inspector.analysis.errors import labels
from inspector.analysis.evidence import Evidence, Key
from inspector.analysis.judging.judge import Judgement
from inspector.numerics.metrics import digest, measure

COLUMNS = (
    "run",
    "same_as",
    "instruction",
    "iteration",
    "node",
    "output",
    "op",
    "module",
    "source",
    "max_abs",
    "rel_l2",
)


class Repeats:
    def __init__(self, evidence_of: Callable[[int], Evidence]) -> None:
        self.rows: list[dict[str, Any]] = []
        self._evidence_of = evidence_of
        self._firsts: dict[object, tuple[int, dict[Key, bytes]]] = {}

    def add(self, evidence: Evidence, judgement: Judgement) -> None:
        used = [key for key in evidence.logged if evidence.graph.is_used(key[0])]
        digests = {key: digest(evidence.device(*key)) for key in used}
        known = {name: evidence.given[name] for name in evidence.graph.inputs if name not in evidence.assumed}
        # Inputs that are not known are taken to be the same if all that reads them came out the same.
        rulings = judgement.rulings
        witnesses = [digests[key] for key in used if key in rulings and rulings[key].reads & evidence.assumed]
        situation = evidence.plan.method.name, *map(digest, (*known.values(), *judgement.state.values())), *witnesses
        first, theirs = self._firsts.setdefault(situation, (evidence.run.number, digests))
        parting = next((key for key in used if theirs.get(key, digests[key]) != digests[key]), None)
        if parting is not None:
            ours, other = evidence.device(*parting), self._evidence_of(first).device(*parting)
            row = labels(evidence, evidence.logged[parting]) | {"same_as": first}
            if ours is not None and other is not None and ours.shape == other.shape:
                metrics = measure(ours, other)
                row |= {"max_abs": metrics.max_abs, "rel_l2": metrics.rel_l2}
            self.rows.append(row)
