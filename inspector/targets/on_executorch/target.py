"""ExecuTorch. Its runtime can abort, so it runs in a process of its own, or wherever the user's script takes it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from inspector.exceptions import InspectorError
from inspector.io.extras import optional_module
from inspector.io.source import Source
from inspector.io.worker import Workers
from inspector.ir.experiment import Runtime
from inspector.runtimes.captures.operator_times import OperatorTimes
from inspector.targets.on_executorch.elsewhere import Elsewhere, shape_witness
from inspector.targets.on_executorch.here import Here, start_worker
from inspector.targets.on_executorch.lowering import PROGRAM_FILE, Lowered, lower_to_files
from inspector.targets.on_executorch.timing import Refusals, operator_times
from inspector.targets.on_executorch.workarounds import editable_copy, off_the_delegate
from inspector.targets.program_io import ProgramIO
from inspector.targets.quantizing import QuantizingTarget
from inspector.targets.runner import RunAgain, Target, require_program
from inspector.targets.toolchain import BuiltInTarget, Toolchain, ToolchainStep, Workarounds, is_timing_operators

_TIMINGS = "timings/model.etdp"


def executorch(
    *,
    partitioner: Sequence[Any] | Any = (),
    lower: Callable[[ExportedProgram], Any] | None = None,
    run: Callable[[Path], object] | None = None,
    quantizer: Any = None,
    calibration: Any = None,
) -> Target:
    """Lowers the program and runs it on the ExecuTorch runtime.

    Args:
        partitioner: those for `to_edge_transform_and_lower`. With none, CPU kernels run everything.
        lower: your own lowering in its place. It returns what `to_executorch()` does, or the bytes of a .pte file.
        run: runs it elsewhere, once for each input. It is given a folder with model.pte and input0.bin, input1.bin
            and so on, and must leave output0.bin and so on there: each a tensor's bytes. It may leave a model.etdp.
            The folder's runs.txt tells runner/capture.cpp the rest: shapes, .ptd files and, if the program has
            state, the runs before this one.
        quantizer: a PT2E quantizer. The target then takes the float model, and quantizes it before it lowers it.
        calibration: with `quantizer`, a list of the model's inputs, in the forms that `locate` takes.
    """
    if lower is not None and partitioner:
        raise InspectorError("give partitioner= or lower=, not both; your own lowering chooses its partitioners")
    exir = optional_module("executorch.exir", "executorch")
    partitioners = list(partitioner) if isinstance(partitioner, Sequence) else [partitioner]
    workers = Workers(start_worker)

    config = exir.EdgeCompileConfig(_check_ir_validity=False)

    def with_partitioners(chosen: list[Any], program: ExportedProgram) -> Any:
        if any("quantized_decomposed" in str(node.target) for node in program.graph.nodes):
            optional_module("executorch.kernels.quantized", "executorch")  # registers their out variants
        options = {"partitioner": chosen, "compile_config": config, "generate_etrecord": is_timing_operators()}
        return exir.to_edge_transform_and_lower(program, **options).to_executorch()

    def lowered_by(lowering: Callable[[ExportedProgram], Any], program: ExportedProgram) -> _Function:
        require_program(program)
        io, refusals = ProgramIO.of(program), Refusals(partitioners)
        witness = None if run is None else shape_witness(program)  # before the lowering, which may change the program
        if run is None:
            workers.warm_up()  # a process starts during the lowering
        with refusals.listening() if is_timing_operators() else nullcontext():
            lowered = lower_to_files(program, io, lowering)
        # No local may hold the worker, since the lowering leaves tracebacks behind that keep this frame alive.
        if run is None:
            return _Function(io, lowered, Here(lowered, workers), refusals)
        return _Function(io, lowered, Elsewhere(lowered, io, run, witness), refusals)

    def edge_in_torch(program: ExportedProgram) -> Any:
        return exir.to_edge(program, compile_config=config).exported_program().module()

    steps = [
        ToolchainStep("to_edge", edge_in_torch),
        ToolchainStep("kernel", partial(lowered_by, partial(with_partitioners, []))),
    ]
    if lower is not None:  # its own passes may be at fault as well as its delegates
        steps.append(ToolchainStep("", partial(lowered_by, lower)))
    elif partitioners:
        steps.append(ToolchainStep("delegate", partial(lowered_by, partial(with_partitioners, partitioners))))
    classes = [f"{type(one).__module__}.{type(one).__name__}" for one in partitioners]
    runtime = Runtime("executorch", {"partitioners": classes}) if lower is None and run is None else None
    workarounds = Workarounds(
        partial(off_the_delegate, partitioners),
        lambda variables: executorch(partitioner=variables["partitioners"], run=run),
        lambda: {"partitioners": list(map(editable_copy, partitioners))},
    )
    toolchain = Toolchain(steps, runtime=runtime, workarounds=workarounds, times_operators=True)
    target = BuiltInTarget(steps[-1].target, toolchain)
    return target if quantizer is None and calibration is None else QuantizingTarget(target, quantizer, calibration)


class _Function:
    def __init__(self, io: ProgramIO, lowered: Lowered, place: Here | Elsewhere, refusals: Refusals) -> None:
        self._io, self._lowered, self._place, self._refusals = io, lowered, place, refusals
        self._runs = 0
        self._timings: Source | None = None
        self._has_new_timings = False
        self.backend = lowered.backend
        self.nbytes = lowered.folder.nbytes
        self.nanoseconds: int | None = None  # of the last run, without the way there and back

    def __call__(self, /, *arguments: Any, **keywords: Any) -> list[Any]:
        leaves = self._io.flatten(arguments, keywords)
        self._runs += 1
        self._has_new_timings = True
        self.nanoseconds = None
        results, self.nanoseconds = self._place.execute(leaves)
        first_output = len(results) - len(self._io.outputs)
        first_write = first_output - len(self._io.written_inputs)
        self._io.write_back(leaves, results[first_write:first_output])
        return results[first_output:]

    def files(self) -> dict[str, Source]:
        """What a capture keeps, by its names there. The dump has the runtime's own timings, and no tensors."""
        folder = self._lowered.folder
        files = {name: folder.source(name) for name in (PROGRAM_FILE, *self._lowered.data_files)}
        if self._has_new_timings:
            self._has_new_timings = False
            name = f"after-{self._runs}-runs.etdp"  # a name of its own, as an earlier dump may still be read
            self._place.save_timings(folder.path / name)
            if (folder.path / name).exists():
                self._timings = folder.source(name)
        if self._timings is not None:
            files[_TIMINGS] = self._timings
        return files

    def operator_times(self, run_again: RunAgain) -> OperatorTimes | None:
        """The runtime has timed the runs that were made, at no cost to speak of."""
        if isinstance(self._place, Elsewhere):
            dumps = self._place.dumps
            return operator_times(self._lowered, dumps, self._refusals, only_last=True) if dumps else None
        dump = self.files().get(_TIMINGS)
        return operator_times(self._lowered, [dump], self._refusals, only_last=False) if dump else None
