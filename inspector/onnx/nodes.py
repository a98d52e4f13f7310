"""How an ONNX node is kept as a `Node`.

Its op is "MatMul", or "com.microsoft::Attention" outside the default domain. Its inputs are the arguments "0", "1" and
so on, and its attributes have their own names. Arguments that begin with a colon are ours.
"""

from typing import Any

from inspector.ir.graph import Node

OPSET = ":opset"  # the version of the node's domain
SLOTS = ":slots"  # the position of each output, if some are left out
CAPTURED = ":captured"  # the outer values that its subgraphs read. Each subgraph takes them after its own inputs
GRID = ":grid"  # of a quantizer with one fixed scale: that, its zero point, and its least and greatest integer
# Of a product of floats and dequantized weights. By default ONNX Runtime makes it a MatMulNBits that works in 8 bits.
ON_INTEGER_WEIGHTS = ":on integer weights"

# Stands for a constant of a type that torch lacks, such as int4 or string. Its input has the bytes of a TensorProto.
UNPACK = "inspector::Unpack"


def op_name(domain: str, op_type: str) -> str:
    return f"{domain}::{op_type}" if domain else op_type


def domain_and_type(op: str) -> tuple[str, str]:
    domain, _, op_type = op.rpartition("::")
    return domain, op_type


def operands(node: Node) -> list[Any]:
    """A `Ref` for each input, or None for one that is left out."""
    return [value for name, value in node.arguments if name.isdecimal()]


def attributes(node: Node) -> dict[str, Any]:
    return {name: value for name, value in node.arguments if not (name.isdecimal() or name.startswith(":"))}


def slots(node: Node) -> list[int]:
    return list(node.argument(SLOTS) or range(len(node.outputs)))
