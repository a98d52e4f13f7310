"""ExecuTorch. Its runtime can abort, so it runs in a process of its own, or wherever the user's script takes it."""

import copy
import pickle
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from inspector.exceptions import InspectorError
from inspector.io.source import Source
from inspector.io.tensor_files import read_raw
from inspector.ir.trace import CPU
from inspector.numerics.layouts import dim_order, from_memory, to_bytes
from inspector.runtimes.executorch.etdump.runs import DELEGATE_CALL
from inspector.runtimes.executorch.program.reader import Program
from inspector.targets.runner import Target, optional_module

_WORKER = Path(__file__).with_name("executorch_worker.py")
_LOG_LINES = 3
_LOG_NOISE = ("cpuinfo", "threadpool", "arg ", "operator_registry.cpp:278")


def executorch(
    *,
    partitioner: Sequence[Any] | Any = (),
    lower: Callable[[ExportedProgram], Any] | None = None,
    run: Callable[[Path], object] | None = None,
) -> Target:
    """Lowers the program and runs it on the ExecuTorch runtime.

    Args:
        partitioner: those for `to_edge_transform_and_lower`. With none, CPU kernels run everything.
        lower: your own lowering in its place. It returns what `to_executorch()` does, or the bytes of a .pte file.
        run: runs it elsewhere, once for each input. It is given a folder with model.pte and input0.bin, input1.bin
            and so on, and must leave output0.bin and so on there: each a tensor's bytes. It may leave a model.etdp.
    """
    if lower is not None and partitioner:
        raise InspectorError("give partitioner= or lower=, not both; your own lowering chooses its partitioners")
    exir = optional_module("executorch.exir", "executorch")
    partitioners = list(partitioner) if isinstance(partitioner, Sequence) else [partitioner]

    def standard(program: ExportedProgram) -> Any:
        if any("quantized_decomposed" in str(node.target) for node in program.graph.nodes):
            optional_module("executorch.kernels.quantized", "executorch")  # registers their out variants
        config = exir.EdgeCompileConfig(_check_ir_validity=False)
        edge = exir.to_edge_transform_and_lower(program, partitioner=partitioners, compile_config=config)
        return edge.to_executorch()

    idle: list[_Worker] = []  # one takes seconds to start, so it serves the next program too

    def target(program: ExportedProgram) -> _Runner:
        if run is not None:
            return _Runner(_Elsewhere(program, run), (lower or standard)(program))
        worker = idle.pop() if idle and idle[-1].is_alive else _Worker()  # it starts up during the lowering
        runner = _Runner(worker, (lower or standard)(program))
        weakref.finalize(runner, idle.append, worker)
        return runner

    return target


class _Runner:
    def __init__(self, place: "_Worker | _Elsewhere", lowered: Any) -> None:
        lowered = lowered.to_executorch() if hasattr(lowered, "to_executorch") else lowered
        if not isinstance(content := getattr(lowered, "buffer", lowered), bytes | bytearray):
            raise InspectorError(f"lower returned a {type(lowered).__name__}; return what to_executorch() does")
        self._place, self._folder = place, Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        (self._folder / "model.pte").write_bytes(content)
        self.nanoseconds: int | None = None  # of the last run, without the way there and back
        methods = Program(Source.named("the lowered program", bytes(content))).methods.values()
        calls = [instruction for method in methods for instruction in method.instructions]
        self.backend = next((call.name for call in calls if call.call == DELEGATE_CALL), CPU)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        outputs, self.nanoseconds = self._place.execute(self._folder, arguments, keywords)
        return outputs

    def files(self) -> dict[str, Path]:
        """What a capture keeps, by its names there. The dump has the runtime's own timings, and no tensors."""
        self._place.write_timings(self._folder)
        kept = {"model.pte": "model.pte", "timings/model.etdp": "model.etdp"}
        return {name: path for name, own in kept.items() if (path := self._folder / own).exists()}


class _Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (it lives as long as the process)
        # -P keeps this package's folder off the path, where its file names could hide a library's.
        self._process = subprocess.Popen(
            [sys.executable, "-P", _WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )
        weakref.finalize(self, _stop, self._process, self._log)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def execute(self, folder: Path, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, int | None]:
        return self._ask(folder, tree_leaves((arguments, keywords)))

    def write_timings(self, folder: Path) -> None:
        if self.is_alive:
            self._ask(folder, None)

    def _ask(self, folder: Path, inputs: list[Any] | None) -> tuple[Any, int | None]:
        assert self._process.stdin
        assert self._process.stdout
        self._log.seek(0)
        self._log.truncate()
        try:
            pickle.dump((folder, inputs), self._process.stdin)
            self._process.stdin.flush()
            outputs, nanoseconds, error = pickle.load(self._process.stdout)  # from our own child
        except (EOFError, BrokenPipeError):
            error = f"the runtime's process ended with status {self._process.wait()}"
        if error:
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").splitlines()
            lines = [line for line in lines if line.startswith("[") and not any(word in line for word in _LOG_NOISE)]
            raise RuntimeError("; ".join([*lines[:_LOG_LINES], error]))
        return outputs, nanoseconds


def _stop(process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
    process.kill()
    process.communicate()
    log.close()


class _Elsewhere:
    def __init__(self, program: ExportedProgram, run: Callable[[Path], object]) -> None:
        self._run, self._module = run, copy.deepcopy(program).module()  # a lowering may change the program
        self._skipped = len(program.graph_signature.user_inputs_to_mutate)  # the runtime returns those first

    def execute(self, folder: Path, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, int | None]:
        for stale in folder.glob("*put*.bin"):
            stale.unlink()
        for index, tensor in enumerate(filter(torch.is_tensor, tree_leaves((arguments, keywords)))):
            (folder / f"input{index}.bin").write_bytes(to_bytes(tensor, dim_order(tensor)).numpy().tobytes())
        self._run(folder)
        examples = enumerate(tree_leaves(self._module(*arguments, **keywords)), self._skipped)  # bytes have no shape
        return [_read_like(example, folder / f"output{index}.bin") for index, example in examples], None

    def write_timings(self, folder: Path) -> None:
        """The user's script has left them, if it takes any."""


def _read_like(example: torch.Tensor, path: Path) -> torch.Tensor:
    if not path.exists() or path.stat().st_size != example.nbytes:
        raise InspectorError(f"run left no {path.name} of {example.nbytes:,} bytes; it must bring back every output")
    elements = read_raw(Source.at(path, "output"), 0, example.numel(), example.dtype)
    return from_memory(elements, example.shape, dim_order(example))
