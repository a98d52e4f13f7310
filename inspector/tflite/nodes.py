"""How an operator of a .tflite file is held in a `Node`.

Its operands are the arguments "0", "1" and so on, and its options are arguments under their names in the schema.

In the file, a scale is a property of a tensor. In the graph, each operator reads and makes real numbers, and has nodes
of our own before and behind it that convert those from and to the integers. So one reference serves for float, int8
and int16 alike, and errors are in real numbers.
"""

from typing import Any

from inspector.ir.graph import Node

TO_INTEGERS, TO_REALS = "quantize", "dequantize"  # our own nodes. The file's are in capitals

# Arguments that are not the operator's own.
VERSION, OPTIONS = "(version)", "(options)"  # of the operator, and the name of its table of options
TYPES, SHAPES = "(types)", "(shapes)"  # that the file declares for its results
IS_CUSTOM, CUSTOM_OPTIONS = "(is custom)", "(custom options)"  # the latter are bytes that only its kernel can read
IS_HYBRID = "(is hybrid)"  # it takes floats with integer weights, and its kernel may quantize the floats as it runs
SUBGRAPHS = "(subgraphs)"  # a weight with the bytes of a model that has the graphs which it calls
VARIABLES = "(variables)"  # the positions of the operands that it also writes to, as an LSTM does to its state
STORED_AS = "(stored as)"  # of a conversion, the type of its narrow side
AXIS = "(axis)"  # of ARG_MAX and ARG_MIN, which take it as an operand

CALLERS = ("IF", "WHILE", "CALL_ONCE", "REDUCE_WINDOW", "STABLEHLO_")  # how the operators that call graphs begin


def operands(node: Node) -> list[Any]:
    """None stands for one that is left out."""
    return [value for name, value in node.arguments if name.isdecimal()]


def options(node: Node) -> dict[str, Any]:
    return {name: value for name, value in node.arguments if name.isidentifier()}
