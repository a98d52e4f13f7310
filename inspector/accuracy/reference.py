"""The reference: the graph replayed from the model's inputs, so that errors accumulate as they do on the device."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from inspector.accuracy.state import State
from inspector.ir.graph import INPUT_UNKNOWN, Unknown
from inspector.ir.trace import Trace, ValueKey
from inspector.replay.interpreter import Replay, evaluator, in_float32, resolve


class Reference:
    """Iterating over it gives each value of the replay. After that, it has its results and its state.

    Where an operator cannot be replayed, the replay goes on from the device's value.
    """

    def __init__(
        self, trace: Trace, state: State, refuted: frozenset[str] = frozenset(), widened: bool = False
    ) -> None:
        """`refuted` are the assumed inputs and buffers that the device is known not to have had. A `widened` replay
        has float32 in place of float16 and bfloat16."""
        self.trace, self._state, self._refuted, self._widened = trace, state, refuted, widened
        self.start = trace.given | state.of(trace) | dict.fromkeys(refuted, INPUT_UNKNOWN)
        evaluate = in_float32(evaluator(trace.replacements)) if widened else evaluator(trace.replacements)
        self._replay = Replay(trace.graph, self.start, evaluate, label=f"replaying run {trace.run}")
        # Each value that follows from one of the device's, with the operator that could not be replayed.
        self.borrowed: dict[str, str] = dict.fromkeys(trace.graph.state, state.borrowed) if state.borrowed else {}
        self.planted: dict[ValueKey, Any] = {}  # a value that is put here as it is yielded takes that one's place

    def __iter__(self) -> Iterator[tuple[ValueKey, Any]]:
        for computed in self._replay:
            input_is_unknown = any(computed.at_hand.get(name) is INPUT_UNKNOWN for name in computed.node.inputs)
            if lender := self.lender(computed.node.inputs):
                self.borrowed.update(dict.fromkeys(computed.results, lender))
            for name in computed.results:
                key, value = (name, computed.iteration), INPUT_UNKNOWN if input_is_unknown else computed.results[name]
                yield key, value
                if isinstance(value, Unknown) and value is not INPUT_UNKNOWN:
                    device = self.trace.device(*key)
                    if device is not None:
                        value, self.borrowed[name] = device, computed.node.op
                computed.results[name] = self.planted.pop(key, value)

    def lender(self, names: Iterable[str]) -> str | None:
        """The operator whose result on the device one of these values follows from, if one does."""
        graph = self.trace.graph
        for name in names if self.borrowed else ():
            maker = graph.producers.get(name)
            is_handed_on = bool(maker.bodies) if maker else name not in self.start  # by a branch or a loop
            if name in self.borrowed or is_handed_on:
                return self.borrowed.get(name) or next(iter(self.borrowed.values()))
        return None

    def again(self) -> "Reference":
        return Reference(self.trace, self._state, self._refuted, self._widened)

    def finish(self) -> "Reference":
        deque(self, maxlen=0)
        return self

    def results(self) -> list[Any]:
        return [resolve(result, self._replay.final) for result in self.trace.graph.results]

    def state_after(self) -> State:
        state = self._state.after(self.trace, self._replay.final)
        return replace(state, borrowed=self.lender(self.trace.graph.state.values()))
