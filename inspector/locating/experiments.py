"""Finds out by experiment which step of a toolchain is at fault, and which layer makes it fail.

It first cuts out the smallest part of the model that still shows the fault. It then runs that part on the toolchain up
to each of its steps, and turns the guilty step's passes off by halves.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from inspector.accuracy.judging.policy import Precision
from inspector.exceptions import InspectorError
from inspector.ir.experiment import Experiment
from inspector.ir.finding import FAILURE, Finding, Place
from inspector.ir.graph import ATEN, Graph, Node, Origin, enclosing, main_layer
from inspector.ir.part import Part
from inspector.ir.trace import Trace
from inspector.locating.budget import Budget, OutOfTimeError
from inspector.locating.halving import fewest
from inspector.locating.trials import Subject, Trial, tried
from inspector.models.model import Deployment
from inspector.replay.parts import RunValues
from inspector.targets.runner import Target
from inspector.targets.toolchain import Toolchain, ToolchainStep

# A fault may need its neighbours, as for a fusion or a layout. These are the layers taken along on each side.
_MARGINS = (0, 1, 3)
_CUTTING = "cutting out the smallest part that shows the fault"


@dataclass(frozen=True)
class _Sample:
    """Something small that may show a fault."""

    subject: Subject | None
    nodes: tuple[Node, ...] = ()
    module: Any = None  # with its call


class Experiments:
    def __init__(
        self,
        deployment: Deployment,
        toolchain: Toolchain | None,
        target: Target,
        whole: Subject,
        budget: Budget,
        precision: Precision,
    ) -> None:
        """`target` is the user's. If it wraps the toolchain, the wrapper may be at fault, and is left out."""
        self._deployment, self._whole, self._budget, self._precision = deployment, whole, budget, precision
        is_file = deployment.model is not None and deployment.model.graph.operators != ATEN
        self._steps = [] if toolchain is None else toolchain.for_files if is_file else toolchain.for_programs
        self._runtime = toolchain.runtime if toolchain else None
        self._is_built_in = hasattr(target, "toolchain")
        self._target = self._steps[-1].target if self._steps else target

    def explain_fault(self, stage: str, place: Place, trace: Trace) -> Experiment | None:
        """None if no part of the model shows it."""
        if not self._steps:
            return None
        for sample in self._samples(place, trace):
            if (trial := self._try(sample.subject, self._target, _CUTTING)).is_wrong:
                return self._with_step(Experiment(stage, place, run=trace.run), sample, trial)
        return None

    def explain_failure(self, failure: Finding, trace: Trace) -> Experiment | None:
        """Its place is that of the layer that the target fails on. None if no part of the model fails so."""
        trials: dict[Any, tuple[_Sample, Trial]] = {}

        def fails(key: Any, sample: _Sample) -> bool:
            trial = self._try(sample.subject, self._target, "narrowing the failure to a layer")
            trials[key] = sample, trial
            return trial.fails_as(failure.evidence)

        graph, values = trace.graph, RunValues(trace)

        def nodes_fail(nodes: list[Node]) -> bool:
            return fails(frozenset(nodes), _cut(graph, nodes, values))

        if self._fails_on_anything(failure):
            raise InspectorError(f"{failure.evidence}. It fails so on a single linear layer too, so check the target")
        layers = _layers(graph) if graph.has_dataflow else []
        if layers and nodes_fail(layers):
            needed = fewest(layers, nodes_fail)
            if frozenset(needed) in trials or nodes_fail(needed):
                sample, trial = trials[frozenset(needed)]
                place = Place.of(main_layer(needed) or needed[-1], [])
                return self._with_step(Experiment(FAILURE, place, run=trace.run), sample, trial)
        if (path := self._innermost("", trace.run, fails)) is not None:
            sample, trial = trials[path]
            place = Place(op=type(sample.module[0]).__name__, origin=Origin(path))
            return self._with_step(Experiment(FAILURE, place, run=trace.run), sample, trial)
        return None

    def _fails_on_anything(self, failure: Finding) -> bool:
        """Then it is the user's own target that is broken, and no layer."""
        if self._is_built_in or self._steps or not self._deployment.model:
            return False
        test, _ = self._deployment.model.layers([(torch.ones(4, 8), torch.ones(4, 8))])
        subject = Subject(test.with_taps(()).content, test.calls[0].arguments)
        return self._try(subject, self._target, "trying the target on one layer").fails_as(failure.evidence)

    def _innermost(self, path: str, run: int, fails: Any) -> str | None:
        """The smallest module within this one that fails by itself."""
        sample = self._module_sample(path, run)
        if sample is None:
            return None
        if not fails(path, sample):
            return None
        pending = [f"{path}.{name}".lstrip(".") for name, _ in sample.module[0].named_children()]
        found = (self._innermost(child, run, fails) for child in pending)
        return next((inner for inner in found if inner is not None), path)

    def _samples(self, place: Place, trace: Trace) -> Iterator[_Sample]:
        """From the smallest up to the whole model."""
        graph, values, seen = trace.graph, RunValues(trace), set[frozenset[Node]]()
        has_modules = self._deployment.submodule is not None
        observed = next((one for one in trace.observations if one.instruction == place.instruction), None)
        culprits = observed.nodes if observed and graph.has_dataflow and not trace.is_converted else ()
        for margin in _MARGINS[:-1] if has_modules else _MARGINS:
            nodes = _with_neighbours(graph, culprits, margin)
            if nodes and nodes not in seen:
                seen.add(nodes)
                yield _cut(graph, list(nodes), values)
        for path in reversed(enclosing(place.origin.module or "")) if has_modules else ():
            if sample := self._module_sample(path, trace.run):
                yield sample
        if self._is_built_in and (not has_modules or len(self._deployment.first.runs) > 1):
            yield _Sample(self._whole)

    def _module_sample(self, path: str, run: int) -> _Sample | None:
        called = self._deployment.submodule(path, run) if self._deployment.submodule else None
        return _Sample(Subject(called[0], called[1].tree), module=called) if called else None

    def _with_step(self, experiment: Experiment, sample: _Sample, faulty: Trial) -> Experiment:
        """If the budget ends on the way, it has what was found until then."""
        experiment = replace(
            experiment,
            nodes=tuple(node.name for node in sample.nodes),
            module=sample.module,
            runtime=self._runtime,
            tolerance=faulty.tolerance,
            failure=faulty.failure,
            cause=faulty.cause,
        )
        try:
            if step := self._guilty_step(sample, faulty):
                experiment = replace(experiment, step=step.name)
                if passes := self._guilty_passes(step, sample, faulty):
                    experiment = replace(experiment, step=f"{step.name}: {' and '.join(passes)}")
        except OutOfTimeError:
            pass
        return experiment

    def _guilty_step(self, sample: _Sample, faulty: Trial) -> ToolchainStep | None:
        """The first that has the fault, if the one before it is known to be without."""
        guilty, is_certain = self._steps[-1] if self._steps else None, True
        for step in reversed(self._steps[:-1]):
            trial = self._try(sample.subject, step.target, f"running the toolchain up to {step.name}")
            if trial.is_like(faulty):
                guilty, is_certain = step, True
            elif trial.is_cured_of(faulty):
                # A wrong result can be what a later step fails on, as an index that is out of range.
                return None if faulty.failure and trial.is_wrong else guilty
            elif faulty.failure:
                is_certain = False  # a step that fails in another way may only lack an operator
            else:
                return None
        return guilty if is_certain else None

    def _guilty_passes(self, step: ToolchainStep, sample: _Sample, faulty: Trial) -> list[str]:
        """The fewest whose removal cures it."""

        def cure(passes: list[str]) -> bool:
            assert step.without is not None
            work = f"turning off {len(passes)} of the passes of {step.name}"
            return self._try(sample.subject, step.without(passes), work).is_cured_of(faulty)

        passes = step.passes()
        return fewest(passes, cure) if passes and cure(passes) else []

    def _try(self, subject: Subject | None, target: Target, work: str) -> Trial:
        return tried(subject, target, self._budget, work, self._precision)


def _cut(graph: Graph, nodes: list[Node], values: RunValues) -> _Sample:
    return _Sample(Subject.of(Part.of(graph, nodes, values)), tuple(sorted(nodes, key=graph.order.__getitem__)))


def _layers(graph: Graph) -> list[Node]:
    return list(filter(partial(_can_be_chosen, graph), graph.nodes))


def _can_be_chosen(graph: Graph, node: Node) -> bool:
    """Weights, sizes and quantizers come along with the nodes that they are for."""
    tensors = [name for name in node.outputs if node.info.is_layer or (name in graph.specs and name in graph.needed)]
    return bool(tensors) and not graph.foldable.issuperset(tensors) and not node.info.quantizer_role


def _with_neighbours(graph: Graph, nodes: tuple[Node, ...], margin: int) -> frozenset[Node]:
    """A node that only moves or rounds values does not count towards the margin."""
    found = {node for node in nodes if _can_be_chosen(graph, node)}
    for steps in (lambda node: filter(None, map(graph.producers.get, node.inputs)), graph.users):
        pending, reached = [(node, margin) for node in nodes], set(nodes)
        while pending:
            node, left = pending.pop(0)
            for other in steps(node) if left else ():
                if other not in reached and not graph.foldable.issuperset(other.outputs):
                    reached.add(other)
                    pending.append((other, left - (not (other.info.only_moves or other.info.quantizer_role))))
        found.update(node for node in reached if _can_be_chosen(graph, node))
    return frozenset(found)
