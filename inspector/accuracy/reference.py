"""The reference: the graph replayed from the model's inputs, so that errors accumulate as they do on the device."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from inspector.accuracy.state import State
from inspector.ir.graph import Values, references
from inspector.ir.trace import Trace, ValueKey
from inspector.ir.unknown import INPUT_UNKNOWN, Unknown
from inspector.replay.interpreter import Computed, in_float32, replay, resolve


@dataclass(frozen=True)
class ReferenceSetup:
    """What a reference is replayed from."""

    trace: Trace
    state: State
    refuted: frozenset[str] = frozenset()  # the assumed inputs and buffers that the device is known not to have had
    widened: bool = False  # float32 takes the place of float16 and bfloat16

    @cached_property
    def start(self) -> Values:
        return self.trace.given | self.state.of(self.trace) | dict.fromkeys(self.refuted, INPUT_UNKNOWN)


@dataclass(frozen=True)
class ReferenceValue:
    """One value of the reference, as the replay passes it."""

    key: ValueKey
    value: Any
    lender_of: Callable[[Iterable[str]], str | None]  # as `Reference.lenders`, for any of the values so far


@dataclass(frozen=True)
class Reference:
    setup: ReferenceSetup
    outputs: list[Any]
    lenders: list[str | None]  # for each output, the operator whose result on the device it follows from, if any
    state: State  # after the run


OnValue = Callable[[ReferenceValue], None]
Alter = Callable[[ValueKey, Any], Any]


def replay_reference(setup: ReferenceSetup, on_value: OnValue | None = None, alter: Alter | None = None) -> Reference:
    """Replays a run from the model's inputs. Where an operator cannot be replayed, it borrows the device's result.

    `on_value` sees each value. `alter` is given each too, and returns the one to go on from.
    """
    trace, visitor = setup.trace, _Visitor(setup, on_value, alter)
    oracle = in_float32(trace.oracle) if setup.widened else trace.oracle
    final = replay(trace.graph, setup.start, oracle, on_node=visitor.visit, label=f"replaying run {trace.run}")
    return Reference(
        setup,
        outputs=[resolve(result, final) for result in trace.graph.results],
        lenders=[visitor.lender_of(references(result)) for result in trace.graph.results],
        state=replace(setup.state.after(trace, final), borrowed=visitor.lender_of(trace.graph.state.values())),
    )


class _Visitor:
    """Passes each value to the callbacks, and tracks which follow from one of the device's."""

    def __init__(self, setup: ReferenceSetup, on_value: OnValue | None, alter: Alter | None) -> None:
        self._setup, self._trace, self._on_value, self._alter = setup, setup.trace, on_value, alter
        self._lenders: dict[str, str] = {}  # by value
        if setup.state.borrowed:
            self._lenders = dict.fromkeys(setup.trace.graph.state, setup.state.borrowed)

    def visit(self, computed: Computed) -> Values:
        results = computed.results
        if computed.reads(INPUT_UNKNOWN):
            results = dict.fromkeys(results, INPUT_UNKNOWN)
        lender = self.lender_of(computed.node.inputs)
        if lender:
            self._lenders.update(dict.fromkeys(results, lender))
        return {name: self._pass_on(computed, name, value) for name, value in results.items()}

    def lender_of(self, names: Iterable[str]) -> str | None:
        if not self._lenders:
            return None
        for name in names:
            if name in self._lenders:
                return self._lenders[name]
            if self._is_handed_on(name):
                return next(iter(self._lenders.values()))
        return None

    def _is_handed_on(self, name: str) -> bool:
        """Whether a branch or a loop takes or returns it. Loans are not followed through those."""
        maker = self._trace.graph.producers.get(name)
        return bool(maker.bodies) if maker else name not in self._setup.start

    def _pass_on(self, computed: Computed, name: str, value: Any) -> Any:
        key = name, computed.iteration
        if self._on_value:
            self._on_value(ReferenceValue(key, value, self.lender_of))
        if isinstance(value, Unknown) and value is not INPUT_UNKNOWN:
            device = self._trace.device(*key)
            if device is not None and not self._trace.contradicts_graph(name, device):
                value, self._lenders[name] = device, computed.node.op
        return self._alter(key, value) if self._alter else value
