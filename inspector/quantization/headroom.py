"""How far each layer's values are from the largest that float16 can hold."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import pandas as pd
import torch

from inspector.accuracy.judging.masks import masked_values, without_mask
from inspector.accuracy.reference import ReferenceSetup, ReferenceValue, replay_reference
from inspector.accuracy.state import State
from inspector.exceptions import InspectorError, option
from inspector.ir.graph import HALF_TYPES, Node
from inspector.ir.trace import Trace
from inspector.numerics.names import FLOAT16_MAX

Largest = dict[tuple[str | None, str | None], tuple[float, Node, int]]  # by method and module: a size, its node and run


def headroom_table(setups: Iterable[ReferenceSetup], save: Callable[[State], None]) -> pd.DataFrame:
    """`setups` are of the runs in float32, where nothing has overflowed yet. The layer with least room comes first.

    `save` is given each run's state before the next setup is taken.
    """
    largest: Largest = {}
    for setup in setups:
        masked = masked_values(setup.trace.graph, setup.start)
        save(replay_reference(setup, partial(_note_size, largest, setup.trace, masked)).state)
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


def _note_size(largest: Largest, trace: Trace, masked: frozenset[str], passing: ReferenceValue) -> None:
    graph, name = trace.graph, passing.key[0]
    node, spec = graph.producers[name], graph.specs.get(name)
    # What a float16 model computes in float32 on purpose cannot overflow.
    at_risk = HALF_TYPES[:1] if HALF_TYPES[0] in graph.dtypes else ("float32", *HALF_TYPES)
    if spec and spec.dtype in at_risk and graph.is_used(name) and not (node.implicit or node.bodies):
        size, layer = _largest(passing.value, name in masked), (trace.method, node.origin.module)
        known = largest.get(layer, (-math.inf,))[0]
        if not (size <= known or math.isnan(known)):  # an unknown size makes the layer's unknown
            largest[layer] = size, node, trace.run


def _largest(value: object, is_masked: bool) -> float:
    """Of the finite elements. An attention mask is meant to be huge."""
    if not isinstance(value, torch.Tensor):
        return math.nan
    sizes = (without_mask(value) if is_masked else value).abs().nan_to_num(0, 0)
    return float(sizes.max()) if sizes.numel() else 0.0
