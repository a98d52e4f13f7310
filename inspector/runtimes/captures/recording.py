"""A capture as a Recording. Each value that the target returned is an instruction, of the nodes that lead up to it."""

from __future__ import annotations

import io
import math
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import pandas as pd

from inspector.backends.backend import Backend
from inspector.backends.registry import backend_for
from inspector.exceptions import InspectorError
from inspector.io.extras import optional_module
from inspector.io.source import Source
from inspector.ir.graph import ATEN, TFLITE, Evaluate, Graph, Node, Values, main_layer
from inspector.ir.language import Generated
from inspector.ir.memory import MemoryPlan
from inspector.ir.recording import Recording, Run, Timings
from inspector.ir.trace import DELEGATE, Observation, Trace
from inspector.ir.units import Clock
from inspector.ir.unknown import Unknown
from inspector.runtimes.captures.capture import Capture, CapturedRun
from inspector.runtimes.captures.layout import PROGRAM
from inspector.runtimes.captures.operator_times import OperatorTimes
from inspector.runtimes.executorch.etdump.events import Events
from inspector.runtimes.executorch.etdump.reader import read_dump
from inspector.runtimes.executorch.listings import node_row, node_table
from inspector.runtimes.executorch.memory_plan import memory_plans
from inspector.runtimes.executorch.program.reader import Program
from inspector.runtimes.executorch.recording import Companions, ETDumpRecording

if TYPE_CHECKING:
    from inspector.ir.inputs import GivenInputs


@dataclass(frozen=True)
class SavedFiles:
    events: Events
    graph: Source
    companions: Companions
    clock: Clock


class CaptureRecording(Recording):
    expects_graph = True

    def __init__(self, capture: Capture, saved: SavedFiles | None = None) -> None:
        self._capture, self._saved = capture, saved
        super().__init__(_file_names(saved), saved.clock if saved else Clock("ns"))
        self.notes, self.experiments = capture.notes, capture.experiments
        self._traces = lru_cache(maxsize=2)(self._trace)

    has_graph = is_own = True

    @property
    def has_tensors(self) -> bool:
        return self._saved is None or self._saved.companions.buffer is not None

    @property
    def has_program(self) -> bool:
        return self._saved.companions.program is not None if self._saved else PROGRAM in self._capture.files

    @property
    def is_from_a_prompt(self) -> bool:
        return bool(self._capture.tensors().generated)

    @property
    def graph_name(self) -> str:
        return self._saved.graph.name if self._saved else self.name

    @cached_property
    def runs(self) -> list[Run]:
        backends = {run.graph: dict.fromkeys(run.graph.walk(), self._capture.backend) for run in self._capture.runs}
        return [
            Run(
                number=number,
                method=run.method,
                complete=not run.failure,
                ticks=math.nan if run.failure else run.nanoseconds,
                load_ticks=math.nan,
                instructions=0,  # that were timed
                tensors=len(run.values) + len(run.outputs),
                has_values=bool(run.values or run.outputs),
                test_case=number,
                resets_state=False,
                times_modules=False,
                graph=run.graph,
                backends=backends[run.graph],
                start=math.nan if run.failure else run.start,
                is_slowed_by_logging=bool(self._capture.taps) and not self._times_of(number),
            )
            for number, run in enumerate(self._capture.runs)
        ]

    def trace(self, run: int, *, graph: bool = True, tensors: bool = True) -> Trace:
        self.check_unchanged()
        if tensors:
            self._finished(run)
        return self._traces(self.checked_number(run), tensors)

    def check_unchanged(self) -> None:
        if self._saved:
            self._saved.graph.check_unchanged()

    def require_graph(self) -> None:
        """It always has one."""

    def sizes(self, run: int) -> dict[str, int]:
        captured = self._capture.runs[run]
        specs = captured.graph.specs
        if all(isinstance(size, int) for name in captured.graph.inputs if name in specs for size in specs[name].shape):
            return {}
        tensors = self._capture.tensors().inputs[run] | captured.values
        sizes = (zip(specs[name].shape, one.shape, strict=False) for name, one in tensors.items() if name in specs)
        return {text: size for pairs in sizes for text, size in pairs if isinstance(text, str)}

    @cached_property
    def inputs(self) -> GivenInputs:
        from inspector.ir.inputs import GivenInputs

        return GivenInputs(self._capture.tensors().inputs)

    def test_cases(self, run: int) -> tuple[list[Any], Values | None]:
        return self._capture.tensors().expected, None

    def float_outputs(self, run: int) -> list[Any] | None:
        tensors = self._capture.tensors()
        is_narrowed = self._capture.is_converted and not self._capture.runs[run].graph.is_quantized
        by_run = tensors.expected if is_narrowed else tensors.float_outputs
        return by_run[run] if run < len(by_run) else None

    def outputs(self, run: int) -> list[Any]:
        return [output.read() for output in self._finished(run).outputs]

    def values(self, instruction: int, run: int, iteration: int) -> list[Any]:
        values = list(self._finished(run).values.values())
        if iteration or not 0 <= instruction < len(values):
            missing = self.words.numbered(instruction)
            raise InspectorError(f"{self.name}: run {run} has no {missing}; errors() lists them")
        return [values[instruction].read()]

    def generated(self, run: int) -> Generated | None:
        return self._capture.tensors().generated.get(run)

    def nodes(self) -> pd.DataFrame:
        rows = []
        for method in dict.fromkeys(run.method for run in self._capture.runs):
            runs = [run for run in self._capture.runs if run.method == method]
            run = next((run for run in runs if not run.failure), runs[0])
            groups = reversed(list(enumerate(_groups(run))))
            places = {node: (instruction, self._capture.backend) for instruction, nodes in groups for node in nodes}
            rows += [node_row(method, run.graph, node, places) for node in run.graph.walk()]
        return node_table(rows)

    def memory_plans(self) -> list[MemoryPlan]:
        if not self.has_program:
            raise InspectorError(f"{self.name}: this needs the program, which only a capture on ExecuTorch has")
        if self._saved and (program := self._saved.companions.program):
            program.source.check_unchanged()
            return memory_plans(program, self._saved.companions.data(), {})
        data = [source for name, source in self._capture.files.items() if name.endswith(".ptd")]
        return memory_plans(Program(self._capture.files[PROGRAM]), data, {})

    def timings(self, runs: list[Run]) -> Timings:
        times = self._times_of(runs[0].number)
        return times.timings(runs) if times else self._dump.timings(runs)

    def _times_of(self, run: int) -> OperatorTimes | None:
        return next((times for times in self._capture.times if run in times.lengths), None)

    def events(self) -> pd.DataFrame:
        return self._dump.events()

    def allocations(self) -> pd.DataFrame:
        return self._dump.allocations()

    @cached_property
    def _dump(self) -> ETDumpRecording:
        """Its events, as they are or would be saved."""
        if self._saved:
            return ETDumpRecording(self._saved.events, Companions(), None, self.clock)
        from inspector.runtimes.captures.dumping import write_dump

        events = read_dump(Source.named(self.name, write_dump(self._capture, io.BytesIO())))
        return ETDumpRecording(events, Companions(), None, self.clock)

    def _finished(self, number: int) -> CapturedRun:
        run = self._capture.runs[self.checked_number(number)]
        if run.failure:
            raise InspectorError(f"{self.name}: run {number} has no tensors, as {run.failure.evidence}")
        return run

    def _trace(self, number: int, with_tensors: bool) -> Trace:
        capture, tensors = self._capture, self._capture.tensors()
        run, backend = capture.runs[number], backend_for(capture.backend)
        graph, inputs = run.graph, tensors.inputs[number]
        arithmetic = capture.measured or backend.arithmetic
        if capture.is_converted:  # what is still float32 in its graph is so on the target
            arithmetic = replace(arithmetic, narrow_type=None)
        follows_a_failure = any(earlier.failure for earlier in capture.runs[:number])
        oracle, borrowed = _oracle(graph, backend)
        return Trace(
            run=number,
            method=run.method,
            complete=not run.failure,
            graph=graph,
            given=_unknown_objects(graph) | tensors.weights_of(run.method) | inputs,
            assumed=frozenset(graph.state if follows_a_failure else ()),  # its buffers may be half written
            observations=_observations(run, capture.backend) if with_tensors else [],
            outputs=list(run.outputs),
            backends=dict(self.runs[number].backends),
            oracle=oracle,
            borrowed=borrowed,
            arithmetic={capture.backend: arithmetic},
            offered=inputs,
            is_own=True,
            is_converted=capture.is_converted,
            findings=(*run.findings, *filter(None, [run.failure])),
            unchecked=run.unchecked,
            bounds=run.bounds,
        )


def _oracle(graph: Graph, backend: Backend) -> tuple[Evaluate, Container[str]]:
    """With the nodes for which it borrows the runtime's kernels."""
    from inspector.replay.interpreter import AtenOracle

    if graph.operators == ATEN:
        return AtenOracle(backend.replacements(graph, graph.nodes, [])), ()
    if graph.operators == TFLITE:
        optional_module("ai_edge_litert", "litert")
        from inspector.replay import tflite

        return tflite.evaluate, ()
    optional_module("onnx", "onnxruntime")
    from inspector.replay.onnx.oracle import OnnxOracle

    oracle = OnnxOracle()
    return oracle, oracle.borrowed


def _file_names(saved: SavedFiles | None) -> dict[str, str | None]:
    if saved is None:
        return {"dump": "<capture>"}
    files = saved.companions
    inputs = files.inputs if isinstance(files.inputs, Source) else None
    named = {
        "dump": saved.events,
        "record": saved.graph,
        "program": files.program,
        "buffer": files.buffer,
        "inputs": inputs,
    }
    return {role: getattr(file, "name", None) for role, file in named.items()}


def _unknown_objects(graph: Graph) -> Values:
    """The key of an opaque placeholder, if it has one, says why it has no value."""
    opaque = (given for given in graph.placeholders if given.kind == "opaque")
    return {given.name: Unknown(given.key or f"no reference for the object {given.name}") for given in opaque}


def _groups(run: CapturedRun) -> list[tuple[Node, ...]]:
    """For each value, the nodes back to the values before it. A tap on a dequantized copy shows its integers."""
    integers = run.graph.shared_quantizers(run.values)
    known = {*run.values, *integers.values()}
    return [
        tuple(run.graph.upstream([name], stop=known - {integers[name]} if name in integers else known))
        for name in run.values
    ]


def _observations(run: CapturedRun, backend: str) -> list[Observation]:
    observations = []
    for instruction, ((name, tensor), nodes) in enumerate(zip(run.values.items(), _groups(run), strict=True)):
        node = run.graph.producers[name]
        named = main_layer(nodes) or node
        place = instruction, 0, node.outputs.index(name)
        observations.append(Observation(*place, DELEGATE, tensor, named.op, backend, named.origin, name, node, nodes))
    return observations
