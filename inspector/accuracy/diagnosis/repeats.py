"""Finds runs that had the same inputs and state, and yet gave different values."""

from typing import Any

from inspector.accuracy.judging.check import Check
from inspector.accuracy.tables import labels
from inspector.ir.recording import Recording
from inspector.ir.trace import Trace, ValueKey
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
    def __init__(self, recording: Recording) -> None:
        self.rows: list[dict[str, Any]] = []
        self._recording = recording
        self._firsts: dict[object, tuple[int, dict[ValueKey, bytes]]] = {}

    def add(self, trace: Trace, checks: dict[ValueKey, Check], state_digest: bytes) -> None:
        used = [key for key in trace.observed if trace.graph.is_used(key[0])]
        digests = {key: digest(trace.device(*key)) for key in used}
        known = {name: trace.given[name] for name in trace.graph.inputs if name not in trace.assumed}
        # Inputs that are not known are taken to be the same if all that reads them came out the same.
        witnesses = [digests[key] for key in used if key in checks and checks[key].reads & trace.assumed]
        situation = trace.method, *map(digest, known.values()), state_digest, *witnesses
        first, theirs = self._firsts.setdefault(situation, (trace.run, digests))
        parting = next((key for key in used if theirs.get(key, digests[key]) != digests[key]), None)
        if parting is not None:
            ours, other = trace.device(*parting), self._recording.trace(first).device(*parting)
            row = labels(trace, trace.observed[parting]) | {"same_as": first}
            if ours is not None and other is not None and ours.shape == other.shape:
                metrics = measure(ours, other)
                row |= {"max_abs": metrics.max_abs, "rel_l2": metrics.rel_l2}
            self.rows.append(row)
