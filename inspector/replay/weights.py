"""The values that a graph's weights start with."""

import torch

from inspector.exceptions import InspectorError
from inspector.formats.etrecord import Record
from inspector.formats.graph import Graph
from inspector.replay.interpreter import Unknown, Values


def weights_of(record: Record, program: str, graph: Graph) -> Values:
    weights = record.weights(program)
    found: Values = {}
    for placeholder in graph.placeholders:
        if placeholder.kind == "weight":
            if not torch.is_tensor(weight := weights.get(placeholder.key or "")):
                raise InspectorError(
                    f"{record.name}: lacks the weight {placeholder.key!r}; save the record again, whole"
                )
            if weight.is_meta or weight.layout != torch.strided:
                weight = Unknown(f"the record has no values for {placeholder.key}")
            found[placeholder.name] = weight if isinstance(weight, Unknown) else weight.detach()
        elif placeholder.kind == "opaque":
            found[placeholder.name] = Unknown(f"no reference for the object {placeholder.name}")
    return found
