"""What a model gave on a target, beside all that is needed to judge it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from inspector.io.source import Source
from inspector.ir.arithmetic import Arithmetic
from inspector.ir.experiment import Experiment
from inspector.ir.finding import Finding
from inspector.ir.graph import Graph, Values
from inspector.ir.language import Generated
from inspector.ir.trace import StoredTensor
from inspector.runtimes.captures.operator_times import OperatorTimes

METHOD = "forward"


@dataclass(frozen=True)
class CapturedRun:
    graph: Graph
    values: dict[str, StoredTensor] = field(default_factory=dict)  # the target's, by their names, in graph order
    outputs: list[StoredTensor] = field(default_factory=list)  # the target's too: the graph's results
    nanoseconds: int = 0
    failure: Finding | None = None  # why it did not finish
    # These three are as in a Trace.
    findings: tuple[Finding, ...] = ()
    unchecked: tuple[str, ...] = ()
    bounds: dict[str, float] = field(default_factory=dict)
    start: int = 0  # in nanoseconds, from any origin
    method: str = METHOD


@dataclass(frozen=True)
class ModelTensors:
    """The tensors that owe nothing to the target."""

    weights: Values
    inputs: list[Values]  # by run
    expected: list[list[Any]]  # by run, the outputs of the user's own model; empty if there was only a graph
    # By run, the outputs of the float model, if the target quantized it. `expected` may be a quantized model's.
    float_outputs: list[list[Any]] = field(default_factory=list)
    generated: dict[int, Generated] = field(default_factory=dict)  # by run, if those were made from a prompt
    method_weights: dict[str, Values] = field(default_factory=dict)  # of each method that does not use `weights`

    def weights_of(self, method: str) -> Values:
        return self.method_weights.get(method, self.weights)


@dataclass(frozen=True)
class Capture:
    backend: str
    runs: list[CapturedRun]
    tensors: Callable[[], ModelTensors]  # a saved capture reads them only when they are needed
    taps: int = 0
    is_converted: bool = False  # the graph is that of the user's model in another float type
    measured: Arithmetic | None = None  # the target's, in place of what its backend is known for
    notes: tuple[str, ...] = ()
    files: dict[str, Source] = field(default_factory=dict)  # the target's own, such as model.pte, by their names
    experiments: tuple[Experiment, ...] = ()  # that a search made to explain its findings
    times: tuple[OperatorTimes, ...] = ()  # one for each method, from runs with no taps
