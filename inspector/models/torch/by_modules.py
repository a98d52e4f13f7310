"""Captures a module with no export. Its graph only lists the tensors that pass between its submodules.

Each node stands for the code that one module ran since the last such tensor, and has the user's model's result for it.
"""

import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from inspector.accuracy.judging.bounds import safety_factor
from inspector.accuracy.judging.masks import unmasked_error
from inspector.accuracy.judging.rounding import operator_error
from inspector.accuracy.stages.precision import most_rounding
from inspector.backends.registry import backend_for
from inspector.comparing.transfers import synchronize, tensors_in
from inspector.ir.finding import Finding
from inspector.ir.graph import Graph, Node, Origin, Placeholder, Ref, TensorSpec, Values
from inspector.models.running import Pace, Returned, attempt_runs, captured_run, on_host, own_random_state, prepare
from inspector.models.torch.copying import copy_module
from inspector.models.torch.eager import EagerModel, results_of
from inspector.models.torch.passages import Passages, run_ends, watch, watchable
from inspector.models.torch.recomputing import Expected, Noise, Recomputation, Role
from inspector.numerics.magnitudes import is_inexact
from inspector.numerics.metrics import identical, relative_error
from inspector.numerics.names import dtype_name
from inspector.runtimes.captures.capture import Capture, CapturedRun, ModelTensors
from inspector.targets.calls import Call
from inspector.targets.on_torch import TorchTarget, moved

_NOISY_RUNS = 3

_RANDOM = "it follows from random numbers, which the target draws in its own way"
_NEAR_TIE = "rounding can decide it either way"
_SENSITIVE = "the model's own rounding can move it as far as the target did"
_MISSHAPEN = "it follows from a result of the wrong shape or type"
_UNREACHED = "the model cannot go on from the target's values"


@dataclass(frozen=True)
class ModuleOnTarget:
    eager: EagerModel
    module: torch.nn.Module  # in the target's type, as the calls are
    calls: list[Call]
    target: TorchTarget
    pace: Pace
    is_converted: bool

    def call(self, run: int) -> Call:
        """Returns a copy of a run's call, on the target's device."""
        return moved(self.calls[run].copy(), self.target.device, None)


@dataclass(frozen=True)
class _Seen:
    """One run on the target."""

    tensors: dict[str, torch.Tensor]
    outputs: list[str]
    nanoseconds: int


def finer_captures(subject: ModuleOnTarget) -> Iterator[Capture]:
    """Watches every module, and then ever fewer levels, since a compiler cannot fuse across a watched module."""
    paths = watchable(subject.eager)
    for depth in sorted({path.count(".") for path in paths}, reverse=True):
        yield capture_modules(subject, [path for path in paths if path.count(".") <= depth])


def capture_modules(subject: ModuleOnTarget, paths: Collection[str]) -> Capture:
    """With no `paths` it is the plain run."""
    eager, seen = subject.eager, _run_on_target(subject, paths)
    narrow = _narrow_type(subject)
    recomputations = [Recomputation(eager, paths)]
    recomputations += [Recomputation(eager, paths, Noise(narrow, seed)) for seed in range(_NOISY_RUNS)]
    runs, recorded = [], Values()
    inputs = [{f"input{at}": on_host(one) for at, one in enumerate(tensors_in(call.tree))} for call in subject.calls]
    for run, found in enumerate(seen):
        listing = _Listing(run, inputs[run], subject.is_converted, narrow)
        if isinstance(found, Finding):
            runs.append(CapturedRun(listing.graph([]), failure=found))
            continue
        expected, *noisy = (_recomputed(one, eager.calls[run], found) for one in recomputations)
        runs.append(listing.run(found, expected, noisy))
        recorded |= listing.recorded
    tensors = ModelTensors(recorded, inputs, eager.outputs)
    backend = subject.target.backend
    return Capture(backend, runs, lambda: tensors, len(paths), subject.is_converted)


def checked_results(function: Any, call: Call, expected: list[torch.Tensor]) -> tuple[list[Any], int]:
    """Makes the call, and returns its results and its nanoseconds."""
    start = time.perf_counter_ns()
    results = results_of(function, call)
    synchronize(results)
    nanoseconds = time.perf_counter_ns() - start
    if len(results) != len(expected):
        raise ValueError(f"it returned {len(results)} results, where the model returns {len(expected)}")
    return results, nanoseconds


def _run_on_target(subject: ModuleOnTarget, paths: Collection[str]) -> list[_Seen | Finding]:
    module = copy_module(subject.module)
    passed: list[tuple[str, bool, list[torch.Tensor]]] = []
    watch(module, paths, lambda path, leaves, tensors: passed.append((path, leaves, [one.clone() for one in tensors])))
    function = prepare(subject.target.function_of, module, subject.pace)

    def run(number: int) -> _Seen:
        passed.clear()
        call, passages, tensors = subject.call(number), Passages(), Values()
        arguments = tensors_in(call.tree)
        results, nanoseconds = checked_results(function, call, subject.eager.outputs[number])
        for path, is_leaving, values in passed:
            names = passages.next(path, is_leaving)[0].names(len(values))
            tensors |= dict(zip(names, map(on_host, values), strict=True))
        ends = {name: on_host(value) for name, (_, value) in run_ends(results, arguments, module).items()}
        return _Seen(tensors | ends, list(ends)[: len(results)], nanoseconds)

    return attempt_runs(run, len(subject.calls), subject.pace)


def _recomputed(recomputation: Recomputation, call: Call, seen: _Seen) -> dict[str, Expected]:
    with own_random_state():
        return recomputation.run(call, seen.tensors)


def _narrow_type(subject: ModuleOnTarget) -> torch.dtype | None:
    """The type that the target rounds to, where that is not the model's."""
    name = backend_for(subject.target.backend).arithmetic.narrow_type
    return getattr(torch, name) if name else subject.target.dtype


class _Listing:
    """Builds one run's graph."""

    def __init__(self, run: int, inputs: Values, is_converted: bool, narrow: torch.dtype | None) -> None:
        self._run, self._is_converted, self._narrow = run, is_converted, narrow
        self.recorded: Values = {}
        self._placeholders = [Placeholder(name, "input") for name in inputs]
        self._specs = {name: _spec(tensor) for name, tensor in inputs.items()}
        self._nodes: list[Node] = []
        self._bounds: dict[str, float] = {}
        self._is_misshapen = False

    def run(self, seen: _Seen, expected: dict[str, Expected], noisy: list[dict[str, Expected]]) -> CapturedRun:
        for name in dict.fromkeys([*expected, *seen.outputs]):
            actual = seen.tensors[name]
            if name not in expected:
                self._add_unknown(name, actual, Origin(""), "Module", _UNREACHED)
            elif not _is_handed_on(actual, expected[name]):
                self._add(name, actual, expected[name], [one[name].tensor for one in noisy if name in one])
        values = {node.name: seen.tensors[node.name] for node in self._nodes}
        returned = Returned([values[name] for name in seen.outputs], values, seen.nanoseconds)
        return replace(captured_run(self.graph(seen.outputs), returned), bounds=self._bounds)

    def graph(self, outputs: list[str]) -> Graph:
        results = tuple(map(Ref, outputs))
        return Graph(tuple(self._placeholders), tuple(self._nodes), results, self._specs, has_dataflow=False)

    def _add(self, name: str, actual: torch.Tensor, expected: Expected, noisy: list[torch.Tensor]) -> None:
        tensor = expected.tensor
        are_floats = tensor.is_floating_point() and actual.is_floating_point()
        dtype = actual.dtype if self._is_converted and are_floats else tensor.dtype
        bound, reach = self._bounds_of(tensor, dtype, noisy)
        has_its_form = (actual.shape, actual.dtype) == (tensor.shape, dtype)
        error = unmasked_error(actual, tensor)
        is_off = has_its_form and error > bound
        if self._is_misshapen:
            self._add_unknown(name, actual, expected.origin, expected.kind, _MISSHAPEN)
        elif is_off and expected.is_random:
            self._add_unknown(name, actual, expected.origin, expected.kind, _RANDOM)
        elif is_off and not is_inexact(tensor) and not all(identical(one, tensor) for one in noisy):
            self._add_unknown(name, actual, expected.origin, expected.kind, _NEAR_TIE)
        elif is_off and error <= reach and not self._is_converted:
            self._add_unknown(name, actual, expected.origin, expected.kind, _SENSITIVE)
        else:
            recorded = self._add_node(
                name, TensorSpec(dtype_name(dtype), tuple(tensor.shape)), expected.origin, expected.kind
            )
            self.recorded[recorded], self._bounds[name] = tensor, bound
            self._is_misshapen = not has_its_form

    def _add_unknown(self, name: str, actual: torch.Tensor, origin: Origin, kind: str, reason: str) -> None:
        self._add_node(name, _spec(actual), origin, kind, reason)

    def _add_node(self, name: str, spec: TensorSpec, origin: Origin, kind: str, reason: str | None = None) -> str:
        """Returns the name of the tensor that the node stands for."""
        recorded = f"{name} in run {self._run}"
        self._placeholders.append(Placeholder(recorded, "opaque", reason))
        self._nodes.append(Node(name, kind, (("self", Ref(recorded)),), (name,), origin=origin, implicit=True))
        self._specs[name] = spec
        return recorded

    def _bounds_of(self, expected: torch.Tensor, dtype: torch.dtype, noisy: list[torch.Tensor]) -> tuple[float, float]:
        """Returns the allowed error, and how far noise of the size of rounding can move the tensor.

        They are the same, unless that is so far that a result would pass for wrong.
        """
        if not is_inexact(expected):
            return 0.0, 0.0
        types = [dtype.to_real(), expected.dtype.to_real(), *filter(None, [self._narrow])]
        errors = [unmasked_error(one, expected) for one in noisy]
        moved = max((error for error in errors if math.isfinite(error)), default=0.0)
        reach = safety_factor(expected.numel()) * (moved + max(map(operator_error, types)))
        return min(reach, most_rounding(map(dtype_name, types))), reach


def _is_handed_on(actual: torch.Tensor, expected: Expected) -> bool:
    """Whether an input or a buffer is just what it was when it was last seen, which leaves nothing to judge."""
    tensor = expected.tensor
    if expected.role is Role.RETURNED or actual.is_floating_point() != tensor.is_floating_point():
        return False
    # A buffer that does not fit the target's type may do no harm. If it does, that shows where it is read.
    fits = expected.role is Role.KEPT or relative_error(actual, tensor) <= operator_error(torch.bfloat16)
    return fits and identical(actual, tensor.to(actual.dtype))


def _spec(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(dtype_name(tensor.dtype), tuple(tensor.shape))
