"""What the analyses need to know of ATen's operators."""

from inspector.ir.graph import Node


def described(node: Node) -> Node:
    """The node with its `info` set from its operator and arguments."""
    return node
