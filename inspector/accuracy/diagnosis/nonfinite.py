"""Follows a NaN or Inf back from a run's outputs to where it starts. One that reaches no output is no finding."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from inspector.accuracy.judging.check import Check
from inspector.ir.graph import Node, Values, outside_inputs, references
from inspector.ir.trace import Observation, Trace, ValueKey, loaded
from inspector.numerics.magnitudes import is_inexact, widened
from inspector.replay.interpreter import replay

NAN, INF = "NaN", "Inf"


@dataclass(frozen=True)
class NonfiniteStart:
    observation: Observation  # the first logged output that has it
    node: Node  # which makes it: that output's node, or one before it inside a delegate
    kind: str
    given: str | None = None  # the input, weight or buffer that has it already


def kind_in(value: Any) -> str | None:
    """NaN if the value has any, else Inf if it has any."""
    if not (torch.is_tensor(value) and is_inexact(value)):
        return None
    wide = value.float() if value.itemsize < 4 else value
    return NAN if wide.isnan().any() else INF if wide.isinf().any() else None


def output_kinds(trace: Trace) -> list[str | None]:
    return [kind_in(loaded(output)) for output in trace.outputs]


def find_start(
    trace: Trace, checks: dict[ValueKey, Check], state: Values, kinds: list[str | None]
) -> NonfiniteStart | None:
    worst = NAN if NAN in kinds else INF
    results = [result for result, kind in zip(trace.graph.results, kinds, strict=False) if kind == worst]
    return _Trail(trace, checks, state).follow(list(references(results)))


class _Trail:
    """Goes back node by node, on the device's tensors where they were logged and replayed from those where not."""

    def __init__(self, trace: Trace, checks: dict[ValueKey, Check], state: Values) -> None:
        self._trace, self._checks, self._graph = trace, checks, trace.graph
        self._evaluate = trace.oracle
        self._given = trace.given | state
        self._logged: dict[str, list[Observation]] = {}
        for (name, _), observation in trace.observed.items():
            self._logged.setdefault(name, []).append(observation)
        self._replayed: Values = {}
        # Control flow hands values on without logging them.
        self._handed: dict[str, list[str]] = {}
        for node in self._graph.walk():
            for body in () if node in trace.opaque_flow else node.bodies:
                self._handed.update({given.name: list(node.inputs) for given in body.placeholders})
                for name in node.outputs:
                    self._handed.setdefault(name, []).extend(references(list(body.results)))

    def follow(self, outputs: list[str]) -> NonfiniteStart | None:
        start: NonfiniteStart | None = None
        first_nan = observation = None
        candidates = self._behind(outputs)
        passed: set[str] = set()
        while name := self._worst([name for name in candidates if name not in passed]):
            passed.add(name)
            value, own_observation = self._look(name)
            observation, kind = own_observation or observation, kind_in(value) or INF
            if (node := self._graph.producers.get(name)) is None:
                start = start and replace(start, given=name)
                break
            start = observation and NonfiniteStart(observation, node, kind)
            first_nan = start if kind == NAN else first_nan
            check = self._checks.get(own_observation.key) if own_observation else None
            if check and check.faulty:
                return start
            candidates = self._behind(self._contributors(node, name))
        # An Inf that no input decides is a mask. If a NaN comes of it, the NaN's maker is the place to look.
        if start and first_nan and start.kind == INF and self._is_mask(start):
            return first_nan
        return start

    def _look(self, name: str) -> tuple[Any, Observation | None]:
        """A value; in a loop, that of the first pass that is not finite."""
        for observation in self._logged.get(name, ()):
            value = self._trace.device(name, observation.iteration)
            if kind_in(value) or observation is self._logged[name][-1]:
                return value, observation
        if name in self._graph.producers and name not in self._replayed and name not in self._handed:
            nodes = self._graph.upstream([name], stop={*self._logged, *self._handed})
            given = {source: self._look(source)[0] for source in outside_inputs(nodes)}
            keep = [output for node in nodes for output in node.outputs]
            self._replayed = replay(self._graph, given, self._evaluate, nodes=nodes, keep=keep)
        return self._given.get(name, self._replayed.get(name)), None

    def _contributors(self, node: Node, output: str) -> list[str]:
        """The inputs whose NaN or Inf gets through the node. `where` may discard one, for example."""
        values = {name: self._look(name)[0] for name in node.inputs}
        clean = {name: _without_nonfinite(value) for name, value in values.items() if kind_in(value)}

        def count(changed: Values) -> float:
            result = replay(self._graph, values | changed, self._evaluate, nodes=[node], keep=[output])[output]
            return int((~widened(result).isfinite()).sum()) if torch.is_tensor(result) else math.nan

        def gets_through(name: str) -> bool:
            if not count(clean | {name: values[name]}) <= own:
                return True
            if not own:
                return False
            # What the node overflows by itself may hide it, so ones take the place of the input's finite elements.
            ones = torch.ones_like(clean[name])
            alone = ones.where(clean[name] == values[name], values[name].to(ones.dtype))
            return count(clean | {name: alone}) > count(clean | {name: ones})

        own = count(clean)
        through = [name for name in node.inputs if name in self._handed or (name in clean and gets_through(name))]
        return through if through or own else list(clean)  # with neither, it takes two together, as in Inf * 0

    def _behind(self, names: list[str]) -> list[str]:
        found: dict[str, None] = {}
        pending = list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found[name] = None
                pending += self._handed.get(name, ())
        return [name for name in found if name not in self._handed]

    def _worst(self, names: list[str]) -> str | None:
        """A NaN before an Inf, one that the inputs decide before a constant, and then the earliest."""

        def rank(name: str) -> tuple[bool, bool, int]:
            node = self._graph.producers.get(name)
            return kinds[name] != NAN, self._is_constant(name), self._graph.order[node] if node else -1

        kinds = {name: kind for name in names if (kind := kind_in(self._look(name)[0]))}
        return min(kinds, key=rank, default=None)

    def _is_constant(self, name: str) -> bool:
        read = outside_inputs(self._graph.upstream([name])) if name in self._graph.producers else [name]
        return all(source in self._graph.weights and source not in self._graph.state for source in read)

    def _is_mask(self, start: NonfiniteStart) -> bool:
        info = start.node.info
        fills = (info.is_fill or info.fill_value is not None) and start.given is None
        return fills or self._is_constant(start.given or start.node.outputs[0])


def _without_nonfinite(tensor: torch.Tensor) -> torch.Tensor:
    """torch has few operators for the float8 types."""
    return (tensor.float() if tensor.itemsize == 1 else tensor).nan_to_num(1, 1, 1).to(tensor.dtype)
