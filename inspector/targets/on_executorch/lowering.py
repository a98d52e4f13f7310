"""Lowers a program to ExecuTorch's files, and says how the lowered method takes and returns its values."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from inspector.exceptions import InspectorError
from inspector.ir.trace import CPU
from inspector.numerics.layouts import contiguous_order, from_memory, to_memory
from inspector.runtimes.executorch.etdump.runs import DELEGATE_CALL
from inspector.runtimes.executorch.program.reader import PlannedTensor, Program
from inspector.targets.on_executorch.inputs import with_plain_inputs
from inspector.targets.program_io import ProgramIO
from inspector.targets.scratch import ScratchFolder
from inspector.targets.toolchain import is_timing_operators

PROGRAM_FILE, RECORD_FILE = "model.pte", "model.etrecord"


@dataclass(frozen=True)
class Lowered:
    folder: ScratchFolder
    data_files: tuple[str, ...]  # the names of the .ptd files there, beside model.pte
    backend: str
    inputs: tuple[Any, ...]  # of the method; a tensor is a PlannedTensor
    outputs: tuple[Any, ...]  # the inputs that it writes to come before the program's own outputs

    def arranged(self, leaves: Sequence[Any]) -> list[Any]:
        """A call's leaves as the method takes them. The runtime reads a tensor's memory, and ignores its strides."""
        return [_arranged(leaf, planned) for leaf, planned in zip(leaves, self.inputs, strict=True)]


def lower_to_files(program: ExportedProgram, io: ProgramIO, lower: Callable[[ExportedProgram], Any]) -> Lowered:
    program = with_plain_inputs(program)
    # With autograd on, ExecuTorch cannot lower a write of what depends on a trainable weight, as to a KV cache.
    with torch.no_grad() if io.state or io.written_inputs else nullcontext():
        result = lower(program)
        if hasattr(result, "to_executorch"):
            result = result.to_executorch()
    content = getattr(result, "buffer", result)
    if not isinstance(content, bytes | bytearray):
        raise InspectorError(f"lower returned a {type(result).__name__}; return what to_executorch() does")
    folder = ScratchFolder()
    (folder.path / PROGRAM_FILE).write_bytes(content)
    if hasattr(result, "write_tensor_data_to_file"):
        result.write_tensor_data_to_file(str(folder.path))
    if is_timing_operators():
        _save_record(result, folder.path / RECORD_FILE)
    data_files = tuple(sorted(path.name for path in folder.path.glob("*.ptd")))

    methods = Program(replace(folder.source(PROGRAM_FILE), name="the lowered program")).methods
    if "forward" not in methods:
        raise InspectorError(f"the lowered program has no method forward, only {', '.join(methods)}; name it forward")
    method = methods["forward"]
    if not data_files and any(isinstance(value, PlannedTensor) and value.is_external for value in method.values):
        raise InspectorError(
            "the lowered program keeps its weights in a .ptd file, which lower did not return; "
            "return what to_executorch() does, and not its buffer"
        )
    results = len(io.written_inputs) + len(io.outputs)
    if len(method.inputs) != len(io.inputs) or len(method.outputs) < results:
        raise InspectorError(
            f"the lowered program has {len(method.inputs)} inputs and {len(method.outputs)} outputs, where "
            f"{len(io.inputs)} and {results} are needed; lower the very program that lower is given"
        )
    return Lowered(
        folder,
        data_files,
        backend=next((str(call.name) for call in method.instructions if call.call == DELEGATE_CALL), CPU),
        inputs=tuple(method.values[position] for position in method.inputs),
        outputs=tuple(method.values[position] for position in method.outputs),
    )


def _save_record(lowered: Any, path: Path) -> None:
    """If the lowering made one that can be saved. It only serves to label times, so it needs no weights."""
    try:
        record = copy.copy(lowered.get_etrecord())
        record.exported_program = None
        edge = record.edge_dialect_program
        record.edge_dialect_program = _without_weights(edge["forward"] if isinstance(edge, dict) else edge)
        record.graph_map = {name: _without_weights(program) for name, program in (record.graph_map or {}).items()}
        record.save(path)
    except Exception:  # its serializer raises many kinds
        path.unlink(missing_ok=True)


def _without_weights(program: ExportedProgram) -> ExportedProgram:
    def hollow(weight: Any) -> Any:
        empty = torch.empty_like(weight, device="meta")
        return torch.nn.Parameter(empty, weight.requires_grad) if isinstance(weight, torch.nn.Parameter) else empty

    program = copy.copy(program)
    program._state_dict = {name: hollow(weight) for name, weight in program.state_dict.items()}  # noqa: SLF001
    return program


def _arranged(leaf: Any, planned: Any) -> Any:
    if isinstance(leaf, str):
        return None  # the export bakes a string into the graph, and ExecuTorch takes None in its place
    if not torch.is_tensor(leaf):
        return leaf
    tensor = leaf.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
    order = contiguous_order(tensor.ndim)
    if isinstance(planned, PlannedTensor) and len(planned.dim_order) == tensor.ndim:
        order = planned.dim_order
    elements = to_memory(tensor, order).clone(memory_format=torch.contiguous_format)  # not a view of a larger storage
    return from_memory(elements, tensor.shape, order)
