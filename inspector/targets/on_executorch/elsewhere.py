"""Runs a lowered program through the user's function, which exchanges the files of a folder with a device.

A runner needs to know only model.pte, input0.bin and output0.bin. runner/capture.cpp also reads runs.txt and writes
results.txt; docs/capturing.md describes both.
"""

import copy
import math
import secrets
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument
from torch.utils._pytree import tree_leaves, tree_map_only, tree_unflatten

from inspector.exceptions import InspectorError
from inspector.io.source import Source
from inspector.io.tensor_files import read_raw
from inspector.numerics.layouts import from_memory, to_bytes
from inspector.runtimes.executorch.program.reader import PlannedTensor
from inspector.targets.on_executorch.here import telling_lines
from inspector.targets.on_executorch.lowering import PROGRAM_FILE, Lowered
from inspector.targets.program_io import ProgramIO
from inspector.targets.scratch import ScratchFolder
from inspector.targets.toolchain import is_timing_operators

_RUNS, _RESULTS, _DUMP = "runs.txt", "results.txt", "model.etdp"
_OUR_RUNNER = "use inspector's runner/capture.cpp (see docs/capturing.md), and bring back the whole folder"


def shape_witness(program: ExportedProgram) -> Callable[..., Any] | None:
    """An eager copy of a program with dynamic shapes, for a runner that leaves only its outputs' bytes."""
    if not program.range_constraints:
        return None
    return copy.deepcopy(program).module()


@dataclass
class _Results:
    """What a runner says in results.txt."""

    runs: int = 0
    nanoseconds: int | None = None
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by the number of the output
    others: dict[int, Any] = field(default_factory=dict)  # the outputs that are no tensors
    log: list[str] = field(default_factory=list)
    error: str | None = None


class Elsewhere:
    """The runner starts anew on each call. So it rebuilds a program's state by repeating the runs so far."""

    def __init__(
        self, lowered: Lowered, io: ProgramIO, run: Callable[[Path], object], witness: Callable[..., Any] | None
    ) -> None:
        self._lowered, self._io, self._run, self._witness = lowered, io, run, witness
        self._earlier_runs: list[list[str]] = []  # the lines of each in runs.txt
        self.dumps: list[Source] = []  # that the runner left, each with its call's run as the last
        self._keeps_dumps = is_timing_operators()
        self._scratch = ScratchFolder()
        self._folder = self._scratch.path
        for name in (PROGRAM_FILE, *lowered.data_files):  # copies, as a script may fetch them back over these
            shutil.copyfile(lowered.folder.path / name, self._folder / name)

    def execute(self, leaves: list[Any]) -> tuple[list[Any], int | None]:
        """The method's outputs, and the nanoseconds that it took if the runner tells."""
        for pattern in ("input*.bin", "output*.bin", _RESULTS):
            for stale in self._folder.glob(pattern):
                stale.unlink()
        inputs = self._lowered.arranged(leaves)
        runs = [*self._earlier_runs, self._write_inputs(inputs, prefix="")]
        results = self._call_runner(runs)
        if len(runs) > 1 and results.runs != len(runs):
            raise InspectorError(
                f"the model keeps state between runs ({self._io.state[0]}), and your runner restarts that state: "
                f"it left no {_RESULTS} to show that it made the {len(runs)} runs of {_RUNS}; {_OUR_RUNNER}"
            )
        outputs = self._read_outputs(results, leaves)
        if self._keeps_dumps and (self._folder / _DUMP).exists():
            self.dumps.append(Source.named(f"the runner's {_DUMP}", (self._folder / _DUMP).read_bytes()))
        if self._io.state:
            self._earlier_runs.append(self._write_inputs(inputs, prefix=f"run{len(self._earlier_runs)}_"))
        return outputs, results.nanoseconds

    def save_timings(self, path: Path) -> None:
        if (self._folder / _DUMP).exists():
            shutil.copyfile(self._folder / _DUMP, path)

    def _write_inputs(self, inputs: list[Any], prefix: str) -> list[str]:
        """Writes a file for each tensor, and returns the run's lines."""
        lines, tensors = ["run"], 0
        for value, planned in zip(inputs, self._lowered.inputs, strict=True):
            if not torch.is_tensor(value):
                lines.append(_line_of(value))
                continue
            name = f"{prefix}input{tensors}.bin"
            tensors += 1
            if not isinstance(planned, PlannedTensor) or (_dtype(planned), len(planned.shape)) != (
                value.dtype,
                value.ndim,
            ):
                raise InspectorError(
                    f"{name} would be {value.dtype} {list(value.shape)}, which the lowered program would misread; "
                    "give inputs of the types and ranks that it was exported with"
                )
            to_bytes(value, planned.dim_order).numpy().tofile(self._folder / name)
            lines.append(" ".join(["tensor", name, *map(str, value.shape)]))
        return lines

    def _call_runner(self, runs: list[list[str]]) -> _Results:
        request = secrets.token_hex(8)  # tells this call's results from older ones that were left on the device
        lines = [f"id {request}", *(f"data {name}" for name in self._lowered.data_files)]
        lines += [line for run in runs for line in run]
        (self._folder / _RUNS).write_bytes("".join(f"{line}\n" for line in lines).encode())
        failure = None
        try:
            self._run(self._folder)
        except subprocess.CalledProcessError as error:
            failure = error
        results = _read_results(self._folder / _RESULTS, request)
        if failure is not None or results.error is not None:
            log = results.log or _printed_lines(failure)
            raise RuntimeError("; ".join([*telling_lines(log), results.error or str(failure)])) from failure
        return results

    def _read_outputs(self, results: _Results, leaves: list[Any]) -> list[Any]:
        planned_outputs = self._lowered.outputs
        first_output = len(planned_outputs) - len(self._io.outputs)
        first_write = first_output - len(self._io.written_inputs)
        shapes = results.shapes or self._expected_shapes(leaves, first_write)
        others = {
            index: output.value
            for index, output in enumerate(self._io.outputs, first_output)
            if isinstance(output, ConstantArgument)
        }
        others |= results.others
        outputs: list[Any] = []
        for index, planned in enumerate(planned_outputs[first_write:], first_write):
            if isinstance(planned, PlannedTensor):
                path = self._folder / f"output{index}.bin"
                outputs.append(_read_tensor(path, planned, shapes.get(index, planned.shape)))
            elif index in others:
                outputs.append(others[index])
            else:
                raise InspectorError(f"output {index} is a number, and run left no {_RESULTS} with it; {_OUR_RUNNER}")
        return outputs

    def _expected_shapes(self, leaves: list[Any], first_write: int) -> dict[int, tuple[int, ...]]:
        """By an eager run, where the program's own shapes are only upper bounds."""
        if self._witness is None:
            return {}
        arguments, keywords = tree_unflatten(tree_map_only(torch.Tensor, torch.clone, leaves), self._io.in_spec)
        with torch.no_grad():
            returned = tree_leaves(self._witness(*arguments, **keywords))
        values = [*(leaves[position] for position in self._io.written_inputs), *returned]
        return {index: tuple(value.shape) for index, value in enumerate(values, first_write) if torch.is_tensor(value)}


def _line_of(value: float | None) -> str:
    if value is None:
        return "none"
    if isinstance(value, bool):
        return f"bool {value:d}"
    if isinstance(value, int):
        return f"int {value}"
    return f"float {float(value)!r}"


def _printed_lines(failure: subprocess.CalledProcessError | None) -> list[str]:
    """What the runner printed, if the user's function captured that."""
    if failure is None or not failure.stderr:
        return []
    if isinstance(failure.stderr, bytes):
        return failure.stderr.decode(errors="replace").splitlines()
    return str(failure.stderr).splitlines()


def _read_results(path: Path, request: str) -> _Results:
    results = _Results()
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    if f"id {request}" not in lines:
        return results
    for line in lines:
        try:
            _read_line(line, results)
        except ValueError:
            raise InspectorError(f"run left a {_RESULTS} with the damaged line {line!r}; {_OUR_RUNNER}") from None
    return results


def _read_line(line: str, results: _Results) -> None:
    match line.split():
        case ["runs", count]:
            results.runs = int(count)
        case ["nanoseconds", count]:
            results.nanoseconds = int(count)
        case ["output", index, "tensor", *sizes]:
            results.shapes[int(index)] = tuple(map(int, sizes))
        case ["output", index, "int", value]:
            results.others[int(index)] = int(value)
        case ["output", index, "float", value]:
            results.others[int(index)] = float(value)
        case ["output", index, "bool", value]:
            results.others[int(index)] = bool(int(value))
        case ["log", *words]:
            results.log.append(" ".join(words))
        case ["error", *words]:
            results.error = " ".join(words)


def _dtype(planned: PlannedTensor) -> torch.dtype:
    dtype = getattr(torch, planned.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise InspectorError(f"the lowered program has an input or output of {planned.dtype}; cast it in the model")
    return dtype


def _read_tensor(path: Path, planned: PlannedTensor, shape: Sequence[int]) -> torch.Tensor:
    dtype, count = _dtype(planned), math.prod(shape)
    size = count * dtype.itemsize
    if not path.exists() or path.stat().st_size != size:
        raise InspectorError(f"run left no {path.name} of {size:,} bytes; it must bring back every output")
    if count == 0:
        return torch.empty(shape, dtype=dtype)
    elements = read_raw(Source.at(path, "output", unpack=False), 0, count, dtype)
    return from_memory(elements, shape, planned.dim_order)
