"""Runs a model's program on a target, and gathers what comes back into a capture."""

import math
import random
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from inspector.backends.in_process import UNNAMED
from inspector.comparing.trees import to_tensor
from inspector.exceptions import InspectorError, option
from inspector.ir.finding import FAILURE, TIME_LIMIT, Finding, Place, not_compiled, raised
from inspector.ir.graph import Graph, Values, references
from inspector.ir.trace import StoredTensor
from inspector.models.model import Model, Program
from inspector.models.time_limit import TimeIsUp, time_limit
from inspector.numerics.metrics import identical
from inspector.numerics.names import dtype_name
from inspector.progress import progress
from inspector.render.text import reason
from inspector.runtimes.captures.capture import Capture, CapturedRun
from inspector.runtimes.captures.operator_times import OperatorTimes
from inspector.targets.runner import CompileError, Target, TargetError, compiled_by
from inspector.targets.toolchain import is_timing_operators

T = TypeVar("T")

TIMEOUT = 1200.0  # seconds. Lowering a model of a few hundred million weights takes minutes.


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    timeout: float = TIMEOUT  # for the target to take the model, and for each run
    pause: float = 0  # before each run

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise InspectorError(f"timeout is {self.timeout!r}; give seconds above 0, or math.inf for no limit")
        if not 0 <= self.pause < math.inf:
            raise InspectorError(f"pause is {self.pause}; give seconds from 0 up, such as 0.1")


@dataclass(frozen=True)
class Returned:
    """What one run on a target gave."""

    outputs: list[torch.Tensor]
    values: Values  # of the graph, besides its results
    nanoseconds: int
    unchecked: tuple[str, ...] = ()
    end: int = field(default_factory=time.perf_counter_ns)  # it is made as the run ends


def capture_with_taps(model: Model, target: Target, taps: Collection[str], pace: Pace) -> Capture:
    program = model.with_taps(taps)
    return capture_program(model, program, prepare(target, program.content, pace), pace)


def prepare(target: Target, content: Any, pace: Pace) -> Callable[..., Any]:
    """Returns the target's function. If the target hangs or fails, that is a function whose first run does."""
    try:
        with torch.no_grad(), own_random_state(), time_limit(pace.timeout):
            function = compiled_by(target, content)
    except TimeIsUp:
        return _out_of_time
    if not callable(function):
        raise InspectorError(
            f"the target returned a {type(function).__name__}; it must return a function of the inputs"
        )
    return function


def _out_of_time(*arguments: Any, **keywords: Any) -> Any:
    raise TimeIsUp


def capture_program(model: Model, program: Program, function: Callable[..., Any], pace: Pace) -> Capture:
    runs = attempt_runs(partial(_run_program, model, program, function), len(model.calls), pace)
    capture = capture_of(model, program.graph, str(getattr(function, "backend", UNNAMED.name)), runs)
    files = function.files() if hasattr(function, "files") else {}
    notes = (*capture.notes, *getattr(function, "notes", ()))
    capture = replace(capture, taps=len(program.taps), files=files, notes=notes)
    if is_timing_operators() and hasattr(function, "operator_times") and not any(run.failure for run in capture.runs):
        return replace(capture, times=_operator_times(model, function, pace))
    return capture


def _operator_times(model: Model, function: Any, pace: Pace) -> tuple[OperatorTimes, ...]:
    def run_again(twin: Callable[..., Any]) -> bool:
        """Returns whether all runs finished."""
        runs = attempt_runs(lambda run: model.calls[run].copy().of(twin), len(model.calls), pace)
        return not any(isinstance(run, Finding) for run in runs)

    times: OperatorTimes | None = function.operator_times(run_again)
    # A wrapper of the user's may have made runs of its own.
    return (times,) if times and len(times.lengths) == len(model.calls) else ()


def attempt_runs(run: Callable[[int], T], count: int, pace: Pace) -> list[T | Finding]:
    """Makes each run in turn. One that raises gives a finding. So does one that hangs, and it is the last."""
    results: list[T | Finding] = []
    with torch.no_grad(), own_random_state():
        for number in progress(range(count), "capturing", "run"):
            time.sleep(pace.pause)
            try:
                with time_limit(pace.timeout):
                    results.append(run(number))
            except TimeIsUp:
                evidence = f"the target gave no result in {pace.timeout:g} s, and was stopped"
                remedy = f"if it is only slow, give it longer with {option('timeout')}; else try the submodules in turn"
                return [*results[:number], Finding(FAILURE, Place(), TIME_LIMIT, evidence, remedy)]
            except InspectorError:
                raise
            except CompileError as error:
                return [not_compiled(reason(error))]
            except Exception as error:  # a runtime raises every kind
                results.append(raised(reason(error)))
    return results


@contextmanager
def own_random_state() -> Iterator[None]:
    """What is drawn within the block leaves the global generators as they were. So all forms of a model draw alike."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def capture_of(model: Model, graph: Graph, backend: str, runs: list[Returned | Finding]) -> Capture:
    captured = []
    for number, run in enumerate(runs):
        finished = CapturedRun(graph, failure=run) if isinstance(run, Finding) else captured_run(graph, run)
        captured.append(replace(finished, findings=model.findings.get(number, ())))
    tensors = model.tensors
    return Capture(backend, captured, lambda: tensors, is_converted=model.is_converted, notes=model.notes)


def captured_run(graph: Graph, returned: Returned) -> CapturedRun:
    outputs = [_stored(output) for output in returned.outputs]
    found = {name: _stored(value) for name, value in returned.values.items()}
    found |= reversed(list(zip(references(list(graph.results)), outputs, strict=True)))  # of two copies, the first
    values = {name: found[name] for node in graph.nodes for name in node.outputs if name in found}
    start = max(returned.end - returned.nanoseconds, 0)
    return CapturedRun(graph, values, outputs, returned.nanoseconds, unchecked=returned.unchecked, start=start)


def on_host(value: Any) -> torch.Tensor:
    """Returns a copy that nothing else can write to, of a tensor, an array or a number."""
    tensor = to_tensor(value, "a result")
    if tensor is None:
        raise InspectorError(f"a result is a {type(value).__name__}; the target must return tensors or arrays")
    return tensor.as_subclass(torch.Tensor).to("cpu", copy=True, memory_format=torch.contiguous_format)


def _stored(tensor: torch.Tensor) -> StoredTensor:
    return StoredTensor(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.clone)


def _run_program(model: Model, program: Program, function: Callable[..., Any], run: int) -> Returned:
    call = model.calls[run].copy()
    start = time.perf_counter_ns()
    returned = call.of(function)
    nanoseconds = getattr(function, "nanoseconds", None) or time.perf_counter_ns() - start
    results = [on_host(leaf) for leaf in tree_leaves(returned) if leaf is not None]

    graph = program.graph
    extra = len(results) - len(graph.results) - len(program.taps)
    if extra < 0:
        raise TargetError(
            f"the target returned {len(results)} tensors, and the program has {len(results) - extra} outputs",
            "Run the very program that it gets, and return all its outputs in order",
        )
    first_tap = extra + len(graph.results)
    taps = results[first_tap:]
    if program.restore:
        taps = [restore(tap) for restore, tap in zip(program.restore, taps, strict=True)]
    values = dict(zip(program.taps, taps, strict=True))

    # A runtime either writes to the caller's tensors, or returns what it wrote before its outputs.
    written, unchecked = model.written_inputs(call), []
    if written and extra == len(written):
        written = dict(zip(written, results, strict=False))
    for name, tensor in written.items():
        is_untouched = not extra and identical(tensor.cpu(), model.tensors.inputs[run][name])
        if is_untouched and not hasattr(function, "backend"):
            unchecked.append(f"the model writes to its input {name}, and the target neither does nor returns it")
        else:
            values[graph.writes[name]] = on_host(tensor)
    return Returned(results[extra:first_tap], values, nanoseconds, (*model.unchecked, *unchecked))
