"""Opens an .onnx file, with the tensors that it keeps in other files."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from inspector.exceptions import InspectorError
from inspector.io.source import Location, Source

_MOST_BYTES = 2 << 30  # that protobuf can hold
_LFS_POINTER = b"version https://git-lfs"


def read_model(location: Location | Source, *, with_weights: bool = True) -> onnx.ModelProto:
    """Without `with_weights`, external data stays where it is."""
    source = Source.at(location, "model")
    if source.size > _MOST_BYTES:
        raise InspectorError(f"{source.name}: over the 2 GiB that an ONNX file can have; give the .onnx file itself")
    if source.head(len(_LFS_POINTER)) == _LFS_POINTER:
        raise InspectorError(f"{source.name}: only a Git LFS pointer; fetch the model with git lfs pull")
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(memoryview(source.map()) if source.size else b"")
    except DecodeError:
        model = onnx.ModelProto()
    # The operator sets are written after the graph, so a file that is cut just there lacks them.
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise InspectorError(f"{source.name}: not an ONNX model, or cut short; copy the .onnx file again")
    for tensor in external_tensors(model) if with_weights else ():
        _load(tensor, source.name)
    return model


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in all_tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from _in_graph(model.graph)
    for function in model.functions:
        yield from _in_attributes(function.attribute_proto)
        yield from _in_attributes(attribute for node in function.node for attribute in node.attribute)


def _in_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
    yield from _in_attributes(attribute for node in graph.node for attribute in node.attribute)


def _in_attributes(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for sparse in [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors:
            yield from (sparse.values, sparse.indices)
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _in_graph(graph)


def _load(tensor: onnx.TensorProto, model_name: str) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    source = Source.at(_data_path(model_name, entries.get("location", "")), "model's external data", unpack=False)
    offset, length = entries.get("offset", "0"), entries.get("length")
    if not (offset.isdecimal() and (length is None or length.isdecimal())):
        raise InspectorError(f"{model_name}: does not say where {tensor.name} lies in its data; save the model again")
    end = source.size if length is None else int(offset) + int(length)
    if not int(offset) <= end <= source.size:
        raise InspectorError(
            f"{source.name}: has {source.size:,} bytes, and {tensor.name} ends at byte {end:,}; copy the file again"
        )
    with source.open() as file:
        file.seek(int(offset))
        tensor.raw_data = file.read(end - int(offset))
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _data_path(model_name: str, location: str) -> Path:
    """A file must not name others of the user's. Hugging Face's cache links a model and its data into one folder."""
    model = Path(model_name)
    if not model.is_file():
        raise InspectorError(f"{model_name}: has external data, which lies beside its file; give the file's path")
    path, folders = model.parent / location, (model.parent.resolve(), model.resolve().parent)
    is_named_inside = Path(os.path.abspath(path)).is_relative_to(os.path.abspath(model.parent))
    if "\0" in location or not (is_named_inside and any(path.resolve().is_relative_to(one) for one in folders)):
        raise InspectorError(
            f"{model_name}: its external data {location!r} lies outside its own folder, and is not read; "
            "save the model with its data beside it"
        )
    return path
