"""What an ONNX model declares of its inputs."""

import onnx

from inspector.exceptions import InspectorError
from inspector.ir.file_inputs import Declared
from inspector.ir.graph import TensorSpec
from inspector.onnx.graph import model_inputs
from inspector.onnx.types import TORCH_NAMES


def declared_inputs(model: onnx.ModelProto, model_name: str) -> list[Declared]:
    return [_declared(value, model_name) for value in model_inputs(model)]


def _declared(value: onnx.ValueInfoProto, model_name: str) -> Declared:
    is_tensor = value.type.HasField("tensor_type")
    declared = Declared(value.name, _spec(value), has_shape=value.type.tensor_type.HasField("shape"))
    if value.type.tensor_type.elem_type not in TORCH_NAMES:
        form = declared.form if is_tensor else f"a {(value.type.WhichOneof('value') or 'value').removesuffix('_type')}"
        raise InspectorError(
            f"{model_name}: takes {value.name} as {form}, and only tensors of torch's types can be given; "
            "cut the model after the nodes that read it, with onnx.utils.extract_model"
        )
    return declared


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    """Some exporters write an unknown size as -1."""
    kind = value.type.tensor_type
    shape = (
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or "?"
        for size in kind.shape.dim
    )
    return TensorSpec(TORCH_NAMES.get(kind.elem_type) or _type_name(kind.elem_type), tuple(shape))


def _type_name(number: int) -> str:
    kinds = onnx.TensorProto.DataType
    return kinds.Name(number).lower() if number in kinds.values() else f"type {number}"
