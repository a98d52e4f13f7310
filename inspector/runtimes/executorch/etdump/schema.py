"""Generated from schema/etdump.fbs by `make bindings`. Do not edit."""

from enum import IntEnum

from inspector.io.flatbuffer import Field

IDENTIFIER = b"ED00"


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


class Tensor:
    scalar_type = Field(0, "<i1")
    sizes = Field(1, "<i8")
    strides = Field(2, "<i8")
    offset = Field(3, "<i8")


class TensorList:
    tensors = Field(0, "<u4")


class Int:
    int_val = Field(0, "<i8")


class Float:
    float_val = Field(0, "<f4")


class Double:
    double_val = Field(0, "<f8")


class Bool:
    bool_val = Field(0, "<u1")


class ValueType(IntEnum):
    Null = 0
    Int = 1
    Bool = 2
    Float = 3
    Double = 4
    Tensor = 5
    TensorList = 6
    String = 7


class Value:
    val = Field(0, "<i1")
    tensor = Field(1, "<u4")
    tensor_list = Field(2, "<u4")
    int_value = Field(3, "<u4")
    float_value = Field(4, "<u4")
    double_value = Field(5, "<u4")
    bool_value = Field(6, "<u4")
    output = Field(7, "<u4")


class DebugEvent:
    chain_index = Field(0, "<u8")
    instruction_id = Field(1, "<i4", -1)
    debug_entry = Field(2, "<u4")
    delegate_debug_id_int = Field(3, "<i4", -1)
    delegate_debug_id_str = Field(4, "<u1")
    name = Field(5, "<u1")


class ProfileEvent:
    name = Field(0, "<u1")
    chain_index = Field(1, "<i4")
    instruction_id = Field(2, "<i4", -1)
    delegate_debug_id_int = Field(3, "<i4", -1)
    delegate_debug_id_str = Field(4, "<u1")
    delegate_debug_metadata = Field(5, "<u1")
    start_time = Field(6, "<u8")
    end_time = Field(7, "<u8")


class AllocationEvent:
    allocator_id = Field(0, "<i4")
    allocation_size = Field(1, "<u8")


class Event:
    profile_event = Field(0, "<u4")
    allocation_event = Field(1, "<u4")
    debug_event = Field(2, "<u4")


class Allocator:
    name = Field(0, "<u1")


class RunData:
    name = Field(0, "<u1")
    bundled_input_index = Field(1, "<i4", -1)
    allocators = Field(2, "<u4")
    events = Field(3, "<u4")


class ETDump:
    version = Field(0, "<u4")
    run_data = Field(1, "<u4")
