"""Writes the target's side of a capture as an ETDump, with an instruction for each value that it returned."""

from typing import BinaryIO

from inspector.exceptions import InspectorError
from inspector.ir.trace import StoredTensor
from inspector.runtimes.captures.capture import Capture
from inspector.runtimes.executorch.etdump.events import TensorRef
from inspector.runtimes.executorch.etdump.runs import EXECUTE
from inspector.runtimes.executorch.etdump.writer import DumpWriter


def write_dump(capture: Capture, buffer: BinaryIO) -> bytes:
    """Writes the tensors to the buffer, and returns the dump."""
    writer = DumpWriter(buffer)
    for run in capture.runs:
        if not run.failure:
            tensors = {id(tensor): tensor for tensor in (*run.values.values(), *run.outputs)}
            refs = {key: _stored(writer, tensor) for key, tensor in tensors.items()}
            for instruction, tensor in enumerate(run.values.values()):
                writer.value(instruction, refs[id(tensor)])
            writer.span(None, EXECUTE, run.start, run.start + run.nanoseconds)
            for tensor in run.outputs:
                writer.value(None, refs[id(tensor)])
        writer.end_run()
    return writer.finish()


def _stored(writer: DumpWriter, tensor: StoredTensor) -> TensorRef:
    if (ref := writer.store(tensor.read())) is None:
        raise InspectorError(f"a dump cannot hold a tensor of {tensor.dtype}; have the model return another type")
    return ref
