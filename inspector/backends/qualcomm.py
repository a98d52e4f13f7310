"""Qualcomm's events start at 0 and end at a value, which may be a time, a size or a count."""

import re
from collections.abc import Sequence

from inspector.backends.backend import RAW, Backend, Meaning
from inspector.ir.arithmetic import Arithmetic
from inspector.ir.graph import Node

_OPERATOR = re.compile(r"(\w+):OpId_\d+")  # an operator's event starts with its node's name
_UNIT = r" \((us|bytes|count|cycles)\)$"


def _explain(name: str, metadata: bytes | None) -> Meaning:
    unit = re.search(_UNIT, name)
    node = _OPERATOR.match(name)
    return Meaning(name, re.sub(_UNIT, "", name), unit[1] if unit else RAW, metadata, f"{node[1]}@0" if node else None)


def _nodes_by_name(events: list[str], nodes: Sequence[Node]) -> dict[str, Node]:
    """The map exists only when tensors are dumped. The backend's own passes may have renamed a node."""
    by_name = {node.name: node for node in nodes}
    return {event: by_name[found[1]] for event in events if (found := _OPERATOR.match(event)) and found[1] in by_name}


BACKEND = Backend(
    "QnnBackend", _UNIT, _explain, arithmetic=Arithmetic(narrow_type="float16"), infer_nodes=_nodes_by_name
)
