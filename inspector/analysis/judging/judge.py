"""The second replay: each result is judged, and then replaced by the device's, so no error travels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from inspector.analysis.evidence import INPUT_UNKNOWN, Collector, Evidence, Key
from inspector.analysis.judging import traits
from inspector.analysis.judging.narrow import judge_narrowed
from inspector.analysis.judging.policy import Policy
from inspector.analysis.judging.scene import Scene
from inspector.analysis.judging.verdict import Verdict, judge_output
from inspector.analysis.state import StateChain, common_buffers
from inspector.backends.registry import backend_for
from inspector.formats.graph import Node, outside_inputs
from inspector.mapping.links import CPU
from inspector.replay.interpreter import Unknown, Values, replay

Watcher = Callable[[Scene, Verdict], None]


@dataclass(frozen=True)
class Ruling:
    """What is kept of a verdict. With no verdict, `reason` says why."""

    introduced: float = math.nan
    allowed: float = math.nan
    faulty: bool | None = None
    reason: str | None = None
    narrowed: tuple[str, torch.dtype] | None = None  # a backend, and the narrower type that it was found to compute in
    reads: frozenset[str] = frozenset()  # the placeholders that reach it through unlogged values


@dataclass
class Judgement:
    rulings: dict[Key, Ruling] = field(default_factory=dict)
    refuted: set[str] = field(default_factory=set)  # assumed values that the device's results belie
    state: Values = field(default_factory=dict)  # the device's mutable buffers before the run


class Judge:
    def __init__(self, collector: Collector, policy: Policy, shared: frozenset[str] | None = None) -> None:
        plans = {identity.plan.graph: identity.plan.method for identity in collector.mapper.identities if identity.plan}
        backends = (delegate.backend for method in plans.values() for delegate in method.delegates.values())
        policy.check((node for graph in plans for node in graph.walk()), [CPU, *backends])
        self._collector, self._policy = collector, policy
        self.shared = _shared_buffers(collector, policy) if shared is None else shared
        self._state = StateChain(collector, self.judge, self.shared)
        self._refuted: dict[int, set[str]] = {}

    def judge(self, evidence: Evidence, watch: Watcher | None = None) -> Judgement:
        hearing = _Hearing(evidence, self._policy, watch)
        state = self._state.before(evidence)
        hearing.judgement.state = {name: evidence.given[name] for name in evidence.graph.state} | state
        final = replay(
            evidence.graph, evidence.given | state, hearing.visit, label=f"judging run {evidence.run.number}"
        )
        self._state.note(evidence, final)
        self._refuted[evidence.run.number] = hearing.judgement.refuted
        return hearing.judgement

    def refuted(self, evidence: Evidence) -> set[str]:
        if evidence.assumed and evidence.logged and evidence.run.number not in self._refuted:
            self.judge(self._collector.evidence(evidence.run))  # this evidence may have a variant of the graph
        return self._refuted.get(evidence.run.number, set())


def _shared_buffers(collector: Collector, policy: Policy) -> frozenset[str]:
    """Whether methods share their common buffers is up to the application, so no file says. The values do."""
    if not (common := common_buffers(collector)):
        return common
    judges = Judge(collector, policy, frozenset()), Judge(collector, policy, common)
    for run, identity in zip(collector.runs, collector.mapper.identities, strict=True):
        if identity.plan and run.values.start < run.values.stop:
            evidence = collector.evidence(run)
            apart, together = (
                sum(bool(one.faulty) for one in judge.judge(evidence).rulings.values()) for judge in judges
            )
            if apart != together:
                return common if together < apart else frozenset()
    return frozenset()


class _Hearing:
    def __init__(self, evidence: Evidence, policy: Policy, watch: Watcher | None) -> None:
        self.judgement = Judgement()
        self._evidence, self._policy, self._watch = evidence, policy, watch
        graph = evidence.graph
        self._backends = {node: link.backend for link in evidence.plan.links.values() for node in link.nodes}
        self._sizes = _logged_sizes(evidence) if evidence.assumed else {}
        self._known = {name for name, _ in evidence.logged} | set(self._sizes)
        self._known |= {name for node in graph.walk() if node.bodies for name in node.outputs}
        self._roundings: dict[Node, float] = {}
        # What control flow returns or is handed stands for all that the control flow reads.
        self._inherited = {
            name: outside_inputs(graph.upstream(node.outputs, stop=self._known))
            for node in graph.walk()
            if node.bodies
            for name in (*node.outputs, *(given.name for body in node.bodies for given in body.placeholders))
        }

    def visit(self, node: Node, iteration: int, values: Values) -> list[Any]:
        results = self._evidence.evaluate(node, values)
        if not isinstance(results[0], Unknown):
            precision = self._policy.precision(node, self._backends.get(node))
            self._roundings[node] = traits.own_rounding(node, values, results, precision)
        for index, name in enumerate(node.outputs):
            if name in self._sizes:
                results[index] = self._sizes[name]
            elif (actual := self._evidence.device(name, iteration)) is not None:
                self.judgement.rulings[name, iteration] = self._rule(name, iteration, actual, results[index], values)
                results[index] = actual
        return results

    def _rule(self, name: str, iteration: int, actual: torch.Tensor, expected: Any, values: Values) -> Ruling:
        evidence = self._evidence
        nodes = evidence.graph.upstream([name], stop=self._known)
        outside = outside_inputs(nodes)
        reads = frozenset(evidence.given.keys() & {*outside, *(x for y in outside for x in self._inherited.get(y, ()))})
        assumed = evidence.assumed & reads
        if isinstance(expected, Unknown) and not (assumed and expected.failed):
            self.judgement.refuted |= assumed if expected is INPUT_UNKNOWN else set()
            return Ruling(reason=expected.reason, reads=reads)
        verdict = scene = narrowed = None
        if torch.is_tensor(expected) and expected.shape == actual.shape:
            at_hand = {name: values[name] for name in outside if name in values}
            slot = evidence.logged[name, iteration]
            scene = Scene(evidence, slot, name, actual, expected, nodes, self._roundings, at_hand)
            bounds = (self._policy.allowed(node, self._backends.get(node)) for node in nodes)
            stated = max((bound for bound in bounds if bound is not None), default=None)
            verdict = judge_output(scene, stated)
            backend = self._backends.get(scene.node)
            if verdict.faulty and backend and stated is None and self._policy.precision(scene.node, backend) is None:
                verdict, dtype = judge_narrowed(scene, backend_for(backend).narrow_types) or (verdict, None)
                narrowed = (backend, dtype) if dtype else None
        if assumed and (verdict is None or verdict.faulty):
            self.judgement.refuted |= assumed
            return Ruling(reason=INPUT_UNKNOWN.reason, reads=reads)
        if verdict is None or scene is None:
            return Ruling(reason="the reference has another shape", reads=reads)
        if self._watch:
            self._watch(scene, verdict)
        return Ruling(verdict.introduced, verdict.allowed, verdict.faulty, narrowed=narrowed, reads=reads)


def _logged_sizes(evidence: Evidence) -> dict[str, int]:
    """The graph's symbolic sizes, as the shapes of the logged tensors give them."""
    graph = evidence.graph
    found: dict[int | str, int] = {}
    for (name, _), slot in evidence.logged.items():
        if slot.tensor:
            found.update(zip(graph.specs[name].shape, slot.tensor.shape, strict=False))
    return {name: found[text] for name, text in graph.sizes.items() if text in found and name in graph.producers}
