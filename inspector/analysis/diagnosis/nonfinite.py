"""Follows a NaN or Inf back from a run's outputs to where it starts. One that reaches no output is no finding."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from inspector.analysis.evidence import Evidence
from inspector.analysis.judging.judge import Judgement
from inspector.analysis.judging.scene import outside_inputs
from inspector.formats.events import TensorRef, flatten
from inspector.formats.graph import references
from inspector.mapping.slots import Slot

NAN, INF = "NaN", "Inf"


@dataclass(frozen=True)
class Start:
    slot: Slot
    kind: str
    given: str | None  # the input, weight or buffer that has it already


def kind_in(value: Any) -> str | None:
    """NaN if the value has any, else Inf if it has any."""
    if not (torch.is_tensor(value) and value.is_floating_point()):
        return None
    wide = value.float() if value.itemsize < 4 else value
    return NAN if wide.isnan().any() else INF if wide.isinf().any() else None


def output_kinds(evidence: Evidence) -> list[str | None]:
    logged = flatten(evidence.outputs)
    return [kind_in(evidence.buffer.read(value)) if isinstance(value, TensorRef) else None for value in logged]


def find_start(evidence: Evidence, judgement: Judgement, kinds: list[str | None]) -> Start | None:
    worst = NAN if NAN in kinds else INF
    results = [result for result, kind in zip(evidence.graph.results, kinds, strict=False) if kind == worst]
    return _Trail(evidence, judgement).follow(list(references(results)))


class _Trail:
    def __init__(self, evidence: Evidence, judgement: Judgement) -> None:
        self._evidence, self._judgement, self._graph = evidence, judgement, evidence.graph
        self._given = evidence.given | judgement.state
        self._logged: dict[str, list[Slot]] = {}
        for (name, _), slot in evidence.logged.items():
            self._logged.setdefault(name, []).append(slot)
        self._order = {slot: index for index, slot in enumerate(evidence.slots)}

    def follow(self, outputs: list[str]) -> Start | None:
        start = self._worst(self._sources(outputs), before=len(self._order))
        first_nan = None
        while start is not None:
            slot, kind = start
            first_nan = start if kind == NAN else first_nan
            sources = self._sources(list(slot.node.inputs)) if slot.node else []
            ruling = self._judgement.rulings.get((slot.value or "", slot.step.iteration))
            earlier = self._worst(sources, before=self._order[slot])
            given = next((name for name in sources if kind_in(self._given.get(name))), None)
            if (ruling and ruling.faulty) or earlier is None:
                # An Inf that no input decides is a mask. If a NaN comes of it, the NaN's maker is the place to look.
                if first_nan and kind == INF and self._is_mask(slot, given) and not (ruling and ruling.faulty):
                    return Start(*first_nan, given=None)
                return Start(slot, kind, None if ruling and ruling.faulty else given)
            start = earlier
        return None

    def _sources(self, values: list[str]) -> list[str]:
        """The logged values and placeholders that are, or directly feed, `values`."""
        found: dict[str, None] = {}
        pending = list(values)
        while pending:
            if (name := pending.pop()) not in found:
                found[name] = None
                node = self._graph.producers.get(name)
                if name not in self._logged:
                    pending += self._handed.get(name, ()) if node is None else node.inputs
                    pending += references([list(body.results) for body in node.bodies] if node else [])
        return [name for name in found if name in self._logged or name in self._given]

    @cached_property
    def _handed(self) -> dict[str, tuple[str, ...]]:
        nodes = self._graph.walk()
        return {given.name: node.inputs for node in nodes for body in node.bodies for given in body.placeholders}

    def _worst(self, values: list[str], before: int) -> tuple[Slot, str] | None:
        """A NaN before an Inf, one that the inputs decide before a constant, and then the earliest."""
        found = [
            (slot, kind)
            for name in values
            for slot in self._logged.get(name, ())
            if self._order[slot] < before and (kind := kind_in(self._evidence.device(name, slot.step.iteration)))
        ]
        return min(found, key=lambda hit: (hit[1] != NAN, self._is_constant(hit[0]), self._order[hit[0]]), default=None)

    def _is_constant(self, slot: Slot) -> bool:
        read = outside_inputs(self._graph.upstream([slot.value or ""]))
        return all(name in self._graph.weights and name not in self._graph.state for name in read)

    def _is_mask(self, slot: Slot, given: str | None) -> bool:
        fills = slot.node is not None and slot.node.family in ("where", "masked_fill", "full", "full_like")
        return fills or given in self._graph.weights or self._is_constant(slot)
