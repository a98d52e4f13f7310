"""Runs an exported program on a target, and writes a folder that needs no runtime to be read.

The dump has an instruction for each output and each tap. The graph is in a record with a manifest, which ties them.
"""

import io
import json
import time
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch._export.serde.serialize import serialize
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only

from inspector.backends.in_process import UNNAMED
from inspector.capturing.taps import tapped
from inspector.exceptions import InspectorError
from inspector.io.writing import WholeFiles, make_folder
from inspector.progress import progress
from inspector.render.text import first_line
from inspector.runtimes.executorch.etdump.runs import EXECUTE
from inspector.runtimes.executorch.etdump.writer import DumpWriter
from inspector.runtimes.executorch.etrecord.record import CAPTURE_VERSION, EDGE, MANIFEST, MARKER
from inspector.targets.runner import Target

Call = tuple[tuple[Any, ...], dict[str, Any]]

DUMP, BUFFER, INPUTS, GRAPH = "model.etdp", "debug.bin", "inputs.pt", "model.graph"
TARGETS_FILES = ("model.pte", "timings/model.etdp")


class TargetError(InspectorError):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"{reason}. Try the submodule that you suspect, or other options for the target; "
            "inspector.targets.eager() takes any exported model"
        )


@dataclass(frozen=True)
class Job:
    program: ExportedProgram
    calls: list[Call]
    target: Target
    eager_outputs: list[list[torch.Tensor]]  # of each call; none, if there was only a program
    keeps_files: bool = True  # the target's own, such as its program
    pause: float = 0  # seconds before each run


@contextmanager
def quiet_export() -> Iterator[None]:
    """torch warns of its own code each time that a program is copied, which is dozens of times a lowering."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        yield


@quiet_export()
def write_capture(job: Job, taps: Collection[str], folder: Path) -> None:
    program = tapped(job.program, taps)
    stored = serialize(program)  # before the target has it, as that may change it
    nodes = {node.name: node for node in program.graph.nodes}
    outputs = [nodes[str(name)] for name in program.graph_signature.user_outputs]
    positions = {node: position for position, node in enumerate(outputs)}
    logged = [positions[node] for node in nodes.values() if node in positions and node.op == "call_function"]
    dtypes = [node.meta["val"].dtype for node in outputs]
    function = _prepared(job, program)
    manifest = {
        "version": CAPTURE_VERSION,
        "backend": str(getattr(function, "backend", UNNAMED.name)),
        "outputs": len(outputs) - len(taps),
        "taps": len(taps),
        "logged": [position - len(outputs) for position in logged],
    }
    make_folder(folder)
    with WholeFiles() as files:
        with torch.no_grad(), files.open(folder / BUFFER) as buffer:
            writer = DumpWriter(buffer)
            manifest["errors"] = _log_runs(writer, job, function, dtypes, logged, len(outputs) - len(taps))
        targets_files = function.files() if job.keeps_files and hasattr(function, "files") else {}
        for name in TARGETS_FILES:
            if name in targets_files:
                make_folder((folder / name).parent)
                files.write(folder / name, bytes(targets_files[name].map()))
            else:
                files.remove(folder / name)
        with files.open(folder / GRAPH) as file:
            _write_record(file, stored, manifest, job.eager_outputs)
        with files.open(folder / INPUTS) as file:
            torch.save([tuple(map(_on_host, tree_leaves(call))) for call in job.calls], file)
        files.write(folder / DUMP, writer.finish())


def _log_runs(
    writer: DumpWriter, job: Job, function: Any, dtypes: list[torch.dtype], logged: list[int], returned: int
) -> dict[int, str]:
    """What the target raised, by run. Of its results, the first `returned` are the model's."""
    errors = {}
    for run, call in enumerate(progress(job.calls, "capturing", "run")):
        time.sleep(job.pause)
        try:
            results, nanoseconds = _run(function, call, dtypes)
        except InspectorError:
            raise
        except Exception as error:  # a failed run is a finding, and the dump keeps it
            errors[run] = first_line(error)
        else:
            refs = [writer.store(result) for result in results]
            for instruction, position in enumerate(logged):
                writer.value(instruction, refs[position])
            writer.span(None, EXECUTE, 0, nanoseconds)
            for ref in refs[:returned]:
                writer.value(None, ref)
        writer.end_run()
    return errors


def _prepared(job: Job, program: ExportedProgram) -> Any:
    try:
        function = job.target(program)
    except InspectorError:
        raise
    except Exception as error:  # a compiler raises every kind
        raise TargetError(f"the target cannot take the model: {first_line(error)}") from error
    if not callable(function):
        raise InspectorError(
            f"the target returned a {type(function).__name__}; it must return a function of the inputs"
        )
    return function


def _run(function: Any, call: Call, dtypes: list[torch.dtype]) -> tuple[list[torch.Tensor], int]:
    """Some runtimes return the inputs that the model wrote to before its outputs, and some return arrays."""
    arguments, keywords = tree_map_only(torch.Tensor, torch.clone, call)
    start = time.perf_counter_ns()
    returned = [_on_host(torch.as_tensor(leaf)) for leaf in tree_leaves(function(*arguments, **keywords))]
    nanoseconds = getattr(function, "nanoseconds", None) or time.perf_counter_ns() - start
    if len(returned) < len(dtypes):
        raise InspectorError(
            f"the target returned {len(returned)} tensors, and the program that it got has {len(dtypes)} outputs; "
            "run that very program, and return them all in order"
        )
    return [result.to(dtype) for result, dtype in zip(returned[-len(dtypes) :], dtypes, strict=True)], nanoseconds


def _on_host(value: Any) -> Any:
    return value.detach().as_subclass(torch.Tensor).cpu() if torch.is_tensor(value) else value


def _write_record(
    file: BinaryIO, stored: Any, manifest: dict[str, Any], eager_outputs: list[list[torch.Tensor]]
) -> None:
    graph = f"{EDGE}/forward"
    members = {
        MARKER: b"",
        MANIFEST: json.dumps(manifest).encode(),
        "debug_handle_map": b'{"forward": {}}',
        graph: stored.exported_program,
        f"{graph}_state_dict": stored.state_dict,
        f"{graph}_constants": stored.constants,
    }
    if eager_outputs:
        torch.save({"forward": [list(map(_on_host, outputs)) for outputs in eager_outputs]}, saved := io.BytesIO())
        members["reference_outputs"] = saved.getvalue()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
