"""The reference: the graph replayed from the model's inputs, so that errors accumulate as they do on the device."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from inspector.accuracy.state import State
from inspector.ir.graph import INPUT_UNKNOWN, Unknown
from inspector.ir.trace import Trace, ValueKey
from inspector.replay.interpreter import Replay, evaluator, resolve


class Reference:
    """Iterating over it gives each value of the replay. After that, it has its results and its state.

    Where an operator cannot be replayed, the replay goes on from the device's value.
    """

    def __init__(self, trace: Trace, state: State, refuted: frozenset[str] = frozenset()) -> None:
        """`refuted` are the assumed inputs and buffers that the device is known not to have had."""
        self.trace, self._state, self._refuted = trace, state, refuted
        self.start = trace.given | state.of(trace) | dict.fromkeys(refuted, INPUT_UNKNOWN)
        self._replay = Replay(
            trace.graph, self.start, evaluator(trace.replacements), label=f"replaying run {trace.run}"
        )
        self.planted: dict[ValueKey, Any] = {}  # a value that is put here as it is yielded takes that one's place

    def __iter__(self) -> Iterator[tuple[ValueKey, Any]]:
        for computed in self._replay:
            input_is_unknown = any(computed.at_hand.get(name) is INPUT_UNKNOWN for name in computed.node.inputs)
            for name in computed.results:
                key, value = (name, computed.iteration), INPUT_UNKNOWN if input_is_unknown else computed.results[name]
                yield key, value
                if isinstance(value, Unknown) and value is not INPUT_UNKNOWN:
                    device = self.trace.device(*key)
                    value = value if device is None else device
                computed.results[name] = self.planted.pop(key, value)

    def again(self) -> "Reference":
        return Reference(self.trace, self._state, self._refuted)

    def finish(self) -> "Reference":
        deque(self, maxlen=0)
        return self

    def results(self) -> list[Any]:
        return [resolve(result, self._replay.final) for result in self.trace.graph.results]

    def state_after(self) -> State:
        return self._state.after(self.trace, self._replay.final)
