"""Holds one run of a language model against a reference: its scores for the next token, and its layers."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from inspector.accuracy.judging.check import Check
from inspector.accuracy.tables import Row, compared, error_growth
from inspector.ir.graph import MOST_LAYERS, common_module, main_layer, outside_inputs
from inspector.ir.trace import Observation, Trace, ValueKey, loaded
from inspector.numerics.metrics import measure
from inspector.numerics.names import COMPARED


@dataclass(frozen=True)
class RunComparison:
    trace: Trace
    observations: dict[int, Row]  # the accumulated errors, by position in the trace
    outputs: list[Any]  # the reference's
    checks: dict[ValueKey, Check] | None = None  # the judge's, if the reference is the graph that ran


def next_token(comparison: RunComparison, output: int, last: int) -> Row:
    """`last` is the last real token's place in the run, in case the logits are those of every token."""
    if len(comparison.trace.outputs) != len(comparison.outputs):
        return {"status": "its outputs were not logged"}
    actual, expected = loaded(comparison.trace.outputs[output]), comparison.outputs[output]
    if not (torch.is_tensor(expected) and actual.shape == expected.shape and actual.numel()):
        status = compared(actual, expected)["status"]
        return {"status": "its logits are empty" if status == COMPARED else status}
    if not actual.is_floating_point() and actual.itemsize > 2:  # the model chooses the token itself
        tokens = {"device_token": int(actual.flatten()[-1]), "reference_token": int(expected.flatten()[-1])}
        return {"status": "it returns tokens, not logits", "top1_agrees": torch.equal(actual, expected), **tokens}
    if actual.ndim == 3 or (actual.ndim == 2 and last >= 0):
        actual, expected = (side.select(-2, min(last, side.shape[-2] - 1)) for side in (actual, expected))
    rows = [
        _scores(*pair) for pair in zip(*(side.reshape(-1, side.shape[-1]) for side in (actual, expected)), strict=True)
    ]
    return max(rows, key=lambda row: (not row["top1_agrees"], row["kl"]))  # the worst of a batch


def _scores(actual: torch.Tensor, expected: torch.Tensor) -> Row:
    """Of one row of logits. Those with a NaN choose no token."""
    device, reference = (side.double().log_softmax(0) for side in (actual, expected))
    terms = (reference.exp() * (reference - device)).where(reference != -math.inf, 0)
    device_token, reference_token = (None if side.isnan().any() else int(side.argmax()) for side in (device, reference))
    has_nan = device_token is None or reference_token is None
    return {
        "status": "NaN or Inf in the logits" if has_nan else COMPARED,
        "rel_l2": math.nan if has_nan else measure(actual, expected).rel_l2,
        "kl": float(terms.sum().clamp(min=0)),
        "top1_agrees": device_token == reference_token if reference_token is not None else None,
        "device_token": device_token,
        "reference_token": reference_token,
    }


def worst_layer(comparison: RunComparison) -> Row:
    """The one that adds most error. Only the judge knows that exactly; else it is where the accumulated error grows."""
    trace, checks = comparison.trace, comparison.checks
    if checks is None:
        added = {one: after - before for one, (before, after) in error_growth(trace, comparison.observations).items()}
    else:
        faulty = [key for key, check in checks.items() if check.faulty]
        added = {trace.observed[key]: checks[key].introduced for key in faulty or checks if key in trace.observed}
    added = {one: error for one, error in added.items() if error > 0 and trace.graph.is_used(one.key[0])}
    if not added:
        return {}
    worst = max(added, key=added.__getitem__)
    return {"worst_layer": _layer_of(trace, worst), "worst_layer_error": added[worst]}


def layer_errors(comparison: RunComparison) -> dict[str, float]:
    """The accumulated error in each module's last logged float output, in the order of those outputs."""
    errors: dict[str, float] = {}
    for position, one in enumerate(comparison.trace.observations):
        is_float = one.tensor is not None and "float" in one.tensor.dtype
        is_own = one.node is not None and not one.node.implicit  # the runtime writes a cache back at the very end
        if is_float and is_own and one.origin.module and comparison.trace.graph.is_used(one.key[0]):
            row = comparison.observations.get(position, {})
            errors.pop(one.origin.module, None)
            errors[one.origin.module] = row.get("rel_l2", math.nan)
    return errors


def _layer_of(trace: Trace, observation: Observation) -> str | None:
    """For a delegate of many layers, the module that holds them."""
    modules = trace.modules_behind(observation)
    nodes = trace.graph.upstream([observation.key[0]], stop=set(outside_inputs(observation.nodes)))
    layer = main_layer(nodes) if len(modules) <= MOST_LAYERS else None
    return layer.origin.module if layer else common_module(modules)
