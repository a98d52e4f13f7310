"""An operator that may give its results in any order is held to its sorted results, put in the device's order."""

from dataclasses import replace

import torch

from inspector.ir.graph import Values
from inspector.ir.trace import Trace
from inspector.replay.interpreter import Computed


def in_device_order(trace: Trace, computed: Computed) -> Values | None:
    """The values and the indices that such a node should give. None for any other node, or if the order is unseen."""
    node, indices = computed.node, computed.node.info.indices
    if indices is None or indices.unsorted_by is None or indices.axis is None:
        return None
    source = node.inputs[0]
    # Rounding in unseen layers before it could not be allowed for, as the simulator does not know the order.
    if not (source in trace.given or (source, computed.iteration) in trace.observed):
        return None
    shown = _device_values(trace, computed, indices.axis)
    if shown is None:
        return None
    arguments = tuple((name, 1 if name == indices.unsorted_by else value) for name, value in node.arguments)
    results = trace.oracle(replace(node, arguments=arguments), computed.at_hand)
    if torch.is_tensor(results[0]) and results[0].shape == shown.shape:
        ranks = shown.argsort(indices.axis).argsort(indices.axis)
        order = results[0].argsort(indices.axis).gather(indices.axis, ranks)
        results = [result.gather(indices.axis, order) for result in results]
    return dict(zip(node.outputs, results, strict=True))


def _device_values(trace: Trace, computed: Computed, axis: int) -> torch.Tensor | None:
    """If only its indices are used, the values that those point to."""
    values, positions = (trace.device(name, computed.iteration) for name in computed.node.outputs)
    source = computed.at_hand[computed.node.inputs[0]]
    if values is not None or positions is None or not torch.is_tensor(source):
        return values
    try:
        return source.gather(axis, positions)
    except RuntimeError:  # they are out of range or misshapen, and so wrong in any order
        return positions
