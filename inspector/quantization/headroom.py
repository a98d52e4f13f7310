"""How far each layer's values are from the largest that float16 can hold."""

import math
from collections.abc import Iterable

import pandas as pd
import torch

from inspector.accuracy.judging.masks import masked_values, without_mask
from inspector.accuracy.reference import Reference
from inspector.exceptions import InspectorError, option
from inspector.ir.graph import HALF_TYPES, Node
from inspector.numerics.names import FLOAT16_MAX


def headroom_table(references: Iterable[Reference]) -> pd.DataFrame:
    """`references` are the runs in float32, where nothing has overflowed yet. The layer with least room comes first."""
    largest: dict[tuple[str | None, str | None], tuple[float, Node, int]] = {}  # by method and module
    for reference in references:
        trace = reference.trace
        graph, masked = trace.graph, masked_values(trace.graph, reference.start)
        # What a float16 model computes in float32 on purpose cannot overflow.
        at_risk = HALF_TYPES[:1] if HALF_TYPES[0] in graph.dtypes else ("float32", *HALF_TYPES)
        for (name, _), value in reference:
            node, spec = graph.producers[name], graph.specs.get(name)
            if spec and spec.dtype in at_risk and graph.is_used(name) and not node.implicit:
                size, layer = _largest(value, name in masked), (trace.method, node.origin.module)
                known = largest.get(layer, (-math.inf,))[0]
                if not (size <= known or math.isnan(known)):  # an unknown size makes the layer's unknown
                    largest[layer] = size, node, trace.run
    rows = [
        (method, module, node.name, node.op, node.origin.source, run, size)
        for (method, module), (size, node, run) in largest.items()
    ]
    table = pd.DataFrame(rows, columns=["method", "module", "node", "op", "source", "run", "largest"])
    if table["largest"].isna().all():
        raise InspectorError(f"no float value could be replayed; give the model's inputs with {option('inputs')}")
    return table.assign(headroom=FLOAT16_MAX / table["largest"]).sort_values(
        "headroom", kind="stable", ignore_index=True
    )


def _largest(value: object, is_masked: bool) -> float:
    """Of the finite elements. An attention mask is meant to be huge."""
    if not isinstance(value, torch.Tensor):
        return math.nan
    sizes = (without_mask(value) if is_masked else value).abs().nan_to_num(0, 0)
    return float(sizes.max()) if sizes.numel() else 0.0
