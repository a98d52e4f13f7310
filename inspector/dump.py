"""A loaded dump. It ties the stages together; what needs torch is imported only when asked for."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from inspector.analysis.diffing.build import Build
from inspector.analysis.listings import list_allocations, list_events, list_nodes, list_runs
from inspector.analysis.lookup import logged_output, module_output, module_steps, value_named
from inspector.analysis.profile import Query, profile, select_runs
from inspector.analysis.timeline import Slices, timeline
from inspector.analysis.units import Clock
from inspector.exceptions import InspectorError
from inspector.formats.etrecord import Record
from inspector.formats.events import Events, Logged, TensorRef
from inspector.formats.program import Program
from inspector.formats.runs import Run, find_runs, is_of_modules, run_outputs, run_steps
from inspector.formats.source import Source
from inspector.mapping.methods import Mapper
from inspector.views.card import Card
from inspector.views.html.rendering import summary_html
from inspector.views.info import info_card
from inspector.views.text import counted

if TYPE_CHECKING:
    import torch

    from inspector.analysis.evidence import Collector, Evidence
    from inspector.analysis.judging.judge import Judge
    from inspector.analysis.judging.policy import Allowed, Policy, Precision
    from inspector.analysis.quantization.workshop import FloatSource, Names, Workshop
    from inspector.analysis.reference import Reference
    from inspector.formats.buffer import DebugBuffer
    from inspector.results.diagnosis import Diagnosis


class Dump:
    """The runs of a model on a device. `inspector.load` makes one; docs/reference.md lists each frame's columns."""

    _doubts: Sequence[str] = ()  # the warnings of loading, for a report to repeat

    def __init__(
        self,
        events: Events,
        record: Record | None,
        program: Program | None,
        buffer: Source | None,
        inputs: Any,
        method: str | Sequence[str] | None,
        clock: Clock,
        record_problem: str | None = None,
    ) -> None:
        self._events, self._record, self._buffer_source, self._inputs = events, record, buffer, inputs
        self._program, self._clock, self._record_problem = program, clock, record_problem
        self._replays: dict[Policy, tuple[Judge, Reference]] = {}
        self._shop: tuple[object, Workshop] | None = None
        self._runs = find_runs(events)
        self._mapper = Mapper(events, self._runs, record, program, method)

    def __repr__(self) -> str:
        files = ", ".join(f"{role} {name!r}" for role, name in self._files.items() if name)
        return f"<Dump of {counted(len(self._runs), 'run')}: {files}>"

    def _repr_html_(self) -> str:
        return summary_html(self._card())

    def runs(self, *, unit: str | None = None) -> pd.DataFrame:
        """One row for each execution of a method."""
        return list_runs(self._events, self._runs, self._mapper.identities, *self._clock.conversion(unit))

    def events(self) -> pd.DataFrame:
        """Every event as written, in file order, with times in ticks."""
        return list_events(self._events, self._runs)

    def nodes(self) -> pd.DataFrame:
        """The record's graphs, with the instruction that ran each node."""
        return list_nodes(self._required_record(), self._mapper.identities)

    def profile(
        self,
        *,
        by: str = "op",
        unit: str | None = None,
        runs: Sequence[int] | None = None,
        warmup: int = 0,
        depth: int | None = None,
        module: str | None = None,
    ) -> pd.DataFrame:
        """Time by "op", "op_type", "module", "backend" or "shape", over the runs of each method.

        Args:
            runs, warmup: the runs to use, and how many of each method's first to leave out.
            depth: by module, counts each module's time for its ancestor at this depth.
            module: keeps only this module, with all that it holds. Shares stay those of the whole run.
        """
        query = Query(by, unit, depth, module)
        return profile(self._events, self._selected(runs, warmup), self._mapper.identities, self._clock, query)

    def allocations(self) -> pd.DataFrame:
        """What the application recorded, by run and allocator. The run is empty for those made while loading."""
        return list_allocations(self._events, self._runs)

    def errors(
        self,
        run: int = 0,
        *,
        reference: str = "replay",
        float_model: FloatSource = None,
        allowed: Allowed = None,
        precision: Precision = None,
    ) -> pd.DataFrame:
        """One row for each operator output: the device's tensor against the graph replayed on torch.

        Args:
            reference: "replay" for the record's graph, or "float" for the model as it was before quantization.
            float_model: for "float", where the record lacks the float weights: a state dict, a module, a file
                with a state dict, or the label of a float graph stored in the record.
            allowed: the relative L2 error that an operator may add, in place of the derived bound: one number, or
                a mapping from operator types, modules or backends to numbers.
            precision: "float16" or "bfloat16" if delegates compute in that behind float32 edges, or such a mapping.
        """
        from inspector.analysis.error_table import error_table

        against_float = _is_float(reference, float_model)
        evidence = self._evidence(run)
        if not any(slot.tensor for slot in evidence.slots):
            raise InspectorError(
                f"{self._events.name}: run {run} logged only the model's outputs; compare those with "
                "output_errors() or --outputs, or capture again with intermediate outputs"
            )
        judge, replayed = self._replayers(allowed, precision)
        if against_float:
            return self._workshop(float_model).errors(evidence, judge.judge(evidence))
        return error_table(evidence, judge.judge(evidence), replayed)

    def diagnose(self, *, allowed: Allowed = None, precision: Precision = None) -> Diagnosis:
        """Names the operators at fault, over all runs. The options are those of `errors`."""
        from inspector.analysis.diagnosis.findings import examine
        from inspector.results.diagnosis import Diagnosis

        return Diagnosis(examine(self._collector, *self._replayers(allowed, precision)))

    def output_errors(
        self,
        run: int = 0,
        *,
        case: int | None = None,
        reference: str = "replay",
        float_model: FloatSource = None,
        keep_float: Names = None,
    ) -> pd.DataFrame:
        """The model's outputs against the run's bundled test case, or `case`, or else against the replay.

        With reference="float", against the unquantized model. With `keep_float`, the outputs are not the device's,
        but those predicted with these modules left in float.
        """
        from inspector.analysis.outputs import output_table

        against_float = _is_float(reference, float_model)
        if case is not None and (against_float or keep_float is not None):
            raise InspectorError("a bundled case and the float model are two references; give one")
        if keep_float is not None:
            evidence = self._collector.evidence(self._run(run), tensors=False)
            return self._workshop(float_model).output_errors(evidence, None, keep_float)
        outputs = self.outputs(run)
        if against_float:
            return self._workshop(float_model).output_errors(self._evidence(run), outputs, None)
        return output_table(self._collector, self._replayers()[1], self._run(run), outputs, case)

    def quantization(
        self, *, by: str = "quantizer", keep_float: Names = None, float_model: FloatSource = None, inputs: Any = None
    ) -> pd.DataFrame:
        """Every quantizer, ranked by the error that it alone causes in the model's outputs.

        Args:
            by: "quantizer", or "layer" or "module" to group them.
            keep_float: modules or nodes to leave in float. The column `output_error` is then the prediction.
            float_model: as for `errors`.
            inputs: tuples of arguments to average over, in place of those of the dump's runs.
        """
        from inspector.analysis.quantization.table import quantizer_table

        workshop = self._workshop(float_model, inputs)
        return quantizer_table(workshop.studies(), workshop.kept(keep_float), by)

    def suggest_float(
        self,
        *,
        target: float | None = None,
        layers: int | None = None,
        float_model: FloatSource = None,
        inputs: Any = None,
    ) -> pd.DataFrame:
        """Layers to keep in float: as few as bring the outputs' relative L2 error to `target`, and at most `layers`.

        With neither, the best six. Each row has the error predicted with it and all above it in float.
        """
        from inspector.analysis.quantization.suggestion import suggest

        most, profile = 6 if target is None and layers is None else layers, self.profile()
        studies = self._workshop(float_model, inputs).studies()
        return pd.concat([suggest(study, target, most, profile) for study in studies], ignore_index=True)

    def values(self, instruction: int, run: int = 0, *, iteration: int = 0) -> list[Any]:
        """What an instruction logged: a kernel's results, or a delegate's arguments and then its results."""
        for step in run_steps(self._events, self._logging_run(run)):
            if (step.instruction, step.iteration) == (instruction, iteration):
                return [self._inflate(value) for value in step.values]
        raise InspectorError(
            f"{self._events.name}: run {run} has no instruction {instruction}"
            f"{f' in iteration {iteration}' if iteration else ''}; events() lists those that ran"
        )

    def outputs(self, run: int = 0) -> list[Any]:
        """What the method returned."""
        logged = run_outputs(self._events, self._logging_run(run))
        if not logged:
            raise InspectorError(
                f"{self._events.name}: run {run} ended before its outputs; values() has what it logged"
            )
        return [self._inflate(value) for value in logged]

    def tensor(self, node: str, run: int = 0, *, output: int = 0, iteration: int = 0) -> torch.Tensor:
        """A node's output on the device or, in what `capture` wrote, a module's."""
        if self._record is None and (steps := module_steps(run_steps(self._events, self._logging_run(run)))):
            return self._buffer.read(module_output(steps, node, output, iteration))
        evidence = self._evidence(run)
        tensor = evidence.device(*logged_output(evidence, str(node), output, iteration))
        assert tensor is not None
        return tensor

    def reference(self, node: str, run: int = 0, *, output: int = 0, iteration: int = 0) -> torch.Tensor:
        """A node's output in the replay."""
        evidence = self._evidence(run)
        return self._replayers()[1].tensor(evidence, value_named(evidence.graph, node, output), iteration)

    @property
    def _files(self) -> dict[str, str | None]:
        inputs = self._inputs if isinstance(self._inputs, Source) else None
        others = {"record": self._record, "program": self._program, "buffer": self._buffer_source, "inputs": inputs}
        return {"dump": self._events.name} | {role: file.name if file else None for role, file in others.items()}

    def _card(self) -> Card:
        return info_card(self._files, self.runs())

    @cached_property
    def _build(self) -> Build:
        parts = self._events, self._runs, self._mapper.identities, self._clock
        return Build(*parts, self._inputs, self._buffer_source is not None, self._inflate, self._evidence)

    def _selected(self, runs: Sequence[int] | None = None, warmup: int = 0) -> list[Run]:
        return select_runs(self._events, self._runs, self._mapper.identities, runs, warmup)

    def _timeline(self, runs: Sequence[int] | None = None, warmup: int = 0) -> Iterator[Slices]:
        return timeline(self._events, self._selected(runs, warmup), self._mapper.identities, self._clock)

    def _run(self, number: int) -> Run:
        if not -len(self._runs) <= operator.index(number) < len(self._runs):
            raise InspectorError(
                f"{self._events.name}: has {len(self._runs)} runs, and none numbered {number}; they count from 0"
            )
        return self._runs[number]

    def _logging_run(self, number: int) -> Run:
        run = self._run(number)
        if run.values.start == run.values.stop:
            raise InspectorError(
                self._events.salvage
                or f"{self._events.name}: run {number} has timings but no tensors; capture it again with a debug buffer"
            )
        return run

    def _evidence(self, number: int) -> Evidence:
        run = self._logging_run(number)
        return self._collector.evidence(run)

    def _required_record(self) -> Record:
        if self._record_problem:
            raise InspectorError(self._record_problem)
        if self._record is None and is_of_modules(self._events):
            raise InspectorError(
                f"{self._events.name}: a dump of modules has no graph; compare it with another by diff"
            )
        if self._record is None:
            raise InspectorError(
                f"{self._events.name}: this needs the model's graph; give its ETRecord with record= or --record"
            )
        self._mapper.check_record()
        return self._record

    def _inflate(self, value: Logged) -> Any:
        if isinstance(value, list):
            return [self._buffer.read(tensor) for tensor in value]
        return self._buffer.read(value) if isinstance(value, TensorRef) else value

    @cached_property
    def _buffer(self) -> DebugBuffer:
        from inspector.formats.buffer import DebugBuffer

        return DebugBuffer(self._buffer_source, self._events.name)

    @cached_property
    def _collector(self) -> Collector:
        from inspector.analysis.evidence import Collector

        return Collector(self._events, self._runs, self._required_record(), self._mapper, self._buffer, self._inputs)

    def _replayers(self, allowed: Allowed = None, precision: Precision = None) -> tuple[Judge, Reference]:
        """They are kept, since each holds the state that it has carried from run to run."""
        from inspector.analysis.judging.judge import Judge
        from inspector.analysis.judging.policy import Policy
        from inspector.analysis.reference import Reference

        policy = Policy.stated(allowed, precision)
        if policy not in self._replays:
            judge = Judge(self._collector, policy)
            self._replays[policy] = judge, Reference(self._collector, judge)
        return self._replays[policy]

    def _workshop(self, float_model: FloatSource = None, inputs: Any = None) -> Workshop:
        """The latest is kept. A module or a container could change between calls, so those start afresh."""
        from inspector.analysis.quantization.workshop import Workshop

        stable = all(given is None or isinstance(given, str) for given in (float_model, inputs))
        if self._shop is None or not stable or self._shop[0] != (float_model, inputs):
            workshop = Workshop(self._collector, self._replayers()[0], float_model, inputs)
            self._shop = (float_model, inputs) if stable else None, workshop
        return self._shop[1]


def _is_float(reference: str, float_model: FloatSource) -> bool:
    if reference not in ("replay", "float"):
        raise InspectorError(f"{reference!r} is not a reference; choose replay or float")
    return reference == "float" or float_model is not None
