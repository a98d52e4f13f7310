"""The real float model behind a quantized or half-precision graph: where it is known from, and what it returns.

A float model that is rebuilt from the quantized graph inherits the quantizer's mistakes. This one owes nothing to it.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from inspector.accuracy.judging.masks import unmasked_error
from inspector.accuracy.run_results import RunResults
from inspector.accuracy.state import Checkpoints
from inspector.exceptions import InspectorError
from inspector.ir.graph import HALF_TYPES, Graph, Ref, Values
from inspector.ir.recording import Recording, StoredModel
from inspector.ir.trace import Trace, loaded
from inspector.ir.unknown import Unknown
from inspector.replay.in_place import replay_in_place
from inspector.replay.interpreter import evaluate, in_float32, replay, resolve

REBUILT, GIVEN, CAPTURED = "rebuilt", "given", "captured"  # where a float model is from, unless it is stored

_NOT_RETURNED = Unknown("the float model does not return it")

Memory = dict[object, Any]  # what a model keeps from one call to the next


class CannotRunError(Exception):
    """Its message says why a real model gives no outputs for a method."""


@dataclass(frozen=True)
class RealModel:
    source: str
    call: Callable[[Trace, Values, Memory], list[Any]]  # for a run's method, on inputs by the names in its graph
    stored: StoredModel | None = None  # if it is a graph, whose layers can be seen too
    takes_any_inputs: bool = True  # False if only its outputs for the recording's own runs were kept


@dataclass
class _Sequence:
    """A model's state after some runs."""

    runs: list[int] = field(default_factory=list)
    memory: Memory = field(default_factory=dict)


class RealFloat:
    """Runs the real float model of each method. A list of outputs has one for each of the method's results."""

    def __init__(self, results: RunResults, given: Callable[[Trace], RealModel | None] = lambda trace: None) -> None:
        """`given` returns the user's own model. Without one, the recording is searched."""
        self._results, self._recording, self._given = results, results.recording, given
        self._models: dict[str | None, RealModel | None] = {}
        self._sequences: dict[str | None, _Sequence] = {}
        self._order = Checkpoints(self._recording.runs, results.shared)  # nothing is saved, so it lists whole histories
        self.notes: list[str] = []

    def model(self, trace: Trace) -> RealModel | None:
        if trace.method not in self._models:
            self._models[trace.method] = self._given(trace) or _known_model(self._recording, trace)
        return self._models[trace.method]

    def of_run(self, run: int) -> list[Any] | None:
        """None unless the model is known, and so are the inputs of this run and of those whose state it starts from."""
        trace = self._recording.trace(run, tensors=False)
        if self.model(trace) is None:
            return None
        group, history = None if self._results.shared else trace.method, self._order.pending(run)
        sequence = self._sequences.pop(group, _Sequence())
        if sequence.runs != history[: len(sequence.runs)]:
            sequence = _Sequence()
        outputs = None
        for number in [*history[len(sequence.runs) :], run]:
            if (outputs := self._on_own_inputs(number, sequence.memory)) is None:
                return None
        sequence.runs = [*history, run] if trace.graph.state or self._results.shared else []
        self._sequences[group] = sequence
        return outputs

    def of_samples(self, samples: Iterable[tuple[Trace, Values]]) -> list[list[Any]] | None:
        """For each of these inputs in turn, from a fresh state."""
        memory, found = Memory(), []
        for trace, inputs in samples:
            if (outputs := self._outputs(trace, inputs, memory)) is None:
                return None
            found.append(outputs)
        return found

    def device_loss(self, runs: Iterable[int]) -> float | None:
        """The largest relative error of an output of the device in these runs. None if no run can say."""
        errors = []
        for number in runs:
            run = self._recording.runs[number]
            if run.graph and run.complete and run.has_values and self._recording.has_tensors:
                expected = self.of_run(number)
                actual = self._recording.trace(number).outputs if expected else []
                if expected and len(actual) == len(expected):
                    errors.append(largest_error([loaded(output) for output in actual], expected))
        return max(errors, default=None)

    def _on_own_inputs(self, run: int, memory: Memory) -> list[Any] | None:
        has_tensors = self._recording.has_tensors and self._recording.runs[run].has_values
        trace = self._recording.trace(run, tensors=has_tensors)
        if self._results.refuted(trace):
            return None
        return self._outputs(trace, {name: trace.given[name] for name in trace.graph.inputs}, memory)

    def _outputs(self, trace: Trace, inputs: Values, memory: Memory) -> list[Any] | None:
        model = self.model(trace)
        if model is None or any(isinstance(value, Unknown) for value in inputs.values()):
            return None
        try:
            return _lined_up(trace.graph, model.call(trace, inputs, memory))
        except CannotRunError as error:
            self.notes.append(
                f"the real float model ({model.source}) cannot be the reference of {trace.method}, as {error}. "
                "One that is rebuilt from the graph stands in for it, unchecked"
            )
            return None


def largest_error(actual: list[Any], expected: list[Any]) -> float:
    """The largest relative error of an output. Integers, such as indices, count only if there are no others."""
    pairs = [pair for pair in zip(actual, expected, strict=True) if torch.is_tensor(pair[1])]
    floats = [pair for pair in pairs if pair[1].is_floating_point()]
    return max((unmasked_error(*pair) for pair in floats or pairs), default=0.0)


def stored_model(label: str, model: StoredModel) -> RealModel:
    return RealModel(f"stored as {label}", partial(_call_graph, model), model)


def _known_model(recording: Recording, trace: Trace) -> RealModel | None:
    graph = trace.graph
    if not graph.is_quantized and graph.dtypes.isdisjoint(HALF_TYPES):
        return None
    if recording.float_outputs(trace.run) is not None:
        return RealModel(CAPTURED, lambda run, *_: recording.float_outputs(run.run) or [], takes_any_inputs=False)
    labelled = {
        name.partition("/")[0]: model
        for name, model in recording.stored_models().items()
        if name.partition("/")[2] == trace.method
    }
    for label, model in (recording.earlier_models(trace.run) | labelled).items():
        with suppress(InspectorError):  # it cannot be read, and the check of the export says so
            if _is_float_form(model.graph(), graph):
                return stored_model(label, model)
    return None


def _is_float_form(candidate: Graph, graph: Graph) -> bool:
    """Whether it could be the model that the graph was quantized or narrowed from."""
    if candidate.is_quantized or not (graph.is_quantized or candidate.dtypes.isdisjoint(HALF_TYPES)):
        return False
    return _input_forms(candidate) == _input_forms(graph)


def _input_forms(graph: Graph) -> list[object]:
    """Float types count as one, and so do dynamic sizes."""
    specs = [graph.specs[name] for name in graph.inputs if name in graph.specs]
    return [
        ("float" in spec.dtype or spec.dtype, [size if isinstance(size, int) else None for size in spec.shape])
        for spec in specs
    ]


def _call_graph(model: StoredModel, trace: Trace, inputs: Values, memory: Memory) -> list[Any]:
    """The memory has the buffers by their keys."""
    try:
        graph, weights = model.graph(), model.weights()
    except InspectorError as error:
        raise CannotRunError(f"it cannot be read ({str(error).partition('; ')[0]})") from None
    if len(graph.inputs) != len(inputs):
        raise CannotRunError(f"it takes {len(graph.inputs)} inputs, and the method takes {len(inputs)}")
    changing_keys = {given.key for given in trace.graph.placeholders if given.name in trace.graph.state}
    buffers = {
        given.name: given.key
        for given in graph.placeholders
        if given.kind == "weight" and (given.key in changing_keys or given.key in memory or given.name in graph.state)
    }
    changing = {name: memory.get(key, weights[name]) for name, key in buffers.items()}
    changing |= {name: widened(inputs[ours]) for name, ours in zip(graph.inputs, trace.graph.inputs, strict=True)}
    if graph.dtypes.isdisjoint(HALF_TYPES):
        final = replay_in_place(graph, weights | changing, changing)
    else:
        final = replay(graph, weights | changing, in_float32(evaluate))
    memory.update({key: final[graph.state.get(name, name)] for name, key in buffers.items()})
    outputs = [resolve(result, final) for result in graph.results]
    if unknown := next((output for output in outputs if isinstance(output, Unknown)), None):
        raise CannotRunError(f"it cannot be replayed ({unknown.reason})")
    return outputs


def widened(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.dtype in (torch.float16, torch.bfloat16) else value


def _lined_up(graph: Graph, returned: list[Any]) -> list[Any]:
    """A method returns the inputs that it writes to first, and a model does not."""
    tensors = [value for value in returned if torch.is_tensor(value)]
    names = {at: result.name for at, result in enumerate(graph.results) if isinstance(result, Ref)}
    positions = [at for at, name in names.items() if name in graph.specs]
    written_inputs = len(graph.writes) - len(graph.state)
    if not tensors or not 0 <= len(positions) - len(tensors) <= written_inputs:
        raise CannotRunError(f"it returns {len(tensors)} tensors, and the method returns {len(positions)}")
    outputs: list[Any] = [_NOT_RETURNED if isinstance(result, Ref) else result for result in graph.results]
    for at, tensor in zip(positions[-len(tensors) :], tensors, strict=True):
        spec = graph.specs[names[at]]
        if not spec.admits(spec.dtype, tuple(tensor.shape)) or tensor.is_floating_point() != ("float" in spec.dtype):
            raise CannotRunError(f"it returns {tensor.dtype} of shape {list(tensor.shape)} where the method has {spec}")
        outputs[at] = tensor
    return outputs
