"""Gathers all that is known about one run: its plan, the device's tensors, the weights and the inputs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from inspector.analysis.inputs import GivenInputs, recorded_inputs
from inspector.exceptions import warn
from inspector.formats.buffer import DebugBuffer, can_inflate
from inspector.formats.etrecord import Record
from inspector.formats.events import Events, Logged
from inspector.formats.graph import Graph, Node
from inspector.formats.runs import Run, Step, run_outputs, run_steps
from inspector.mapping.links import XNNPACK, Plan
from inspector.mapping.methods import Mapper
from inspector.mapping.slots import LoggedInput, Slot, logged_inputs, output_slots
from inspector.mapping.ties import break_ties
from inspector.numerics.metrics import identical
from inspector.replay import quantized, xnnpack
from inspector.replay.interpreter import Unknown, Values, evaluate
from inspector.replay.operators import Implementation
from inspector.replay.weights import weights_of

INPUT_UNKNOWN = Unknown("input unknown")

Key = tuple[str, int]  # a value and its iteration


@dataclass(frozen=True, eq=False)
class Evidence:
    run: Run
    plan: Plan
    steps: list[Step]
    outputs: list[Logged]
    buffer: DebugBuffer
    given: Values  # weights and inputs; mutable buffers as the record has them
    assumed: frozenset[str]  # inputs and state that come from the record, and may not be what the device had

    @property
    def graph(self) -> Graph:
        return self.plan.graph

    @cached_property
    def slots(self) -> list[Slot]:
        return output_slots(self.plan, self.steps)

    @cached_property
    def logged(self) -> dict[Key, Slot]:
        """The slots that can be read, by value and iteration."""
        return {
            (slot.value, slot.step.iteration): slot
            for slot in self.slots
            if slot.value and slot.tensor and can_inflate(slot.tensor)
        }

    def key(self, slot: Slot) -> Key | None:
        key = slot.value or "", slot.step.iteration
        return key if self.logged.get(key) is slot else None

    def device(self, value: str, iteration: int) -> torch.Tensor | None:
        """The device's tensor, in the graph's terms where the two name one thing differently."""
        slot = self.logged.get((value, iteration))
        if slot is None or slot.tensor is None:
            return None
        tensor, spec = self.buffer.read(slot.tensor), self.graph.specs[value]
        if tensor.numel() == 1 and set(spec.shape) <= {1}:
            tensor = tensor.reshape([1] * len(spec.shape))
        return tensor.view(torch.uint16) if tensor.dtype == torch.bits16 else tensor

    def evaluate(self, node: Node, values: Values) -> list[Any]:
        return evaluate(node, values, self.backend_implementations.get(node.name))

    def visit(self, node: Node, _: int, values: Values) -> list[Any]:
        """`evaluate`, for a replay that changes nothing."""
        return self.evaluate(node, values)

    @cached_property
    def backend_implementations(self) -> dict[str, Implementation]:
        """By the names of their nodes."""
        replaced: dict[str, Implementation] = {}
        for step in self.steps:
            if (link := self.plan.links.get(step.instruction)) and link.backend == XNNPACK:
                replaced |= xnnpack.implementations(self.graph, link.nodes, step.inside)
            elif link and link.backend is None and link.nodes[0].family == "choose_qparams_per_token_asymmetric":
                replaced[link.nodes[0].name] = quantized.choose_per_token_on_cpu
        return replaced


class Collector:
    """Builds each run's Evidence, reading the inputs and breaking a plan's ties only once."""

    def __init__(
        self, events: Events, runs: list[Run], record: Record, mapper: Mapper, buffer: DebugBuffer, inputs: Any
    ) -> None:
        self.events, self.runs, self.record, self.mapper, self.buffer = events, runs, record, mapper, buffer
        self._inputs = None if inputs is None else GivenInputs(inputs, len(runs))
        self._settled: dict[Plan, Plan] = {}

    def evidence(self, run: Run, tensors: bool = True) -> Evidence:
        """Without `tensors`, as if none had been logged, so that no buffer is needed."""
        plan, steps = self.mapper.plan(run), run_steps(self.events, run)
        steps = steps if tensors else [replace(step, values=[], inner=[]) for step in steps]
        weights = weights_of(self.record, plan.method.program or "", plan.graph)
        self.buffer.check([tensor for step in steps for tensor in step.tensors])
        inputs, assumed = self._run_inputs(run, plan, steps)
        if run.number == 0 and not run.after_load:
            assumed |= set(plan.graph.state)  # the dump starts part-way through the method's life
        evidence = Evidence(run, plan, steps, run_outputs(self.events, run), self.buffer, weights | inputs, assumed)
        if not tensors:
            return evidence
        if plan not in self._settled:
            self._settled[plan] = break_ties(plan, steps, self.buffer, evidence.given, evidence.evaluate)
        return replace(evidence, plan=self._settled[plan])

    def previous(self, evidence: Evidence) -> Evidence | None:
        """The same method's run before this one."""
        identities, number = self.mapper.identities, evidence.run.number
        same = (
            earlier for earlier in reversed(range(number)) if identities[earlier].method == identities[number].method
        )
        return next((self.evidence(self.runs[earlier]) for earlier in same), None)

    def _run_inputs(self, run: Run, plan: Plan, steps: list[Step]) -> tuple[Values, frozenset[str]]:
        graph = plan.graph
        # A delegate's arguments are logged after the call, by when an input that the model writes to may have changed.
        found = logged_inputs(plan, steps)
        logged = {name: found[name] for name in graph.inputs if name in found and name not in graph.writes}
        seen = {name: self.buffer.read(argument.tensor) for name, argument in logged.items()}
        doubted = {name for name, argument in logged.items() if name in argument.link.doubted_inputs}
        if self._inputs is None:
            unseen = [name for name in graph.inputs if name not in seen]
            recorded = (recorded_inputs(self.record, plan) if unseen else None) or dict.fromkeys(unseen, INPUT_UNKNOWN)
            return recorded | seen, frozenset([*unseen, *doubted])

        given = self._inputs.bind(graph, run.number)
        differing = [name for name in logged if not self._was_passed(given[name], logged[name])]
        replaced = {name: seen[name] for name in differing if name not in doubted}
        if differing:
            effect = "the device's is used" if len(replaced) == len(differing) else "give model.pte to say which"
            warn(
                f"{self._inputs.name}: run {run.number} had another {' and '.join(differing)} on the device, as its "
                f"delegate's log shows; {effect}"
            )
        return given | replaced, frozenset(doubted.intersection(differing))

    def _was_passed(self, given: torch.Tensor, logged: LoggedInput) -> bool:
        """Unless the files state the arguments' order, a match with any of them will do."""
        tensors = [logged.tensor] if logged.link.exact else logged.beside
        alike = [tensor for tensor in tensors if can_inflate(tensor) and tensor.numel == given.numel()]
        return any(identical(self.buffer.read(tensor).reshape(given.shape), given) for tensor in alike)
