"""`load` and `Dump`: the public face of a `Session`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from inspector.exceptions import InspectorError, described, public, warn
from inspector.io.source import Location
from inspector.ir.recording import run_table
from inspector.profiling.memory import memory
from inspector.profiling.profile import FALLBACK, Query, profile
from inspector.render import frames
from inspector.render.html.page import summary_html
from inspector.render.text import counted
from inspector.render.tokens import tokens_table
from inspector.runtimes.loading import open_recording
from inspector.session import Session

if TYPE_CHECKING:
    import torch

    from inspector.accuracy.judging.policy import Allowed, Precision
    from inspector.numerics.user_metric import Metric
    from inspector.quantization.analysis import FloatSource, Names
    from inspector.results import Closeup, Diagnosis

DEMO_FOLDER = Path(__file__).parent / "demo_capture"


@public
def load(
    path: Location,
    *,
    record: Location | None = None,
    program: Location | None = None,
    buffer: Location | None = None,
    inputs: Any = None,
    method: str | Sequence[str] | None = None,
    tick_unit: str | None = None,
    clock_rate: float | None = None,
) -> Dump:
    """Opens a dump. Tensors and weights stay on disk until a question needs them.

    Args:
        path: the dump or an Arm console log, as a file or bytes; or a folder or zip file, which is also searched
            for whichever of the next four are not given. Any file may be gzipped. Ascend's op_statistic.csv
            gives a Dump that answers only `profile`, and the JSON of ONNX Runtime's profiler one that has only times.
        record: the ETRecord. It names operators, modules and source lines, and holds the reference. For ONNX Runtime's
            profile, the .onnx file.
        program: the .pte file that ran, or ONNX Runtime's optimized model. It is optional, and makes the pairing of
            instructions with nodes exact.
        buffer: the debug buffer, which holds the logged tensors.
        inputs: a list with one tuple of arguments a run, one tuple for all runs, or a .pt, .npz or
            .safetensors file. Without it, the record's inputs are assumed, and checked against the dump.
        method: the method to choose where a run could be of several, or a list with each run's method.
        tick_unit: what the device's clock counts: "ns", "us", "ms", "s" or "cycles". By default cycles for a console
            log or with a `clock_rate`, and otherwise ns.
        clock_rate: cycles a second, to report cycles as time.
    """
    files = {"record": record, "program": program, "buffer": buffer, "inputs": inputs}
    return Dump(Session(open_recording(path, files, method, tick_unit, clock_rate)))


def demo() -> Dump:
    """A small CNN's run on the ExecuTorch runtime, in which one channel of `blocks.0.conv2` is wrong."""
    return load(DEMO_FOLDER)


def session_of(dump: Dump | Location) -> Session:
    """For the package's own use. A path is loaded first."""
    if isinstance(getattr(dump, "dump", None), Dump):
        raise InspectorError("this is a diagnosis, where a dump is needed; give its attribute dump")
    return (dump if isinstance(dump, Dump) else load(dump))._session  # noqa: SLF001


class Dump:
    """The runs of a model on a device. `inspector.load` makes one; docs/reference.md lists each frame's columns."""

    def __init__(self, session: Session) -> None:
        self._session, self._recording = session, session.recording

    def __repr__(self) -> str:
        if self._recording.totals is not None:
            return f"<Operator times from {self._recording.name!r}>"
        files = ", ".join(f"{role} {name!r}" for role, name in self._recording.files.items() if name)
        return f"<Dump of {counted(self._recording.run_count, 'run')}: {files}>"

    def _repr_html_(self) -> str:
        return summary_html(self._session.card())

    @public
    def runs(self, *, unit: str | None = None) -> pd.DataFrame:
        """One row for each execution of a method."""
        return run_table(self._recording, unit)

    @public
    def events(self) -> pd.DataFrame:
        """Every event as written, in file order, with times in ticks."""
        return frames.shown(self._recording.events(), frames.EVENTS)

    @public
    def nodes(self) -> pd.DataFrame:
        """The record's graphs, with the instruction that ran each node."""
        return self._recording.nodes()

    @public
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

        By "fallback", a row is a call in the model that ran on the CPU and not on the accelerator, costliest first.

        Args:
            runs, warmup: the runs to use, and how many of each method's first to leave out.
            depth: by module, counts each module's time for its ancestor at this depth.
            module: keeps only this module, with all that it holds. Shares stay those of the whole run.
        """
        if runs is not None:
            if isinstance(runs, str) or not isinstance(runs, Iterable):
                raise InspectorError(f"runs= was given {described(runs)}; give a list of numbers, such as runs=[0, 2]")
            runs = [self._recording.checked_number(run) for run in runs]
        table = profile(self._recording, Query(by, unit, depth, module, runs, warmup))
        return frames.shown(table, frames.FALLBACKS if by == FALLBACK else frames.PROFILE)

    @public
    def allocations(self) -> pd.DataFrame:
        """What the application recorded, by run and allocator. The run is empty for those made while loading."""
        return self._recording.allocations()

    @public
    def errors(
        self,
        run: int = 0,
        *,
        reference: str | None = None,
        float_model: FloatSource = None,
        allowed: Allowed = None,
        precision: Precision = None,
    ) -> pd.DataFrame:
        """One row for each operator output: the device's tensor against the graph replayed on torch.

        Args:
            reference: "replay" for the record's graph, or "float" for the model as it was before quantization.
                By default the replay, unless `float_model` is given.
            float_model: for "float", the real model: a module, an ExportedProgram, a .pt2 file, or the label of a
                float graph stored in the record. Or only its weights, for a rebuilt one: a state dict, or its file.
            allowed: the relative L2 error that an operator may add, in place of the derived bound: one number, or
                a mapping from operator types, modules or backends to numbers.
            precision: "float16" or "bfloat16" if delegates compute in that behind float32 edges, or such a mapping.
        """
        table = self._session.errors(run, reference, float_model, allowed=allowed, precision=precision)
        return frames.shown(table, frames.ERRORS)

    @public
    def diagnose(self, *, allowed: Allowed = None, precision: Precision = None) -> Diagnosis:
        """Names the operators at fault, over all runs. The options are those of `errors`."""
        from inspector.results import Diagnosis

        return Diagnosis(self._session.findings(allowed, precision), self)

    @public
    def show(
        self,
        name: str | int,
        run: int | None = None,
        *,
        output: int = 0,
        iteration: int = 0,
        accumulated: bool = False,
        allowed: Allowed = None,
        precision: Precision = None,
    ) -> Closeup:
        """One output up close: its verdict, its metrics, its worst elements, and a map of where the errors lie.

        Args:
            name: a node or a module, whole or in part, or an instruction's number. In an `nn.Sequential`, "1" is the
                module and 1 the instruction.
            run: by default the first with a finding there, or else 0. To find it, all runs are diagnosed.
            accumulated: include the errors of the operators before it.
        """
        from inspector.results import Closeup

        policy = {"allowed": allowed, "precision": precision}
        return Closeup(self._session.output_detail(name, run, output, iteration, accumulated, **policy))

    @public
    def repro(
        self,
        name: str | int,
        folder: str | os.PathLike[str] = "repro",
        run: int | None = None,
        *,
        output: int = 0,
        iteration: int = 0,
        allowed: Allowed = None,
        precision: Precision = None,
    ) -> list[Path]:
        """Writes one output as a pytest case that needs none of our code, and returns the paths of its files.

        For a finding of `locate` on a built-in target, it is a script that fails on the real runtime, and has been run.
        """
        if not isinstance(folder, str | os.PathLike):
            raise InspectorError(f"the folder to write to is {described(folder)}; give a path, and a run as run=")
        return self._session.repro(name, folder, run, output, iteration, allowed=allowed, precision=precision)

    @public
    def output_errors(
        self,
        run: int = 0,
        *,
        case: int | None = None,
        reference: str | None = None,
        float_model: FloatSource = None,
        keep_float: Names = None,
    ) -> pd.DataFrame:
        """The model's outputs against the run's bundled test case, or `case`, or else against the replay.

        With reference="float", against the unquantized model. With `keep_float`, the outputs are not the device's,
        but those predicted with these modules left in float.
        """
        return frames.shown(self._session.output_errors(run, case, reference, float_model, keep_float), frames.OUTPUTS)

    @public
    def quantization(
        self,
        *,
        by: str = "quantizer",
        keep_float: Names = None,
        float_model: FloatSource = None,
        inputs: Any = None,
        metric: Metric | None = None,
    ) -> pd.DataFrame:
        """Every quantizer, ranked by the error that it alone causes in the model's outputs.

        Args:
            by: "quantizer", or "layer" or "module" to group them.
            keep_float: modules or nodes to leave in float. The column `output_error` is then the prediction.
            float_model: as for `errors`.
            inputs: tuples of arguments to average over, in place of those of the dump's runs.
            metric: as for `repair`. Each error is then how far the metric is from the float model's own figure.
        """
        with self._session.quantization(float_model, inputs, metric) as analysis:
            return frames.shown(analysis.table(by, keep_float), frames.QUANTIZERS)

    @public
    def suggest_float(
        self,
        *,
        target: float | None = None,
        layers: int | None = None,
        float_model: FloatSource = None,
        inputs: Any = None,
        metric: Metric | None = None,
    ) -> pd.DataFrame:
        """Layers to keep in float: as few as bring the outputs' relative L2 error to `target`, and at most `layers`.

        With neither, the best six. Each row has the error predicted with it and all above it in float.
        With a `metric`, `target` is the bound of that.
        """
        return self._session.suggest_float(target, layers, float_model, inputs, metric)

    @public
    def suggest_quantization(
        self, *, float_model: FloatSource = None, inputs: Any = None, metric: Metric | None = None
    ) -> pd.DataFrame:
        """Changes to the quantization recipe that lower the outputs' error, best first, each with its `code`.

        Each row is simulated on its own. The options are those of `quantization`.
        """
        with self._session.quantization(float_model, inputs, metric) as analysis:
            return analysis.changes()

    @public
    def headroom(self) -> pd.DataFrame:
        """Each layer's largest value over all runs, and how many times larger it may get before float16 overflows."""
        with self._session.quantization() as analysis:
            return frames.shown(analysis.headroom(), frames.HEADROOM)

    @public
    def tokens(
        self,
        *,
        tokenizer: Any = None,
        by: str = "run",
        reference: str | None = None,
        float_model: FloatSource = None,
        unit: str | None = None,
    ) -> pd.DataFrame:
        """A language model's runs: their speed, and how far each one's next token is from the reference's.

        Args:
            tokenizer: the model's, or anything else that can `decode` a list of tokens. It adds their text.
            by: "run", or "layer" for the accumulated error of each module in each run.
            reference, float_model: as for `errors`. For a capture of a `Prompt`, the default is the model's `generate`.
        """
        if by not in ("run", "layer"):
            raise InspectorError(f"tokens cannot be listed by {by!r}; choose run or layer")
        found = self._session.generation(reference, float_model, unit)
        return tokens_table(found.with_text(tokenizer)) if by == "run" else found.layers.copy()

    @public
    def memory(self, *, by: str = "tensor") -> pd.DataFrame:
        """What the program's methods need, by "tensor", "kind" or "module". It needs the .pte file."""
        found = memory(self._recording)
        table = found.table(by)
        for note in found.notes:
            warn(note)
        return frames.shown(table, frames.MEMORY)

    @public
    def values(self, instruction: int, run: int = 0, *, iteration: int = 0) -> list[Any]:
        """What an instruction logged: a kernel's results, or a delegate's arguments and then its results."""
        if not isinstance(instruction, Integral):
            raise InspectorError(
                f"an instruction goes by its number, and this is {described(instruction)}; "
                "for the output of a node or a module, use tensor(name)"
            )
        return self._recording.values(instruction, run, iteration)

    @public
    def outputs(self, run: int = 0) -> list[Any]:
        """What the method returned."""
        return self._recording.outputs(run)

    @public
    def tensor(self, node: str | int, run: int = 0, *, output: int = 0, iteration: int = 0) -> torch.Tensor:
        """The device's output of a node, a module or an instruction, named as for `show`."""
        return self._session.tensor(node, run, output, iteration)

    @public
    def reference(self, node: str | int, run: int = 0, *, output: int = 0, iteration: int = 0) -> torch.Tensor:
        """The same output in the replay."""
        return self._session.reference(node, run, output, iteration)
