"""One capture of a search, and what it shows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import starmap
from typing import Any

import torch

from inspector.accuracy.diagnosis.explanation import Explanation
from inspector.accuracy.diagnosis.findings import Findings
from inspector.accuracy.judging.check import Check
from inspector.accuracy.judging.masks import MASK, unmasked_error
from inspector.accuracy.judging.policy import Allowed, Precision
from inspector.accuracy.stages.precision import most_rounding
from inspector.backends.in_process import ONNX_RUNTIME
from inspector.backends.registry import backend_for
from inspector.ir.arithmetic import Arithmetic, Basis
from inspector.ir.graph import HALF_TYPES, MOST_LAYERS, Graph, Node
from inspector.ir.trace import loaded
from inspector.numerics.magnitudes import errors_of, widened
from inspector.numerics.metrics import relative_error
from inspector.numerics.regions import regions
from inspector.runtimes.captures.capture import Capture
from inspector.runtimes.captures.recording import CaptureRecording
from inspector.session import Session

# An output that passes a bound this tight hides no fault that matters. Deep int8 and float16 models never do.
TIGHT = 1e-3
# A deep float32 model is allowed far more than it really rounds, which is about a tenth of this. Taps tell the rest.
_NEGLIGIBLE = 2e-6
# No arithmetic takes a layer farther than this: bfloat16 that is truncated at every turn makes about 0.01.
_COARSEST = 0.03
# Weights of 4 bits take every product about a tenth off.
_COARSEST_INTEGERS = 0.15
# A replay tells what a fault does to the outputs only roughly, as rounding and other faults have their say too.
_TELLING, _FAR_MORE = 0.01, 10


class Outcome(Enum):
    FOUND = auto()  # something is wrong on the target
    CLEAR = auto()  # all that it gave is sound
    UNJUDGED = auto()  # some of that could not be checked


@dataclass(frozen=True, eq=False)
class Step:
    """A whole deep model is slow to judge, so that waits until the search asks."""

    capture: Capture
    taps: frozenset[str]
    allowed: Allowed
    precision: Precision

    @cached_property
    def session(self) -> Session:
        return Session(CaptureRecording(self.capture))

    @cached_property
    def findings(self) -> Findings:
        return self.session.findings(*self._policy, searched=True)

    @property
    def failure(self) -> str | None:
        return next((run.failure.evidence for run in self.capture.runs if run.failure), None)

    @property
    def outcome(self) -> Outcome:
        """What was known before the target ran, such as a wrong export, is in every capture, and does not count."""
        if self.groups:
            return Outcome.FOUND
        known = sum(len(run.findings) for run in self.capture.runs)
        if len(self.findings.table) > known:
            return Outcome.FOUND
        is_checked = self.findings.checked and not self.findings.gaps
        return Outcome.CLEAR if is_checked else Outcome.UNJUDGED

    @cached_property
    def leaves_no_doubt(self) -> bool:
        """Whether it is clear by so tight a bound, and of so much, that no tap could show a fault."""
        saw_all_writes = all(write in run.values for run in self.capture.runs for write in run.graph.writes.values())
        if not saw_all_writes or self.has_a_stray_element:
            return False
        if self.outcome is not Outcome.CLEAR or len(self.findings.unchecked):
            return False
        if not all(check.introduced == 0 or check.allowed < TIGHT for check in self._checks()):
            return False
        has_error = any(check.introduced > _NEGLIGIBLE for check in self._checks())
        return not has_error and all(starmap(_is_negligibly_off, self._outputs))

    @cached_property
    def has_a_stray_element(self) -> bool:
        """Whether an element of an output is far from the model's, which a bound on the whole may miss."""
        return any(starmap(_has_a_stray_element, self._outputs))

    @cached_property
    def _outputs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The target's, each with the model's. There are none if the target is not meant to give those."""
        if self.capture.is_converted or any(run.findings for run in self.capture.runs):
            return []
        pairs = zip(
            (loaded(output) for run in self.capture.runs for output in run.outputs), self.expected_outputs, strict=False
        )
        return [(ours, own) for ours, own in pairs if torch.is_tensor(own) and ours.shape == own.shape and own.numel()]

    @cached_property
    def expected_outputs(self) -> list[Any]:
        """Of all runs: the user's model's if we have that, and else the replay's."""
        expected = self.capture.tensors().expected
        results, numbers = self.session.results(*self._policy), range(len(self.capture.runs))
        return [one for run in numbers for one in (expected[run] if expected else results.reference(run).outputs)]

    @property
    def widest_bound(self) -> float:
        """The most that any of its outputs may be off."""
        if self.capture.is_converted:
            return most_rounding(one.dtype for run in self.capture.runs for one in run.outputs) / 10
        return max((check.allowed for check in self._checks() if math.isfinite(check.allowed)), default=0.0)

    @property
    def arithmetic(self) -> Arithmetic:
        return self.capture.measured or backend_for(self.capture.backend).arithmetic

    @property
    def turns_on_arithmetic(self) -> bool:
        """Whether a verdict could change if the target's arithmetic were measured."""
        graph = self.capture.runs[0].graph
        is_narrow = self.arithmetic.narrow_type or not graph.dtypes.isdisjoint(HALF_TYPES)
        may_quantize = self.capture.backend == ONNX_RUNTIME.name and not graph.is_quantized  # a wrapper of it may
        if self.arithmetic.basis is Basis.STATED or not (is_narrow or may_quantize) or not graph.has_dataflow:
            return False
        checks = self._checks()
        has_small_fault = any(check.faulty and 0 < check.introduced < _COARSEST for check in checks)
        has_many_faults = sum(bool(check.faulty) and check.introduced < _COARSEST_INTEGERS for check in checks) > 1
        return has_small_fault or has_many_faults or any(check.took_liberties for check in checks)

    @property
    def has_exact_products(self) -> bool:
        """Whether most of its products, the first thing to be narrowed, have the full precision of their types."""
        products = []
        for run, explanation in self._explanations.items():
            observed = self.session.recording.trace(run).observed
            products += [
                check.faulty is False and not check.took_liberties
                for key, check in explanation.checks.items()
                if any(node.info.is_product for node in observed[key].nodes)
            ]
        return 2 * sum(products) >= len(products) > 0

    @property
    def has_quantized_results(self) -> bool:
        """Whether most of its products' results take only 256 evenly spaced values, which no float kernel's do."""
        run = self.capture.runs[0]
        products = (
            one
            for one in self.session.recording.trace(0).observations
            if any(node.info.is_product for node in one.nodes)
        )
        on_grid = [_is_on_a_grid(loaded(one.tensor)) for one in products] if not run.graph.is_quantized else []
        return 2 * sum(on_grid) >= len(on_grid) > 0

    @cached_property
    def groups(self) -> list["Group"]:
        """The places of its wrong results, earliest first."""
        groups = {}
        for run, explanation in self._explanations.items():
            observed = self.session.recording.trace(run).observed
            for key, check in explanation.checks.items():
                if check.faulty or check.is_misshapen:
                    nodes = observed[key].nodes
                    values = frozenset(name for node in nodes for name in node.outputs)
                    groups[values] = Group(values, _layer_count(self.capture.runs[run].graph, nodes))
        return list(groups.values())

    def faults_absent_from(self, plain: "Step") -> set[str]:
        """Its wrong values that would spoil the outputs far more than those of the plain run are off.

        A value of another type or shape is among them if the plain run is sound.
        """
        explanations, change = self.session.explanations(*self._policy), self.distance_from(plain)
        absent = set()
        for run, explanation in self._explanations.items():
            misshapen = {name for (name, _), check in explanation.checks.items() if check.is_misshapen}
            if misshapen and plain.outcome is Outcome.CLEAR:
                absent |= misshapen
            for name, impact in explanations.impacts(run).items():
                if impact.effect > _TELLING and explanation.checks.get((name, 0), Check()).faulty:
                    # Where taps change nothing, this run's error is the plain run's, and saves a replay.
                    error = impact.error + change if change <= TIGHT else plain.output_error
                    # Garbage has another size in each run, so all that spoils an output counts alike.
                    absent |= {name} if min(impact.effect, 1) > _FAR_MORE * error else set()
        return absent

    @cached_property
    def output_error(self) -> float:
        """The largest of its outputs' relative errors. NaN if those are not known."""
        return max(starmap(relative_error, self._outputs), default=math.nan)

    def distance_from(self, other: "Step") -> float:
        """How far the model's own outputs are from those of the other capture."""
        ours, theirs = (
            [loaded(output) for run in step.capture.runs for output in run.outputs] for step in (self, other)
        )
        return max(map(unmasked_error, ours, theirs), default=0.0)

    @property
    def _policy(self) -> tuple[Allowed, Precision]:
        return self.allowed, self.precision

    @cached_property
    def _explanations(self) -> dict[int, Explanation]:
        """By run. They cost less than the findings, which also measure each fault's impact."""
        explanations = self.session.explanations(*self._policy)
        return {run.number: explanations.of(run.number) for run in self.session.recording.runs if run.has_values}

    def _checks(self) -> list[Check]:
        return [check for explanation in self._explanations.values() for check in explanation.checks.values()]


def _layer_count(graph: Graph, nodes: Iterable[Node]) -> int:
    """Of modules, or of nodes where each is a layer to the user."""
    own = [node for node in nodes if not node.info.quantizer_role]
    modules = {node.origin.module for node in own if not node.info.is_layer} - {None}
    return len(modules) + sum(node.info.is_layer and node.outputs[0] in graph.specs for node in own)


def _is_on_a_grid(tensor: torch.Tensor) -> bool:
    if len(torch.unique(tensor.flatten()[:1024].double())) > 256:  # which spares sorting all of them
        return False
    values = torch.unique(tensor.double())
    if not (tensor.dtype == torch.float32 and 16 <= len(values) <= 256):
        return False
    steps = (values - values[0]) / values.diff().min()
    return bool(steps[-1] < 256 and ((steps - steps.round()).abs() < 0.05).all())


def _is_negligibly_off(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return all(region.error(actual, expected) <= _NEGLIGIBLE for region in regions(expected))


def _has_a_stray_element(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Each element is held to its own size, or to that of the smallest tenth of them if it is smaller."""
    sizes = widened(expected).abs().nan_to_num(0, 0, 0)
    ordinary = sizes[(sizes > 0) & ~(widened(expected) < MASK)]
    small = ordinary.kthvalue(len(ordinary) // 10 + 1).values if len(ordinary) else 0
    return bool((errors_of(actual, expected) > TIGHT * (sizes + small)).any())


@dataclass(frozen=True)
class Group:
    """The nodes between some taps and a wrong one."""

    values: frozenset[str]
    layers: int  # how many they make up

    @property
    def is_pinned(self) -> bool:
        return self.layers <= MOST_LAYERS
