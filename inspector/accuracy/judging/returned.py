"""Checks what a run returned, after its observed values have been judged."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from inspector.accuracy.judging.check import Check, Checked
from inspector.accuracy.judging.checker import Checker
from inspector.accuracy.judging.hypotheses import Hypotheses
from inspector.accuracy.judging.misshapen import MISSHAPEN, misshapen_check
from inspector.ir.finding import OUTPUT, Finding, Place
from inspector.ir.graph import HALF_TYPES, Node, Origin, Ref, Values, outside_inputs
from inspector.ir.trace import CPU, DELEGATE, INSIDE_DELEGATE, KERNEL, NO_NODE, Observation, StoredTensor, Trace, loaded
from inspector.ir.unknown import INPUT_UNKNOWN, Unknown
from inspector.numerics.layouts import shaped_like
from inspector.numerics.magnitudes import errors_of
from inspector.numerics.metrics import identical
from inspector.numerics.regions import scaled_error

_COPY_REMEDY = (
    "check how the target fills an output that no operator of its own computes: it may drop, reorder or reuse those. "
    "Meanwhile, return a .clone() of it"
)


class ReturnedOutputs:
    """An output is either computed from the last known values, or a copy of one, which must then be unchanged."""

    def __init__(self, trace: Trace, checker: Checker, hypotheses: Hypotheses, final: Values) -> None:
        """`final` is the end of the judge's replay."""
        self._trace, self._checker, self._hypotheses, self._final = trace, checker, hypotheses, final
        self._judged: Values = {}  # the first copies of the values that only the outputs show

    def checked(self) -> Iterator[tuple[Observation, Checked]]:
        """Leaves out the outputs that only repeat what has been judged already."""
        trace = self._trace
        for position, (result, output) in enumerate(zip(trace.graph.results, trace.outputs, strict=False)):
            if not (isinstance(result, Ref) and isinstance(output, StoredTensor)):
                continue
            observation = as_observation(trace, result.name, output)
            if trace.is_own:
                checked = self._check_own(observation, position)
            elif trace.graph.admits(result.name, output):
                checked = self._check_dumped(observation, position)
            else:
                checked = None
            if checked:
                yield observation, checked

    def _check_dumped(self, observation: Observation, position: int) -> Checked | None:
        name = observation.key[0]
        expected = self._final[name]
        actual = shaped_like(loaded(observation.tensor), expected)
        nodes = [] if name in self._checker.known else self._checker.nodes_behind(name)
        if isinstance(expected, Unknown) or not _are_free_views(self._trace, nodes):
            return self._checker.check(observation, actual, expected, self._final)
        if identical(actual, expected):
            return self._unchanged()
        sources = outside_inputs(nodes) if nodes else [name]
        blame_memory = self._hypotheses.stages.changed_before_return
        return self._changed(sources, lambda: blame_memory(self._trace, name, position, expected, actual))

    def _check_own(self, observation: Observation, position: int) -> Checked | None:
        trace, name, actual = self._trace, observation.key[0], loaded(observation.tensor)
        is_copy = name in self._checker.known or name in self._judged or name not in trace.graph.producers
        if not is_copy:
            checked = self._checker.check(observation, actual, self._final[name], self._final)
            is_usable = not checked.check.is_misshapen and self._final[name] is not MISSHAPEN
            self._judged[name] = actual if is_usable else MISSHAPEN
            return checked

        original = self._judged.get(name, self._final[name])
        if original is MISSHAPEN:
            return None
        if (name, 0) in trace.observed:  # for a tap on integers, the replay has our dequantization and not the target's
            original = trace.device(name, 0)
        place = _place_of_copy(trace, observation)
        misshapen = misshapen_check(trace, name, actual, original, place)
        if misshapen:
            return Checked(misshapen)
        if isinstance(original, Unknown):
            return Checked(Check(unknown=original))
        original = torch.as_tensor(original)
        actual = shaped_like(actual, original)
        if _is_faithful_copy(trace, name, actual, original):
            return self._unchanged()
        differing = errors_of(actual, original) > 0
        evidence = (
            f"output {position} should be a copy of {name}, and {int(differing.sum()):,} of its "
            f"{differing.numel():,} elements differ"
        )
        return self._changed([name], lambda: Finding(OUTPUT, place, "wrong values", evidence, _COPY_REMEDY))

    def _unchanged(self) -> Checked | None:
        """A faithful copy counts as checked only if the run has nothing else, as when the model returns its input."""
        return None if self._trace.observations else Checked(Check(0.0, 0.0, faulty=False))

    def _changed(self, sources: list[str], finding: Callable[[], Finding | None]) -> Checked | None:
        """The finding for a copy that differs from its sources, unless doubt about the inputs explains that."""
        reads = self._checker.placeholders_behind(sources)
        assumed = reads & self._trace.assumed
        if assumed:
            return Checked(Check(unknown=INPUT_UNKNOWN, reads=reads, refutes=assumed))
        misread = self._hypotheses.misread
        if misread and not reads.isdisjoint(misread.values):
            return None
        return Checked(Check(finding=finding()))


def as_observation(trace: Trace, name: str, tensor: StoredTensor | None) -> Observation:
    """A value that the run returned, as the output of the instruction that made it, or else of the last."""
    makers = [one for one in trace.observations if one.value == name and one.kind != INSIDE_DELEGATE]
    if makers:
        return replace(makers[-1], tensor=tensor, problem=None)
    last = max((one.instruction for one in trace.observations), default=0)
    node = trace.graph.producers.get(name)
    if node is None:
        return Observation(last, 0, 0, KERNEL, tensor, value=name)
    kernel = Observation(
        last, 0, node.outputs.index(name), KERNEL, tensor, node.op, CPU, node.origin, name, node, (node,)
    )
    if not trace.is_own:
        return kernel
    nodes = trace.graph.upstream([name], stop={value for value, _ in trace.observed})
    return replace(kernel, kind=DELEGATE, backend=trace.backends.get(node), nodes=tuple(nodes))


def _are_free_views(trace: Trace, nodes: list[Node]) -> bool:
    """Whether the runtime ran nothing for them, so that their result is the very memory of a logged value."""
    if not nodes:
        return True
    ran = {node for observation in trace.observations for node in observation.nodes}
    has_unknown_instruction = not ran or any(observation.problem == NO_NODE for observation in trace.observations)
    return not has_unknown_instruction and all(node.info.is_view and node not in ran for node in nodes)


def _is_faithful_copy(trace: Trace, name: str, actual: torch.Tensor, original: torch.Tensor) -> bool:
    """A target that computes in a narrow type may also hold its inputs and weights in that type."""
    if identical(actual, original):
        return True
    if name in trace.graph.producers:
        return False
    if name in trace.bounds:
        return scaled_error(actual, original) <= trace.bounds[name]
    is_narrow = any(arithmetic.narrow_type for arithmetic in trace.arithmetic.values())
    copies = (original.to(getattr(torch, dtype)).to(original.dtype) for dtype in HALF_TYPES)
    return is_narrow and original.is_floating_point() and any(identical(actual, copy) for copy in copies)


def _place_of_copy(trace: Trace, observation: Observation) -> Place:
    """The layer that made the original, the module that owns a weight, or the model itself for an input."""
    if observation.node:
        return Place.observed(observation)
    name = observation.key[0]
    keys = {given.name: given.key for given in trace.graph.placeholders}
    module = (keys.get(name) or "").rpartition(".")[0]
    return Place(node=name, origin=Origin(module))
