"""Generated from schema/program.fbs by `make bindings`. Do not edit."""

from enum import IntEnum

from inspector.io.flatbuffer import Field

IDENTIFIER = b"ET12"


class ScalarType(IntEnum):
    UINT8 = 0
    INT8 = 1
    INT16 = 2
    INT32 = 3
    INT64 = 4
    FLOAT16 = 5
    FLOAT32 = 6
    FLOAT64 = 7
    COMPLEX32 = 8
    COMPLEX64 = 9
    COMPLEX128 = 10
    BOOL = 11
    QINT8 = 12
    QUINT8 = 13
    QINT32 = 14
    BFLOAT16 = 15
    QUINT4X2 = 16
    QUINT2X4 = 17
    BITS16 = 22
    FLOAT8_E5M2 = 23
    FLOAT8_E4M3FN = 24
    FLOAT8_E5M2FNUZ = 25
    FLOAT8_E4M3FNUZ = 26
    UINT16 = 27
    UINT32 = 28
    UINT64 = 29


class AllocationDetails:
    memory_id = Field(0, "<u4")
    memory_offset_low = Field(1, "<u4")
    memory_offset_high = Field(2, "<u4")


class ExtraTensorInfo:
    mutable_data_segments_idx = Field(0, "<u8")
    fully_qualified_name = Field(1, "<u1")
    location = Field(2, "<i1")


class Tensor:
    scalar_type = Field(0, "<i1")
    storage_offset = Field(1, "<i4")
    sizes = Field(2, "<i4")
    dim_order = Field(3, "<u1")
    requires_grad = Field(4, "<u1")
    data_buffer_idx = Field(5, "<u4")
    allocation_info = Field(6, "<u4")
    layout = Field(7, "<i1")
    shape_dynamism = Field(8, "<i1")
    extra_tensor_info = Field(9, "<u4")


class Int:
    int_val = Field(0, "<i8")


class Bool:
    bool_val = Field(0, "<u1")


class Double:
    double_val = Field(0, "<f8")


class String:
    string_val = Field(0, "<u1")


class DoubleList:
    items = Field(0, "<f8")


class BoolList:
    items = Field(0, "<u1")


class IntList:
    items = Field(0, "<i8")


class TensorList:
    items = Field(0, "<i4")


class OptionalTensorList:
    items = Field(0, "<i4")


class KernelTypes(IntEnum):
    Null = 1
    Int = 2
    Bool = 3
    Double = 4
    Tensor = 5
    String = 6
    IntList = 7
    DoubleList = 8
    BoolList = 9
    TensorList = 10
    OptionalTensorList = 11


class EValue:
    val_type = Field(0, "<u1")
    val = Field(1, "<u4")


class Operator:
    name = Field(0, "<u1")
    overload = Field(1, "<u1")


class KernelCall:
    op_index = Field(0, "<i4")
    args = Field(1, "<i4")


class DelegateCall:
    delegate_index = Field(0, "<i4")
    args = Field(1, "<i4")


class InstructionArguments(IntEnum):
    KernelCall = 1
    DelegateCall = 2
    MoveCall = 3
    JumpFalseCall = 4
    FreeCall = 5


class Instruction:
    instr_args_type = Field(0, "<u1")
    instr_args = Field(1, "<u4")


class Chain:
    inputs = Field(0, "<i4")
    outputs = Field(1, "<i4")
    instructions = Field(2, "<u4")


class BackendDelegateDataReference:
    location = Field(0, "<i1")
    index = Field(1, "<u4")


class BackendDelegate:
    id = Field(0, "<u1")
    processed = Field(1, "<u4")


class BackendDelegateInlineData:
    data = Field(0, "<u1")


class ExecutionPlan:
    name = Field(0, "<u1")
    container_meta_type = Field(1, "<u4")
    values = Field(2, "<u4")
    inputs = Field(3, "<i4")
    outputs = Field(4, "<i4")
    chains = Field(5, "<u4")
    operators = Field(6, "<u4")
    delegates = Field(7, "<u4")
    non_const_buffer_sizes = Field(8, "<i8")


class DataSegment:
    offset = Field(0, "<u8")
    size = Field(1, "<u8")


class SubsegmentOffsets:
    segment_index = Field(0, "<u4")
    offsets = Field(1, "<u8")


class NamedData:
    key = Field(0, "<u1")
    segment_index = Field(1, "<u4")


class Program:
    version = Field(0, "<u4")
    execution_plan = Field(1, "<u4")
    constant_buffer = Field(2, "<u4")
    backend_delegate_data = Field(3, "<u4")
    segments = Field(4, "<u4")
    constant_segment = Field(5, "<u4")
    mutable_data_segments = Field(6, "<u4")
    named_data = Field(7, "<u4")


class FlatTensor:
    version = Field(0, "<u4")
    segments = Field(1, "<u4")
    named_data = Field(2, "<u4")
