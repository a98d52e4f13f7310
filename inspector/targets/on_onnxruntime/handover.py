"""Puts an ONNX model in the form in which a session takes it soonest.

To serialize weights and parse them again takes three times as long as to write them to a file that the session maps.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import onnx

from inspector.onnx.files import all_tensors

_MOST_BYTES = 1 << 30  # of weights in one message. Protobuf holds under twice that
_WORTH_A_FILE = 1 << 24
_PAGE = 4096  # each weight starts on one. Smaller tensors stay in the model, where shape inference can read them
_WEIGHTS = "weights"


def needs_files(model: onnx.ModelProto, options: dict[str, Any]) -> bool:
    if _total_bytes(all_tensors(model)) > _MOST_BYTES:
        return True
    # An optimized model that the session saves would refer to our temporary file.
    is_saved = getattr(options.get("sess_options"), "optimized_model_filepath", "")
    return not is_saved and _total_bytes(filter(_is_movable, model.graph.initializer)) > _WORTH_A_FILE


def write_files(model: onnx.ModelProto, folder: Path) -> Path:
    """Returns the path of the model's own file. The model is left as it is."""
    copy = onnx.ModelProto(**_fields(model, but="graph"), graph=_fields(model.graph, but="initializer"))
    with (folder / _WEIGHTS).open("wb") as file:
        for tensor in model.graph.initializer:
            copy.graph.initializer.append(_moved(tensor, file) if _is_movable(tensor) else tensor)
    # Constants and subgraphs can hold weights too.
    is_too_large = _total_bytes(tensor for tensor in all_tensors(copy) if tensor.HasField("raw_data")) > _MOST_BYTES
    path = folder / "model.onnx"
    onnx.save(copy, path, save_as_external_data=is_too_large, location="constants", convert_attribute=True)
    return path


def _is_movable(tensor: onnx.TensorProto) -> bool:
    return tensor.HasField("raw_data") and _total_bytes([tensor]) >= _PAGE


def _moved(tensor: onnx.TensorProto, file: BinaryIO) -> onnx.TensorProto:
    offset = file.seek(math.ceil(file.tell() / _PAGE) * _PAGE)
    length = file.write(tensor.raw_data)
    moved = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    moved.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": _WEIGHTS, "offset": offset, "length": length}.items():
        moved.external_data.add(key=key, value=str(value))
    return moved


def _fields(message: onnx.ModelProto | onnx.GraphProto, but: str) -> Any:
    return {field.name: value for field, value in message.ListFields() if field.name != but}


def _total_bytes(tensors: Iterable[onnx.TensorProto]) -> int:
    return sum(math.prod(one.dims) * onnx.helper.tensor_dtype_to_np_dtype(one.data_type).itemsize for one in tensors)
