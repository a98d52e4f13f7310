"""Holds one run of a language model against a reference: its scores for the next token, and its layers."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from inspector.accuracy.judging.check import Check
from inspector.accuracy.tables import Row, compared, error_growth
from inspector.ir.graph import MOST_LAYERS, common_module, main_layer, outside_inputs, references
from inspector.ir.language import LanguageModel
from inspector.ir.trace import Observation, Trace, ValueKey, loaded
from inspector.numerics.names import COMPARED
from inspector.tokens.scores import compare_choices, compare_scores

_ROUNDING = 1e-5  # what float32 may add in a sum of some 6,000 terms


@dataclass(frozen=True)
class RunComparison:
    trace: Trace
    outputs: list[Any]  # the reference's
    observations: dict[int, Row] = field(default_factory=dict)  # the accumulated errors, by position in the trace
    checks: dict[ValueKey, Check] | None = None  # the judge's, if the reference is the graph that ran

    @property
    def has_a_fault(self) -> bool:
        """As far as is known without judging it anew, which for a whole model costs many times its capture."""
        return bool(self.trace.findings) or any(check.faulty for check in (self.checks or {}).values())


def has_taps(trace: Trace) -> bool:
    """Whether it has any value but those that the graph returns or writes."""
    plain = {*references(list(trace.graph.results)), *trace.graph.writes.values()}
    return trace.graph.has_dataflow and any(name not in plain for name, _ in trace.observed)


def next_token(comparison: RunComparison, model: LanguageModel, last: int, bias: Any = None) -> Row:
    """`last` is the last real token's place in the run, in case the logits are those of every token."""
    trace = comparison.trace
    if len(trace.outputs) != len(comparison.outputs):
        return {"status": "its outputs were not logged"}
    actual, expected = loaded(trace.outputs[model.output]), comparison.outputs[model.output]
    if not (torch.is_tensor(expected) and actual.shape == expected.shape and actual.numel()):
        status = compared(actual, expected)["status"]
        return {"status": "its logits are empty" if status == COMPARED else status}
    sequence = trace.given.get(model.sequence)
    if not torch.is_tensor(sequence):
        return {"status": "needs the inputs"}
    # Embeddings have one more dimension than the tokens that they stand for.
    prompt = tuple(sequence.shape[:-1] if sequence.is_floating_point() else sequence.shape)
    if not actual.is_floating_point() and actual.itemsize > 2:
        return compare_choices(actual, expected, prompt, last)
    return compare_scores(actual, expected, prompt, last, bias)


def given_tokens(trace: Trace, model: LanguageModel, last: int) -> list[int] | None:
    """Without their padding. None for embeddings, and for a batch of several texts."""
    sequence = trace.given.get(model.sequence)
    if not torch.is_tensor(sequence) or sequence.is_floating_point() or sequence.shape[:-1].numel() > 1:
        return None
    return sequence.flatten()[: last + 1 or None].tolist()


def worst_layer(comparison: RunComparison) -> Row:
    """The one that adds most error, if any adds more than rounding.

    Only the judge knows that exactly. Against the float model, it is where the accumulated error grows.
    """
    trace, checks = comparison.trace, comparison.checks
    if checks is None:
        growth = error_growth(trace, comparison.observations)
        added = {one: after - before for one, (before, after) in growth.items() if after - before > _ROUNDING}
    else:
        added = {trace.observed[key]: checks[key].introduced for key in _blamed(checks) if key in trace.observed}
    used = [one for one in added if trace.graph.is_used(one.key[0])]
    if not used:
        return {}
    worst = max(used, key=lambda one: math.inf if math.isnan(added[one]) else added[one])
    return {"worst_layer": _layer_of(trace, worst), "worst_layer_error": added[worst]}


def _blamed(checks: dict[ValueKey, Check]) -> list[ValueKey]:
    """The faulty outputs or, if there are none, those with an error that the judge has not put down to rounding."""
    faulty = [key for key, check in checks.items() if check.faulty]
    unexcused = [key for key, check in checks.items() if check.faulty is None or check.finding]
    return faulty or [key for key in unexcused if checks[key].introduced > _ROUNDING and not checks[key].is_waived]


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
