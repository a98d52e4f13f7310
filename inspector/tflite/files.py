"""Reads and writes .tflite files, as the objects that flatc makes of LiteRT's schema."""

import os
import struct
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

import flatbuffers
import numpy as np

from inspector.exceptions import InspectorError
from inspector.io.extras import optional_module
from inspector.io.source import Source

_IDENTIFIER = b"TFL3"
_MOST_BYTES = 2 << 30  # of a flatbuffer. A larger file has its weights behind that, and we could add no taps to it
ABSENT = -1  # in place of an optional operand's index

FlatModel: TypeAlias = Any  # a ModelT


def schema() -> ModuleType:
    return optional_module("ai_edge_litert.schema_py_generated", "litert")


@cache
def names_in(enumeration: str) -> dict[int, str]:
    members = vars(getattr(schema(), enumeration))
    return {number: name for name, number in members.items() if not name.startswith("_")}


def listed(vector: Any) -> list[Any]:
    """The schema's objects have None for an empty vector, and NumPy's arrays for numbers."""
    return [] if vector is None else vector.tolist() if isinstance(vector, np.ndarray) else list(vector)


def text(string: bytes | None) -> str:
    return (string or b"").decode(errors="replace")


def is_tflite_file(path: str | os.PathLike[str]) -> bool:
    """By its name, or else by its mark."""
    if os.fspath(path).lower().removesuffix(".gz").endswith(".tflite"):
        return True
    return os.path.isfile(path) and _has_mark(Source.at(path, "model", unpack=False).head(8))


def _has_mark(content: bytes) -> bool:
    return content[4:8] == _IDENTIFIER


def read_content(model: str | os.PathLike[str] | bytes) -> tuple[bytes, str]:
    """With what to call it."""
    source = Source.named("the model", model) if isinstance(model, bytes) else Source.at(model, "model")
    if source.size >= _MOST_BYTES:
        raise InspectorError(f"{source.name}: over the limit of {_MOST_BYTES >> 30} GiB; convert a part of the model")
    return source.head(source.size), source.name


def unpack(content: bytes, name: str) -> FlatModel:
    """The weights are views of `content`."""
    if not _has_mark(content):
        raise InspectorError(f"{name}: not a .tflite model, as it lacks the mark TFL3; give the converter's own file")
    try:
        model = schema().ModelT.InitFromPackedBuf(content, 0)
        for buffer in listed(model.buffers):
            if buffer.offset > 1:  # it lies behind the flatbuffer
                buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        problem = next(_problems(model), None)
    except (struct.error, ValueError, TypeError, IndexError, OverflowError):
        problem = "it points past its own end"
    if problem:
        raise InspectorError(f"{name}: cut short or damaged, as {problem}; copy or convert it again")
    if listed(getattr(model, "externalBuffers", None)):
        raise InspectorError(f"{name}: keeps weights in other files, which are not read; convert it with them inside")
    return model


def pack(model: FlatModel) -> bytes:
    builder = flatbuffers.Builder(1024 + sum(len(buffer.data) for buffer in model.buffers if buffer.data is not None))
    builder.Finish(model.Pack(builder), _IDENTIFIER)
    return bytes(builder.Output())


def _problems(model: FlatModel) -> Iterator[str]:
    """Of its indices. What an operator makes of its operands is for the runtime to refuse."""
    subgraphs = listed(model.subgraphs)
    if not subgraphs:
        yield "it has no graph"
    for subgraph in subgraphs:
        tensors, operators = listed(subgraph.tensors), listed(subgraph.operators)
        operands = [index for operator in operators for index in listed(operator.inputs) if index != ABSENT]
        results = [index for operator in operators for index in listed(operator.outputs)]
        if not _are_within([*listed(subgraph.inputs), *listed(subgraph.outputs), *operands, *results], tensors):
            yield "a graph names a tensor that it does not have"
        if not _are_within([tensor.buffer for tensor in tensors], listed(model.buffers)):
            yield "a tensor names a buffer that the file does not have"
        if not _are_within([operator.opcodeIndex for operator in operators], listed(model.operatorCodes)):
            yield "an operator has no code"
    for signature in listed(model.signatureDefs):
        subgraph = subgraphs[signature.subgraphIndex]
        for names, indices in ((signature.inputs, subgraph.inputs), (signature.outputs, subgraph.outputs)):
            if {entry.tensorIndex for entry in listed(names)} != set(listed(indices)):
                yield "a signature does not fit its graph"


def _are_within(indices: list[int], items: list[Any]) -> bool:
    return all(0 <= index < len(items) for index in indices)
