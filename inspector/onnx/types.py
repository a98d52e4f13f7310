"""ONNX's element types, by their numbers in TensorProto.DataType."""

# Those that torch can compute with, under its names. NumPy and ml_dtypes use the same names.
TORCH_NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
}
NUMBERS = {name: number for number, name in TORCH_NAMES.items()}
