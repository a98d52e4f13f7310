"""Rows for the tensors that a backend logs inside a delegate. They are compared, but not judged: a backend may hold
a value less exactly than the graph does, and a hook may only approximate it."""

from collections import Counter
from typing import Any

from inspector.analysis.errors import labels, outcome
from inspector.analysis.evidence import Evidence
from inspector.backends.registry import backend_for
from inspector.formats.buffer import can_inflate
from inspector.formats.runs import Step
from inspector.mapping.inside import nodes_inside
from inspector.mapping.links import Link
from inspector.mapping.slots import Slot
from inspector.numerics.names import dtype_name


class InnerTensors:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._slots = [pair for step in evidence.steps if step.inner for pair in self._paired(step)]
        self._wanted: dict[tuple[str | None, int], list[tuple[str, Slot]]] = {}
        for identifier, slot in self._slots:
            self._wanted.setdefault((slot.value, slot.step.iteration), []).append((identifier, slot))
        self._outcomes: dict[Slot, dict[str, Any]] = {}

    def observe(self, name: str, iteration: int, expected: Any) -> None:
        for identifier, slot in self._wanted.get((name, iteration), ()):
            if slot.tensor and can_inflate(slot.tensor):
                actual = self._evidence.buffer.read(slot.tensor)
                if transform := backend_for(slot.link.backend if slot.link else None).transform:
                    actual = transform(identifier, actual)
                fits = self._evidence.graph.specs[name].admits(dtype_name(actual.dtype), actual.shape)
                self._outcomes[slot] = outcome(actual, expected) if fits else {"status": "needs a backend's transform"}

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        for _, slot in self._slots:
            status = "not reached by the reference" if slot.value else "no node in the graph"
            rows.append(
                labels(self._evidence, slot) | {"kind": "backend"} | self._outcomes.get(slot, {"status": status})
            )
        return rows

    def _paired(self, step: Step) -> list[tuple[str, Slot]]:
        """An identifier's tensor is the result of the last of its nodes that it fits, or else of the last."""
        graph, plan = self._evidence.graph, self._evidence.plan
        link, delegate = plan.links.get(step.instruction), plan.method.delegates.get(step.instruction)
        tied, inferred = (
            nodes_inside(delegate, link, [name for name, _ in step.inner]) if link and delegate else ({}, False)
        )
        pairs, counts = [], Counter[str]()
        for identifier, tensor in step.inner:
            output = counts[identifier]
            counts[identifier] += 1
            nodes = [node for node in (() if inferred else tied.get(identifier, ())) if output < len(node.outputs)]
            nodes = [node for node in nodes if node.outputs[output] in graph.specs]
            fitting = [node for node in nodes if graph.admits(node.outputs[output], tensor)] or nodes
            node = fitting[-1] if fitting else None
            part = Link(tuple(nodes), (), backend=link.backend if link else None)
            pairs.append((identifier, Slot(step, part, node, output, node.outputs[output] if node else None, tensor)))
        return pairs
