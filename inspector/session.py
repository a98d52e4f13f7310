"""One recording's analyses, each kept for the next question. Most are imported only when asked for."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from inspector.exceptions import InspectorError, option, warn, worded
from inspector.io.extras import optional_module
from inspector.io.writing import write_new
from inspector.ir.experiment import Experiment
from inspector.ir.finding import KERNEL
from inspector.ir.graph import ATEN, ONNX, enclosing
from inspector.ir.names import INSTRUCTION, MODULE, Name, logged_output, module_output, output_named, place_named
from inspector.ir.recording import Recording, run_table
from inspector.profiling.phases import phases
from inspector.profiling.profile import Query, fallbacks_of, profile, select_runs
from inspector.profiling.timeline import Slices, timeline
from inspector.render.info import info_card
from inspector.render.profile import profile_card
from inspector.render.text import Card
from inspector.tokens.generation import Generation, generation, step_in_words

if TYPE_CHECKING:
    import torch

    from inspector.accuracy.closeup import OutputDetail
    from inspector.accuracy.diagnosis.explanation import Explanations
    from inspector.accuracy.diagnosis.findings import Findings
    from inspector.accuracy.judging.policy import Allowed, Policy, Precision
    from inspector.accuracy.run_results import RunResults
    from inspector.diffing.changes import Changes
    from inspector.diffing.limits import Limits
    from inspector.numerics.user_metric import Metric
    from inspector.quantization.analysis import FloatSource, Names, QuantizationAnalysis
    from inspector.quantization.two_files import TwoFiles
    from inspector.tokens.drift import RunComparison

    Analysis = QuantizationAnalysis | TwoFiles


class Session:
    """`Dump` documents the questions. The command, the report and the drop-in ask them here."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._explanations: dict[Policy, Explanations] = {}
        self._quantization: dict[tuple[str | None, str | None], Analysis] = {}
        self._generations: dict[tuple[str, str | None], Generation] = {}
        self._extensions: object = None

    @property
    def is_plain_float16(self) -> bool:
        """Whether the model computes in float16, and has no quantizers."""
        graphs = {run.graph for run in self.recording.runs if run.graph}
        return any("float16" in graph.dtypes for graph in graphs) and not any(graph.is_quantized for graph in graphs)

    def has_layers_to_rank(self, float_model: FloatSource) -> bool:
        """Whether `quantization` is a question for it. A float16 file can be ranked against its float one."""
        graphs = {run.graph for run in self.recording.runs if run.graph}
        if self._operators != ATEN:
            return float_model is not None or any(graph.is_quantized for graph in graphs)
        return any(node.info.quantizer_role for graph in graphs for node in graph.walk())

    @property
    def _operators(self) -> str:
        """Unless they are ATen's, the model came as a file."""
        return next((run.graph.operators for run in self.recording.runs if run.graph), ATEN)

    def card(self) -> Card:
        recording = self.recording
        runs = run_table(recording, None) if recording.totals is None else None
        return info_card(recording.files, runs, recording.words)

    def timed_runs(self, unit: str | None = None, runs: Sequence[int] | None = None, warmup: int = 0) -> pd.DataFrame:
        """The rows of the run table that a profile covers, each with its `phase`, and whether logging slowed it."""
        numbers = [run.number for run in select_runs(self.recording, runs, warmup)]
        table, phase_of = run_table(self.recording, unit).iloc[numbers], phases(self.recording)
        is_slowed = [self.recording.runs[number].is_slowed_by_logging for number in numbers]
        return table.assign(phase=table["run"].map(phase_of), is_slowed=is_slowed)

    def profile_card(self, by_op: pd.DataFrame, query: Query) -> Card:
        """The summary of the methods and phases that `by_op` has."""
        runs = self.timed_runs(query.unit, query.runs, query.warmup)
        fallbacks = fallbacks_of(self.recording, query, by_op)
        return profile_card(by_op, fallbacks, runs, self.recording.clock.assumed)

    def timeline(self, runs: Sequence[int] | None = None, warmup: int = 0) -> Iterator[Slices]:
        return timeline(self.recording, select_runs(self.recording, runs, warmup))

    def results(self, allowed: Allowed = None, precision: Precision = None) -> RunResults:
        return self.explanations(allowed, precision).results

    def explanations(self, allowed: Allowed = None, precision: Precision = None) -> Explanations:
        """They are kept until the user registers an operator or a backend, which could change any of them."""
        from inspector.accuracy.diagnosis.explanation import Explanations
        from inspector.accuracy.judging.policy import Policy
        from inspector.accuracy.run_results import RunResults
        from inspector.backends.registry import BACKENDS
        from inspector.replay.operators import REGISTERED

        self.recording.check_unchanged()
        if (extensions := (dict(REGISTERED), dict(BACKENDS))) != self._extensions:
            self._explanations, self._quantization, self._generations, self._extensions = {}, {}, {}, extensions
        policy = Policy.stated(allowed, precision)
        if policy not in self._explanations:
            self._explanations[policy] = Explanations(RunResults(self.recording, policy))
        return self._explanations[policy]

    def findings(self, allowed: Allowed = None, precision: Precision = None, *, searched: bool = False) -> Findings:
        """`searched` is for `locate`: a fault that its search left wide gets the remedy for its cause."""
        from inspector.accuracy.diagnosis.findings import examine

        found = examine(self.explanations(allowed, precision), searched=searched)
        first = found.table["run"].min() if self.recording.is_own else math.nan
        if not pd.isna(first) and (step := step_in_words(self.recording, int(first))):
            found = replace(found, notes=[*found.notes, f"The first run with a finding, run {first}, is {step}."])
        return found.with_experiments(self.recording.experiments)

    def errors(self, run: int, reference: str | None, float_model: FloatSource, **policy: Any) -> pd.DataFrame:
        from inspector.accuracy.diagnosis.by_output import diagnosed_checks, finding_stages
        from inspector.accuracy.tables import error_table

        against_float, trace = _is_float(reference, float_model), self.recording.trace(run)
        if not any(observation.tensor for observation in trace.observations):
            raise InspectorError(
                f"{self.recording.name}: run {run} logged only the model's outputs; compare those with "
                f"{worded('output_errors()', '--outputs')}, or capture again with intermediate outputs"
            )
        explanation = self.explanations(**policy).of(trace.run)
        checks = diagnosed_checks(trace, explanation)
        if explanation.suspicion and explanation.is_void:
            warn(f"{self.recording.name}: run {trace.run}: {explanation.suspicion.text}")
        if against_float:
            with self.quantization(float_model) as analysis:
                table = analysis.errors(trace.run, checks)
        else:
            table = error_table(trace, checks, self.results(**policy).accumulated(trace.run).observations)
        return table.assign(finding=pd.Series(finding_stages(trace, explanation), dtype="string"))

    def output_errors(
        self, run: int, case: int | None, reference: str | None, float_model: FloatSource, keep_float: Names
    ) -> pd.DataFrame:
        from inspector.accuracy.output_errors import output_errors

        against_float = keep_float is not None or _is_float(reference, float_model)
        if against_float and case is not None:
            raise InspectorError("a bundled case and the float model are two references; give one")
        run = self.recording.trace(run, tensors=keep_float is None).run
        if not against_float:
            return output_errors(self.results(), run, case)
        with self.quantization(float_model) as analysis:
            return analysis.output_errors(run, keep_float)

    @contextmanager
    def quantization(
        self, float_model: FloatSource = None, inputs: Any = None, metric: Metric | None = None
    ) -> Iterator[Analysis]:
        """Warns of its new doubts after use. The latest is kept, unless it was given an object, which could change."""
        self.results()  # forgets it if an extension was registered since
        if isinstance(float_model, str | None) and isinstance(inputs, str | None) and metric is None:
            key = float_model, inputs
            self._quantization = {key: self._quantization.get(key) or self._analysis(*key)}
            analysis = self._quantization[key]
        else:
            analysis = self._analysis(float_model, inputs, metric)
        known = analysis.notes
        try:
            yield analysis
        finally:
            for note in analysis.notes:
                if note not in known:
                    warn(note)

    def _analysis(self, float_model: FloatSource, inputs: Any = None, metric: Metric | None = None) -> Analysis:
        if self._operators == ATEN:
            from inspector.quantization.analysis import QuantizationAnalysis

            return QuantizationAnalysis(self.results(), float_model, inputs, metric)
        from inspector.quantization.two_files import TwoFiles

        if self._operators == ONNX:
            optional_module("onnx", "onnxruntime")
            from inspector.quantization.onnx_file import OnnxFile

            return TwoFiles(self.results(), float_model, inputs, metric, OnnxFile)
        from inspector.quantization.tflite_file import TfliteFile

        return TwoFiles(self.results(), float_model, inputs, metric, TfliteFile)

    def suggest_float(
        self,
        target: float | None,
        layers: int | None,
        float_model: FloatSource,
        inputs: Any,
        metric: Metric | None = None,
    ) -> pd.DataFrame:
        if target is not None and not (isinstance(target, Real) and target >= (0 if metric is None else -math.inf)):
            raise InspectorError(f"{target!r} is not a target; give a relative L2 error from 0 up, such as 0.01")
        most, times = 6 if target is None and layers is None else layers, profile(self.recording, Query())
        with self.quantization(float_model, inputs, metric) as analysis:
            return analysis.suggest_float(target, most, times)

    def changes_from(self, baseline: Session, limits: Limits, float_model: FloatSource = None) -> Changes:
        from inspector.diffing.changes import find_changes
        from inspector.diffing.parts import Build

        def build(session: Session) -> Build:
            made = cache(partial(session._analysis, float_model))
            return Build(session.recording, lambda run: made().true_outputs(run))

        return find_changes(build(baseline), build(self), limits)

    def generation(
        self, reference: str | None = None, float_model: FloatSource = None, unit: str | None = None
    ) -> Generation:
        """It is kept, unless it is against a float model that the user gave, which could change."""
        against_float = _is_float(reference, float_model)
        if self.recording.is_from_a_prompt and float_model is None and reference != "replay":
            reference, against_float = (
                "generate",
                any(run.graph and run.graph.is_quantized for run in self.recording.runs),
            )
        else:
            reference = "float" if against_float else "replay"
        if self._generations:
            self.results()  # forgets them if an extension was registered since
        if float_model is None and (reference, unit) in self._generations:
            return self._generations[reference, unit]
        with ExitStack() as stack:
            analysis = cache(lambda: stack.enter_context(self.quantization(float_model))) if against_float else None
            compare = partial(self._generated_run if reference == "generate" else self._compared_run, analysis)
            found = generation(self.recording, unit, reference, compare)
        if float_model is None and found.runs["top1_agrees"].notna().any():
            self._generations[reference, unit] = found
        return found

    def _compared_run(self, analysis: Callable[[], Analysis] | None, run: int) -> RunComparison:
        from inspector.tokens.drift import RunComparison

        trace, results = self.recording.trace(run), self.results()
        if analysis:
            observations, outputs = analysis().compare(run)
            return RunComparison(trace, outputs, observations)
        outputs = results.reference(run).outputs
        return RunComparison(trace, outputs, results.accumulated(run).observations, results.result(run).checks)

    def _generated_run(self, analysis: Callable[[], Analysis] | None, run: int) -> RunComparison:
        """The capture has the model's own logits. So nothing is replayed, unless there are layers to compare."""
        from inspector.tokens.drift import RunComparison, has_taps

        trace, generated = self.recording.trace(run), self.recording.generated(run)
        outputs = [generated.logits[None, None]] if generated else []
        return (
            replace(self._compared_run(analysis, run), outputs=outputs)
            if has_taps(trace)
            else RunComparison(trace, outputs)
        )

    def tensor(self, node: Name, run: int, output: int, iteration: int) -> torch.Tensor:
        if not self.recording.has_graph and self.recording.run(run).times_modules:
            return module_output(self.recording.trace(run, graph=False), node, output, iteration).read()
        trace = self.recording.trace(run)
        key = output_named(trace, node, output, iteration)
        tensor = trace.device(*logged_output(trace, key, node))
        assert tensor is not None
        if key in trace.observed:
            return tensor
        shape = [size if isinstance(size, int) else -1 for size in trace.graph.specs[key[0]].shape]
        return tensor.reshape(shape if shape.count(-1) < 2 else self.reference(node, run, output, iteration).shape)

    def reference(self, node: Name, run: int, output: int, iteration: int) -> torch.Tensor:
        from inspector.accuracy.closeup import reference_tensor

        trace = self.recording.trace(run)
        return reference_tensor(self.results(), trace.run, output_named(trace, node, output, iteration))

    def output_detail(
        self, name: Name, run: int | None, output: int, iteration: int, accumulated: bool, **policy: Any
    ) -> OutputDetail:
        from inspector.accuracy.closeup import output_detail, output_to_explain

        trace = self.recording.trace(self._run_to_explain(name, run, policy))
        key = output_to_explain(self.explanations(**policy), trace, name, output, iteration)
        return output_detail(self.results(**policy), trace, key, accumulated)

    def repro(
        self, name: Name, folder: str | os.PathLike[str], run: int | None, output: int, iteration: int, **policy: Any
    ) -> list[Path]:
        from inspector.accuracy.closeup import judged_output, output_to_explain
        from inspector.reproducing import NoScriptError, failing_script

        if experiment := self._experiment_on(name, run):
            try:
                trace = self.recording.trace(experiment.run, tensors=self.recording.runs[experiment.run].has_values)
                return write_new(Path(folder), failing_script(experiment, trace))
            except NoScriptError as error:
                if not (experiment.stage == KERNEL and trace.graph.has_dataflow):
                    raise
                warn(f"{error}. This test has the target's result, and does not run the runtime")
        trace = self.recording.trace(self._run_to_explain(name, run, policy))
        if not trace.graph.has_dataflow:
            raise InspectorError("a capture by modules has no operators to write a test of; show() has the tensors")
        key = output_to_explain(self.explanations(**policy), trace, name, output, iteration)
        judged = judged_output(self.results(**policy), trace, key)
        if not judged.verdict.faulty:
            warn(f"{judged.subgraph.node.name} is not faulty in run {trace.run}, so its test passes")
        if trace.graph.operators == ATEN:
            from inspector.render.repro import repro_files
        else:
            from inspector.render.file_repro import repro_files
        return write_new(Path(folder), repro_files(judged))

    def _run_to_explain(self, name: Name, run: int | None, policy: dict[str, Any]) -> int:
        """By default, the first with a finding at `name`. If that finding left no output, it is raised."""
        if run is not None and self.recording.run(run).complete:
            return run
        graphs = dict.fromkeys(one.graph for one in self.recording.runs if one.graph)
        found = self.findings(**policy).at(name, graphs)
        if run is not None:
            found = found[found["run"].isin([run])]
        if found["ran"].any():
            return int(found["run"][found["ran"]].min())
        if found.empty:
            return run or 0
        first = found.iloc[0]
        where = "" if pd.isna(first["run"]) else f" in run {first['run']}"
        raise InspectorError(
            f"{name} has a finding of stage {first['stage']}{where}, which left no output: {first['cause']}: "
            f"{first['evidence']}; for another run, give {option('run')}"
        )

    def _experiment_on(self, name: Name, run: int | None) -> Experiment | None:
        """That of the finding which `name` stands for, if a script can be made of it."""
        # A module's own finding comes before those of the modules that it holds.
        for experiment in sorted(self.recording.experiments, key=lambda one: len(one.place.origin.module or "")):
            has_script = experiment.runtime and (experiment.nodes or experiment.module)
            graph = self.recording.runs[experiment.run].graph
            is_named = graph and place_named(graph, name) in _places(experiment)
            if has_script and is_named and run in (None, experiment.run):
                return experiment
        return None


def _places(experiment: Experiment) -> set[str]:
    """What it is about and the modules that hold that, as `place_named` writes places."""
    place = experiment.place
    nodes = filter(None, [place.node, *experiment.nodes[-1:]])
    modules = (f"{MODULE}{module}" for module in enclosing(place.origin.module or ""))
    return {*nodes, f"{INSTRUCTION}{place.instruction}", *modules}


def _is_float(reference: str | None, float_model: FloatSource) -> bool:
    if reference not in ("replay", "float", None):
        raise InspectorError(f"{reference!r} is not a reference; choose replay or float")
    if reference == "replay" and float_model is not None:
        warn("the reference is the replay, as stated, so the float model is not used")
    return reference == "float" if reference else float_model is not None
