"""An ETDump, with whichever of the record, the program, the buffer and the inputs came with it.

Timings need no torch, so all that does is imported only when a tensor is asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from inspector.exceptions import InspectorError, option
from inspector.io.source import Source
from inspector.ir.finding import Finding
from inspector.ir.graph import Graph, Values
from inspector.ir.memory import MemoryPlan
from inspector.ir.recording import RECORDED_GRAPH, Recording, Run, StoredModel, Timings
from inspector.ir.trace import Trace
from inspector.ir.units import Clock
from inspector.runtimes.executorch.etdump.events import Events, Logged, TensorRef, elapsed
from inspector.runtimes.executorch.etdump.runs import (
    CALLS,
    LOAD_METHOD,
    METHOD_INIT,
    MODULE_CALL,
    RunRows,
    find_runs,
    is_of_modules,
    run_outputs,
    run_steps,
)
from inspector.runtimes.executorch.etrecord.record import Record
from inspector.runtimes.executorch.listings import list_allocations, list_events, list_nodes
from inspector.runtimes.executorch.memory_plan import Usage, memory_plans
from inspector.runtimes.executorch.pairing.links import InstructionMap
from inspector.runtimes.executorch.pairing.methods import MethodMatch, MethodMatcher
from inspector.runtimes.executorch.pairing.slots import logged_inputs, output_slots
from inspector.runtimes.executorch.program.reader import Program
from inspector.runtimes.executorch.salvage.restoring import restore
from inspector.runtimes.executorch.timings import time_runs
from inspector.runtimes.executorch.unstarted import UnstartedMethod, unstarted_finding

if TYPE_CHECKING:
    from inspector.ir.inputs import GivenInputs
    from inspector.runtimes.executorch.etdump.buffer import DebugBuffer
    from inspector.runtimes.executorch.traces import TraceBuilder


@dataclass(frozen=True)
class Companions:
    """The files beside the dump."""

    record: Record | None = None
    program: Program | None = None
    buffer: Source | None = None
    inputs: Any = None  # a file, or the inputs themselves
    record_problem: str | None = None  # why a record that was given cannot be used
    data: Callable[[], list[Source]] = list  # finds the .ptd files, which hold weights that the program lacks
    # For a role whose file lies beside a dump that was loaded alone, how to load that too.
    advice: Callable[[str], str | None] = lambda _: None


class ETDumpRecording(Recording):
    def __init__(self, dump: Events, files: Companions, method: str | Sequence[str] | None, clock: Clock) -> None:
        inputs = files.inputs if isinstance(files.inputs, Source) else None
        named = {"record": files.record, "program": files.program, "buffer": files.buffer, "inputs": inputs}
        super().__init__(
            {"dump": dump.name} | {role: file.name if file else None for role, file in named.items()}, clock
        )
        self._files, self.record, self.dump = files, files.record, dump
        self.expects_graph = bool(files.record or files.record_problem)
        if dump.malformed:
            dump = restore(dump, files.record, files.program, files.buffer, method, self._given_inputs)
        self.dump, self.salvage, self.rows = dump, dump.salvage, find_runs(dump)
        self._matcher = MethodMatcher(dump, self.rows, files.record, files.program, method)
        self._latest_traces = lru_cache(maxsize=2)(self._build_trace)  # a run is often held against the one before

    @property
    def has_graph(self) -> bool:
        return self.record is not None

    @property
    def has_tensors(self) -> bool:
        return self._files.buffer is not None

    @property
    def has_program(self) -> bool:
        return self._files.program is not None

    @property
    def graph_name(self) -> str:
        return self.record.name if self.record else self.name

    @property
    def matches(self) -> list[MethodMatch]:
        """One a run."""
        matching = self._matcher.matching
        self.doubt(*matching.doubts)
        return matching.matches

    @property
    def run_count(self) -> int:
        return len(self.rows)

    @cached_property
    def runs(self) -> list[Run]:
        spans, rows, matches = self.dump.spans, self.rows, self.matches
        is_call, is_load = self.dump.named(spans.name, *CALLS), self.dump.named(spans.name, LOAD_METHOD)
        is_module = self.dump.named(spans.name, MODULE_CALL)
        next_run = np.searchsorted([run.start for run in rows], spans.position[is_load])
        loading = (
            pd.Series(elapsed(spans.start[is_load], spans.end[is_load])).groupby(next_run).sum(min_count=1).to_dict()
        )
        backends = {match: match.pairing.backends() if match.pairing else {} for match in set(matches)}
        # Loading a method again resets its buffers. With several methods, a dump does not say which was loaded.
        has_one_method = self.record is not None and len(self.record.methods) == 1
        return [
            Run(
                number=run.number,
                method=match.method,
                complete=run.complete,
                ticks=run.ticks,
                load_ticks=loading.get(run.number, np.nan),
                instructions=int(np.count_nonzero(is_call[run.spans])),
                tensors=int(self.dump.values.tensor_count[run.values].sum()),
                has_values=run.values.start < run.values.stop,
                test_case=run.bundled_input,
                resets_state=run.after_load and has_one_method,
                times_modules=bool(is_module[run.spans].any()),
                graph=match.pairing.graph if match.pairing else None,
                backends=backends[match],
                start=run.start_tick,
                is_slowed_by_logging=run.values.start < run.values.stop,
            )
            for run, match in zip(rows, matches, strict=True)
        ]

    def timings(self, runs: list[Run]) -> Timings:
        matches = self.matches
        return time_runs(self.dump, [self.rows[run.number] for run in runs], [matches[run.number] for run in runs])

    def trace(self, run: int, *, graph: bool = True, tensors: bool = True) -> Trace:
        rows = self._rows_with_values(run) if tensors else self.rows[self.checked_number(run)]
        if graph:
            self.check_unchanged()
        trace = self._latest_traces(rows.number, graph, tensors)
        self.doubt(*trace.notes)
        return trace

    def check_unchanged(self) -> None:
        if self.record:
            self.record.check_unchanged()
        if self._files.program:
            self._files.program.source.check_unchanged()

    def sizes(self, run: int) -> dict[str, int]:
        pairing, rows, shapes = self.matches[run].pairing, self.rows[run], dict[str | None, Any]()
        if pairing and self.runs[run].has_values:
            steps = [step for step in run_steps(self.dump, rows) if not step.failed]
            shapes |= {slot.value: slot.tensor for slot in output_slots(pairing, steps)}
            shapes |= {name: argument.tensor for name, argument in logged_inputs(pairing, steps).items()}
        elif pairing and self._files.inputs is not None:
            with suppress(InspectorError):  # inputs that do not fit must not stop a profile
                shapes.update(self.inputs.bind(pairing.graph, run) if self.inputs else {})
        specs = pairing.graph.specs if pairing else {}
        return {
            text: size
            for name, tensor in shapes.items()
            if name in specs and tensor is not None and pairing and pairing.graph.is_used(name)
            for text, size in zip(specs[name].shape, tensor.shape, strict=False)
            if isinstance(text, str)
        }

    def memory_plans(self) -> list[MemoryPlan]:
        if self._files.program is None:
            remedy = self._files.advice("program") or (
                f"put its .pte file in the dump's folder and load that, or give it with {option('program')}"
            )
            raise InspectorError(f"{self.name}: this needs the program; {remedy}")
        self.check_unchanged()
        usage: dict[str, Usage] = {}
        # Without tensors, runs of other sizes look alike.
        distinct = {
            (match, run.has_values or run.number): run for run, match in zip(self.runs, self.matches, strict=True)
        }
        for (match, _), run in distinct.items():
            if match.compiled:
                steps = run_steps(self.dump, self.rows[run.number]) if run.has_values else []
                usage.setdefault(match.compiled.name, Usage()).add(match.pairing, steps, self.sizes(run.number))
        return memory_plans(self._files.program, self._files.data(), usage)

    def require_graph(self) -> None:
        if self._files.record_problem:
            raise InspectorError(self._files.record_problem)
        if self.record is None and is_of_modules(self.dump):
            raise InspectorError(f"{self.name}: a dump of modules has no graph; compare it with another by diff")
        if self.record is None:
            remedy = self._files.advice("record") or f"give its ETRecord with {option('record')}"
            raise InspectorError(f"{self.name}: this needs the model's graph; {remedy}")
        self._matcher.check_record()

    @cached_property
    def inputs(self) -> GivenInputs | None:
        return self._given_inputs()

    def test_cases(self, run: int) -> tuple[list[Any], Values | None]:
        pairing = self.pairing(run)
        assert self.record is not None
        cases = self.record.reference_outputs(pairing.method)
        return cases, self.record.recorded_inputs(pairing.method, pairing.graph) if cases else None

    def stored_models(self) -> dict[str, StoredModel]:
        return {name: self.record.stored_model(name) for name in self.record.other_programs()} if self.record else {}

    def earlier_models(self, run: int) -> dict[str, StoredModel]:
        assert self.record is not None
        pairing = self.pairing(run)
        members = self.record.earlier_programs(pairing.method)
        if pairing.is_rebuilt and pairing.method.program:
            members[RECORDED_GRAPH] = pairing.method.program
        return {name: self.record.stored_model(member) for name, member in members.items()}

    def load_failures(self, others_ran: bool) -> list[Finding]:
        findings = (unstarted_finding(method, others_ran) for method in self._unstarted())
        return [finding for finding in findings if finding]

    def _unstarted(self) -> list[UnstartedMethod]:
        spans, ran = self.dump.spans, {match.method for match in self.matches}
        loads = spans.position[self.dump.named(spans.name, METHOD_INIT, LOAD_METHOD)]
        if self.record is None or not len(loads) or (self.rows and loads[-1] < self.rows[-1].start):
            return []
        methods = []
        for method in self.record.methods.values():
            if method.name not in ran and method.program is not None:
                graph = self.record.graph(method)
                delegated = {handle: one.backend for one in method.delegates.values() for handle in one.handles}
                backends = {node: delegated[node.handle] for node in graph.walk() if node.handle in delegated}
                compiled = self._files.program.methods.get(method.name) if self._files.program else None
                methods.append(UnstartedMethod(method.name, graph, backends, compiled))
        return methods

    def pairing(self, run: int) -> InstructionMap:
        self.require_graph()
        match = self.matches[run]
        if match.pairing is None:
            raise InspectorError(match.problem)
        return match.pairing

    def outputs(self, run: int) -> list[Any]:
        if not (logged := run_outputs(self.dump, self._rows_with_values(run))):
            raise InspectorError(f"{self.name}: run {run} ended before its outputs; values() has what it logged")
        return [self.inflate(value) for value in logged]

    def values(self, instruction: int, run: int, iteration: int) -> list[Any]:
        for step in run_steps(self.dump, self._rows_with_values(run)):
            if (step.instruction, step.iteration) == (instruction, iteration):
                return [self.inflate(value) for value in step.values]
        when = f" in iteration {iteration}" if iteration else ""
        raise InspectorError(
            f"{self.name}: run {run} has no instruction {instruction}{when}; events() lists those that ran"
        )

    def events(self) -> pd.DataFrame:
        return list_events(self.dump, self.rows)

    def nodes(self) -> pd.DataFrame:
        self.require_graph()
        assert self.record is not None
        return list_nodes(self.record, self.matches)

    def allocations(self) -> pd.DataFrame:
        return list_allocations(self.dump, self.rows)

    def inflate(self, value: Logged) -> Any:
        if isinstance(value, list):
            return [self._buffer.read(tensor) for tensor in value]
        return self._buffer.read(value) if isinstance(value, TensorRef) else value

    def _rows_with_values(self, number: int) -> RunRows:
        rows = self.rows[self.checked_number(number)]
        if rows.values.start == rows.values.stop:
            raise InspectorError(
                self.salvage
                or f"{self.name}: run {number} has timings but no tensors; capture it again with a debug buffer"
            )
        return rows

    def _build_trace(self, run: int, graph: bool, tensors: bool) -> Trace:
        if not graph:
            return self._builder.without_graph(self.rows[run], self.matches[run].method)
        self.pairing(run)
        # A dump may start part-way through a method's life, and a run that fails leaves its buffers half written.
        rows, before = self.rows[run], self.rows[run - 1] if run else None
        is_state_known = rows.after_load or (before is not None and before.complete)
        return self._builder.with_graph(rows, self.matches[run], tensors, self.inputs, is_state_known)

    @cached_property
    def _buffer(self) -> DebugBuffer:
        from inspector.runtimes.executorch.etdump.buffer import DebugBuffer

        buffer = self._files.buffer
        return DebugBuffer(buffer, self.name, None if buffer else self._files.advice("buffer"))

    @cached_property
    def _builder(self) -> TraceBuilder:
        from inspector.runtimes.executorch.traces import TraceBuilder

        return TraceBuilder(self.dump, self._buffer, self.record, self._files.program)

    def _given_inputs(self) -> GivenInputs | None:
        from inspector.ir.inputs import GivenInputs

        if self._files.inputs is None:
            return None
        inputs, runs = GivenInputs(self._files.inputs), find_runs(self.dump)
        inputs.match_runs(len(runs), self._graphs_with_examples, was_stopped=not runs or not runs[-1].complete)
        return inputs

    def _graphs_with_examples(self) -> dict[Graph, Values]:
        record = self.record
        graphs = (
            {record.graph(method): method for method in record.methods.values() if method.program} if record else {}
        )
        return {graph: record.recorded_inputs(method, graph) or {} for graph, method in graphs.items() if record}


class ProgramAlone(Recording):
    """A program with no dump."""

    lacking = "a program alone says only how much memory it needs; give a dump of its runs"

    def __init__(self, program: Program, data: list[Source]) -> None:
        super().__init__({"dump": program.name, "program": program.name}, Clock("ns"))
        self._program, self._data = program, data

    @property
    def has_program(self) -> bool:
        return True

    def memory_plans(self) -> list[MemoryPlan]:
        self._program.source.check_unchanged()
        return memory_plans(self._program, self._data, {})
